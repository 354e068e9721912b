"""Where a result is a choice, rounding may decide it: a code, an index, the side of a kink."""

import itertools
from collections.abc import Callable, Iterator

import torch

from ..._core.judge import noise
from ..._running.noise import Selection, noting_selections
from ..._torch.modes import run_plainly
from .reference import ReferenceRuns
from .terms import Variation

__tracebackhide__ = True


def never_chosen(
    doubtful: torch.Tensor,
    samples: Iterator[torch.Tensor | None],
    agrees: Callable[[torch.Tensor], torch.Tensor],
) -> torch.Tensor:
    """Returns the mask of doubtful elements in which no noisy run agrees with the kernel."""
    left, fruitless = int(doubtful.sum()), 0
    while left and fruitless < noise.FRUITLESS_RUNS:
        sample = next(samples)
        if sample is not None and sample.shape == doubtful.shape:
            doubtful = doubtful & ~agrees(sample)
        before, left = left, int(doubtful.sum())
        fruitless = 0 if left < before else fruitless + 1
    return doubtful


def reaches(actual: torch.Tensor, plain: torch.Tensor, sample: torch.Tensor) -> torch.Tensor:
    """Where a noisy run gives the kernel's integer, or passes it as the next to the reference's."""
    step = actual.long() - plain.long()
    return (sample == actual) | (
        (step.abs() == 1) & ((sample.long() - plain.long()).sign() == step)
    )


def are_too_many(
    actual: torch.Tensor, plain: torch.Tensor, samples: Iterator[torch.Tensor | None]
) -> bool:
    """Whether more integers differ from the reference's than noise would change.

    A scale that is a little off moves no code further than rounding could, but moves more of them.
    """
    runs = [x for x in itertools.islice(samples, noise.FIRST_RUNS) if x is not None]
    changed = [int((x != plain).sum()) for x in runs if x.shape == plain.shape]
    return bool(changed) and noise.has_too_many_ties(int((actual != plain).sum()), max(changed))


def _as_selected(
    indices: torch.Tensor, selection: Selection
) -> Iterator[Callable[[torch.Tensor], torch.Tensor]]:
    """Each way to view a result as rows of first choices, along the last dimension."""
    rows = selection.indices.shape[:-1]
    count, rest = divmod(indices.numel(), rows.numel())
    if rest or not 0 < count <= selection.indices.shape[-1]:
        return
    yield lambda x: x.reshape(*rows, count)
    for dim in (dim for dim, size in enumerate(indices.shape[:-1]) if size == count):
        yield lambda x, dim=dim: x.movedim(dim, -1).reshape(*rows, count)  # type: ignore[misc]


def _noise_of_scores(
    reference: ReferenceRuns, variation: Variation, number: int, scores: torch.Tensor
) -> torch.Tensor:
    spread = noise.Spread(scores)
    for seed in range(noise.RUNS):
        noted: list[Selection] = []
        reference.noisy(variation, seed, wrap=lambda x, to=noted: noting_selections(to, x))  # type: ignore[misc]
        if number < len(noted) and noted[number].scores.shape == scores.shape:
            spread.add(noted[number].scores)
    return spread.rms()


def wrong_indices(
    reference: ReferenceRuns,
    variation: Variation,
    actual: torch.Tensor,
    plain: torch.Tensor,
    size: float,
) -> torch.Tensor | None:
    """Returns a mask of the wrong indices of a top-k, a sort or an argmax, by their scores.

    The result is None if `plain` is not what such an operator of the reference returned.
    """
    selections: list[Selection] = []
    reference.run(variation, noting_selections(selections, run_plainly))
    for number, selection in enumerate(selections):
        for view in _as_selected(plain, selection):
            theirs = view(plain).long()
            if not torch.equal(
                theirs, selection.indices[..., : theirs.shape[-1]].to(theirs.device)
            ):
                continue
            scores = selection.scores.to(theirs.device)
            spread = torch.zeros_like(scores, dtype=torch.float32)
            if scores.is_floating_point():
                scores = scores.to(torch.promote_types(scores.dtype, torch.float32))
                spread = _noise_of_scores(reference, variation, number, scores)
            ours = view(actual).long()
            is_wrong = _beyond_a_tie(ours, theirs, scores, spread * size)
            if selection.is_stable and ours.shape == scores.shape and not spread.any():
                is_wrong = ours != theirs  # a whole stable sort promises the order of equals
            places = view(torch.arange(plain.numel(), device=plain.device).view(plain.shape))
            flat = is_wrong.new_empty(plain.numel()).scatter_(
                0, places.flatten(), is_wrong.flatten()
            )
            return flat.view(plain.shape)
    return None


def _beyond_a_tie(
    ours: torch.Tensor, theirs: torch.Tensor, scores: torch.Tensor, spread: torch.Tensor
) -> torch.Tensor:
    valid = ours.clamp(0, scores.shape[-1] - 1)
    a, b = scores.gather(-1, valid), scores.gather(-1, theirs)
    limit = noise.TIED_SCORES * spread.gather(-1, valid).hypot(spread.gather(-1, theirs))
    is_tied = (a == b) | ((a - b).abs() <= limit) if a.is_floating_point() else a == b
    times = torch.zeros_like(scores, dtype=torch.long).scatter_add_(
        -1, valid, torch.ones_like(valid)
    )
    is_repeated = times.gather(-1, valid) > 1
    return (ours != theirs) & ((ours != valid) | is_repeated | ~is_tied)
