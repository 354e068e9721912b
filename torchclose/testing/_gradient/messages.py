"""What a check says when it does not pass."""

import torch

from ..._core.indexing import unravel
from ..._core.memory import share_memory
from ..._core.tolerance import Tolerance
from ..._core.trees import path_name
from ..._torch.graph import feeds
from .._check import EVERY_ELEMENT, Check
from .._message import text_of_mismatch
from .inputs import Input
from .subject import InputCheck

__tracebackhide__ = True

EDGE = (
    "`fn` is not finite a step to one side, so this is the edge of its domain or its range. "
    "Move the input away from it."
)
OVERFLOW = "an output or a slope is infinite, or too large for this dtype."
KINK = (
    "`fn` is not smooth there. Its slope depends on the side and on the step, as at a kink, "
    "a tie or a jump. Move the input away from it."
)
NOISE = (
    "the outputs are rounded so coarsely, or vary so much from call to call, that a wrong "
    "gradient could hide in the differences."
)
FLAT = (
    "autograd gives zero and no step moves the outputs, but they are rounded so coarsely that a "
    "small gradient would not move them either. If `fn` does not use it, let it not require grad."
)
ROUNDING = (
    "rounding in this dtype moves the gradient so far that a wrong one could not be told from it. "
    "Check it in more precision, or give `atol`."
)
CROWDED = (
    "rounding, kinks or small errors in all the elements add up to enough to hide a wrong one. "
    "Use a smaller input, or give `atol`."
)
COPIED = (
    "it is an inference tensor, shares its memory, or was computed from another input. So the "
    "check steps a copy, but `fn` does not take it from its arguments alone. Give `fn` a detached "
    "clone of it, and let `fn` use that."
)


class CannotTell(RuntimeError):
    """No verdict. It is no AssertionError, so that a test that expects one does not take it."""


def refusal(entry: Input, cause: str, place: str = "") -> CannotTell:
    return CannotTell(
        f"torchclose: cannot tell whether the gradient of {entry.name} is right{place}: {cause}"
    )


def cannot_tell(subject: InputCheck, cause: str, element: int | None = None) -> CannotTell:
    shape = subject.entry.shape
    place = f" at index {unravel(element, shape)}" if shape and element is not None else ""
    return refusal(subject.entry, "\n".join([cause, *_circumstances(subject)]), place)


def _circumstances(subject: InputCheck) -> list[str]:
    function, reference, lines = subject.function, subject.reference, []
    if subject.settings.numeric_eps is not None:
        lines.append(
            f"The step is numeric_eps={subject.settings.numeric_eps:g}. Without it, the check "
            "chooses steps that suit kinks, edges and noise."
        )
    if reference.obstacle:
        lines.append(
            f"The differences are in {reference.precision.name}, because `fn` could not be run "
            f"in float64 ({reference.obstacle})."
        )
    if reference.rounding != function.precision:
        lines.append(
            f"`fn` may round more coarsely than {function.precision.name}, through TF32, "
            "`set_float32_matmul_precision` or a cast."
        )
    return lines


def _suspects(subject: InputCheck) -> list[str]:
    entry, lines = subject.entry, []
    if not subject.function.has_graph:
        lines.append("No output requires grad: is `fn` under no_grad or inference mode?")
    for other in subject.function.inputs.tensors.values():
        if other is not entry and share_memory(entry.memory, other.memory):
            lines.append(f"It lies in the same memory as {other.name}, so a step may move both.")
    if feeds(entry.tensor, subject.function.shared_nodes):
        lines.append(
            "`fn` uses a tensor that was computed from this input beforehand. Unless that is a "
            "view, autograd follows it and a step does not: compute it inside `fn`."
        )
    if entry.tensor.layout != torch.strided:
        lines.append("Indices count the stored values.")
    return lines


def wrong(
    subject: InputCheck,
    elements: slice,
    numeric: torch.Tensor,
    where: torch.Tensor,
    allowed: torch.Tensor,
    against: str,
) -> AssertionError:
    """For the first row with an entry `where` it is wrong."""
    entry, row = subject.entry, int(where.any(1).nonzero()[0])
    source, weight = subject.rows.describe(row)
    given, expected = subject.given[row, elements] / weight, numeric[row] / weight
    if elements == slice(None):
        atols = allowed[row] / abs(weight) - subject.rtol * expected.abs()
        atol = max(0.0, float(atols[where[row]].min()))
        # Leaves out the entries that a kink or rounding excuses.
        mask = where[row] | torch.isclose(given, expected, subject.rtol, atol)
        tolerance = Tolerance(
            subject.rtol, atol, mask=None if mask.all() else mask.view(entry.shape)
        )
        detail = _compared(given.view(entry.shape), expected.view(entry.shape), tolerance, against)
    else:
        index = unravel(elements.start, entry.shape)
        detail = (
            f"at index {index}, autograd gives {given.item():g} and {against} {expected.item():g}."
        )
    item = f" in item {path_name(entry.path[1:])}" if entry.path[1:] else ""
    incoming = weight * subject.rows.gain(row)
    per = f", per unit of an incoming gradient of {incoming:.2g}" if weight != 1 else ""
    lines = [
        f"This is the gradient of {source}{per}.",
        *_suspects(subject),
        *_circumstances(subject),
    ]
    return AssertionError(
        "\n".join([f"The gradient of input {entry.path[0]} is wrong{item}: {detail}", *lines])
    )


def _compared(
    given: torch.Tensor, expected: torch.Tensor, tolerance: Tolerance, against: str
) -> str:
    names = ("autograd", against)
    subject = " and ".join(names)
    check = Check(given, expected, tolerance, EVERY_ELEMENT, given.dtype, None, subject, names)
    return text_of_mismatch(check)
