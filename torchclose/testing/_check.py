"""One comparison of two tensors: measured without waiting for their device, and judged later."""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from .._core.comparison import Comparison, read_statistics, round_up
from .._core.sharding import is_sharded
from .._core.tolerance import Tolerance
from .._torch import host
from .._torch.adapter import Identifier
from ._criteria import Criteria, Readings, half_step
from ._failure import Failure

__tracebackhide__ = True

Measured = dict[str, torch.Tensor]


def _local(result: torch.Tensor) -> torch.Tensor:
    return result.to_local() if is_sharded(result) else result  # type: ignore[attr-defined]


def _scalar(value: float, dtype: torch.dtype) -> torch.Tensor:
    return torch.full((), value, dtype=dtype, device="cpu")


def comparison(actual: torch.Tensor, expected: torch.Tensor, tolerance: Tolerance) -> Comparison:
    counts, figures = map(_local, host.compare(actual, expected, tolerance))
    return read_statistics(counts, figures, actual, expected)


def read(measured: Sequence[Measured]) -> list[Readings]:
    """Waits once for each device, however many results there are."""
    on_device = defaultdict(list)
    for results in measured:
        for result in results.values():
            on_device[result.device].append(result.view(-1))
    numbers = {device: iter(torch.cat(each).tolist()) for device, each in on_device.items()}
    return [
        {name: list(itertools.islice(numbers[x.device], x.numel())) for name, x in results.items()}
        for results in measured
    ]


@dataclass(frozen=True)
class Check:
    """Its tensors are plain and strided, or DTensors, and have dtypes that the kernels read."""

    actual: torch.Tensor
    expected: torch.Tensor
    tolerance: Tolerance
    criteria: Criteria
    dtype: torch.dtype  # that of actual as it was given
    baseline: torch.Tensor | None = None
    identifier: Identifier = None
    dims: Sequence[str] | None = None
    diagnosed: bool = True
    of_indices: bool = False  # those of a sparse tensor, which must be equal

    def measure(self) -> Measured:
        expected, tolerance, results = self.expected, self.tolerance, {}
        if tolerance.mask is not None:
            nothing = _scalar(False, torch.bool)
            results["mask is all False"] = host.allclose(tolerance.mask, nothing, Tolerance(0, 0))
        if not self.criteria.needs_statistics():
            results["close"] = host.allclose(self.actual, expected, tolerance)
        else:
            candidates = {"actual": self.actual}
            if self.baseline is not None:
                candidates |= {"baseline": self.baseline, "zeros": _scalar(0, torch.float32)}
            for name, candidate in candidates.items():
                statistics = host.compare(candidate, expected, tolerance)
                results[f"{name} counts"], results[f"{name} figures"] = statistics
            if tolerance.atol_tensor is not None and self.criteria.max_mismatch_fraction:
                # Only a negative or NaN atol keeps a value from being close to itself.
                itself = tolerance._replace(equal_nan=True)
                results["atol is valid"] = host.allclose(expected, expected, itself)
        return {name: _local(result) for name, result in results.items()}

    def failure(self) -> Failure | None:
        """Waits for the device."""
        tolerance = self.tolerance
        objections: list[str] = []
        only_locates = not self.criteria.elementwise
        if self.criteria.needs_statistics() or tolerance.mask is not None:
            (readings,) = read([self.measure()])
            elements_pass, objections = self.criteria.judge(readings, self.dtype)
            if elements_pass and not objections:
                return None
            only_locates |= elements_pass
        if only_locates:
            tolerance, found = self._locate()
        else:
            found = comparison(self.actual, self.expected, tolerance)
            if found.close:
                return None
        return Failure(
            self.actual,
            self.expected,
            tolerance,
            found,
            self.identifier,
            dims=self.dims,
            dtype=self.dtype,
            diagnosed=self.diagnosed,
            objections=objections,
            only_locates=only_locates,
        )

    def _typical_size(self, tolerance: Tolerance) -> float:
        """The root mean square of expected, where it is selected and finite."""
        largest = comparison(_scalar(0, torch.float32), self.expected, tolerance).max_abs_error
        # A constant far above all values differs from each by about itself.
        far = 1024 * largest
        if not 0 < far < math.inf:
            return largest
        return far / comparison(_scalar(far, torch.float64), self.expected, tolerance).relative_l2

    def _locate(self) -> tuple[Tolerance, Comparison]:
        """A tolerance that passes errors of the allowed size, but under which something fails."""
        tolerance = Tolerance(0, 0, self.tolerance.equal_nan, mask=self.tolerance.mask)
        factor = self.criteria.baseline_factor
        if self.baseline is None or factor is None:
            rtol = self.criteria.max_relative_l2 or 0.0
            atol = rtol * self._typical_size(tolerance)
        else:
            rtol = half_step(self.dtype, 1)
            needed = comparison(self.baseline, self.expected, tolerance._replace(rtol=rtol))
            atol = max(needed.required_atol, half_step(self.dtype, self._typical_size(tolerance)))
            rtol, atol = factor * rtol, factor * atol
        for _ in range(2):
            short = tolerance._replace(rtol=float(round_up(rtol)), atol=float(round_up(atol)))
            found = comparison(self.actual, self.expected, short)
            if not found.close:
                return short, found
            if not found.tolerance_used:
                break
            rtol, atol = (x * found.tolerance_used / 2 for x in (rtol, atol))
        return tolerance, comparison(self.actual, self.expected, tolerance)
