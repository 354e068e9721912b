"""What a check says when it does not pass."""

import torch

from ..._core import judge
from ..._core.indexing import unravel
from ..._core.memory import share_memory
from ..._core.tolerance import Tolerance
from ..._core.trees import path_name
from ..._running.arguments import leaf_name
from .._check import EVERY_ELEMENT, Check
from .._message import text_of_mismatch
from .analytic import InputCheck
from .inputs import Input

__tracebackhide__ = True


def failure(entry: Input, reason: str) -> AssertionError:
    """Returns the error for a wrong gradient, which names the input."""
    path = entry.path or ()
    name = f"input {path[0]}" if path else entry.name
    item = f" in item {path_name(path[1:])}" if path[1:] else ""
    return AssertionError(f"The gradient of {name} is wrong{item}: {reason}")


def cannot_tell(check: InputCheck, cause: str, element: int | None = None) -> judge.Verdict:
    """Returns a verdict of doubt, with its cause and the element at which that shows."""
    shape = check.entry.shape
    place = f"at index {unravel(element, shape)}, " if shape and element is not None else ""
    return judge.cannot_tell("\n".join([place + cause, *_circumstances(check)]))


def wrong(check: InputCheck, *lines: str) -> judge.Verdict:
    """Returns the verdict on a wrong gradient, with these lines and what may explain it."""
    return judge.wrong("\n".join([*lines, *_likely_causes(check), *_circumstances(check)]))


def _circumstances(check: InputCheck) -> list[str]:
    """Returns lines on how the check was made, where the user may not expect that."""
    function, reference, lines = check.function, check.reference, []
    if check.entry.path is None:
        lines.append(
            "It is checked because `fn` uses it and it requires grad. To leave it out, let it not "
            "require grad."
        )
    if check.settings.numeric_eps is not None:
        lines.append(
            f"The step is numeric_eps={check.settings.numeric_eps:g}. Without it, the check "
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


def _likely_causes(check: InputCheck) -> list[str]:
    entry, function, lines = check.entry, check.function, []
    if not function.has_graph:
        outputs = "returned tensor" if function.written else "output"
        lines.append(f"No {outputs} requires grad: is `fn` under no_grad or inference mode?")
    if function.written:
        lines.append(f"The outputs include {function.written[0]}.")
    others = {leaf_name("input", path): x for path, x in function.arguments.tensors.items()}
    for name, other in (others | {x.name: x.tensor for x in function.checked}).items():
        if other is not entry.tensor and share_memory(entry.memory, other):
            lines.append(f"It lies in the same memory as {name}, so a step may move both.")
    if entry.tensor.layout != torch.strided:
        lines.append("Indices count the stored values.")
    return lines


def of_entries(
    check: InputCheck,
    elements: slice,
    numeric: torch.Tensor,
    where: torch.Tensor,
    allowed: torch.Tensor,
    against: str,
) -> str:
    """Describes the first row of the Jacobian in which `where` marks an entry as wrong."""
    entry, row = check.entry, int(where.any(1).nonzero()[0])
    source, weight = check.rows.describe(row)
    given, expected = check.given[row, elements] / weight, numeric[row] / weight
    if elements == slice(None):
        atols = allowed[row] / abs(weight) - check.rtol * expected.abs()
        atol = max(0.0, float(atols[where[row]].min()))
        # Leaves out the entries that a kink or rounding excuses.
        mask = where[row] | torch.isclose(given, expected, check.rtol, atol)
        tolerance = Tolerance(check.rtol, atol, mask=None if mask.all() else mask.view(entry.shape))
        detail = _compared(given.view(entry.shape), expected.view(entry.shape), tolerance, against)
    else:
        index = unravel(elements.start, entry.shape)
        detail = (
            f"at index {index}, autograd gives {given.item():g} and {against} {expected.item():g}."
        )
    incoming = weight * check.rows.gain(row)
    per = f", per unit of an incoming gradient of {incoming:.2g}" if weight != 1 else ""
    return f"{detail}\nThis is the gradient of {source}{per}."


def _compared(
    given: torch.Tensor, expected: torch.Tensor, tolerance: Tolerance, against: str
) -> str:
    names = ("autograd", against)
    subject = " and ".join(names)
    check = Check(given, expected, tolerance, EVERY_ELEMENT, given.dtype, None, subject, names)
    return text_of_mismatch(check)
