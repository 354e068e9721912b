"""Brings the operators' small results to the host, with one wait for each device."""

from collections import defaultdict
from collections.abc import Sequence

import torch


def on_host(results: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Those from another device come back flat, and in the widest dtype among that device's."""
    positions = defaultdict(list)
    for position, result in enumerate(results):
        if not result.is_cpu:
            positions[result.device].append(position)
    arrived = list(results)
    for own in positions.values():
        flat = [results[position].reshape(-1) for position in own]
        parts = torch.cat(flat).cpu().split([len(x) for x in flat])
        for position, part in zip(own, parts, strict=True):
            arrived[position] = part
    return arrived
