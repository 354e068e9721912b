"""Sparse tensors, by the elements that they store."""

import math
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Sparse:
    """The nonzero elements of a tensor, in one form for every layout, with duplicates added up."""

    shape: tuple[int, ...]
    places: torch.Tensor  # in the flattened tensor, ascending
    values: torch.Tensor

    def at(self, places: torch.Tensor) -> torch.Tensor:
        """Gives its elements at `places`, which are ascending and include its own."""
        values = self.values.new_zeros(len(places))
        return values.index_put_((torch.searchsorted(places, self.places),), self.values)

    def dense(self) -> torch.Tensor:
        values = self.values.new_zeros(math.prod(self.shape))
        return values.index_put_((self.places,), self.values).view(self.shape)


def as_sparse(tensor: torch.Tensor, device: torch.device) -> Sparse:
    listed = tensor.detach().to_sparse_coo().coalesce()
    # A stored element may be a dense block, whose indices follow the sparse ones.
    is_kept = listed.values() != 0
    block, *within = is_kept.nonzero().T
    places = torch.zeros_like(block)
    for size, index in zip(tensor.shape, (*listed.indices()[:, block], *within), strict=True):
        places = places * size + index
    return Sparse(tuple(tensor.shape), places.to(device), listed.values()[is_kept].to(device))


def stored_places(a: Sparse, b: Sparse) -> torch.Tensor:
    """Gives the places that either stores, ascending. Everywhere else both are zero."""
    places: torch.Tensor = torch.cat([a.places, b.places]).unique()
    return places
