from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..._running.state import State, restoring, with_gradients
from . import messages
from .bisection import check_by_bisection
from .differences import Differences, random_shares
from .function import Function
from .inputs import Input, Inputs
from .reference import Reference, choose_reference
from .rows import Rows
from .subject import Analytic, InputCheck, UserChoices
from .verdict import check_every_element

__tracebackhide__ = True

_MOST_ENTRIES = 1 << 22  # of the Jacobians that are held
# Bisection takes more calls than stepping this many elements does.
_FEW_ELEMENTS = 16


def _rows(function: Function, reference: Reference, checked: list[Input], fast_mode: bool) -> Rows:
    elements = sum(entry.shape.numel() for entry in checked)
    # A widened run has precision to spare, and takes several backward passes for each row.
    limit = 1 if fast_mode else 64 if reference.widening else max(1024, elements)
    limit = max(1, min(limit, _MOST_ENTRIES // elements))
    responses = torch.zeros_like(function.centre)
    for entry in checked if len(responses) > limit else ():
        shares = random_shares(entry.shape.numel(), 3, function.device)
        slopes = Differences(function, reference, entry, None).first(slice(None), shares)
        responses += slopes.value.abs()
    return Rows(function, responses, limit)


def _unused_copies(function: Function, rows: Rows, checked: list[Input]) -> list[Input]:
    """Steps in a copy of an input reach `fn` through its argument alone."""
    unused = []
    for entry in (entry for entry in checked if entry.tensor is not entry.given):
        original = entry.given if entry.given.requires_grad else entry.tensor
        (gradient,) = function.gradients(None, rows.weights(0), [original])
        if entry.given.requires_grad and gradient is not None:
            raise messages.refusal(entry, messages.COPIED)
        if not entry.given.requires_grad and gradient is None:
            unused.append(entry)
    return unused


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
        fn: Any differentiable function or module.
        inputs: Its arguments. Each tensor among them that requires grad is checked, in whatever
            container it lies, or every floating-point one if none does.
        numeric_eps: Fixes the step to each side, which is otherwise chosen for each element.
        rtol: The relative error allowed. The default depends on the input's dtype.
        atol: The absolute error allowed. The default follows the gradient's size and its rounding.
        fast_mode: Calls `fn` a number of times that grows with the logarithm of an input's size,
            and not twice for each element.

    Returns:
        None. The inputs, the buffers of modules and the random generators are as they were.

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

    def prepare(state: State) -> None:
        found = Inputs(arguments)
        found.require_grad(state)
        restoring(lambda start: _check(Function(start, fn, found), settings, fast_mode))

    with_gradients(prepare)


def _check(function: Function, settings: UserChoices, fast_mode: bool) -> None:
    checked = [entry for entry in function.inputs.checked if entry.shape.numel()]
    if not checked or not function.centre.numel():
        return
    if function.centre.isnan().any() or function.centre.isinf().all():
        output = function.name_output(int((~function.centre.isfinite()).nonzero()[0]))
        raise messages.refusal(
            checked[0], f"{output} is not finite. Are the inputs inside the domain of `fn`?"
        )
    reference = choose_reference(function)
    rows = _rows(function, reference, checked, fast_mode)
    unused = _unused_copies(function, rows, checked)
    refusals = [messages.refusal(entry, messages.COPIED) for entry in unused]
    analytic = Analytic(function, reference, rows)
    for entry in checked:
        bisects = fast_mode and entry.shape.numel() > _FEW_ELEMENTS
        differences = Differences(function, reference, entry, settings.numeric_eps)
        subject = InputCheck(entry, settings, analytic, differences)
        try:
            (check_by_bisection if bisects else check_every_element)(subject)
        except messages.CannotTell as refusal:
            # A later input may be wrong for certain, which says more.
            refusals.append(refusal)
    if refusals:
        raise refusals[0]
