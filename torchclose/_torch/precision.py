"""Runs PyTorch code in more precision than it asks for, and finds out what it does ask for."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from .stored import stored_values, with_values

__tracebackhide__ = True

aten = torch.ops.aten

# What these draw from one seed depends on the dtype.
_DRAWS = {
    *(aten.rand, aten.rand_like, aten.randn, aten.randn_like, aten.uniform_, aten.normal_),
    *(aten.bernoulli, aten.bernoulli_, aten.exponential_, aten.cauchy_, aten.log_normal_),
    aten.native_dropout,
}


def is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def coarsest(dtypes: Iterable[torch.dtype]) -> torch.dtype:
    real = (dtype.to_real() for dtype in dtypes if is_inexact(dtype))
    return max(real, key=lambda dtype: torch.finfo(dtype).eps)


def nodes_under(outputs: Iterable[torch.Tensor]) -> set[Any]:
    pending = [output.grad_fn for output in outputs if output.grad_fn]
    seen = set(pending)
    while pending:
        following = {edge for edge, _ in pending.pop().next_functions if edge} - seen
        seen |= following
        pending += following
    return seen


def dtypes_into(nodes: Iterable[Any]) -> set[torch.dtype]:
    """Of the gradients that these nodes of a graph take."""
    entries = (entry for node in nodes for entry in node._input_metadata)
    # An output that is not differentiable has an entry with no shape, which reads as float32.
    return {entry.dtype for entry in entries if entry.is_nested_tensor or entry.shape}


def matmul_dtype(device: torch.device) -> torch.dtype:
    """A dtype as precise as float32 matrix products are allowed to be. TF32 has float16's bits."""
    backend: Any = torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn
    reduced = {"tf32": torch.float16, "bf16": torch.bfloat16}
    return reduced.get(backend.matmul.fp32_precision, torch.float32)


class _EagerMode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # Nothing is compiled under these modes, and importing the compiler takes seconds.
        return False


class RecordedDraws(_EagerMode):
    """Keeps the random numbers of a run, for `Widened` to use again."""

    def __init__(self) -> None:
        super().__init__()
        self.draws: list[torch.Tensor] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func.overloadpacket in _DRAWS:
            self.draws.append(tree_leaves(result)[-1].clone())
        return result


class Grid:
    """The values of a dtype, scaled by a factor from 1 to 2 so that they round differently."""

    def __init__(self, dtype: torch.dtype, like: torch.dtype, factor: float) -> None:
        """As precise as `dtype`, and with the range of `like`."""
        self._eps, self._factor = torch.finfo(dtype).eps, factor
        self._least_exponent = math.frexp(torch.finfo(like).tiny)[1]

    def round_(self, tensor: torch.Tensor) -> None:
        values = torch.view_as_real(tensor) if tensor.is_complex() else tensor
        scaled = values.double() * self._factor
        exponent = scaled.frexp().exponent.clamp(min=self._least_exponent)
        spacing = exponent.double().exp2() * (self._eps / 2)
        values.copy_((scaled / spacing).round() * spacing / self._factor)


class Widened(_EagerMode):
    """Every operator computes in `dtype` at least, whatever it is given or asked to return.

    A narrower tensor is read and written through a wide copy of its storage, so its views stay
    views and it is never changed itself. With a `grid`, each result is rounded to that.
    """

    def __init__(
        self, dtype: torch.dtype, draws: list[torch.Tensor], grid: Grid | None = None
    ) -> None:
        super().__init__()
        self._dtype, self._draws, self._grid = dtype, iter(draws), grid
        # Holding the narrow storage keeps its address from being used again.
        self._copies: dict[tuple[int, torch.dtype], tuple[Any, torch.UntypedStorage]] = {}
        # Autograd insists that a gradient has its tensor's dtype.
        self.keeps_casts = False

    def _is_narrow(self, dtype: torch.dtype) -> bool:
        return is_inexact(dtype) and dtype.to_real().itemsize < self._dtype.itemsize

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
        if (storage._cdata, real) not in self._copies:
            whole = torch.empty(0, dtype=real, device=value.device).set_(storage)
            self._keep(value, self._rounded(whole.to(self._dtype)))
        wide = torch.empty(0, dtype=self._wide(value.dtype), device=value.device)
        _, copy = self._copies[storage._cdata, real]
        wide.set_(copy, value.storage_offset(), value.shape, value.stride())
        wide = wide.conj() if value.is_conj() else wide
        return wide._neg_view() if value.is_neg() else wide

    def _keep(self, narrow: torch.Tensor, wide: torch.Tensor) -> None:
        storage = narrow.untyped_storage()
        self._copies[storage._cdata, narrow.dtype.to_real()] = storage, wide.untyped_storage()

    def _rounded(self, value: Any) -> Any:
        if self._grid and isinstance(value, torch.Tensor) and is_inexact(value.dtype):
            values = stored_values(value)
            self._grid.round_(values.conj() if values.is_conj() else values)
        return value

    def _replayed(self, func: Any, args: Any, result: Any) -> Any:
        draw = next(self._draws, None)
        if draw is None:
            raise RuntimeError("it draws other random numbers in more precision")
        if func.overloadpacket is aten.native_dropout:
            kept = 1 - args[1] if args[2] is not False else 1
            return args[0] * draw / (kept or 1), draw
        return result.copy_(draw)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is aten.view.dtype and (is_inexact(args[0].dtype) or is_inexact(args[1])):
            raise RuntimeError("it reads the bits of floating-point numbers")
        if torch.Tag.inplace_view in func.tags or (
            func.is_view and args[0].layout == torch.strided
        ):
            return func(*args, **kwargs)
        wide_args, wide_kwargs = tree_map(self.widen, (args, kwargs))
        result = func(*wide_args, **wide_kwargs)
        if func.is_view:
            return result
        if func.overloadpacket in _DRAWS:
            result = self._replayed(func, wide_args, result)
        result = tree_map(lambda value: self._rounded(self.widen(value)), result)
        cast = kwargs.get("dtype") if self.keeps_casts and func is aten._to_copy.default else None
        if cast and self._is_narrow(cast):
            narrow = result.to(cast)
            self._keep(stored_values(narrow), stored_values(result))
            return narrow
        return result
