"""Wording shared by the messages, the plugin and the command line."""

import json
import math
from collections.abc import Sequence
from typing import Any


def printable(text: str) -> str:
    """Escapes control characters, so that a user's text cannot drive the terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def error_line(error: BaseException) -> str:
    """Returns an exception's type and the start of its message, as one printable line."""
    return printable(f"{type(error).__name__}: {error}".splitlines()[0][:300].removesuffix(": "))


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    """Returns a line for each row, with the first column to the left and the rest to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows
    ]


def strict_json(document: Any) -> str:
    """Writes standard JSON, in which infinities and NaN become the strings that float() reads."""

    def spelled(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: spelled(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [spelled(item) for item in value]
        return str(value) if isinstance(value, float) and not math.isfinite(value) else value

    return json.dumps(spelled(document), indent=2, allow_nan=False)
