"""check_kernel: a list of named checks, and one message for all that fail."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from ..._running.state import State, restoring, with_gradients
from ..._running.surroundings import Surroundings
from .._request import Keywords
from .calling import Caller, Raised
from .expectation import Complaint
from .layouts import check_layouts
from .memory import check_memory
from .trial import Trial, error_line, is_of_the_device
from .values import check_accuracy, check_determinism, check_gradients, check_range
from .wording import SKIPPABLE, add_lines, report

__tracebackhide__ = True

# Memory comes first, since a fault there is the cause of what the others then find.
_CHECKS: dict[str, Callable[[Trial], Iterator[Complaint]]] = {
    "memory": check_memory,
    "accuracy": check_accuracy,
    "gradients": check_gradients,
    "layouts": check_layouts,
    "range": check_range,
    "deterministic": check_determinism,
}


def _require(is_met: bool, name: str, expected: str, value: Any) -> None:
    if not is_met:
        raise TypeError(
            f"torchclose: expected `{name}` to be {expected}, but got {type(value).__name__}"
        )


def _among(name: str, given: Any, allowed: Sequence[Any]) -> list[Any]:
    items = [given] if isinstance(given, str | int) else given
    _require(isinstance(items, Iterable), name, "a tuple", given)
    items = list(items)
    for item in items:
        if type(item) not in (int, str) or item not in allowed:
            raise ValueError(
                f"torchclose: expected `{name}` to hold some of {list(allowed)}, "
                f"but got {item!r:.80}"
            )
    return items


def check_kernel(
    kernel: Callable[..., Any],
    reference: Callable[..., Any],
    args: torch.Tensor | Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    mutates: Iterable[int | str] = (),
    deterministic: bool = False,
    skip: Iterable[str] = (),
    baseline_factor: float = 2.0,
) -> None:
    """Asserts that a kernel computes what its reference does, whatever lies in memory and how.

    It checks the results and the gradients against the reference's in float64, and allows about
    the reference's own error in the arguments' dtypes. It then calls the kernel with poisoned
    memory, with other strides and on scaled inputs.

    Args:
        kernel: Any callable: a Triton wrapper, a custom operator, a compiled function, a module.
        reference: The same computation in plain PyTorch, which takes the same arguments.
        args: The positional arguments. The gradient of each tensor that requires grad is checked.
        kwargs: The keyword arguments.
        mutates: The positions or keywords of the arguments that the kernel may write to.
        deterministic: Whether repeated calls must give the same bits.
        skip: Any of "gradients", "memory", "layouts" and "range".
        baseline_factor: How many times the reference's own error the kernel's may be.

    Returns:
        None. The arguments and the random generators are as they were.

    Raises:
        AssertionError: Lists every check that failed, each with its diagnosis.
        TypeError: An argument has the wrong type, or a tensor lies in a set or an iterator.
        ValueError: `mutates`, `skip` or `baseline_factor` is invalid, or nothing can be compared.

    Example:
        >>> import torch
        >>> from torchclose.testing import check_kernel
        >>> x = torch.randn(8, 50, dtype=torch.bfloat16, requires_grad=True)
        >>> check_kernel(torch.nn.functional.silu, lambda x: x * x.sigmoid(), (x,))
    """
    args, kwargs = (
        (args,) if isinstance(args, torch.Tensor) else args,
        {} if kwargs is None else kwargs,
    )
    for name, function in (("kernel", kernel), ("reference", reference)):
        is_class = isinstance(function, type) and issubclass(function, torch.autograd.Function)
        _require(
            callable(function) and not is_class,
            name,
            "a function, such as `MyFunction.apply`",
            function,
        )
    _require(isinstance(args, tuple | list), "args", "a tuple of arguments", args)
    has_names = isinstance(kwargs, Mapping) and all(isinstance(key, str) for key in kwargs)
    _require(has_names, "kwargs", "a dict with strings as keys", kwargs)
    arguments: dict[int | str, Any] = {**dict(enumerate(args)), **kwargs}  # type: ignore[dict-item]
    writable, skipped = _among("mutates", mutates, list(arguments)), _among("skip", skip, SKIPPABLE)
    factor = Keywords(baseline=True, baseline_factor=baseline_factor).criteria.baseline_factor
    names = [x for x in _CHECKS if x not in skipped and (deterministic or x != "deterministic")]
    sections: dict[str, list[str]] = {}
    device_errors: list[Exception] = []

    def run_checks(state: State) -> None:
        state.save_tree(arguments, parameters=True)
        for function in kernel, reference:
            Surroundings(function).save(state, parameters=True)
        state.on_restore(torch.clear_autocast_cache)
        trial = Trial(Caller(state, arguments, writable), kernel, reference, skipped, factor or 0)
        lines = sections["accuracy"] = []
        try:
            trial.start()
            _require_something_to_compare(trial)
            sections.clear()
            for name in names:
                lines = sections[name] = []
                add_lines(lines, _CHECKS[name](trial))
        except Exception as caught:
            if not is_of_the_device(caught):
                raise
            device_errors.append(caught.error if isinstance(caught, Raised) else caught)
            lines.append(
                f"- {trial.circumstance}, the device failed with {error_line(device_errors[0])}\n"
                "  No later check was run, since the device may be unusable now."
            )

    def prepare(state: State) -> None:
        if numpy := sys.modules.get("numpy"):  # Triton's interpreter warns of what we provoke
            state.on_restore(partial(numpy.seterr, **numpy.geterr()))
            numpy.seterr(all="ignore")
        restoring(run_checks)

    error: Exception | None = None
    try:
        with_gradients(prepare)
    except Exception as caught:  # a failed device also fails to restore anything
        error = caught.error if isinstance(caught, Raised) else caught
    if error and not device_errors:
        raise error
    if any(sections.values()):
        raise AssertionError(report(sections)) from next(iter(device_errors), None)


def _require_something_to_compare(trial: Trial) -> None:
    if not trial.compared and trial.first.forms == trial.model.forms:
        raise ValueError(
            "torchclose: expected `reference` to return a tensor, or to change an argument that "
            "`mutates` names, but it does neither"
        )
