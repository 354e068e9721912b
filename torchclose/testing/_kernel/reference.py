"""The ways to run the reference: as it is, in more precision, and with noise."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

import torch

from ..._core.devices import device_with_float64
from ..._core.dtypes import is_integer
from ..._core.memory import same_bits, write
from ..._core.precision import precision_of
from ..._running.noise import RoundingNoise
from ..._running.wider import Widened, Widening, record_draws, widest
from ..._torch.modes import Handler
from .calling import Callee
from .guards import is_guardable
from .held import Observer
from .terms import KernelRun, Raised, Tensors, TensorSlot, Variation

__tracebackhide__ = True


def _copy(
    variation: Variation, widening: Widening | None, slot: TensorSlot, tensor: torch.Tensor
) -> torch.Tensor:
    """Copies an input for the reference, in a wider dtype if `widening` asks for that.

    The copy has the strides that the kernel gets, which decide where random numbers and views fall.
    """
    dtype, device = tensor.dtype, tensor.device
    if widening and widening.of_arguments:
        dtype = _widened(widening, []).widen(dtype)
        device = device_with_float64(device) if widening.dtype == torch.float64 else device
    if not is_guardable(tensor):
        return tensor.to(device).to(dtype, copy=True)
    strides, _ = variation.places.get(slot, (tensor.stride(), 0))
    copy = torch.empty_strided(tensor.shape, strides, dtype=dtype, device=device)
    write(copy, tensor.to(device))
    return copy


def _widened(widening: Widening, draws: list[torch.Tensor]) -> Widened:
    # A cast to float8 is what the reference computes, and no loss on the way.
    return Widened(widening.dtype, draws, least_bytes=2)


def run_as_given(side: Callee, observe: Observer | None = None) -> KernelRun:
    """Runs a function on plain copies of the user's own arguments."""
    return side.run(Variation(), partial(_copy, Variation(), None), observe=observe)


class ReferenceRuns:
    """Runs the reference under any variation: plainly, in more precision, or with noise.

    `working` is the coarsest dtype that the kernel takes or returns, float8 aside. `on_given` holds
    the plain results and the exact ones on the user's own arguments. `run` and `plain` raise
    `Raised` if the reference refuses the variation.
    """

    def __init__(self, side: Callee, model: KernelRun, working: torch.dtype) -> None:
        self._side, self.working, self._noise = side, working, RoundingNoise(working)
        inexact = [x.dtype for x in model.results.values() if not is_integer(x.dtype)]
        own = precision_of(working, *inexact).dtype
        draws: list[torch.Tensor] = []
        plain = self.run(Variation(), partial(record_draws, draws))
        found, _ = widest(own, partial(self._attempt, plain, draws))
        self._widening = found[0] if found else None
        self.on_given = model.results, found[1] if found else {}

    def run(self, variation: Variation, handler: Handler | None = None) -> Tensors:
        place = partial(_copy, variation, None)
        return self._side.run(variation, place, handler, eager=True).results

    def _wider(
        self, variation: Variation, widening: Widening, draws: list[torch.Tensor]
    ) -> Tensors:
        place, mode = partial(_copy, variation, widening), _widened(widening, draws)
        return self._side.run(variation, place, mode, eager=True).results

    def _attempt(
        self, plain: Tensors, draws: list[torch.Tensor], widening: Widening
    ) -> tuple[Widening, Tensors]:
        """Tries one way of widening, and raises if its results cannot be trusted.

        Code that no handler sees may ignore a wide tensor, or leave it unwritten.
        """
        wide = self._wider(Variation(), widening, draws)
        if {k: x.shape for k, x in wide.items()} != {k: x.shape for k, x in plain.items()}:
            raise ValueError("its results have other shapes")
        pairs = [(plain[k], x) for k, x in wide.items() if x.itemsize > 1]
        pairs = [
            (narrow, x.to(narrow.device) if x.is_cpu == narrow.is_cpu else x) for narrow, x in pairs
        ]
        if any(narrow.any() and not x.nan_to_num(0).any() for narrow, x in pairs):
            raise ValueError("its results are lost")
        has_effect = any(not same_bits(narrow.to(x.dtype), x) for narrow, x in pairs)
        if not (widening.of_arguments or has_effect):
            raise ValueError("its results stay as they were")
        return widening, wide

    def plain(self, variation: Variation) -> tuple[Tensors, Callable[[], Tensors]]:
        """Returns the plain results, and a function that computes the exact ones.

        The exact results are empty if the reference refuses more precision.
        """
        draws: list[torch.Tensor] = []

        def exact() -> Tensors:
            with suppress(Raised):
                return self._wider(variation, self._widening, draws) if self._widening else {}
            return {}

        return self.run(variation, partial(record_draws, draws)), exact

    def noisy(
        self,
        variation: Variation,
        seed: int,
        size: float = 1.0,
        wrap: Callable[[Handler], Handler] = lambda handler: handler,
    ) -> Tensors:
        """Returns the results of one run with `size` random roundings at each operator.

        They are empty if the noise leads the reference out of its domain.
        """
        with suppress(Raised):
            return self.run(variation, wrap(self._noise.handler(seed, size)))
        return {}
