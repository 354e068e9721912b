"""The diagnosis as data."""

from dataclasses import dataclass, field

from .._core.comparison import Comparison


@dataclass(frozen=True)
class Cause:
    """One way in which `actual` differs from `expected`.

    Attributes:
        kind: Such as "factor" or "moved". docs/failures.md lists the kinds.
        dims: The dimensions that the kind speaks of; empty if it has none.
        value: The kind's number, such as the factor; None if it has none.
        text: The cause in words, which can change from release to release.

    Example:
        >>> import torch, torchclose
        >>> (cause,) = torchclose.explain(torch.arange(9.0) + 3, torch.arange(9.0)).causes
        >>> cause.kind, cause.value
        ('offset', 3.0)
    """

    kind: str
    dims: tuple[int, ...]
    value: float | None
    text: str


@dataclass(frozen=True)
class Explanation:
    """What `explain` found; truthy when close. `str()` gives the lines of a failure's message.

    Attributes:
        comparison: What `compare` returns for the same tensors.
        regions: Where the errors stand out, as at most 64 indices that do not overlap.
        causes: The likeliest first; empty if none fits.

    Example:
        >>> import torch, torchclose
        >>> found = torchclose.explain(torch.zeros(9), torch.ones(9))
        >>> bool(found), found.comparison.mismatches, found.causes[0].kind
        (False, 9, 'zero')
    """

    comparison: Comparison
    regions: tuple[tuple[slice, ...], ...]
    causes: tuple[Cause, ...]
    _lines: tuple[str, ...] = field(repr=False)

    def __bool__(self) -> bool:
        return self.comparison.close

    def __str__(self) -> str:
        return "\n".join(self._lines) or str(self.comparison).partition("\n")[0]
