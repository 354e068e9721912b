"""check_numeric_gradient against torch.autograd.gradcheck, on right gradients in float64."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from timing import duration, medians, print_header, print_row

from torchclose.testing import check_numeric_gradient


class Swish(torch.autograd.Function):
    """It has no rule for vmap."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(x)
        return x * x.sigmoid()

    @staticmethod
    def backward(ctx: Any, incoming: torch.Tensor) -> torch.Tensor:
        (x,) = ctx.saved_tensors
        gate = x.sigmoid()
        return incoming * gate * (1 + x * (1 - gate))


class SquareInNumpy(torch.autograd.Function):
    """It computes outside PyTorch's operators, as an extension does, and cannot be batched."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor) -> torch.Tensor:
        ctx.x = x.detach().numpy()
        return torch.from_numpy(ctx.x**2)

    @staticmethod
    def backward(ctx: Any, incoming: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(2 * ctx.x * incoming.numpy())


def _cases(rows: int, columns: int) -> dict[str, tuple[Callable[..., Any], list[torch.Tensor]]]:
    torch.manual_seed(0)
    leaf = partial(torch.randn, dtype=torch.float64, requires_grad=True)
    x = leaf(rows, columns)
    return {
        "tanh": (torch.tanh, [x]),
        "softmax": (lambda x: x.softmax(-1), [x]),
        "layer norm": (
            lambda x, weight, bias: F.layer_norm(x, (columns,), weight, bias),
            [x, leaf(columns), leaf(columns)],
        ),
        "matmul": (torch.matmul, [x, leaf(columns, columns)]),
        "autograd.Function": (Swish.apply, [x]),
        "autograd.Function in NumPy": (SquareInNumpy.apply, [x]),
    }


def gradient() -> None:
    columns = {
        "2 x 4": (_cases(2, 4), False),
        "8 x 8": (_cases(8, 8), False),
        "16 x 16": (_cases(16, 16), False),
        "32 x 32": (_cases(32, 32), False),
        "512 x 512, fast_mode": (_cases(512, 512), True),
    }
    print_header("check_numeric_gradient, and its multiple of gradcheck's time", "case", *columns)
    for name in _cases(1, 1):
        cells = []
        for cases, fast_mode in columns.values():
            checks = {"ours": check_numeric_gradient, "theirs": torch.autograd.gradcheck}
            runs = {key: partial(x, *cases[name], fast_mode=fast_mode) for key, x in checks.items()}
            ours, theirs = medians(runs, rounds=5).values()
            cells.append(f"{duration(ours)}, {ours / theirs:.2f}x")
        print_row([name, *cells])
