"""Compares the files of two folders that hold no weights."""

import filecmp
from collections.abc import Sequence
from pathlib import Path

from ..read.checkpoint import CheckpointPart
from ..read.configs import CONFIGS, MODEL_CONFIG, read_config
from ..read.entries import Trouble, blamed_on
from ..read.folders import files_without_weights
from .comparing import Skipped
from .naming import is_ignored
from .result import PassedOver, Result
from .values import differing_values, under_gguf_names


def have_the_same_bytes(x: Path, y: Path) -> bool:
    filecmp.clear_cache()
    with blamed_on(x):
        return x.is_file() and y.is_file() and filecmp.cmp(x, y, shallow=False)


def _compare_file(result: Result, name: str, x: Path, y: Path, globs: Sequence[str]) -> None:
    if have_the_same_bytes(x, y):
        return
    if x.name in CONFIGS and x.is_file() and y.is_file():
        result.values.extend(differing_values(name, read_config(x), read_config(y), globs))
    else:
        result.passed_over.append(PassedOver(name, None))


def compare_other_files(result: Result, a: Path, b: Path, globs: Sequence[str]) -> None:
    in_a, in_b = files_without_weights(a), files_without_weights(b)
    for name in sorted({*in_a, *in_b}):
        if is_ignored([name], globs):
            continue
        if name not in in_a or name not in in_b:
            result.passed_over.append(PassedOver(name, "A" if name in in_a else "B"))
            continue
        try:
            _compare_file(result, name, in_a[name], in_b[name], globs)
        except Trouble as trouble:
            result.not_compared.append(Skipped(name, str(trouble)))


def configured_values(root: Path, part: CheckpointPart, other: CheckpointPart) -> dict[str, object]:
    """The values of `part`. Against GGUF, also the hyperparameters in its folder that differ."""
    config = root / part.name.parent / MODEL_CONFIG
    if "general.architecture" in other.values.keys() - part.values.keys() and config.is_file():
        return {**part.values, **under_gguf_names(read_config(config), other.values)}
    return part.values
