"""The text of a failure."""

from collections.abc import Iterable

import torch

from ..._core.indexing import unravel
from .expectation import Complaint

SKIPPABLE = ("gradients", "memory", "layouts", "range")

_MOST_HEADLINES = 10


def elements(where: torch.Tensor) -> str:
    """How many are True, and where they lie."""
    if not where.dim() or not where.numel():
        return "its only element" if where.numel() else "its shape"
    flat = where.reshape(-1).to(torch.uint8)
    count, first, from_end = torch.stack(
        [flat.sum(), flat.argmax(), flat.flip(0).argmax()]
    ).tolist()
    start, end = (unravel(x, where.shape) for x in (first, len(flat) - 1 - from_end))
    place = f"at index {start}" if count == 1 else f"from index {start} to {end}"
    return f"{count} of {len(flat)} elements, {place}"


def add_lines(lines: list[str], complaints: Iterable[Complaint]) -> None:
    """Only the first diagnosis is given in full. The lines so far survive an error."""
    count, is_explained = 0, False
    for count, (headline, details, summary, _) in enumerate(complaints, 1):
        if count > _MOST_HEADLINES:
            continue
        if is_explained or not details:
            lines.append(f"- {headline}. {summary}" if summary else f"- {headline}")
        else:
            lines.append(f"- {headline}:")
            lines += [f"    {line}".rstrip() for line in details().splitlines()]
            is_explained = True
    if count > _MOST_HEADLINES:
        lines.append(f"- and {count - _MOST_HEADLINES} more")


def report(sections: dict[str, list[str]]) -> str:
    failed = [name for name, lines in sections.items() if lines]
    paragraphs = [f"The kernel failed these checks: {', '.join(failed)}."]
    paragraphs += ["\n".join([f"{name}:", *sections[name]]) for name in failed]
    if skippable := tuple(name for name in failed if name in SKIPPABLE):
        paragraphs.append(f"To leave a check out, name it in `skip`, as in skip={skippable!r}.")
    else:
        paragraphs.append(f"`skip` can leave out {', '.join(SKIPPABLE)}, but no other check.")
    return "\n\n".join(paragraphs)
