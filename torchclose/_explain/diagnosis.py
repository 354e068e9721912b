"""All that is said of a failure, below PyTorch's lines."""

import contextlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from .._core.comparison import Comparison, round_up
from .._core.dtypes import is_integer
from .._core.operators import allclose
from .._core.sharding import is_sharded
from .._core.tolerance import Tolerance
from . import thresholds
from .boxes import as_slices, volume
from .causes.named_moves import orders
from .causes.search import finite_causes
from .causes.values import nonfinite
from .explanation import Cause, Explanation
from .notable import Element, Notable, read_notable
from .operands import Operands
from .overview import Overview
from .profile import NONFINITE, Request
from .wording import Names, PlaceNamer, excess, percent, some_of

__all__ = ["Diagnosis", "Names", "diagnose", "excess", "find_notable", "operands_of", "swap_line"]


@dataclass(frozen=True)
class Diagnosis:
    """All that the diagnosis found: the elements for PyTorch's lines, our lines, and their data."""

    notable: Notable
    lines: list[str]
    pattern: list[str]  # the last of those lines, which say where and why
    explanation: Explanation


def _readable(name: str, value: Any) -> Any:
    """Returns a plain tensor for a subclass, or raises TypeError if it holds no elements itself."""
    if not isinstance(value, torch.Tensor) or is_sharded(value):
        return value
    if type(value).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise TypeError(
            f"torchclose: expected `{name}` to hold its own elements, but got a "
            f"{type(value).__name__}, which overrides __torch_dispatch__"
        )
    return value if type(value) is torch.Tensor else torch.Tensor.as_subclass(value, torch.Tensor)


def operands_of(actual: torch.Tensor, expected: torch.Tensor, tolerance: Tolerance) -> Operands:
    """Returns the Operands for plain tensors or DTensors. On DTensors, every rank must call it."""
    names = ("actual", "expected", *Tolerance._fields)
    actual, expected, *rest = map(_readable, names, (actual, expected, *tolerance))
    tolerance = Tolerance(*rest)
    if is_sharded(actual) or is_sharded(expected):
        from .sharded import ShardedOperands

        return ShardedOperands(actual, expected, tolerance)
    return Operands(actual, expected, tolerance)


def find_notable(actual: torch.Tensor, expected: torch.Tensor, tolerance: Tolerance) -> Notable:
    """Finds the elements that a message names, in one pass and without the rest of a diagnosis."""
    operands = operands_of(actual, expected, tolerance)
    return read_notable(operands, operands.profile(operands.box, Request(notable=True)))


def _shown(value: complex, dtype: torch.dtype) -> str:
    """Writes a value with enough digits to tell neighbouring values of its dtype apart."""
    if is_integer(dtype) or dtype.to_real().itemsize == 8:
        return str(value)
    return f"{value:.9g}" if dtype.to_real().itemsize == 4 else f"{value:.5g}"


def _worst_lines(operands: Operands, worst: Sequence[Element], names: Names) -> list[str]:
    lines = [
        f"  {element.index}: {names[0]} {_shown(element.actual, operands.actual.dtype)}, "
        f"{names[1]} {_shown(element.expected, operands.expected.dtype)}, {excess(element.score)}"
        for element in worst
    ]
    return ["Worst elements:", *lines] if lines and operands.box else []


def _zeros_would_fail(overview: Overview, rtol: float, atol: float) -> bool:
    """Whether zeros in place of actual would fail this tolerance at some finite value.

    An infinity that must match does not make a tolerance a fair one.
    """
    if any(
        size * (1 - rtol) > atol * thresholds.CLEARLY_BEYOND for size in overview.sample.sizes[-1:]
    ):
        return True
    # Advice that only the rarest values could justify is not worth a pass over a large tensor.
    if overview.sample.typical and volume(overview.operands.box) > thresholds.READS:
        return False
    zeros = overview.operands.zeroed("actual")
    zeros.tolerance = zeros.tolerance._replace(atol=atol, atol_tensor=None)
    profile = zeros.profile(zeros.box)
    return profile.mismatches > profile.total(*NONFINITE)


