"""What one replay of the port is held to. Each replay may refine it for the next."""

from collections.abc import Hashable
from dataclasses import dataclass, field

import torch

from .._core.precision import RMS_ERROR, precision_of
from .error import Error, largest
from .leaves import Path
from .links import Link, Plan
from .positions import Positions
from .readings import Reading
from .runs import Key, Noise, Record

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
        table = self.noise.get(dtype, {})

        def noise(record: Record) -> Error:
            paths = [x.path for x in record.outputs]
            return largest(
                table.get((record.key, x), Error()) for x in paths if x == path or path not in paths
            )

        found = largest(map(noise, link.all_records))
        if link.folded and table:
            # The norm was measured on an input that was rounded once. Its layer's error is larger.
            once = RMS_ERROR * precision_of(dtype).eps
            found = largest([found, noise(link.folded).times(noise(link.records[0]).whole / once)])
        return found.times(NOISE_SHARE)
