"""The same call in more precision than it asks for."""

import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch

from .._core.devices import device_with_float64
from .._core.dtypes import is_integer
from .._core.precision import Precision
from .._core.text import error_line
from .._torch.modes import mapped
from .._torch.private import required
from .._torch.stored import stored_values, with_values

__tracebackhide__ = True

aten = torch.ops.aten
_R = TypeVar("_R")

# What these draw from one seed depends on the dtype.
_DRAWS = {
    *(aten.rand, aten.rand_like, aten.randn, aten.randn_like, aten.uniform_, aten.normal_),
    *(aten.bernoulli, aten.bernoulli_, aten.exponential_, aten.cauchy_, aten.log_normal_),
    aten.native_dropout,
}


class Widening(NamedTuple):
    """One way to run a function in more precision."""

    dtype: torch.dtype
    # Code outside PyTorch's dispatcher needs wide arguments, and a check of dtypes narrow ones.
    of_arguments: bool
    grid: tuple[Precision, float] | None = None


def widest(own: torch.dtype, attempt: Callable[[Widening], _R]) -> tuple[_R | None, str]:
    """What `attempt` gives for the first widening beyond `own` that it takes without raising.

    The text is the first error, and so the reason why the result is not from float64.
    """
    obstacle = ""
    wider = [x for x in (torch.float64, torch.float32) if x.itemsize > own.itemsize]
    for dtype, of_arguments in itertools.product(wider, (True, False)):
        try:
            return attempt(Widening(dtype, of_arguments)), obstacle * (dtype != torch.float64)
        except Exception as error:  # a function may refuse a dtype in any way
            obstacle = obstacle or error_line(error)
    return None, obstacle


def record_draws(draws: list[torch.Tensor], func: Any, args: Any, kwargs: Any) -> Any:
    """Keeps the random numbers of a run, for `Widened` to use again."""
    result = func(*args, **kwargs)
    if func.overloadpacket in _DRAWS:
        draws.append((result[-1] if isinstance(result, tuple) else result).clone())
    return result


def _round_in_place(tensor: torch.Tensor, precision: Precision, factor: float) -> None:
    """To the values that `precision` holds, divided by a factor from 1 to 2."""
    values = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    scaled = values.to(device_with_float64(values.device)).double() * factor
    exponent = scaled.frexp().exponent.clamp(min=math.frexp(precision.tiny)[1])
    spacing = exponent.double().exp2() * (precision.eps / 2)
    values.copy_(((scaled / spacing).round() * spacing / factor).to(values.dtype))


class Widened:
    """Runs each operator in `dtype` at least, whatever it is given or asked to return.

    A narrower tensor is read and written through a wide copy of its storage, so its views stay
    views and it is never changed itself. With a `grid`, each result is rounded to that. A dtype
    of fewer than `least_bytes` is left as it is.
    """

    def __init__(
        self,
        dtype: torch.dtype,
        draws: list[torch.Tensor],
        grid: tuple[Precision, float] | None = None,
        least_bytes: int = 1,
    ) -> None:
        self._dtype, self._draws, self._grid = dtype, iter(draws), grid
        self._narrow_sizes = range(least_bytes, dtype.itemsize)
        # Holding the narrow storage keeps its id from being used again.
        self._copies: dict[tuple[int, torch.dtype], tuple[Any, torch.UntypedStorage]] = {}
        # Autograd insists that a gradient has its tensor's dtype.
        self.keeps_casts = False

    def _is_narrow(self, dtype: torch.dtype) -> bool:
        return not is_integer(dtype) and dtype.to_real().itemsize in self._narrow_sizes

    def _wide(self, dtype: torch.dtype) -> torch.dtype:
        return self._dtype.to_complex() if dtype.is_complex else self._dtype

    def widen(self, value: Any) -> Any:
        if isinstance(value, torch.dtype):
            return self._wide(value) if self._is_narrow(value) else value
        if not isinstance(value, torch.Tensor) or not self._is_narrow(value.dtype):
            return value
        if value.layout != torch.strided:
            return with_values(value, self.widen(stored_values(value)))
        storage, real = value.untyped_storage(), value.dtype.to_real()
        if (id(storage), real) not in self._copies:
            whole = torch.empty(0, dtype=real, device=value.device).set_(storage)
            self._keep(value, self._rounded(whole.to(self._dtype)))
        wide = torch.empty(0, dtype=self._wide(value.dtype), device=value.device)
        _, copy = self._copies[id(storage), real]
        wide.set_(copy, value.storage_offset(), value.shape, value.stride())
        wide = wide.conj() if value.is_conj() else wide
        return (
            required("torch._neg_view", "widening a negated view")(wide) if value.is_neg() else wide
        )

    def _keep(self, narrow: torch.Tensor, wide: torch.Tensor) -> None:
        storage = narrow.untyped_storage()
        self._copies[id(storage), narrow.dtype.to_real()] = storage, wide.untyped_storage()

    def _rounded(self, value: Any) -> Any:
        if self._grid and isinstance(value, torch.Tensor) and not is_integer(value.dtype):
            values = stored_values(value)
            _round_in_place(values.conj() if values.is_conj() else values, *self._grid)
        return value

    def _replayed(self, func: Any, args: Any, result: Any) -> Any:
        draw = next(self._draws, None)
        if draw is None:
            raise RuntimeError("it draws other random numbers in more precision")
        if func.overloadpacket is aten.native_dropout:
            kept = 1 - args[1] if args[2] is not False else 1
            return args[0] * draw / (kept or 1), draw
        return result.copy_(draw)

    def __call__(self, func: Any, args: Any, kwargs: Any) -> Any:
        if func is aten.view.dtype and not (is_integer(args[0].dtype) and is_integer(args[1])):
            raise RuntimeError("it reads the bits of floating-point numbers")
        if torch.Tag.inplace_view in func.tags or (
            func.is_view and args[0].layout == torch.strided
        ):
            return func(*args, **kwargs)
        wide_args = mapped(self.widen, args)
        if kwargs.get("non_blocking"):  # we may read the result at once
            kwargs = kwargs | {"non_blocking": False}
        result = func(*wide_args, **{key: mapped(self.widen, x) for key, x in kwargs.items()})
        if func.is_view:
            return result
        if func.overloadpacket in _DRAWS:
            result = self._replayed(func, wide_args, result)
        result = mapped(lambda value: self._rounded(self.widen(value)), result)
        is_cast = func.name() == "aten::_to_copy"
        cast = kwargs.get("dtype") if self.keeps_casts and is_cast else None
        if cast and self._is_narrow(cast):
            narrow = result.to(cast)
            self._keep(stored_values(narrow), stored_values(result))
            return narrow
        return result
