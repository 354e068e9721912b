from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from .._core.indexing import unravel
from ._almost_equal import assert_almost_equal

__tracebackhide__ = True

# The step and the rtol. Steps are powers of two, which most values absorb without rounding.
_DEFAULTS = {
    torch.bfloat16: (2.0**-4, 1e-1),
    torch.float16: (2.0**-6, 5e-2),
    torch.float32: (2.0**-9, 1e-2),
    torch.float64: (2.0**-14, 1e-4),
}


def _is_differentiable(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and (value.is_floating_point() or value.is_complex())


def _real(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


class _Projection:
    """The function's outputs, weighted at random and laid end to end in float64."""

    def __init__(self, fn: Callable[..., Any], inputs: Sequence[Any]) -> None:
        self._fn = fn
        self._inputs = inputs
        outputs = self._outputs(inputs)
        if not outputs:
            raise ValueError(
                "torchclose: expected `fn` to return a floating-point tensor, but got none"
            )
        self.rounding = max(torch.finfo(output.dtype).eps for output in outputs)
        device = outputs[0].device
        generator = torch.Generator(device).manual_seed(0)
        count = sum(output.numel() for output in outputs)
        uniform = torch.rand(count, dtype=torch.float64, device=device, generator=generator) - 0.5
        # From 0.5 to 1 in size: a weight near zero would hide its output.
        self._weights = uniform + 0.5 * uniform.sign()

    def _outputs(self, inputs: Sequence[Any]) -> list[torch.Tensor]:
        # Copies, in case `fn` works in place; and each call sees the same random numbers.
        copies = [x.clone() if isinstance(x, torch.Tensor) else x for x in inputs]
        gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
        with torch.random.fork_rng(devices=gpus):
            return [_real(x) for x in tree_leaves(self._fn(*copies)) if _is_differentiable(x)]

    def __call__(self, position: int, value: torch.Tensor) -> torch.Tensor:
        """With `value` in place of one input."""
        outputs = self._outputs([*self._inputs[:position], value, *self._inputs[position + 1 :]])
        return torch.cat([output.double().reshape(-1) for output in outputs]) * self._weights


def _analytic(project: _Projection, position: int, value: torch.Tensor) -> torch.Tensor:
    leaf = value.clone().requires_grad_()
    with torch.enable_grad():
        total = project(position, leaf).sum()
    gradient = (
        torch.autograd.grad(total, leaf, allow_unused=True)[0] if total.requires_grad else None
    )
    return _real(torch.zeros_like(value) if gradient is None else gradient.to_dense())


def _numeric(
    project: _Projection, position: int, value: torch.Tensor, step: float
) -> tuple[torch.Tensor, float]:
    """Central differences, and the most that rounding the outputs is likely to add to one."""
    point = value.clone()
    elements = _real(point)
    centre = elements.clone()
    # A large value would absorb the step whole.
    steps = (centre.abs() * 4 * torch.finfo(centre.dtype).eps).clamp(min=step)
    above, below = centre + steps, centre - steps
    rises = torch.zeros_like(centre, dtype=torch.float64)
    sizes = torch.zeros_like(rises)
    for flat in range(centre.numel()):
        index = unravel(flat, centre.shape)
        elements[index] = above[index]
        high = project(position, point)
        elements[index] = below[index]
        low = project(position, point)
        elements[index] = centre[index]
        moved = high != low
        rises[index] = (high - low).where(moved, 0).sum()
        sizes[index] = high.where(moved, 0).norm()
    runs = above.double() - below.double()
    noise = (sizes * project.rounding / runs).nan_to_num(0, 0, 0)
    return rises / runs, 2 * float(noise.max())


def check_numeric_gradient(
    fn: Callable[..., Any],
    inputs: torch.Tensor | Sequence[Any],
    numeric_eps: float | None = None,
    rtol: float | None = None,
    atol: float | None = None,
) -> None:
    """Asserts that autograd's gradients of `fn(*inputs)` agree with central differences.

    It checks the inputs that require grad, or every floating-point input if none does.
    `numeric_eps` is the step to each side. The default `atol` follows the size of the gradient and
    the rounding of the outputs, which makes the check usable in float32.
    """
    if numeric_eps is not None and not numeric_eps > 0:
        raise ValueError(f"torchclose: expected `numeric_eps` to be above 0, but got {numeric_eps}")
    inputs = [inputs] if isinstance(inputs, torch.Tensor) else list(inputs)
    candidates = [i for i, x in enumerate(inputs) if _is_differentiable(x)]
    checked = [i for i in candidates if inputs[i].requires_grad] or candidates
    if not checked:
        raise ValueError(
            "torchclose: expected a floating-point tensor among `inputs`, but got none"
        )
    values = [x.detach() if isinstance(x, torch.Tensor) else x for x in inputs]
    project = _Projection(fn, values)
    for position in checked:
        value = values[position]
        if value.dtype.to_real() not in _DEFAULTS:
            raise TypeError(
                f"torchclose: expected `inputs[{position}]` to have 16 bits or more, "
                f"but got {value.dtype}"
            )
        if value.numel() == 0:
            continue
        default_step, default_rtol = _DEFAULTS[value.dtype.to_real()]
        analytic = _analytic(project, position, value)
        numeric, noise = _numeric(project, position, value, numeric_eps or default_step)
        largest = float(numeric.nan_to_num(0, 0, 0).abs().max())
        try:
            assert_almost_equal(
                analytic,
                numeric,
                default_rtol if rtol is None else rtol,
                noise + 0.1 * default_rtol * largest if atol is None else atol,
                names=("autograd", "numeric"),
            )
        except AssertionError as error:
            raise AssertionError(f"The gradient of input {position} is wrong: {error}") from None
