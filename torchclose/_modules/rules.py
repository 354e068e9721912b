"""What one replay of the port is held to. Each replay may refine it for the next."""

from collections.abc import Hashable
from dataclasses import dataclass, field

import torch

from .error import Error, largest
from .leaves import Path
from .links import Link, Plan
from .positions import Positions
from .readings import Reading
from .runs import Key, Noise

# A rounding is this share of what rounding does to the reference, if epsilon is too little.
NOISE_SHARE = 0.4


@dataclass
class Rules:
    plan: Plan
    limit: float  # in roundings
    positions: Positions
    noise: dict[torch.dtype, Noise] = field(default_factory=dict)
    readings: dict[Hashable, Reading] = field(default_factory=dict)  # by the kind of call
    unpaired: dict[Key, str] = field(default_factory=dict)  # despite the plan, with the reason
    withheld: frozenset[Key] = frozenset()  # their wrong outputs are not replaced

    def link(self, key: Key) -> Link | None:
        return None if key in self.unpaired else self.plan.links.get(key)

    def noise_of(self, link: Link, path: Path, dtype: torch.dtype) -> Error:
        """For the output at `path`, or for all of a call's outputs if it has no such one."""
        table, found = self.noise.get(dtype, {}), []
        for record in link.all_records:
            paths = [x.path for x in record.outputs]
            found += [
                table.get((record.key, x), Error()) for x in ([path] if path in paths else paths)
            ]
        return largest(found).times(NOISE_SHARE)
