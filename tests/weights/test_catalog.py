"""The search among very many samples."""

import torch

from torchclose._weights.catalog import Catalog, _Shelf
from torchclose._weights.keys import Key
from torchclose._weights.sketches import Excerpt


def test_a_noisy_copy_is_found_by_measuring_few_of_many(monkeypatch):
    generator, measured, candidates = torch.Generator().manual_seed(0), [], _Shelf._candidates
    rows = 1 + torch.randn(8000, 64, generator=generator) / 50
    noisy = rows[:300] + torch.randn(300, 64, generator=generator) / 500

    def counting(shelf, sample):
        measured.append(len((found := candidates(shelf, sample))[0]))
        return found

    monkeypatch.setattr(_Shelf, "_candidates", counting)
    catalog = Catalog({Key(0, str(at), ""): [Excerpt((64,), row)] for at, row in enumerate(rows)})
    found = [catalog.nearest(Key(0, "", ""), Excerpt((64,), row)).key.label for row in noisy]
    assert found == [str(at) for at in range(300)] and max(measured) < 200