def _advice(overview: Overview, found: Comparison, causes: Sequence[Cause]) -> list[str]:
    """Returns the line with an atol that would pass, unless that would hide a named bug."""
    if overview.place or any(cause.kind not in ("rounding", "noise") for cause in causes):
        return []
    needed, rtol = found.required_atol, overview.operands.tolerance.rtol
    if needed == math.inf or (causes and needed > overview.sample.typical > 0):
        return []
    is_fair = _zeros_would_fail(overview, rtol, float(round_up(needed)))
    return [f"Would pass with atol={round_up(needed)} at rtol={rtol}."] if is_fair else []


def _where_lines(overview: Overview, namer: PlaceNamer) -> list[str]:
    if (place := overview.place) is None:
        return []
    total = overview.root.mismatches
    inside = sum(x.mismatches for x in overview.inside) if overview.inside else place.hits
    line = f"Where: {namer.place(place)}: {percent(inside, place.compared)} full, "
    line += f"with {some_of(inside, total)} mismatches."
    if inside < thresholds.MOST * max(place.hits, total * place.hits / place.everywhere):
        line += f" It has {some_of(place.hits, place.everywhere)} errors that stand out by size."
    return [line]


def _causes(overview: Overview, namer: PlaceNamer, names: Names) -> list[Cause]:
    causes = finite_causes(overview, namer, names)
    if count := overview.root.total(*NONFINITE):
        at = len(causes) if 2 * count < overview.root.mismatches else 0
        causes.insert(at, nonfinite(overview, namer, names))
    return causes


def diagnose(
    actual: torch.Tensor,
    expected: torch.Tensor,
    tolerance: Tolerance,
    found: Comparison,
    names: Names,
    dims: Sequence[str] | None = None,
    *,
    tolerance_was_given: bool = True,
) -> Diagnosis:
    """Says where and why two tensors differ, given that `found` says that they are not close.

    `names` are what the lines call the two tensors, and `dims` what they call the dimensions.
    Without `tolerance_was_given`, the tolerance only serves to locate the errors, and no line
    blames it or offers another. On DTensors, every rank must call it.
    """
    operands = operands_of(actual, expected, tolerance)
    namer = PlaceNamer(operands.shape, dims)
    # Hundreds of small operators follow, and this spares each of them autograd's bookkeeping.
    is_plain = operands.is_whole and operands.actual.is_cpu
    with torch.inference_mode() if is_plain else contextlib.nullcontext():
        overview = Overview(operands)
        notable, causes = overview.notable, _causes(overview, namer, names)
    causes = [cause for cause in causes if tolerance_was_given or cause.kind != "rounding"]
    pattern = _where_lines(overview, namer) + [f"What: {cause.text}." for cause in causes]
    advice = _advice(overview, found, causes) if tolerance_was_given else []
    lines = _worst_lines(operands, notable.by_tolerance_used, names) + advice + pattern
    regions = tuple(map(as_slices, overview.place.boxes if overview.place else ()))
    explanation = Explanation(found, regions, tuple(causes), tuple(lines))
    return Diagnosis(notable, lines, pattern, explanation)


def swap_line(
    actual: torch.Tensor, expected: torch.Tensor, tolerance: Tolerance, names: Names
) -> list[str]:
    """Returns the line that says so if actual is expected with its dimensions in another order.

    It is for tensors whose shapes differ, and returns no line if no order fits.
    """
    if sorted(actual.shape) != sorted(expected.shape) or actual.numel() == 0:
        return []
    # Dimensions of size 1 may move too.
    for order in orders([2] * expected.dim()):
        swapped = expected.permute(order)
        if actual.shape == swapped.shape and allclose(actual, swapped, *tolerance):
            how = PlaceNamer(expected.shape, None).order(order)
            return [f"What: {names[0]} is {names[1]} {how}."]
    return []
