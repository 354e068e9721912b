"""Runs PyTorch code in more precision than it asks for, and finds out what it does ask for."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch

from .._core.devices import device_with_float64
from .._core.dtypes import is_integer
from .._core.precision import Precision
from .private import missing, required
from .stored import stored_values, with_values

__tracebackhide__ = True

aten = torch.ops.aten
_FEATURE = "the gradient check"

# What these draw from one seed depends on the dtype.
_DRAWS = {
    *(aten.rand, aten.rand_like, aten.randn, aten.randn_like, aten.uniform_, aten.normal_),
    *(aten.bernoulli, aten.bernoulli_, aten.exponential_, aten.cauchy_, aten.log_normal_),
    aten.native_dropout,
}


def nodes_under(outputs: Iterable[torch.Tensor]) -> set[Any]:
    pending = [output.grad_fn for output in outputs if output.grad_fn]
    seen = set(pending)
    while pending:
        following = {edge for edge, _ in pending.pop().next_functions if edge} - seen
        seen |= following
        pending += following
    return seen


def feeds(tensor: torch.Tensor, nodes: Iterable[Any]) -> bool:
    """Whether any of these nodes of a graph passes a gradient to the tensor."""
    edges = (edge for node in nodes for edge, _ in node.next_functions if edge)
    return any(x is tensor.grad_fn or getattr(x, "variable", None) is tensor for x in edges)


def dtypes_into(nodes: Iterable[Any]) -> set[torch.dtype]:
    """Of the gradients that these nodes of a graph take."""
    try:
        entries = [entry for node in nodes for entry in node._input_metadata]
    except AttributeError:
        raise missing("Node._input_metadata", _FEATURE) from None
    # An output that is not differentiable has an entry with no shape, which reads as float32.
    return {entry.dtype for entry in entries if entry.is_nested_tensor or entry.shape}


def record_draws(draws: list[torch.Tensor], func: Any, args: Any, kwargs: Any) -> Any:
    """Keeps the random numbers of a run, for `Widened` to use again."""
    result = func(*args, **kwargs)
    if func.overloadpacket in _DRAWS:
        draws.append((result[-1] if isinstance(result, tuple) else result).clone())
    return result


def _mapped(change: Callable[[Any], Any], value: Any) -> Any:
    """An operator's arguments and results nest only in lists and tuples."""
    if type(value) in (list, tuple):
        return type(value)(_mapped(change, item) for item in value)
    return change(value)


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
        return required("torch._neg_view", _FEATURE)(wide) if value.is_neg() else wide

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
        wide_args = _mapped(self.widen, args)
        result = func(*wide_args, **{key: _mapped(self.widen, x) for key, x in kwargs.items()})
        if func.is_view:
            return result
        if func.overloadpacket in _DRAWS:
            result = self._replayed(func, wide_args, result)
        result = _mapped(lambda value: self._rounded(self.widen(value)), result)
        is_cast = func.name() == "aten::_to_copy"
        cast = kwargs.get("dtype") if self.keeps_casts and is_cast else None
        if cast and self._is_narrow(cast):
            narrow = result.to(cast)
            self._keep(stored_values(narrow), stored_values(result))
            return narrow
        return result
