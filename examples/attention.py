"""Checks fused attention against a plain reference, from Python and inside TorchScript."""

import tempfile
import timeit
import warnings

import torch
import torch.nn.functional as F

# torch.jit.script and torch.jit.load, under the names that every supported version has.
from torch.jit._script import script
from torch.jit._serialization import load

import torchclose

MIB = 1 << 20


def plain_attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    return (q @ k.transpose(-2, -1) / q.shape[-1] ** 0.5).softmax(-1) @ v


class CheckedAttention(torch.nn.Module):
    def forward(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        fused = F.scaled_dot_product_attention(q, k, v)
        return torchclose.allclose(fused, plain_attention(q, k, v), rtol=1e-4, atol=1e-5)


def main() -> None:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    q, k, v = torch.randn(3, 64, 16, 128, 128, device=device)
    fused, plain = F.scaled_dot_product_attention(q, k, v), plain_attention(q, k, v)
    print(f"Fused attention against a plain reference: {fused.nbytes // MIB} MiB each, {device}\n")

    checks = {
        "torchclose.allclose": lambda: bool(torchclose.allclose(fused, plain, 1e-4, 1e-5)),
        "torch.allclose": lambda: torch.allclose(fused, plain, 1e-4, 1e-5),
    }
    for name, check in checks.items():
        seconds = sorted(timeit.repeat(check, number=1, repeat=5))[2]
        print(f"{name:20} {check()}  {seconds * 1e3:8.2f} ms")

    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # PyTorch has deprecated TorchScript
        script(CheckedAttention()).save(f"{folder}/model.pt")
        model = load(f"{folder}/model.pt")
    print(f"\nInside a saved TorchScript model: {bool(model(q, k, v))}")

    fused[5, 3, 64:] = 0
    print("\nWith half of one head left unwritten:\n")
    try:
        torchclose.testing.assert_close(fused, plain, rtol=1e-4, atol=1e-5)
    except AssertionError as failure:
        print(failure)


if __name__ == "__main__":
    main()
