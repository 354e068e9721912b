"""Checks a pretrained model in bfloat16 against float32. Needs `pip install transformers`."""

import copy
import statistics
import timeit

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import torchclose

MODEL = "distilbert/distilgpt2"
TEXT = "Two tensors are close when every pair of their elements is close. " * 8


def report(
    name: str, pairs: list[tuple[torch.Tensor, torch.Tensor]], rtol: float, atol: float
) -> None:
    checks = {
        "torchclose": lambda: all([torchclose.allclose(a, b, rtol, atol) for a, b in pairs]),  # noqa: C419
        # PyTorch takes one dtype only.
        "PyTorch": lambda: all([torch.allclose(a.float(), b, rtol, atol) for a, b in pairs]),  # noqa: C419
    }
    print(f"{name}: {sum(b.numel() for _, b in pairs):,} values, rtol={rtol:g}, atol={atol:g}")
    for who, check in checks.items():
        seconds = statistics.median(timeit.repeat(check, number=1, repeat=5))
        print(f"  {who:11} {'close' if check() else 'not close':10} {1000 * seconds:.3g} ms")


@torch.inference_mode()
def main() -> None:
    reference = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).eval()
    halved = copy.deepcopy(reference).bfloat16()
    tokens = AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt")
    logits = halved(**tokens).logits, reference(**tokens).logits

    print(f"Vector path: {torch.backends.cpu.get_cpu_capability()}")
    weights = list(zip(halved.parameters(), reference.parameters(), strict=True))
    report("Weights", weights, rtol=2**-8, atol=0)  # half a step of bfloat16
    report("Logits", [logits], rtol=5e-2, atol=1.0)
    print(f"\nThe logits at the default tolerances:\n{torchclose.compare(*logits)}")


if __name__ == "__main__":
    main()
