"""check_kernel: a list of named checks, and one message for all that fail."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from ..._core.judge import wrong
from ..._core.text import error_line
from ..._running.arguments import CallArguments
from ..._running.state import State, with_gradients
from .._request import Keywords
from . import layouts, memory, ranges, values
from .calling import KernelInputs, parameter_names
from .errors import DeviceFailed, is_of_the_device, show_crashes
from .terms import Fault, Raised, Variation
from .trial import Trial, start_trial
from .wording import report

__tracebackhide__ = True


class _KernelCheck(NamedTuple):
    """One check: the section of the message for its faults, and the variations that it runs."""

    section: str  # of the message
    run: Callable[[Trial], Iterator[Fault]]
    variations: tuple[str, ...] = ()


_POISONED = ("uninitialized", "bounds", "incoming_gradient", "saved_output")
_LAYOUTS = ("contiguous", "gaps", "padded", "transposed", "channels_last", "expanded")
_RANGE = ("large", "small", "zero", "shifted", "peaked", "masked", "negative")
# Memory comes first, since a fault there is the cause of what the others then find. Offsets come
# last, since a kernel that needs aligned memory may take the process or the device with it.
_CHECKS = (
    _KernelCheck("memory", memory.check_poisoned, _POISONED),
    _KernelCheck("memory", memory.check_old_contents, ("old_contents",)),
    _KernelCheck("memory", memory.check_aliasing, ("aliasing",)),
    _KernelCheck("accuracy", values.check_accuracy),
    _KernelCheck("gradients", values.check_gradients),
    _KernelCheck("gradients", values.check_frozen, ("frozen",)),
    _KernelCheck("accuracy", values.check_other_calls, ("repeat", "overlap")),
    _KernelCheck("layouts", layouts.check_layouts, _LAYOUTS),
    _KernelCheck("layouts", layouts.check_layouts_together),
    _KernelCheck("range", ranges.check_range, _RANGE),
    _KernelCheck("deterministic", values.check_determinism),
    _KernelCheck("layouts", layouts.check_offsets, ("offset",)),
)
_SKIPPABLE = (
    "gradients",
    "memory",
    "layouts",
    "range",
    *(x for c in _CHECKS for x in c.variations),
)


def _require(is_met: bool, name: str, expected: str, value: Any) -> None:
    if not is_met:
        raise TypeError(
            f"torchclose: expected `{name}` to be {expected}, but got {type(value).__name__}"
        )


def _among(name: str, given: Any, allowed: Sequence[Any]) -> list[Any]:
    """Returns the items of the argument `name` as a list, or raises if one is not allowed."""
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

    Whatever the reference returns, writes to or differentiates is compared. Each element may be
    off by a few times its noise, which is measured by running the reference with random roundings.
    The kernel is then called with poisoned memory, with other strides and on other values.

    Args:
        kernel: Any callable: a Triton wrapper, a custom operator, a compiled function, a module.
        reference: The same computation in plain PyTorch, which takes the same arguments.
        args: The positional arguments. The gradient of each tensor that requires grad is checked.
        kwargs: The keyword arguments.
        mutates: The positions or names of the arguments that the kernel may write to.
        deterministic: Whether repeated calls must give the same bits.
        skip: Any of "gradients", "memory", "layouts" and "range", or the name of one variation,
            as a failure prints it.
        baseline_factor: Scales the limits. At 2, an element may be off by 6 times its noise.

    Returns:
        None. The arguments, all that a call touched and the random generators are as they were.

    Raises:
        AssertionError: Lists every check that failed, each with its diagnosis.
        TypeError: An argument has the wrong type, or a tensor lies in a set or an iterator.
        ValueError: `mutates`, `skip` or `baseline_factor` is invalid, nothing can be compared,
            or tensors overlap in a way that copies cannot.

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
    names = parameter_names(kernel)[: len(args)]
    names += parameter_names(reference)[len(names) : len(args)]
    positions = {name: at for at, name in enumerate(names) if name not in kwargs}
    named = _among("mutates", mutates, [*arguments, *positions])
    writable = [positions.get(x, x) for x in named]
    skipped = frozenset(_among("skip", skip, _SKIPPABLE) + ["deterministic"] * (not deterministic))
    factor = Keywords(baseline=True, baseline_factor=baseline_factor).criteria.baseline_factor or 0
    sections: dict[str, list[Fault]] = {check.section: [] for check in _CHECKS}

    def run(state: State) -> None:
        show_crashes(state)
        if numpy := sys.modules.get("numpy"):  # Triton's interpreter warns of what we provoke
            state.on_restore(partial(numpy.seterr, **numpy.geterr()))
            numpy.seterr(all="ignore")
        inputs = KernelInputs(CallArguments(arguments), names)
        begin = partial(start_trial, state, (kernel, reference), inputs, writable, skipped, factor)
        _run_checks(begin, sections)

    error: Exception | None = None
    try:
        with_gradients(run)
    except Exception as caught:  # a failed device also fails to restore anything
        error = caught.error if isinstance(caught, Raised) else caught
    causes = [x.error for faults in sections.values() for x in faults if x.error]
    if error and not any(map(is_of_the_device, causes)):
        raise error
    if any(sections.values()):
        raise AssertionError(report(sections, factor)) from next(iter(causes), None)


def _run_checks(begin: Callable[[], Trial], sections: dict[str, list[Fault]]) -> None:
    """Starts the trial, runs each check that is not skipped, and adds its faults to `sections`.

    An error of the device becomes a fault and ends the run. Any other error is raised, and the
    faults so far stay in `sections`.
    """
    faults = sections["accuracy"]
    try:
        trial = begin()
        _require_something_to_compare(trial)
        for section, check, variations in _CHECKS:
            faults = sections[section]
            if section in trial.skipped or (variations and trial.skipped.issuperset(variations)):
                continue
            for found in check(trial):
                if found.variation.name not in trial.skipped:
                    faults.append(found)
    except Exception as caught:
        if not is_of_the_device(caught):
            raise
        failed = caught if isinstance(caught, DeviceFailed) else DeviceFailed(caught, Variation())
        for section_faults in sections.values():  # a diagnosis would need the device
            section_faults[:] = [x._replace(details=None) for x in section_faults]
        verdict = wrong(f"the device failed with {error_line(failed.error)}")
        summary = "no later check was run, since the device may be unusable now"
        faults.append(Fault(verdict, failed.variation, summary=summary, error=failed.error))


def _require_something_to_compare(trial: Trial) -> None:
    if not (trial.compared or trial.found["accuracy"]) and trial.first.forms == trial.model.forms:
        raise ValueError(
            "torchclose: expected `reference` to return a tensor or to write to one, but it does "
            "neither"
        )
