"""Lets the ranks that hold a tree's DTensors agree on something."""

import hashlib
import sys
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from .._core.sharding import DTENSOR_MODULE, is_sharded
from .._core.trees import Walk, is_container

_T = TypeVar("_T")

# Sorts a family of submeshes alike on every rank, and the largest mesh last.
MeshKey = tuple[int, tuple[int, ...], tuple[int, ...], int, str]


def dtensors_in(*trees: Any) -> list[Any]:
    """Returns the DTensors in some trees, whose structures may differ."""
    if DTENSOR_MODULE not in sys.modules or not (dist.is_available() and dist.is_initialized()):
        return []
    walk = Walk(trees, "the inputs", is_leaf=lambda node: not is_container(node))
    return [leaf.value for leaf in walk.leaves if is_sharded(leaf.value)]


class Ranks:
    """The ranks that share one of some device meshes with this one.

    `poll` and `gather` are collectives, which all of those ranks must call in the same order.
    `keys` lists the meshes that this rank belongs to.
    """

    def __init__(self, meshes: Sequence[Any]) -> None:
        self._keys: dict[int, MeshKey] = {}
        self._meshes = {self.key(m): m for m in meshes if m.get_coordinate() is not None}
        self.keys = sorted(self._meshes)

    def key(self, mesh: Any) -> MeshKey:
        """Returns a key for a mesh that is the same on all of its ranks."""
        if id(mesh) not in self._keys:
            ranks = mesh.mesh.flatten().tolist()
            offsets = tuple(rank - min(ranks) for rank in ranks)
            key = len(ranks), offsets, tuple(mesh.shape), min(ranks), mesh.device_type
            self._keys[id(mesh)] = key
        return self._keys[id(mesh)]

    def _meshes_in_turn(self) -> list[MeshKey]:
        """Lists the meshes twice, so that what the last one found out also reaches the first."""
        return self.keys * min(len(self.keys), 2)

    def poll(self, flag: bool, plans: Mapping[MeshKey, str]) -> tuple[bool, bool]:
        """Returns whether any rank's flag is set, and whether a mesh's ranks differ in `plans`."""
        differ = False
        for key in self._meshes_in_turn():
            mesh = self._meshes[key]
            digest = int(hashlib.sha256(plans.get(key, "").encode()).hexdigest()[:15], 16)
            votes = torch.tensor([flag, differ, digest, -digest], device=mesh.device_type)
            for group in mesh.get_all_groups():
                dist.all_reduce(votes, dist.ReduceOp.MAX, group)
            any_flag, any_differ, highest, negated_lowest = votes.tolist()
            flag, differ = bool(any_flag), bool(any_differ) or highest != -negated_lowest
        return flag, differ

    def gather(self, value: _T) -> dict[int, _T]:
        """Returns every rank's value by its rank. The values must be picklable."""
        values = {dist.get_rank(): value}
        for key in self._meshes_in_turn():
            for group in self._meshes[key].get_all_groups():
                parts: list[Any] = [None] * group.size()
                dist.all_gather_object(parts, values, group)
                values = {rank: each for part in parts for rank, each in part.items()}
        return values
