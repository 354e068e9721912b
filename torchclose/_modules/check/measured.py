"""What a replay is held to, what it measures of each call, and what is concluded about one."""

import math
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch

from ..._core.comparison import Comparison
from ..._core.dtypes import both_integer
from ..._core.judge import Verdict
from ..._core.judge.layers import (
    Error,
    Grade,
    allowance_of_layer,
    coarsest,
    grade,
    largest,
    least_limit,
    one_rounding,
)
from ..pairing.plan import Plan
from ..reference.live import Noise
from ..tensors import Comparands
from ..trace.leaves import Path, path_text
from ..trace.run import Key
from .matches import MappingChoice, OutputMapping, TensorMatch
from .positions import Positions


@dataclass(frozen=True)
class CheckContext:
    """What a replay is judged by: the pairing, the limit, the reference's noise and the mask."""

    plan: Plan
    limit: float  # in roundings
    noise: Callable[[torch.dtype], Noise]
    positions: Positions = field(default_factory=Positions)
    is_tight: bool = False  # whether a 16-bit result is held to its noise
    mappings: Mapping[Hashable, OutputMapping] = field(default_factory=dict)  # by the kind of call

    def gap(self, key: Key, match: TensorMatch, precision: torch.dtype) -> "Gap":
        """Measures one matched tensor of the call `key`, whose arithmetic has that precision."""
        subject = " + ".join(f"output{path_text(x.path)}" for x in match.mine if x.path)
        path, actual, _ = match.leaf
        if not match.fits:
            shapes = f"{tuple(actual.shape)}, but {tuple(match.expected.shape)}"
            return Gap(subject=subject, remark=f"What: the shape is {shapes} in the reference.")
        is_exact = both_integer(actual, match.expected)
        dtype = actual.dtype if is_exact else coarsest(precision, match.dtype)
        gap = gap_of(match.operands(self.positions.at(key, path)), dtype, precision, self.limit)
        return gap._replace(subject=subject, path=match.theirs[0].path)

    def allowance(self, key: Key, path: Path | None, dtype: torch.dtype) -> Error:
        """Gives the unit of error that the reference's noise in `dtype` allows the call `key`.

        It takes the noise of the output at `path`, or that of all outputs if none has that path.
        """
        table, found = self.noise(dtype), []
        for record in self.plan.links[key].all_records:
            paths = [x.path for x in record.outputs]
            found += [
                table.get((record.key, x), Error()) for x in paths if x == path or path not in paths
            ]
        return allowance_of_layer(largest(found))


class Gap(NamedTuple):
    """How far one tensor of the port is from the reference's. The default is an infinite error."""

    error: Error = Error(math.inf)
    dtype: torch.dtype = torch.int64  # whose roundings count; an integer one for integers
    precision: torch.dtype = torch.int64  # of the arithmetic, whose noise counts
    subject: str = ""  # empty for a call's only output
    path: Path | None = None  # of the reference's output
    comparison: Comparison | None = None  # None if the shapes differ
    remark: str = ""
    pair: Comparands | None = None  # kept for a diagnosis, of some that seem wrong
    # A cache or a Python number beside other outputs, which gathers the errors from further in.
    is_extra: bool = False

    @property
    def roundings(self) -> float:
        return self.error.roundings(one_rounding(self.dtype))

    def seems_wrong(self, context: CheckContext) -> bool:
        """Tells whether the error is large enough to be wrong, unless noise explains it."""
        return self.roundings > least_limit(self.dtype, context.limit, context.is_tight)


def gap_of(pair: Comparands, dtype: torch.dtype, precision: torch.dtype, limit: float) -> Gap:
    """Measures a pair.

    Its comparison has the tolerance that `limit` roundings of `dtype` stand for.
    """
    error = pair.error()
    found = pair.comparison(pair.tolerance(error, limit * one_rounding(dtype).whole))
    return Gap(error, dtype, precision, comparison=found, pair=pair)


class Origin(NamedTuple):
    """The error of the worst input of a call that seems wrong, and where that error arose."""

    roundings: float
    caller: Key | None = None  # whose own code made it wrong; None if it is right
    receiver: Key | None = None  # the call to which that one handed it
    maker: Key | None = None  # a call with no counterpart that made it out of right tensors


class MatchedPaths(NamedTuple):
    """A `TensorMatch` of outputs, with paths in place of its tensors."""

    mine: tuple[Path, ...]
    theirs: tuple[Path, ...]
    is_carried: bool
    is_reordered: bool

    @staticmethod
    def of(match: TensorMatch) -> "MatchedPaths":
        mine, theirs = (tuple(x.path for x in side) for side in (match.mine, match.theirs))
        return MatchedPaths(mine, theirs, match.is_carried, match.is_reordered)


@dataclass(frozen=True)
class MeasuredCall:
    """What a replay measured of one call of the port. It was compared if it has matches or gaps."""

    key: Key
    caller: Key | None
    gaps: tuple[Gap, ...] = ()
    origin: Origin | None = None
    matches: tuple[MatchedPaths, ...] = ()
    choice: MappingChoice | None = None
    left_out: tuple[tuple[str, str], ...] = ()  # why, and what

    @property
    def is_compared(self) -> bool:
        return bool(self.gaps or self.matches)


@dataclass(frozen=True)
class CallFinding:
    """The verdict on one call, with the tensor that decided it and any lines for the report."""

    key: Key
    grade: Grade
    gap: Gap = field(default_factory=Gap)
    origin: Origin | None = None
    lines: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        return self.key[0]

    @property
    def is_wrong(self) -> bool:
        return not self.grade.verdict

    @property
    def arose_in(self) -> Key | None:
        """The caller whose own code made this call's input wrong, or None."""
        return self.origin.caller if self.origin else None

    def in_float32(self) -> "CallFinding":
        return replace(self, lines=("This shows with the port run in float32.", *self.lines))


def failure(key: Key, verdict: Verdict) -> CallFinding:
    """Makes a finding with an infinite error, for a fault that no number of roundings describes."""
    return CallFinding(key, Grade(verdict, math.inf, Error()))


def judged(
    key: Key, gap: Gap, context: CheckContext, allowances: Iterable[Callable[[], Error]]
) -> CallFinding:
    """Turns a gap into a finding. `allowances` measure wider units, as `grade` describes."""
    can_have_noise = gap.error.whole < math.inf and gap.precision.is_floating_point
    found = grade(
        gap.error, gap.dtype, context.limit, allowances if can_have_noise else (), context.is_tight
    )
    if gap.pair and found.unit != one_rounding(gap.dtype):
        tolerance = gap.pair.tolerance(gap.error, context.limit * found.unit.whole)
        gap = gap._replace(comparison=gap.pair.comparison(tolerance))
    return CallFinding(key, found, gap)
