"""Runs the operators of one recorded pass again under vmap, on many inputs at once.

The user's code never runs under vmap, where it could take another path, keep a batched tensor or
warn. It runs plainly while its operators are recorded, and only PyTorch's own are replayed. What
it does between operators, in NumPy or in an extension, is missing from the recording. So a pass
that may read values there is not replayed, and a replay counts only once it has reproduced plain
passes on other inputs.
"""

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch

from ..._core.judge import gradient as limits
from ..._core.precision import precision_of
from ..._running.unseen import with_unseen_reads
from ..._running.watch import storage_of
from ..._running.wider import Widened
from ..._torch.context import isolated
from ..._torch.modes import intercepted, mapped, run_plainly, tensors_in, written_by

__tracebackhide__ = True

_R = TypeVar("_R")


class _Operand(NamedTuple):
    """A recorded tensor. Holding it keeps any other from taking its place in memory."""

    place: tuple[Any, ...]
    tensor: torch.Tensor


class _Step(NamedTuple):
    operator: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: list[_Operand]


class BatchedReplay:
    """A handler of operators that records one pass, to repeat it for other values of one tensor.

    Tensors are known by their place in memory, so all aliases of one are the same operand. A
    tensor that no recorded operator made is a constant.

    Args:
        variable: The tensor whose values differ from pass to pass.
        mode: Runs the operators in more precision, both when recording and when replaying.
    """

    def __init__(self, variable: torch.Tensor, mode: Widened | None) -> None:
        self._mode = mode
        self._steps: list[_Step] = []
        self._places: set[tuple[Any, ...]] = set()
        self._elements = 0  # in all operands
        self._is_replayable = True
        self._variables = [self._operand(x) for x in (variable, self._widen(variable))]
        self._writable = {storage_of(x.tensor) for x in self._variables}

    def _widen(self, tensor: torch.Tensor) -> torch.Tensor:
        return self._mode.widen(tensor) if self._mode else tensor

    def _operand(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        if type(value) not in (torch.Tensor, torch.nn.Parameter) or not (
            storage_of(value) or (value.layout == torch.strided and not value.numel())
        ):
            self._is_replayable = False
            return value
        layout = value.data_ptr(), value.shape, value.stride()
        place = *layout, value.dtype, value.device, value.is_conj(), value.is_neg()
        if place not in self._places:
            self._places.add(place)
            self._elements += value.numel()
        return _Operand(place, value)

    @property
    def batch_size(self) -> int:
        """How many passes fit in the memory for a batch. vmap may copy a constant for each."""
        return limits.MOST_BATCHED_ELEMENTS // max(self._elements, 1)

    def record(self, work: Callable[[], _R]) -> _R:
        """Runs the pass, which must have this object as its handler, and returns its result."""
        result, has_unseen_reads = with_unseen_reads(work)
        self._is_replayable = self._is_replayable and not has_unseen_reads
        return result

    def _may_replay(self, func: Any, args: Any, kwargs: Any) -> bool:
        """A custom operator may have a vmap rule or effects of its own, and constants must stay."""
        if func.namespace != "aten" or self.batch_size < limits.LEAST_BATCH:
            return False
        written = written_by(func, args, kwargs)
        if torch.Tag.inplace_view in func.tags:
            written = [args[0]]
        return all(storage_of(x) in self._writable for x in written)

    def __call__(self, func: Any, args: Any, kwargs: Any) -> Any:
        run = self._mode or run_plainly
        self._is_replayable = self._is_replayable and self._may_replay(func, args, kwargs)
        if not self._is_replayable:
            return run(func, args, kwargs)
        taken = set(map(storage_of, tensors_in(*args, *kwargs.values())))
        operands = mapped(self._operand, args)
        keywords = {key: mapped(self._operand, x) for key, x in kwargs.items()}
        result = run(func, args, kwargs)
        results = tensors_in(result)
        self._writable |= set(map(storage_of, results)) - taken
        self._steps.append(_Step(func, operands, keywords, [*map(self._operand, results)]))
        return result

    def _one_pass(self, outputs: list[_Operand], variable: torch.Tensor) -> list[torch.Tensor]:
        values = {x.place: variable for x in self._variables}

        def value_of(x: Any) -> Any:
            return values.get(x.place, x.tensor) if isinstance(x, _Operand) else x

        for operator, args, kwargs, operands in self._steps:
            keywords = {key: mapped(value_of, x) for key, x in kwargs.items()}
            results = tensors_in(operator(*mapped(value_of, args), **keywords))
            if "empty" in operator.__name__:  # unseen code may have filled it with indices
                results[0].zero_()
            values.update((x.place, result) for x, result in zip(operands, results, strict=True))
        return [value_of(x) for x in outputs]

    def run(self, outputs: Sequence[torch.Tensor], batch: torch.Tensor) -> list[torch.Tensor]:
        """Returns what the recorded `outputs` become for each value of the variable in `batch`.

        It raises if the recording or vmap does not allow that, as for random numbers or for a
        branch on the variable's values.
        """
        operands = [self._operand(x) for x in outputs]
        if not self._is_replayable or self.batch_size < limits.LEAST_BATCH:
            raise RuntimeError("the recorded operators cannot be batched")
        replay = partial(torch.vmap(partial(self._one_pass, operands)), batch.clone())
        # vmap warns where it has no rule for an operator, and loops over the batch instead.
        with isolated(), torch.no_grad(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            results = intercepted(self._mode, replay) if self._mode else replay()
        return [self._widen(x.detach()) for x in results]


def require_agreement(replayed: torch.Tensor, plain: torch.Tensor) -> None:
    """Raises unless the results differ only by rounding in float64.

    Both have a row for each of several passes. An element that has cancelled is rounded as its
    terms are, whose size shows in how far it moves from pass to pass.
    """
    finite = plain.nan_to_num(0, 0, 0)
    sizes, movement = finite.abs(), finite.amax(0) - finite.amin(0)
    terms = (sizes + limits.TERMS_PER_MOVEMENT * movement).clamp(max=sizes.max())
    allowed = limits.ROUNDINGS_OF_REPLAY * precision_of(torch.float64).eps * terms
    if not ((replayed == plain) | ((replayed - plain).abs() <= allowed)).all():
        raise RuntimeError("the replay does not give the results of plain passes")
