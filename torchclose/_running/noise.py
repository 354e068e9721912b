"""The same call with random roundings: Monte Carlo arithmetic, on PyTorch's operators.

A run moves what each operator takes and returns by up to one rounding. How far several such runs
spread around the exact result is the error that a right implementation may have, element by
element. `_core/judge/noise.py` draws the conclusions.
"""

import math
import random
from functools import partial
from typing import Any, NamedTuple

import torch

from .._core.dtypes import is_float8, is_integer
from .._core.memory import has_plain_memory, write
from .._core.precision import WORST_ERROR, Precision, computing_precision, precision_of
from .._torch.modes import Handler, argument_of, mapped, tensors_in, written_by

__tracebackhide__ = True

# A kernel may feed these from its own dtype, whatever the reference has cast to.
_MATMULS = {"mm", "bmm", "addmm", "baddbmm", "addbmm", "mv", "addmv", "dot", "_grouped_mm"}
_CASTS = {"_to_copy", "copy"}
# These give the indices of some scores along `dim`, whose default stands here.
_SELECTIONS = {"topk": -1, "sort": -1, "kthvalue": -1, "max": 0, "min": 0, "median": 0}
_SELECTIONS |= {"argmax": None, "argmin": None}  # type: ignore[dict-item]

_FLOAT32 = precision_of(torch.float32)
# A prime, so that the random numbers repeat in step with no dimension.
_POOL = 131_071
_COARSE_STEP = 2.0**-9  # a few of these change a rounding to bfloat16
# The last bits of each number in a probe. Arithmetic keeps them once in 4096 times.
_MARK, _MARK_BITS = 0xA5B, 0xFFF


def _is_rounded(value: Any) -> bool:
    """float8 holds codes: the cast to it is part of what a function computes."""
    dtype = value.dtype if isinstance(value, torch.Tensor) else value
    return isinstance(dtype, torch.dtype) and not (is_integer(dtype) or is_float8(dtype))


def _at_least_float32(value: Any) -> Any:
    is_dtype = isinstance(value, torch.dtype) and _is_rounded(value)
    return torch.promote_types(value, torch.float32) if is_dtype else value


def _applied(func: Any, args: Any, kwargs: Any, change: Any) -> Any:
    return func(*mapped(change, args), **{key: mapped(change, x) for key, x in kwargs.items()})


def _name_of(func: Any) -> str:
    return str(func.overloadpacket.__name__).removesuffix("_")


def _is_draw(func: Any) -> bool:
    """Random numbers depend on the dtype. Fused attention has the tag for its dropout alone."""
    return torch.Tag.nondeterministic_seeded in func.tags and "attention" not in func.__name__


