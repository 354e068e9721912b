"""The types that the checks of a kernel pass to each other."""

import enum
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch

from ..._core.judge import Verdict, wrong
from ..._core.trees import Path
from .guards import ZEROS


class SlotKind(enum.Enum):
    ARGUMENT = enum.auto()
    HELD = enum.auto()  # a parameter, a buffer, or a tensor of a closure
    OUTPUT = enum.auto()
    INCOMING = enum.auto()  # the gradient that the backward gets for a result


@dataclass(frozen=True)
class TensorSlot:
    """A tensor that goes into a call or comes out of it. `str()` gives its name in messages."""

    kind: SlotKind
    path: Path
    name: str = field(compare=False)
    is_gradient: bool = False

    def gradient(self) -> "TensorSlot":
        return replace(self, name=f"the gradient of {self}", is_gradient=True)

    def incoming(self) -> "TensorSlot":
        return TensorSlot(SlotKind.INCOMING, (self,), f"the incoming gradient of {self}")

    def as_result(self) -> str:
        is_left = self.kind is not SlotKind.OUTPUT and not self.is_gradient
        return f"{self}, after the call," if is_left else self.name

    def __str__(self) -> str:
        return self.name


Tensors = dict[TensorSlot, torch.Tensor]


class OtherCall(enum.Enum):
    """When the function is also called on other values, with no rewinding in between."""

    NEVER = enum.auto()
    BEFORE = enum.auto()
    BETWEEN = enum.auto()  # after the forward, before its results are read


class Variation(NamedTuple):
    """How a call differs from the one on the given arguments."""

    name: str = ""  # for `skip`
    circumstance: str = ""  # such as "when argument 'x' is transposed"
    values: Mapping[TensorSlot, torch.Tensor] = {}
    places: Mapping[TensorSlot, tuple[Sequence[int], int]] = {}  # strides and an offset
    around: Mapping[TensorSlot, int] = {}  # the fill of an input's guards and gaps
    fresh: int = ZEROS  # the fill of what the kernel allocates
    frozen: TensorSlot | None = None
    other_call: OtherCall = OtherCall.NEVER


@dataclass
class KernelRun:
    """What one call of the kernel or of the reference gave and did."""

    results: Tensors = field(default_factory=dict)
    forms: dict[TensorSlot, str] = field(default_factory=dict)  # of every result, tensor or not
    is_several: bool = False
    differentiable: list[TensorSlot] = field(default_factory=list)
    changed: list[TensorSlot] = field(default_factory=list)  # inputs, and outputs in the backward
    replaced: list[TensorSlot] = field(default_factory=list)  # of those, by another object
    written: list[TensorSlot] = field(default_factory=list)  # arguments, perhaps with no change
    # For each output: the arguments and the earlier outputs that it shares memory with.
    aliases: dict[TensorSlot, list[TensorSlot]] = field(default_factory=dict)
    overruns: dict[str, str] = field(default_factory=dict)


class Stage(enum.Enum):
    FORWARD = enum.auto()
    BACKWARD = enum.auto()
    OTHER_CALL = enum.auto()


class Raised(Exception):
    """An error of the user's code, as opposed to one of ours or of the device."""

    def __init__(self, error: Exception, stage: Stage) -> None:
        self.error, self.stage = error, stage


class Fault(NamedTuple):
    """One thing that a check holds against the kernel."""

    verdict: Verdict  # whose reason is a whole statement, such as "output 0 is wrong"
    variation: Variation = Variation()
    slot: TensorSlot | None = None  # the result that shows it
    summary: str = ""  # how large it is
    details: Callable[[], list[str]] | None = None  # a diagnosis takes time, and few are shown
    factor: float | None = None  # a `baseline_factor` that would accept it, if that is sensible
    error: Exception | None = None
    is_quiet: bool = False  # it follows from another fault, and counts only for its factor


def fault(statement: str, name: str = "", slot: TensorSlot | None = None) -> Fault:
    """Returns a fault on the user's own arguments. `name` is the variation that `skip` takes."""
    return Fault(wrong(statement), Variation(name), slot)
