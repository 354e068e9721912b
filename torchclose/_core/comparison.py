"""The compare operator's statistics as a Python value."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest

import torch
from torch.compiler import is_dynamo_compiling

from .. import _native
from .dtypes import both_integer
from .indexing import unravel
from .sharding import is_sharded
from .tolerance import Tolerance, tolerance_for


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """What `compare` found; truthy when close. It is immutable and holds no tensor.

    From `max_abs_error` on, the fields cover only the finite pairs, so that one NaN hides nothing.
    In a ratio, 0 / 0 counts as 0.

    Attributes:
        close: Whether there is no mismatch. It is False if a tensor has values, but a mask or a
            broadcast left none to compare.
        numel: How many elements were compared.
        mismatches: How many of them are not close.
        nonfinite_mismatches: How many of the mismatches have a NaN or an infinity.
        max_abs_error: The largest difference. Between integers it is an exact `int`.
        max_rel_error: The largest difference over what `rtol` multiplies: `abs(expected)`, or with
            `symmetric` the larger magnitude.
        tolerance_used: The largest difference over its bound. Above 1 is a mismatch.
        worst_index: Where that is, in the broadcast shape. The lowest index wins a tie. None if
            no pair is finite.
        required_atol: The smallest single `atol` at which the finite pairs pass, at this `rtol`.
        max_ulp: How many representable values of the coarser dtype a pair is apart, at most.
            Complex values count part by part.
        relative_l2: `norm(actual - expected) / norm(expected)`.
        cosine: The cosine similarity. It is 1 for equal tensors, and 0 if only one is all zeros.

    Example:
        >>> import torch, torchclose
        >>> found = torchclose.compare(torch.tensor([3.0, 9.0]), torch.tensor([3.0, 4.0]))
        >>> bool(found), found.max_abs_error, found.relative_l2
        (False, 5.0, 1.0)
    """

    close: bool
    numel: int
    mismatches: int
    nonfinite_mismatches: int
    max_abs_error: float
    max_rel_error: float
    tolerance_used: float
    worst_index: tuple[int, ...] | None
    required_atol: float
    max_ulp: int
    relative_l2: float
    cosine: float

    def __bool__(self) -> bool:
        return self.close

    def __str__(self) -> str:
        if self.close:
            lines = [f"close: all {self.numel} elements"]
        elif not self.numel:
            lines = ["not close: the mask or an empty tensor leaves no element to compare"]
        else:
            lines = [f"not close: {self.mismatches} of {self.numel} elements"]
        if self.nonfinite_mismatches:
            lines[0] += f", {self.nonfinite_mismatches} with a NaN or an infinity"
        if self.worst_index is not None:
            lines += [
                f"  tolerance used  {self.tolerance_used:.4g} at {self.worst_index}",
                f"  required atol   {round_up(self.required_atol)}",
                f"  max error       {self.max_abs_error:.4g} absolute, "
                f"{self.max_rel_error:.4g} relative, {self.max_ulp} ulp",
                f"  relative L2     {self.relative_l2:.4g}",
                f"  cosine          {self.cosine:.8g}",
            ]
        return "\n".join(lines)


def round_up(tolerance: float) -> str:
    """Writes a tolerance with three digits, rounded up so that a copy from a message passes."""
    text = f"{tolerance:.3g}"
    if float(text) < tolerance:
        last_digit = 10.0 ** (int(f"{tolerance:e}".split("e")[1]) - 2)
        text = f"{float(text) + last_digit:.3g}"
    return text


def compare(
    actual: torch.Tensor,
    expected: torch.Tensor,
    *,
    rtol: float | None = None,
    atol: float | torch.Tensor | None = None,
    equal_nan: bool = False,
    symmetric: bool = False,
    mask: torch.Tensor | None = None,
) -> Comparison:
    """Measures in one pass how far `actual` is from `expected`.

    Args:
        actual: A strided tensor, as for `allclose`.
        expected: The reference. Shapes broadcast and dtypes may differ.
        rtol: The relative tolerance. The default is `assert_close`'s for the looser dtype.
        atol: The absolute tolerance, with a default likewise: a number, or a tensor that
            broadcasts, which errors call `atol_tensor`.
        equal_nan: Whether a NaN is close to a NaN.
        symmetric: Uses the rule of `math.isclose`, in which neither side is the reference.
        mask: A bool tensor that is True where elements are compared. The other elements count in
            no field, and indices stay those of the whole tensor.

    Returns:
        A `Comparison`, after a wait for the device. If no element is compared, its `numel` is 0,
        and it is close only if both tensors are empty.

    Raises:
        TypeError: If `actual`, `expected` or `mask` is no tensor.
        RuntimeError: For the inputs that `allclose` refuses.

    Example:
        >>> import torch, torchclose
        >>> found = torchclose.compare(torch.tensor([1.0, 2.5]), torch.tensor([1.0, 2.0]))
        >>> found.mismatches, found.worst_index
        (1, (1,))
    """
    tolerance = tolerance_for(actual, expected, rtol, atol, equal_nan, symmetric, mask)
    return unless_nothing_compared(compare_under(actual, expected, tolerance), actual, expected)


def unless_nothing_compared(
    found: Comparison, actual: torch.Tensor, expected: torch.Tensor
) -> Comparison:
    """Returns `found`, but as not close if the tensors have values and none was compared."""
    if found.numel or not (actual.numel() or expected.numel()):
        return found
    return replace(found, close=False)


def compare_under(actual: torch.Tensor, expected: torch.Tensor, tolerance: Tolerance) -> Comparison:
    """Runs the compare operator under a complete tolerance, and waits for its result.

    Unlike `compare`, it reports a comparison of no elements as close.
    """
    if not is_dynamo_compiling() and (quick := _native.compare(actual, expected, *tolerance)):
        return _from_numbers(*quick, actual, expected)
    counts, figures = torch.ops.torchclose.compare(actual, expected, *tolerance)
    if is_sharded(counts):
        counts, figures = counts.to_local(), figures.to_local()
    return read_statistics(counts, figures, actual, expected)


def read_statistics(
    counts: torch.Tensor, figures: torch.Tensor, actual: torch.Tensor, expected: torch.Tensor
) -> Comparison:
    """Turns the compare operator's two results for these tensors into a Comparison."""
    return _from_numbers(counts.tolist(), figures.tolist(), actual, expected)


