"""Whether a wrong layer's parameters and buffers differ too."""

from collections.abc import Container, Iterator
from typing import NamedTuple

import torch
from torch import nn

from .error import epsilon, measure
from .finding import diagnosis, shape_line
from .names import Rename, listed
from .tracer import own_weights
from .tree import is_plain


class Weights(NamedTuple):
    verdict: str
    lines: list[str]


def _weights(
    module: nn.Module, name: str, judged: Container[int]
) -> Iterator[tuple[str, str, torch.Tensor]]:
    """With those of the modules inside that were not judged on their own."""
    for attribute, weight in own_weights(module).items():
        yield name, attribute, weight
    for part, child in module.named_children():
        if id(child) not in judged:
            yield from _weights(child, name if part == "_orig_mod" else _joined(name, part), judged)


def _joined(name: str, part: str) -> str:
    return f"{name}.{part}" if name else part


def _difference(actual: torch.Tensor, expected: torch.Tensor) -> str | None:
    if actual.shape != expected.shape:
        return shape_line(actual, expected)
    step = max(epsilon(actual.dtype), epsilon(expected.dtype))
    error = measure(actual, expected.detach(), step)
    if error.size <= step or error.comparison:
        return None
    causes = diagnosis(actual, expected, error).explanation.causes
    count = f"{error.comparison.mismatches} of {error.comparison.numel} elements"
    return f"{count}; {causes[0].text}" if causes else count


def compare_weights(
    mine: tuple[nn.Module, str], theirs: tuple[nn.Module, str], rename: Rename, judged: set[int]
) -> Weights:
    """`judged` has the ids of the modules that were compared as layers."""
    expected = {_joined(name, part): x for name, part, x in _weights(*theirs, judged)}
    different, lone, equal = [], [], 0
    for name, part, actual in _weights(*mine, judged):
        other = theirs[1] if name == mine[1] else rename(name)
        counterpart = None if other is None else expected.pop(_joined(other, part), None)
        if counterpart is None or not (is_plain(actual) and is_plain(counterpart)):
            lone.append(_joined(name, part))
        elif text := _difference(actual, counterpart):
            different.append(f"{_joined(name, part)} differs: {text}.")
        else:
            equal += 1
    lines = different[:3] + [f"{len(different) - 3} more differ."] * (len(different) > 3)
    for side, names in ("port", lone), ("reference", list(expected)):
        if names:
            lines.append(f"Unpaired in the {side}: {listed(names)}.")
    is_unpaired = bool(lone or expected)
    verdict = "differ" if different else "unpaired" if is_unpaired else "equal" if equal else "none"
    return Weights(verdict, lines)
