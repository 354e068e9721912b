from collections.abc import Callable, Sequence
from typing import Any

import torch

from . import messages
from .analytic import Analytic
from .bisection import check_by_bisection
from .differences import Differences
from .every_element import check_every_element
from .function import Function
from .inputs import Input, Inputs
from .reference import Reference, choose_reference
from .rows import Rows, random_shares
from .subject import Settings, Subject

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
        shares = random_shares(entry.shape.numel(), 3, entry.tensor.device)
        slopes = Differences(function, reference, entry, None).first(slice(None), shares)
        responses += slopes.value.abs()
    return Rows(function, responses, limit)


def _require_use_of_copies(function: Function, rows: Rows, checked: list[Input]) -> None:
    """Steps in a copy of an input reach `fn` through its argument alone."""
    for entry in (entry for entry in checked if entry.tensor is not entry.given):
        of = [entry.tensor, *[entry.given] * entry.given.requires_grad]
        through_copy, *direct = function.gradients(None, rows.weights(0), of)
        if through_copy is None or any(gradient is not None for gradient in direct):
            raise messages.refusal(
                entry,
                "it is an inference tensor or its memory is shared, so the check steps a copy, "
                "but `fn` does not take it from its arguments alone. Use a clone of it.",
            )


def check_numeric_gradient(
    fn: Callable[..., Any],
    inputs: torch.Tensor | Sequence[Any],
    numeric_eps: float | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    fast_mode: bool = False,
) -> None:
    """Asserts that autograd's gradients of `fn(*inputs)` agree with central differences.

    It checks the inputs that require grad, or every floating-point input if none does, inside lists
    and dicts too. The differences are taken in float64 where `fn` allows. Where it cannot tell a
    right gradient from a wrong one, it raises a RuntimeError that says why.

    `numeric_eps` fixes the step to each side. `fast_mode` calls `fn` a number of times that grows
    with the logarithm of an input's size, and not twice for each element.
    """
    if numeric_eps is not None and not 0 < numeric_eps < torch.inf:
        raise ValueError(f"torchclose: expected `numeric_eps` to be above 0, but got {numeric_eps}")
    for name, value in (("rtol", rtol), ("atol", atol)):
        if value is not None and not value >= 0:
            raise ValueError(f"torchclose: expected `{name}` to be 0 or more, but got {value}")
    with torch.inference_mode(False), torch.enable_grad():
        found = Inputs(inputs)
        with found.requiring_grad():
            _check(Function(fn, found), Settings(numeric_eps, rtol, atol), fast_mode)


def _check(function: Function, settings: Settings, fast_mode: bool) -> None:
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
    analytic = Analytic(function, reference, rows)
    refusals = []
    for entry in checked:
        bisects = fast_mode and entry.shape.numel() > _FEW_ELEMENTS
        try:
            subject = Subject(entry, settings, function, reference, rows, analytic)
            (check_by_bisection if bisects else check_every_element)(subject)
        except messages.CannotTell as refusal:
            # A later input may be wrong for certain, which says more.
            refusals.append(refusal)
    if refusals:
        raise refusals[0]
    _require_use_of_copies(function, rows, checked)