def _from_numbers(
    counts: list[int], figures: list[float], actual: torch.Tensor, expected: torch.Tensor
) -> Comparison:
    numel, mismatches, nonfinite, worst, max_ulp, excess = counts
    max_abs_error, max_rel_error, used, required_atol, relative_l2, cosine = figures
    max_ulp %= 1 << 64
    if both_integer(actual, expected):
        max_abs_error = max_ulp = int(max_abs_error) + excess
    fields = {
        "close": mismatches == 0,
        "numel": numel,
        "mismatches": mismatches,
        "nonfinite_mismatches": nonfinite,
        "max_abs_error": max_abs_error,
        "max_rel_error": max_rel_error,
        "tolerance_used": used,
        "worst_index": unravel(worst, _broadcast(actual.shape, expected.shape))
        if worst >= 0
        else None,
        "required_atol": required_atol,
        "max_ulp": max_ulp,
        "relative_l2": relative_l2,
        "cosine": cosine,
    }
    # The constructor of a frozen class takes longer than comparing a small pair.
    found = object.__new__(Comparison)
    object.__setattr__(found, "__dict__", fields)
    return found


def _broadcast(a: Sequence[int], b: Sequence[int]) -> Sequence[int]:
    """Broadcasts two shapes that have no 0. torch.broadcast_shapes would import sympy."""
    if a == b:
        return a
    return [max(pair) for pair in zip_longest(reversed(a), reversed(b), fillvalue=1)][::-1]