def _form(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.dtype, value.shape
    return tuple(map(_form, value)) if isinstance(value, list | tuple) else value


class _Operation(NamedTuple):
    """What an operator does with arguments of certain dtypes and shapes."""

    dtypes: list[torch.dtype]  # of the tensors that it returns
    rounds: bool  # or it only moves and chooses values
    selects: bool  # it returns the indices of values that it chose
    terms: int  # of its longest sum


class RoundingNoise:
    """Makes the handlers for the noisy runs of one function.

    `working` is the dtype in which the implementation under test works. Products and fused
    backward operators get its roundings. Other operators keep their own, so that what the
    function computes in float32, such as RoPE's angles, stays as strict.
    """

    def __init__(self, working: torch.dtype) -> None:
        self._working = precision_of(working)
        self._products = self._working
        self._operations: dict[Any, _Operation] = {}
        self._pools: dict[tuple[float, torch.dtype, torch.device], torch.Tensor] = {}
        generator = torch.Generator().manual_seed(0)
        self._uniform = torch.rand(
            2 * _POOL, generator=generator, dtype=torch.float32, device="cpu"
        )
        self._uniform = 2 * self._uniform - 1
        self._offsets, self._size = random.Random(0), 1.0

    def handler(self, seed: int, size: float = 1.0) -> Handler:
        """Returns the handler for one run, which the seed decides. `size` is in roundings."""
        self._offsets, self._size = random.Random(seed), size
        return self._run

    def _factors(self, like: torch.Tensor, eps: float) -> torch.Tensor:
        """Random numbers within `eps` of 1, in float32 or more."""
        dtype = _at_least_float32(like.dtype)
        if (pool := self._pools.get((eps, dtype, like.device))) is None:
            pool = self._uniform.to(dtype)
            pool = pool + 1j * pool.flip(0) if dtype.is_complex else pool
            pool = self._pools[eps, dtype, like.device] = (1 + eps * pool).to(like.device)
        start, count = self._offsets.randrange(_POOL), like.numel()
        if count > _POOL:
            pool, start = pool[start : start + _POOL].expand(count // _POOL + 1, -1).reshape(-1), 0
        return pool[start : start + count].view(like.shape)

    def moved(self, tensor: torch.Tensor, eps: float) -> torch.Tensor:
        """Returns a copy in float32 or more, with each element moved by up to `eps` of itself."""
        return tensor * self._factors(tensor, eps * self._size)

    def _only_moves(self, func: Any, args: Any, kwargs: Any) -> bool:
        """Whether random numbers that end in a mark come out with it, or as whole numbers."""

        def marked(value: Any) -> Any:
            if not (isinstance(value, torch.Tensor) and _is_rounded(value)):
                is_kept = not any(value is x for x in written)
                return _at_least_float32(value) if is_kept else value.clone()
            like = torch.empty_like(value, dtype=torch.float32)
            bits = (self._factors(like, 0.3) * 0.7).view(torch.int32) & ~_MARK_BITS | _MARK
            copy = bits.view(torch.float32).to(_at_least_float32(value.dtype))
            copies.extend(copy for x in written if x is value)
            return copy

        def is_unrounded(x: torch.Tensor) -> bool:
            x = x.real.float()
            is_kept = (x.view(torch.int32) & _MARK_BITS == _MARK) | (x == x.round())
            for number in (number for number in args if isinstance(number, float)):
                is_kept |= x == number  # a fill, or a bound
            return bool(is_kept.all())

        written, copies = written_by(func, args, kwargs), list[torch.Tensor]()
        try:
            results = tensors_in(_applied(func, args, kwargs, marked), copies)
        except (RuntimeError, TypeError):
            return False
        return all(is_unrounded(x) for x in results if _is_rounded(x))

    def _survey(self, func: Any, args: Any, kwargs: Any) -> _Operation:
        """Tries an operator once, to learn its result's dtypes, and whether and how it rounds."""
        name, written = _name_of(func), written_by(func, args, kwargs)
        spared = {id(x): x.clone() for x in written}
        outputs = tensors_in(_applied(func, args, kwargs, lambda x: spared.get(id(x), x)))
        inputs = tensors_in(*args, *kwargs.values())
        if not all(map(has_plain_memory, outputs)):
            rounds = False
        elif name in _CASTS:
            rounds = len({x.dtype for x in inputs + outputs}) > 1
            rounds = rounds and not any(is_integer(x.dtype) for x in outputs)
        else:
            # The probe must not change which random numbers this run gets.
            offsets, self._offsets = self._offsets, random.Random(0)
            rounds = any(map(_is_rounded, outputs + written)) and not (
                func.namespace == "aten" and self._only_moves(func, args, kwargs)
            )
            self._offsets = offsets
        if name in _CASTS or torch.Tag.pointwise in func.tags:
            terms = 1
        elif name.endswith("mm") and name in _MATMULS:
            terms = inputs[-1].shape[-2]
        else:
            fewest = min((x.numel() for x in outputs), default=0) or math.inf
            terms = int(max(max(*x.shape, x.numel() / fewest, 1) for x in inputs))
        has_indices = any(x.dtype == torch.int64 for x in outputs)
        selects = has_indices and (name in _SELECTIONS or "max_pool" in name)
        return _Operation([x.dtype for x in outputs], rounds, selects, terms)

    def _operand_precision(self, name: str, device: torch.device) -> Precision | None:
        """What the implementation under test may round this operator's operands to."""
        if name in _MATMULS or "convolution" in name or "attention" in name:
            # A backward pass may come after the function has put the flag of TF32 back.
            allowed = computing_precision(self._working.dtype, device, "convolution" in name)
            self._products = max(self._products, allowed, key=lambda x: x.eps)
            return self._products
        return self._working if "backward" in name else None

    def _run(self, func: Any, args: Any, kwargs: Any) -> Any:
        is_operator = hasattr(func, "is_view")
        if not is_operator or func.is_view or torch.Tag.inplace_view in func.tags or _is_draw(func):
            return func(*args, **kwargs)
        inputs = tensors_in(*args, *kwargs.values())
        if not (any(map(_is_rounded, inputs)) and all(map(has_plain_memory, inputs))):
            return func(*args, **kwargs)
        if kwargs.get("non_blocking"):  # the result is read at once
            kwargs = kwargs | {"non_blocking": False}
        key = func, _form(args), _form(tuple(kwargs.items()))
        if (operation := self._operations.get(key)) is None:
            operation = self._operations[key] = self._survey(func, args, kwargs)
        if not (operation.rounds or operation.selects):
            return func(*args, **kwargs)
        return self._with_noise(func, args, kwargs, inputs, operation)

    def _with_noise(
        self, func: Any, args: Any, kwargs: Any, inputs: list[torch.Tensor], operation: _Operation
    ) -> Any:
        """Runs an operator on moved operands, and moves and rounds what it returns or writes."""
        name, written = _name_of(func), written_by(func, args, kwargs)
        coarse = self._operand_precision(name, inputs[0].device)
        if name in _CASTS:
            coarse = precision_of(*filter(_is_rounded, operation.dtypes))

        def summing(dtype: torch.dtype) -> float:
            """Kernels add in float32 or more. Rounded up, so that there are few pools."""
            roundings = 2.0 ** math.ceil(math.log2(max(operation.terms, 1)) / 2) / 2
            return min(precision_of(dtype).eps, _FLOAT32.eps) * roundings

        def operand(tensor: torch.Tensor) -> torch.Tensor:
            own = precision_of(tensor.dtype).eps
            if not operation.rounds:  # just enough to decide between equal scores
                return self.moved(tensor, min(own, _FLOAT32.eps))
            if coarse and name in _CASTS and own > coarse.eps:
                own *= WORST_ERROR  # a kernel may stay in the narrow dtype, and round once more
            moved = self.moved(tensor, max(own, summing(tensor.dtype), coarse.eps if coarse else 0))
            if coarse and coarse.tiny > _FLOAT32.tiny:  # float16's subnormal numbers are coarser
                step = tensor.sgn() * coarse.rounding(0)
                moved += step * (self._factors(tensor, 1.0) - 1)
            return moved

        def stored(wide: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
            if operation.rounds and _is_rounded(wide) and _is_rounded(dtype):
                wide = self.moved(wide, max(precision_of(dtype).eps / 2, summing(dtype)))
            return wide.to(dtype)

        operands = {id(x): operand(x) for x in inputs if _is_rounded(x)}
        try:
            result = _applied(
                func, args, kwargs, lambda x: operands.get(id(x), _at_least_float32(x))
            )
        except (RuntimeError, TypeError):  # it takes no other dtypes than it was given
            operands = {id(x): operands[id(x)].to(x.dtype) for x in inputs if _is_rounded(x)}
            result = _applied(func, args, kwargs, lambda x: operands.get(id(x), x))
        if name == "_softmax_backward_data":
            result = result + self._row_sum_noise(*args[:3])
        originals = {id(operands[id(x)]): x for x in written if id(x) in operands}
        for original in originals.values():
            values = stored(operands[id(original)], original.dtype)
            is_resized = values.shape != original.shape  # as `out=` may be
            write(original.resize_(values.shape) if is_resized else original, values)
        dtypes = iter(operation.dtypes)

        def returned(value: Any) -> Any:
            if not isinstance(value, torch.Tensor):
                return value
            dtype = next(dtypes)
            return originals[id(value)] if id(value) in originals else stored(value, dtype)

        return mapped(returned, result)

    def _row_sum_noise(
        self, incoming: torch.Tensor, output: torch.Tensor, dim: int
    ) -> torch.Tensor:
        """Fused attention takes each row's sum from its own rounded output."""
        row = incoming.to(_at_least_float32(incoming.dtype)).square().mean(dim, True).sqrt()
        eps = precision_of(self._working.dtype, incoming.dtype).eps
        return output * (self.moved(row, eps) - row)


def nudged(
    tensor: torch.Tensor, run: int, keeps_equals: bool, is_coarse: bool = False
) -> torch.Tensor:
    """Other values, so near that only roundings should change with them.

    Each element moves by up to a rounding. All shrink by `run` roundings too, or their sums would
    round as before. Whole numbers stay, since they may be labels, masks or a triangle's zeros.
    With `keeps_equals`, equal elements move alike, so that a symmetry survives. `is_coarse`
    takes steps that also change how a kernel rounds to fewer bits than its arguments have.
    """
    if not (_is_rounded(tensor) and has_plain_memory(tensor)):
        return tensor
    eps, wide = precision_of(tensor.dtype).eps, tensor.to(_at_least_float32(tensor.dtype))
    if keeps_equals:
        keys = (wide.abs().frexp().mantissa / eps).nan_to_num(0, 0, 0).long()
    else:
        keys = torch.arange(tensor.numel(), device=tensor.device).view(tensor.shape)
    scrambled = (keys % _POOL + 1000 * (run + 1)).square() % _POOL
    steps = (scrambled % 3 + (run - 1)).to(wide.dtype)
    moved = (wide - wide * steps * (max(4 * eps, _COARSE_STEP) if is_coarse else eps)).to(
        tensor.dtype
    )
    # Every large number is whole, and says nothing by that.
    is_whole = (wide == wide.real.round()) & (wide.abs() < 1 / eps)
    return moved.where(~is_whole & moved.isfinite(), tensor)


class Selection(NamedTuple):
    """A top-k, a sort or an argmax that a function ran. The scores' last dimension is chosen in."""

    scores: torch.Tensor
    indices: torch.Tensor
    is_stable: bool


def noting_selections(selections: list[Selection], inner: Handler) -> Handler:
    """Wraps a handler, so that each top-k, sort and argmax is appended to `selections`."""
    return partial(_note_selection, selections, inner)


def _note_selection(
    selections: list[Selection], inner: Handler, func: Any, args: Any, kwargs: Any
) -> Any:
    result = inner(func, args, kwargs)
    if hasattr(func, "overloadpacket") and (name := _name_of(func)) in _SELECTIONS:
        scores, indices = args[0], tensors_in(result)[-1]
        is_pair = isinstance(result, tuple | list) or name.startswith("arg")
        if is_pair and scores.dim() and scores.numel():
            dim = argument_of(func, args, kwargs, "dim", _SELECTIONS[name])
            if dim is None:
                scores, indices, dim = scores.flatten(), indices.view(1), 0
            indices = indices if indices.dim() == scores.dim() else indices.unsqueeze(dim)
            scores, indices = (x.movedim(dim, -1).clone() for x in (scores, indices))
            selections.append(Selection(scores, indices, bool(kwargs.get("stable"))))
    return result
