"""Memory whose contents are known: each tensor lies between guards, and starts as a fill."""

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ..._core.dtypes import is_integer
from ..._core.memory import BITS, has_plain_memory, span, write
from ..._core.text import counted
from ..._torch.modes import run_from_inside

__tracebackhide__ = True

# Each fill is one byte, repeated. A maximum or a minimum may ignore a NaN, but not a huge number.
ZEROS, NAN, LARGE, NEGATIVE = 0x00, 0xFF, 0x7B, 0xFB

_LEAST_GUARD = 1 << 16  # bytes, which hold a tile of 128 by 128 in float32
# Another device's storage may be a handle, as on MPS, and no address that can be cut.
TYPES_WITH_GUARDS = {"cpu", "cuda", "xpu"}

_EMPTY = (
    "empty",
    "empty_like",
    "new_empty",
    "empty_strided",
    "new_empty_strided",
    "empty_permuted",
)
_WRITTEN = (
    *("zeros", "zeros_like", "new_zeros", "ones", "ones_like", "new_ones"),
    *("full", "full_like", "new_full", "clone", "_to_copy"),
)


def is_guardable(tensor: Any) -> bool:
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and has_plain_memory(tensor)
    return is_plain and tensor.numel() > 0 and not (tensor.is_conj() or tensor.is_neg())


def filled(count: int, like: torch.Tensor, fill: int) -> torch.Tensor:
    """Returns the bytes of `count` elements that hold a fill, with a row for each element.

    Integers may be indices, so they hold 0 or 1, and nothing that would lead far out of bounds.
    """
    is_raw = not is_integer(like.dtype) or (like.dtype in (torch.uint8, torch.int8) and fill == NAN)
    rows = torch.full((count, like.itemsize), fill * is_raw, dtype=torch.uint8, device=like.device)
    if fill in (NAN, LARGE) and not is_raw:
        rows[:, 0] = 1
    return rows


class _Guarded(NamedTuple):
    name: str
    rows: torch.Tensor
    clean: torch.Tensor  # one row, as it was filled
    start: int
    shape: Sequence[int]
    strides: Sequence[int]

    def damage(self) -> torch.Tensor:
        """How many elements were written before the tensor, between its own, and after it."""
        length = span(self.shape, self.strides)
        words = self.rows.view(BITS[min(self.rows.shape[1], 8)])
        changed = words != self.clean.view(words.dtype)
        changed = changed.any(1) if changed.shape[1] > 1 else changed.view(-1)
        if length > torch.Size(self.shape).numel():
            changed.as_strided(self.shape, self.strides, self.start).fill_(False)
        else:
            changed[self.start : self.start + length] = False
        parts = changed.tensor_split([self.start, self.start + length])
        return torch.stack([part.count_nonzero() for part in parts])


