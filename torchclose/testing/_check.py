"""One comparison of two tensors, in the form that the kernels read."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from .._core.tolerance import Tolerance
from .._torch.adapter import Identifier


@dataclass(frozen=True)
class Criteria:
    """What must hold of a pair, beside the tolerance for each element or in its place.

    `elementwise` says whether that tolerance applies. A bound that is None does not apply.
    """

    elementwise: bool = True
    max_mismatch_fraction: float = 0.0
    max_relative_l2: float | None = None
    baseline_factor: float | None = None


EVERY_ELEMENT = Criteria()


@dataclass(frozen=True)
class Check:
    """One comparison of two tensors, with all that is needed to measure it and to word a failure.

    Its tensors are plain and strided, or DTensors, and have dtypes that the kernels read. They lie
    on one device and have one shape, except that any may be a 0-d tensor on the host.
    """

    actual: torch.Tensor
    expected: torch.Tensor
    tolerance: Tolerance
    criteria: Criteria
    dtype: torch.dtype  # that of actual as it was given
    baseline: torch.Tensor | None = None
    identifier: Identifier = None
    names: tuple[str, str] = ("actual", "expected")
    dims: Sequence[str] | None = None
    diagnosed: bool = True
    of_indices: bool = False  # those of a sparse tensor, which must be equal

    @property
    def shape(self) -> torch.Size:
        return self.actual.shape or self.expected.shape
