"""The commonest calls, at about the operator's cost: plain values, alone or in dicts and lists."""

from collections import defaultdict
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from .._core.accuracy import accuracy_of
from .._core.arrays import (
    NUMBER_DTYPES,
    as_tensor,
    is_plain_array,
    python_scalar,
    tensor_of_numbers,
)
from .._core.devices import has_kernel
from .._core.judge.baseline import DEFAULT_FACTOR
from .._core.operators import allclose
from .._torch import adapter
from ._accuracy_verdicts import SliceNamer, against_baseline

_TENSORS = frozenset((torch.Tensor, torch.nn.Parameter))
_SCALARS = frozenset((*NUMBER_DTYPES, bool, type(None)))
_SEQUENCES = (list, tuple)
_NUMBERS = (float, int)
_WIDE = (torch.float32, torch.float64)

_Pair = tuple[torch.Tensor, torch.Tensor]
# For each type of number, the values of actual and those of expected.
_Numbers = dict[type, tuple[list[complex], list[complex]]]


def _collect(actual: Any, expected: Any, pairs: list[_Pair], numbers: _Numbers) -> bool:
    """Adds the tensors of two trees to `pairs`, and their unequal numbers to `numbers`.

    Returns whether the trees match in everything but those values.
    """
    if type(actual) in _TENSORS:
        pairs.append((actual, expected))
        return (
            type(expected) in _TENSORS
            and actual.dtype is expected.dtype
            and actual.shape == expected.shape
            and actual.device == expected.device
        )
    if isinstance(actual, dict) and isinstance(expected, dict):
        return actual.keys() == expected.keys() and all(
            _collect(actual[key], expected[key], pairs, numbers) for key in actual
        )
    if isinstance(actual, _SEQUENCES) and isinstance(expected, _SEQUENCES):
        return len(actual) == len(expected) and all(
            _collect(a, b, pairs, numbers) for a, b in zip(actual, expected, strict=True)
        )
    actual, expected = python_scalar(actual), python_scalar(expected)
    if type(actual) is not type(expected):
        return False
    if type(actual) in _SCALARS and actual == expected:
        return True
    if type(actual) in NUMBER_DTYPES:
        of_actual, of_expected = numbers.setdefault(type(actual), ([], []))
        of_actual.append(actual)
        of_expected.append(expected)
        return True
    return is_plain_array(actual) and _collect(
        as_tensor(actual), as_tensor(expected), pairs, numbers
    )


def plain_verdict(
    actual: Any, expected: Any, rtol: Any, atol: Any, equal_nan: bool, symmetric: bool
) -> bool | None:
    """Returns whether two trees of plain values are close, or None if the full path must decide.

    Plain values are tensors, arrays and numbers whose shapes, dtypes and devices match. It never
    raises, and waits once for each device.
    """
    by_default = rtol is None and atol is None
    is_given = isinstance(rtol, _NUMBERS) and isinstance(atol, _NUMBERS)
    if is_dynamo_compiling() or adapter.MISSING or not (by_default or is_given):
        return None
    pairs: list[_Pair] = []
    numbers: _Numbers = {}
    try:
        if not _collect(actual, expected, pairs, numbers):
            return None
        for of_actual, of_expected in numbers.values():
            pairs.append((tensor_of_numbers(of_actual), tensor_of_numbers(of_expected)))
        verdicts = defaultdict(list)
        for a, b in pairs:
            if by_default:
                rtol, atol = adapter.pytorch_tolerances(a.dtype)
            verdict = allclose(a, b, rtol, atol, equal_nan, symmetric)
            if len(pairs) == 1:
                return bool(verdict)
            verdicts[verdict.device].append(verdict)
        return all(torch.stack(each).all() for each in verdicts.values())
    except Exception:  # another layout, a transform, a mode, or an error that the full path words
        return None


def passes_baseline(actual: Any, expected: Any, baseline: Any, equal_nan: bool) -> bool:
    """Whether three plain tensors of real numbers pass `baseline=` with the default factor.

    False decides nothing, and leaves the call to the full path.
    """
    if is_dynamo_compiling() or not _TENSORS.issuperset(map(type, (actual, expected, baseline))):
        return False
    try:
        if not (
            actual.dtype is baseline.dtype
            and actual.is_floating_point()
            and expected.dtype in _WIDE
            and actual.itemsize <= expected.itemsize
            and actual.shape == expected.shape == baseline.shape
            and actual.device == expected.device == baseline.device
            and has_kernel(actual.device)
        ):
            return False
        found = accuracy_of(actual, expected, baseline, equal_nan=equal_nan)
        verdict = against_baseline(found, DEFAULT_FACTOR, SliceNamer(0))
    except Exception:  # another layout, a transform, a mode, or an error that the full path words
        return False
    return bool(verdict) and not found.nonfinite
