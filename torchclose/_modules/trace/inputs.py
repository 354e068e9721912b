"""A model's own copy of the arguments: on its device, and in its dtype only where it insists."""

import functools
import itertools
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence

from ..._core.devices import device_for
from ..._core.dtypes import is_integer
from ..._core.trees import Path, Walk
from ..._running.arguments import CallArguments
from ..tensors import cast, has_floats, onto
from .widening import Float32Run

Inputs = tuple[Sequence[Any], dict[str, Any]]
_R = TypeVar("_R")

# With more real tensors than this, those of one argument, such as a cache, are cast together.
_MOST_TRIED_ALONE = 8


class InputForm(NamedTuple):
    """The arguments that stay on the host, and those that take the model's dtype."""

    on_host: frozenset[Path] = frozenset()
    cast: frozenset[Path] = frozenset()


class InputCopier:
    """Finds the form in which a model takes the arguments, and makes copies in that form."""

    def __init__(self, model: nn.Module, arguments: CallArguments) -> None:
        self._arguments, self._form = arguments, InputForm()
        self._roundings: dict[Path, torch.dtype] = {}  # that the other model insists on
        self._is_shared = False  # whether the other model gets the values that this one does
        tensors, weights = arguments.tensors, [*model.parameters(), *model.buffers()]
        self._dtype = next((x.dtype for x in weights if has_floats(x)), None)
        home = device_for(*tensors.values())
        self._device = next((x.device for x in weights if x.dim()), device_for(*weights))
        self._device = self._device if weights else home
        found = Walk(arguments.tree, arguments.name).met.values()
        sizes = {id(x.batch_sizes) for x in found if isinstance(x, PackedSequence)}
        # One that is kept apart from the rest, as lengths on the host are, stays there.
        self._moving = {
            path: x
            for path, x in tensors.items()
            if x.device != self._device and id(x) not in sizes
            if x.device == home or self._device.type == "cpu"
        }

    def _copy(self, is_wide: bool, path: Path, data: torch.Tensor) -> torch.Tensor:
        copy = data.clone()
        if path in self._roundings:
            copy = cast(copy, self._roundings[path]).to(data.dtype)
        if path in self._moving and path not in self._form.on_host:
            copy = onto(self._device, copy)
        # A recording was made from values that were not rounded for this model.
        if path in self._form.cast and self._dtype and (self._is_shared or not is_wide):
            copy = cast(copy, self._dtype)
        if is_wide and self._is_shared:
            copy = copy.to(Float32Run.widened(copy.dtype))
        return copy.requires_grad_(self._arguments.tensors[path].requires_grad)

    def copies(self, is_wide: bool = False) -> dict[Path, torch.Tensor]:
        """Makes new copies of the tensors, by their paths. `is_wide` is for a run in float32."""
        return self._arguments.copies(functools.partial(self._copy, is_wide))

    def round_like(self, other: "InputCopier") -> bool:
        """Rounds later copies as the other model's are cast, and tells whether that affects any."""
        tensors, dtype, self._is_shared = self._arguments.tensors, other._dtype, True
        paths = other._form.cast - (self._form.cast if dtype == self._dtype else frozenset())
        self._roundings = {
            path: dtype for path in paths if dtype and dtype.itemsize <= tensors[path].itemsize
        }
        return bool(self._roundings)

    def _placements(self) -> Iterator[frozenset[Path]]:
        """Yields the sets of small arguments to try leaving on the host, the empty set first.

        Where all arguments are on the host, only the model can tell lengths from tokens.
        """
        small = [
            path
            for path, x in self._moving.items()
            if x.is_cpu and x.dim() <= (1 if is_integer(x.dtype) else 0)
        ]
        for count in sorted({0, 1, max(len(small) - 1, 0), len(small)}):
            yield from map(frozenset, itertools.combinations(small, count))

    def _castable(self) -> list[frozenset[Path]]:
        """Groups the real arguments that are not in the model's dtype. A group is cast as one."""
        tensors = self._arguments.tensors.items()
        paths = [
            p for p, x in tensors if x.is_floating_point() and self._dtype not in (None, x.dtype)
        ]
        if len(paths) <= _MOST_TRIED_ALONE:
            return [frozenset([path]) for path in paths]
        return [frozenset(x) for _, x in itertools.groupby(paths, lambda path: path[0])]

    def run_in_accepted_form(self, run: Callable[[], _R]) -> _R:
        """Calls `run` in one form after another, and keeps a working one that has no needless cast.

        Returns what `run` gave in that form. So a diffusion model in bfloat16 gets its latents in
        that dtype, and its timesteps as they are. If no form works, it raises the error of the one
        in which every argument is moved and cast.
        """
        groups, errors = self._castable(), dict[InputForm, Exception]()
        everything = frozenset[Path]().union(*groups)

        def attempt(form: InputForm) -> list[_R]:
            kept, self._form = self._form, form
            try:
                return [] if form in errors else [run()]
            except Exception as error:  # a model may refuse a dtype or a device in any way
                traceback.clear_frames(error.__traceback__)  # they hold the run's tensors
                errors[form] = error
                return []
            finally:
                self._form = kept if form in errors else form

        casts = [frozenset[Path](), everything, *(everything - group for group in groups)]
        forms = itertools.starmap(InputForm, itertools.product(self._placements(), casts))
        if not (results := next(filter(None, map(attempt, forms)), [])):
            raise errors[InputForm(cast=everything)]
        for group in groups:
            if group <= self._form.cast:
                results = attempt(self._form._replace(cast=self._form.cast - group)) or results
        return results[0]
