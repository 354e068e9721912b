import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any

import torch

from ..._core.judge import Outcome, cannot_tell
from ..._core.judge import gradient as limits
from ..._running.state import with_gradients
from . import messages, refusals
from .analytic import Analytic, InputCheck, UserChoices
from .bisection import check_by_bisection
from .differences import Differences
from .function import Function
from .reference import Reference, choose_reference
from .rows import Rows
from .verdict import check_every_element

__tracebackhide__ = True


def check_numeric_gradient(
    fn: Callable[..., Any],
    inputs: torch.Tensor | Sequence[Any],
    numeric_eps: float | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    fast_mode: bool = False,
) -> None:
    """Asserts that autograd's gradients of `fn(*inputs)` agree with central differences.

    The differences are taken in float64 where `fn` allows. With a reference to compare with,
    `check_kernel` is quicker and checks more.

    Args:
        fn: Any differentiable function or module. The parameters that it uses are checked too,
            as is any other tensor that gets a gradient from it.
        inputs: Its arguments. Each tensor among them that requires grad is checked, in whatever
            container it lies, or every floating-point one if none does.
        numeric_eps: Fixes the step to each side, which is otherwise chosen for each element.
        rtol: The relative error allowed. The default is 1e-3 if `fn` runs in float64.
        atol: The absolute error allowed in each entry of the Jacobian. The default follows the
            gradient's size and its rounding.
        fast_mode: Calls `fn` a number of times that grows with the logarithm of an input's size,
            and not twice for each element.

    Returns:
        None. The inputs, all that `fn` has changed and the random generators are as they were.

    Raises:
        AssertionError: A gradient is wrong. The message names the input and the elements.
        RuntimeError: A right gradient cannot be told from a wrong one. The message says why.
        TypeError: An input or an output cannot be checked, or lies in a set or an iterator.
        ValueError: There is no floating-point input or output, or an option is out of range.

    Example:
        >>> import torch
        >>> from torchclose.testing import check_numeric_gradient
        >>> check_numeric_gradient(torch.sin, [torch.linspace(1, 2, 4, dtype=torch.bfloat16)])
    """
    if numeric_eps is not None and not 0 < numeric_eps < torch.inf:
        raise ValueError(f"torchclose: expected `numeric_eps` to be above 0, but got {numeric_eps}")
    for name, value in (("rtol", rtol), ("atol", atol)):
        if value is not None and not value >= 0:
            raise ValueError(f"torchclose: expected `{name}` to be 0 or more, but got {value}")
    arguments = [inputs] if isinstance(inputs, torch.Tensor) else list(inputs)
    settings = UserChoices(numeric_eps, rtol, atol)
    with_gradients(lambda state: _check(Function(state, fn, arguments), settings, fast_mode))


def _most_rows(reference: Reference, settings: UserChoices, elements: int) -> int:
    """Returns how many rows of the Jacobian to check, for inputs with this many elements.

    With `atol`, no rounding is measured, and the rule should meet each output alone.
    """
    is_costly = reference.widening and settings.atol is None
    wanted = limits.MOST_WIDENED_ROWS if is_costly else max(limits.MOST_ROWS, elements)
    return max(1, min(wanted, limits.MOST_ENTRIES // elements))


def _rows(function: Function, differences: Iterable[Differences], limit: int) -> Rows:
    """Chooses the rows. Beyond `limit` outputs, a step in each input shows which are alike."""
    responses = torch.zeros_like(function.centre)
    for of_input in differences if len(responses) > limit else ():
        responses += of_input.of_all_elements.value.abs()
    return Rows(function, responses, limit)


def _check_second_call(analytic: Analytic, settings: UserChoices) -> None:
    """Raises if a gradient changes in a second call. A rewind would hide a stale accumulator."""
    function, (weights,) = analytic.function, analytic.rows.weights(0)
    calls = []
    with suppress(Exception):  # a cache that has grown may not suit the same inputs again
        calls = function.gradients_of_two_calls(weights)
    own = limits.TOLERANCES.get(function.rounding.dtype, limits.TOLERANCES[torch.bfloat16])
    rtol, atol = max(own.rtol, settings.rtol or 0), max(own.atol, settings.atol or 0)
    for entry, first, second in zip(function.checked, *calls, strict=True) if calls else ():
        if (second - first).norm() > rtol * first.norm() + atol * math.sqrt(first.numel()):
            raise messages.failure(
                entry,
                "it changes in a second call on the same values, although the outputs do not. "
                "Does the backward add to a buffer that is never cleared?",
            )


def _check(function: Function, settings: UserChoices, fast_mode: bool) -> None:
    """Judges each input in turn, and raises for the first wrong one, or else the first doubt."""
    checked = [entry for entry in function.checked if entry.shape.numel()]
    if not checked or not function.centre.numel():
        return
    # The least size is NaN if any is, and infinite if all are.
    if not float(function.centre.abs().min()) < math.inf:
        output = function.name_output(int((~function.centre.isfinite()).nonzero()[0]))
        raise refusals.refusal(
            checked[0].name, f"{output} is not finite. Are the inputs inside the domain of `fn`?"
        )
    reference = choose_reference(function)
    differences = {x: Differences(function, reference, x, settings.numeric_eps) for x in checked}
    elements = sum(entry.shape.numel() for entry in checked)
    limit = 1 if fast_mode else _most_rows(reference, settings, elements)
    analytic = Analytic(function, reference, _rows(function, differences.values(), limit))
    doubts = [(entry, cannot_tell(refusals.COPIED)) for entry in function.unused_stand_ins]
    for entry in checked:
        most = math.inf if entry.path else limits.MOST_FOUND_ELEMENTS
        bisects = entry.shape.numel() > (limits.FEW_ELEMENTS if fast_mode else most)
        check = InputCheck(entry, settings, analytic, differences.pop(entry))
        verdict = (check_by_bisection if bisects else check_every_element)(check)
        if verdict.outcome is Outcome.WRONG:
            raise messages.failure(entry, verdict.reason)
        if not verdict:  # a later input may be wrong for certain, which says more
            doubts.append((entry, verdict))
    if function.keeps_state:
        _check_second_call(analytic, settings)
    for entry, verdict in doubts:
        raise refusals.refusal(entry.name, verdict.reason)
