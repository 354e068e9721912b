"""Lists of keys in few lines."""

import re
import shlex
from collections import defaultdict
from collections.abc import Iterable, Sequence

from ..._core.text import counted, printable
from ..._weights.keys import INDEX, NUMBER

_KEYS_NAMED = 3
_WIDTH = 100


def shown(key: str) -> str:
    return printable(key) or "(no name)"


def some(keys: Sequence[str], noun: str) -> str:
    """Names the keys if they are few, and counts them otherwise, as "12 tensors"."""
    return ", ".join(map(shown, keys)) if len(keys) <= _KEYS_NAMED else counted(len(keys), noun)


def _glob(keys: Sequence[str], number: re.Pattern[str]) -> tuple[str, tuple[tuple[str, ...], ...]]:
    """`h.0.w` and `h.1.w` give `h.*.w`, and for each star the numbers that it stands for."""
    columns = list(zip(*(re.split(f"({number.pattern})", key) for key in keys), strict=True))
    glob = "".join(column[0] if len(set(column)) == 1 else "*" for column in columns)
    return glob, tuple(column for column in columns if len(set(column)) > 1)


def literal(text: str) -> str:
    """Escapes braces, so that the text can be part of a format."""
    return text.replace("{", "{{").replace("}", "}}")


def collapsed(
    statements: Iterable[tuple[str, Sequence[str]]], by_family: bool = False
) -> list[str]:
    """Fills keys into formats, and says once what holds for many layers, with * for the number.

    Each statement is a format and its keys. `("only in A: {}", ["h.0.w"])` and the same for 11 more
    layers give `only in A: h.*.w (12 times)`. `by_family` does so however few the layers are, and
    keeps `w1` apart from `w3`.
    """
    number, most_named = (INDEX, 1) if by_family else (NUMBER, _KEYS_NAMED)
    groups = defaultdict(list)
    for text, keys in statements:
        groups[text, tuple(tuple(number.split(key)) for key in keys)].append(keys)
    lines = []
    for (text, _), group in groups.items():
        if len(group) <= most_named:
            lines += [text.format(*map(shown, keys)) for keys in group]
            continue
        globs, numbers = zip(*(_glob(x, number) for x in zip(*group, strict=True)), strict=True)
        names, count = globs, f"{len(group)} times"
        if len(set(numbers)) > 1:  # a * would hide that layer 3 has become layer 4
            names, count = tuple(group[0]), f"and {len(group) - 1} more"
        first, *notes = text.format(*map(shown, names)).split("\n")
        lines.append("\n".join([f"{first} ({count})", *notes]))
    return lines


def limited(lines: list[str], top: int | None) -> list[str]:
    """Keeps the first `top` lines, and counts the rest in one more."""
    if top is None or len(lines) <= top:
        return lines
    return [*lines[:top], f"and {len(lines) - top} more"]


def _quoted(word: str) -> str:
    if word.isprintable():
        return shlex.quote(word)
    return "$'" + printable(word.replace("\\", "\\\\").replace("'", "\\'")) + "'"


def flag_lines(flags: Iterable[Sequence[str]]) -> list[str]:
    """Quotes and wraps the flags, so that they can be pasted into a shell."""
    lines: list[str] = []
    for text in (" ".join(map(_quoted, flag)) for flag in flags):
        if lines and len(lines[-1]) + len(text) < _WIDTH - 2:
            lines[-1] += f" {text}"
        else:
            lines.append(f"  {text}")
    return [f"{line} \\" for line in lines[:-1]] + lines[-1:]