class GuardedMemory:
    """Allocates the tensors of one call of the kernel between guards, and checks those afterwards.

    A guard is memory of known contents beside a tensor. Called as a handler of operators, this
    object also takes over what the kernel allocates, which starts as the fill `fresh`.
    """

    def __init__(self, fresh: int) -> None:
        self._fresh = fresh
        self._live: dict[int, _Guarded] = {}
        self._freed: list[int] = []
        self._streams: dict[torch.device, torch.cuda.Stream] = {}
        self._damage: list[tuple[str, torch.Tensor]] = []

    def allocate(
        self, name: str, like: torch.Tensor, strides: Sequence[int], offset: int, fill: int
    ) -> torch.Tensor:
        """Returns a tensor between guards, all of which holds `fill`.

        Its storage ends where it does, and begins `offset` elements before it.
        """
        if like.is_cuda:
            self._streams.setdefault(like.device, torch.cuda.current_stream(like.device))
        length = offset + span(like.shape, strides)
        before = _LEAST_GUARD // like.itemsize if like.device.type in TYPES_WITH_GUARDS else 0
        # A kernel that uses the wrong strides runs on for up to the tensor's own size.
        after = max(before, like.numel()) if before else 0
        rows = filled(before + length + after, like, fill)
        storage = rows.untyped_storage()
        if before:
            storage = storage[before * like.itemsize : (before + length) * like.itemsize]
            clean = rows[0].clone()
            self._live[id(rows)] = _Guarded(name, rows, clean, before + offset, like.shape, strides)
            weakref.finalize(storage, self._freed.append, id(rows))
        tensor = torch.empty(0, dtype=like.dtype, device=like.device)
        return tensor.set_(storage, offset, like.shape, strides)

    def _retire(self, key: int) -> None:
        if guarded := self._live.pop(key, None):
            self._damage.append((guarded.name, guarded.damage()))

    def __call__(self, func: Any, args: Any, kwargs: Any) -> Any:
        name = func.name().removeprefix("aten::").partition(".")[0]
        outs = [x for x in kwargs.values() if isinstance(x, torch.Tensor)]
        if (
            name == "resize_"
            and type(args[0]) is torch.Tensor
            and not args[0].untyped_storage().nbytes()
        ):
            result = func(*args, **kwargs)
            return result.set_(self._fresh_like(result, name)) if is_guardable(result) else result
        if name in ("resize_", "resize_as_") or (outs and name.find("::") < 0):
            return _with_room(func, args, kwargs, args[:1] if name.startswith("resize_") else outs)
        result = run_from_inside(self, func, args, kwargs)
        if name not in _EMPTY + _WRITTEN or not is_guardable(result) or _is_in_transit(kwargs):
            return result
        if result.is_cuda and torch.cuda.current_stream(result.device) != self._stream(result):
            # It may be from the pool of a CUDA graph, which accounts for every tensor in it.
            return self._poisoned(result) if name in _EMPTY else result
        fresh = self._fresh_like(result, name)
        return fresh if name in _EMPTY else fresh.copy_(result)

    def _stream(self, tensor: torch.Tensor) -> torch.cuda.Stream:
        """On which the call began."""
        return self._streams.get(tensor.device) or torch.cuda.default_stream(tensor.device)

    def _poisoned(self, tensor: torch.Tensor) -> torch.Tensor:
        write(tensor, filled(1, tensor, self._fresh).view(tensor.dtype).view(()))
        return tensor

    def _fresh_like(self, result: torch.Tensor, name: str) -> torch.Tensor:
        while self._freed:  # or a loop's temporaries would all stay in memory
            self._retire(self._freed.pop())
        described = f"a new tensor of shape {list(result.shape)}, from `{name.strip('_')}`"
        return self.allocate(described, result, result.stride(), 0, self._fresh)

    def overruns(self) -> dict[str, str]:
        """Returns a sentence for each guard or gap that was written to, keyed by that place."""
        for key in list(self._live):
            self._retire(key)
        found = {}
        for device in {counts.device for _, counts in self._damage}:
            here = [(name, counts) for name, counts in self._damage if counts.device == device]
            table = torch.stack([counts for _, counts in here]).tolist()
            for (name, _), counts in zip(here, table, strict=True):
                sides = ("before the start of", "in the gaps of", "past the end of")
                for side, count in zip(sides, counts, strict=True):
                    if count:
                        place = f"{side} {name}"
                        found[place] = f"wrote out of bounds: {counted(count, 'element')} {place}"
        return found


def _is_in_transit(kwargs: Any) -> bool:
    """A non-blocking copy may not have arrived, and pinned memory is there to receive one."""
    return bool(kwargs.get("non_blocking") or kwargs.get("pin_memory"))


def _with_room(func: Any, args: Any, kwargs: Any, written: Sequence[torch.Tensor]) -> Any:
    """A storage between guards cannot grow, so a tensor that must grow moves out of it."""
    places = [(x, x.storage_offset(), x.shape, x.stride()) for x in written if is_guardable(x)]
    try:
        return func(*args, **kwargs)
    except RuntimeError as error:
        if "not resizable" not in str(error):
            raise
    for tensor, *place in places:
        tensor.set_(tensor.untyped_storage().clone(), *place)  # type: ignore[call-overload]
    return func(*args, **kwargs)
