"""The diagnosis as data."""

from dataclasses import dataclass, field

from .._core.comparison import Comparison


@dataclass(frozen=True)
class Cause:
    """One way in which `actual` differs. `dims` is empty, and `value` None, where none applies."""

    kind: str
    dims: tuple[int, ...]
    value: float | None
    text: str


@dataclass(frozen=True)
class Explanation:
    """What `explain` found; truthy when close. `str()` gives the lines of a failure's message."""

    comparison: Comparison
    regions: tuple[tuple[slice, ...], ...]
    causes: tuple[Cause, ...]
    _lines: tuple[str, ...] = field(repr=False)

    def __bool__(self) -> bool:
        return self.comparison.close

    def __str__(self) -> str:
        return "\n".join(self._lines) or str(self.comparison).partition("\n")[0]
