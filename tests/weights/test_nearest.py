"""The search among very many samples."""

import torch

from torchclose._weights.keys import Key
from torchclose._weights.nearest import SampleIndex, _SampleGroup
from torchclose._weights.sketches import TensorSample


def test_a_noisy_copy_is_found_by_measuring_few_of_many(monkeypatch):
    generator, measured, candidates = torch.Generator().manual_seed(0), [], _SampleGroup._candidates
    rows = 1 + torch.randn(8000, 64, generator=generator) / 50
    noisy = rows[:300] + torch.randn(300, 64, generator=generator) / 500

    def counting(group, sample):
        measured.append(len((found := candidates(group, sample))[0]))
        return found

    monkeypatch.setattr(_SampleGroup, "_candidates", counting)
    index = SampleIndex(
        {Key(0, str(at), ""): [TensorSample((64,), row)] for at, row in enumerate(rows)}
    )
    found = [index.nearest(Key(0, "", ""), TensorSample((64,), row)).key.label for row in noisy]
    assert found == [str(at) for at in range(300)] and max(measured) < 200
