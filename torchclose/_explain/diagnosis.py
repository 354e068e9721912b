"""All that is said of a failure, below PyTorch's lines."""

import cmath
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from .._core.comparison import Comparison, round_up
from .._core.dtypes import is_integer
from .._core.operators import allclose
from .._core.sharding import is_sharded
from .._core.tolerance import Tolerance
from .._torch.host import has_kernel
from .boxes import as_slices, volume
from .causes.layouts import orders
from .causes.search import finite_causes
from .causes.values import nonfinite
from .explanation import Cause, Explanation
from .notable import Element, Notable, read_notable
from .operands import Operands
from .profile import NONFINITE
from .survey import Survey
from .wording import Geography, Names, excess, percent

__all__ = ["Diagnosis", "Names", "diagnose", "excess", "operands_of", "swap_line"]


@dataclass(frozen=True)
class Diagnosis:
    notable: Notable
    lines: list[str]
    pattern: list[str]  # the last of those lines, which say where and why
    explanation: Explanation


def _readable(name: str, value: Any) -> Any:
    """A plain tensor on a device with a kernel, in place of any other."""
    if not isinstance(value, torch.Tensor) or is_sharded(value):
        return value
    if type(value).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise TypeError(
            f"torchclose: expected `{name}` to hold its own elements, but got a "
            f"{type(value).__name__}, which overrides __torch_dispatch__"
        )
    if type(value) is not torch.Tensor:
        value = torch.Tensor.as_subclass(value, torch.Tensor)
    return value if has_kernel(value.device) else value.cpu()


def operands_of(actual: torch.Tensor, expected: torch.Tensor, tolerance: Tolerance) -> Operands:
    names = ("actual", "expected", *Tolerance._fields)
    actual, expected, *rest = map(_readable, names, (actual, expected, *tolerance))
    tolerance = Tolerance(*rest)
    if is_sharded(actual) or is_sharded(expected):
        from .sharded import ShardedOperands

        return ShardedOperands(actual, expected, tolerance)
    return Operands(actual, expected, tolerance)


def _shown(value: complex, dtype: torch.dtype) -> str:
    """With enough digits to tell neighbouring values of the dtype apart."""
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


def _zeros_would_fail(survey: Survey, rtol: float, atol: float) -> bool:
    """At a finite value: an infinity that must match does not make a tolerance a fair one."""
    if any(abs(p.expected) * (1 - rtol) > atol * 1.001 for p in survey.sample.points):
        return True
    # Advice that only the rarest values could justify is not worth a pass over a large tensor.
    if survey.sample.typical and volume(survey.operands.box) > 1 << 22:
        return False
    zeros = survey.operands.with_actual_zero()
    zeros.tolerance = zeros.tolerance._replace(atol=atol, atol_tensor=None)
    profile = zeros.profile(zeros.box)
    return profile.mismatches > profile.total(*NONFINITE)


def _advice(survey: Survey, found: Comparison, is_explained: bool) -> list[str]:
    if found.nonfinite_mismatches or found.required_atol == math.inf:
        return []
    # A tolerance as large as the values would only hide the bug that was found.
    if is_explained and found.required_atol > survey.sample.typical > 0:
        return []
    rtol, atol = survey.operands.tolerance.rtol, round_up(found.required_atol)
    return [f"Would pass with atol={atol} at rtol={rtol}."] * _zeros_would_fail(
        survey, rtol, float(atol)
    )


def _where_lines(survey: Survey, geography: Geography) -> list[str]:
    if (place := survey.place) is None:
        return []
    if place.band and place.band.diagonals:
        text = geography.band(place.band.box, place.band.diagonals)
    else:
        text = geography.place(place.boxes) + ", at the edge" * geography.is_edge(place.boxes)
    noun = "gross mismatches" if survey.is_of_gross else "mismatches"
    share = "all" if place.hits == place.everywhere else f"{place.hits} of the"
    fullness = percent(place.hits, place.compared)
    line = f"Where: {text}: {fullness} full, with {share} {place.everywhere} {noun}."
    marginal = survey.root.mismatches - place.everywhere
    return [
        line + f" {marginal} more {'is' if marginal == 1 else 'are'} marginal." * bool(marginal)
    ]


def _causes(survey: Survey, notable: Notable, geography: Geography, names: Names) -> list[Cause]:
    causes = []
    if worst := notable.by_tolerance_used:
        example = statistics.mode([0, *(element.actual for element in worst)])
        causes = finite_causes(survey, geography, names, example)
    if count := survey.root.total(*NONFINITE):
        leaders = notable.first + notable.by_absolute + notable.by_relative
        examples = [
            x.index
            for x in leaders
            if not (cmath.isfinite(x.actual) and cmath.isfinite(x.expected))
        ]
        cause = nonfinite(
            survey, geography, names, str(examples[0]) if examples and examples[0] else ""
        )
        causes.insert(len(causes) if 2 * count < survey.root.mismatches else 0, cause)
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
    """For tensors that `found` says are not close. On DTensors, every rank must call it.

    Where the tolerance only serves to locate the errors, no line blames it or offers another.
    """
    operands = operands_of(actual, expected, tolerance)
    survey, geography = Survey(operands, found), Geography(operands.shape, dims)
    notable = read_notable(operands, survey.root)
    causes = _causes(survey, notable, geography, names)
    if not tolerance_was_given:
        causes = [cause for cause in causes if cause.kind != "rounding"]
    pattern = _where_lines(survey, geography) + [f"What: {cause.text}." for cause in causes]
    lines = (
        _worst_lines(operands, notable.by_tolerance_used, names)
        + (_advice(survey, found, bool(pattern)) if tolerance_was_given else [])
        + pattern
    )
    regions = tuple(map(as_slices, survey.place.boxes if survey.place else ()))
    return Diagnosis(
        notable, lines, pattern, Explanation(found, regions, tuple(causes), tuple(lines))
    )


def swap_line(
    actual: torch.Tensor, expected: torch.Tensor, tolerance: Tolerance, names: Names
) -> list[str]:
    """For tensors whose shapes differ."""
    if sorted(actual.shape) != sorted(expected.shape) or actual.numel() == 0:
        return []
    # Dimensions of size 1 may move too.
    for order in orders([2] * expected.dim()):
        if actual.shape == tuple(expected.shape[dim] for dim in order) and allclose(
            actual, expected.permute(order), *tolerance
        ):
            return [
                f"What: {names[0]} is {names[1]} {Geography(expected.shape, None).order(order)}."
            ]
    return []
