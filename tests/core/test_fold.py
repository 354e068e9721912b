"""Folds over parts, against indexing the whole tensor."""

import random

import pytest
import torch

from torchclose._core import fold


def random_runs(rng, size):
    edges = sorted(rng.sample(range(size + 1), rng.choice([0, 2, 2, 4])))
    return list(map(range, edges[::2], edges[1::2]))


@pytest.mark.parametrize("piece", [None, 1, 7])
def test_the_parts_of_a_shard_cover_its_share_of_a_box_once(piece, monkeypatch):
    if piece:
        monkeypatch.setattr(fold, "has_kernel", lambda _: False)
        monkeypatch.setattr(fold, "PIECE_ELEMENTS", piece)
    rng, positions = random.Random(0), torch.arange(9 * 12).view(9, 12)
    for _ in range(60):
        held = [random_runs(rng, size) for size in positions.shape]
        rows, columns = ([at for run in runs for at in run] for runs in held)
        shard = positions[rows][:, columns]
        box = tuple(range(rng.randrange(3), size, rng.choice([1, 3])) for size in positions.shape)
        in_box = positions[list(box[0])][:, list(box[1])]
        parts = list(fold.parts([shard], positions.shape, held, box))
        for part in parts:
            (values,), (row, column) = part.arguments, part.origin
            assert torch.equal(values, in_box[row:, column:][: len(values), : values.shape[1]])
            assert piece is None or values.numel() <= piece
        found = fold.fold_over(
            parts,
            run=lambda part: torch.arange(part.arguments[0].numel()),
            merge=lambda results: torch.cat(list(results)),
            positions=lambda result: result,
        )
        assert sorted(found.tolist()) == in_box[torch.isin(in_box, shard)].tolist()
