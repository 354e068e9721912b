"""Compares the files of two folders that hold no weights."""

import filecmp
from collections.abc import Sequence
from pathlib import Path

from ..read.checkpoint import CheckpointPart
from ..read.configs import CONFIGS, Config, model_config, read_config
from ..read.entries import Trouble, blamed_on
from ..read.folders import files_without_weights
from .comparing import Skipped
from .naming import is_ignored
from .result import PassedOver, Result
from .values import ARCHITECTURE, differing_values, under_gguf_names, with_defaults


def have_the_same_bytes(x: Path, y: Path) -> bool:
    filecmp.clear_cache()
    with blamed_on(x):
        return x.is_file() and y.is_file() and filecmp.cmp(x, y, shallow=False)


def _compare_file(
    result: Result, name: str, x: Path, y: Path, globs: Sequence[str], dequantize: bool
) -> None:
    if have_the_same_bytes(x, y):
        return
    if x.name in CONFIGS and x.is_file() and y.is_file():
        values = with_defaults(read_config(x, dequantize), read_config(y, dequantize))
        result.values.extend(differing_values(name, *values, globs))
    else:
        result.passed_over.append(PassedOver(name, None))


def compare_other_files(
    result: Result, a: Path, b: Path, globs: Sequence[str], dequantize: bool
) -> None:
    """Adds to the result how the files without weights differ between two folders.

    A known configuration is compared value by value. Any other file that differs, or is on one side
    only, is just named as passed over.
    """
    in_a, in_b = files_without_weights(a), files_without_weights(b)
    for name in sorted({*in_a, *in_b}):
        if is_ignored([name], globs):
            continue
        if name not in in_a or name not in in_b:
            result.passed_over.append(PassedOver(name, "A" if name in in_a else "B"))
            continue
        try:
            _compare_file(result, name, in_a[name], in_b[name], globs, dequantize)
        except Trouble as trouble:
            result.not_compared.append(Skipped(name, str(trouble)))


def _configured(root: Path, part: CheckpointPart, other: CheckpointPart) -> Config:
    """Gives the values of `part`.

    Against GGUF, it adds its folder's hyperparameters that differ.
    """
    if ARCHITECTURE in other.values.keys() - part.values.keys():
        return part.values | under_gguf_names(model_config(root / part.name.parent), other.values)
    return part.values


def values_to_compare(
    a: Path, in_a: CheckpointPart, b: Path, in_b: CheckpointPart
) -> tuple[Config, Config]:
    """Gives the values other than tensors of two parts, which lie under the paths `a` and `b`."""
    x, y = _configured(a, in_a, in_b), _configured(b, in_b, in_a)
    return with_defaults(x, y, [ARCHITECTURE in side for side in (x, y)])
