"""What a file holds. Each entry is in memory only while it is in use."""

import ctypes
import functools
import math
import mmap
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from ..._core.devices import HOST
from ..._core.memory import BITS, span
from ..._core.operators import allclose
from ..._core.text import printable
from ..._torch.private import MissingInTorch
from .sparse import Sparse, as_sparse

LEAST_ERROR = 1e-5  # of a quantized block with a tiny scale, which may have been clamped
_LONGEST_CAUSE = 300
_WORTH_TRIMMING = 2**18  # elements
_MOST_MADE_DENSE = 2**18  # elements of a sparse tensor, which then gets a full diagnosis


class Trouble(Exception):
    """A file cannot be used. The message is one line that starts with its path."""

    def __init__(self, path: Path, cause: object) -> None:
        super().__init__(f"{path}: {one_line(cause)}")


class Unreadable(Trouble):
    """The file may well be sound, but its format is not read, or reading it could run code."""


class Refused(ValueError):
    """The content is past a limit, or of a kind that is not read. It need not be damaged."""


@contextmanager
def blamed_on(path: Path) -> Iterator[None]:
    """Turns an error inside it into a `Trouble` of that file, unless a package is missing."""
    try:
        yield
    except (Trouble, ModuleNotFoundError):
        raise
    except Exception as error:
        raise Trouble(path, error) from None


@contextmanager
def called_damaged(what: str) -> Iterator[None]:
    """Rewords an error inside it as "a truncated or damaged `what`", unless it is a refusal."""
    try:
        yield
    except (Refused, MissingInTorch):
        raise
    except Exception as error:
        # An error that quotes the damaged bytes tells nothing.
        text = one_line(error)
        detail = f" ({text})" if text.isascii() and "\\x" not in printable(text) else ""
        raise ValueError(f"a truncated or damaged {what}{detail}") from None


@dataclass(frozen=True)
class Opaque:
    """An array that the operators cannot read, and that is therefore compared by its bytes."""

    dtype: str
    shape: tuple[int, ...]
    data: torch.Tensor  # its bytes, in row-major order
    caveat: str = ""  # why other bytes need not mean other values


@dataclass(frozen=True)
class Dequantized:
    """Values, and how far their quantization may have moved them."""

    values: torch.Tensor
    dtype: str  # as stored
    rtol: float
    atol: torch.Tensor | None  # broadcasts to the values; None where no bound is known
    scale_rtol: float = 0.0  # what the rounding of the scales adds to `rtol`
    codes: torch.Tensor | None = None  # as stored
    scales: torch.Tensor | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    def map(self, change: Callable[[torch.Tensor], torch.Tensor]) -> "Dequantized":
        """Applies `change`, which moves or selects elements, to the values and to their bounds."""
        atol = None if self.atol is None else change(self.atol.expand_as(self.values))
        return replace(self, values=change(self.values), atol=atol, codes=None, scales=None)


Array = torch.Tensor | Opaque | Dequantized | Sparse


@dataclass(frozen=True, eq=False)
class Entry:
    """One tensor of a file, as a way to read it. Use `loaded` to get its elements.

    `read` gives it as it is stored. `dequantize` gives the values that it stands for, and is None
    unless it is quantized.
    """

    key: str  # "" for a file's only, nameless tensor
    path: Path
    read: Callable[[], Array]
    is_mapped: bool = False  # a view of the file, whose pages can be dropped and read again
    dequantize: Callable[[], Array] | None = None
    is_packed: bool = False  # several codes to an element, which is then no number
    is_scale: bool = False  # or zero point, or anything else that describes another entry
    is_factor: bool = False  # it multiplies other values, so only its relative error matters
    unknown_scheme: str = ""  # why the weight that it is, or describes, cannot be dequantized
    module: str | None = None  # the key of the outermost pickled module that holds it
    is_extra: bool = False  # held by that module, but not in its state_dict()
    has_fixed_rows: bool = False  # its format says in which order RoPE's rows are
    interleaved_heads: int = 0  # if its rows may be in the order of GGUF's queries and keys

    def dequantized(self) -> "Entry":
        """Returns the entry that reads the dequantized values, or itself if it is not quantized."""
        if self.dequantize is None:
            return self
        return replace(self, read=self.dequantize, is_mapped=False)

    def rearranged(self, change: Callable[[torch.Tensor], torch.Tensor]) -> "Entry":
        """Returns an entry that applies `change`, which moves elements, to whatever it reads."""
        return replace(
            self,
            read=lambda: rearranged(_comparable(self.read(), HOST), change),
            dequantize=self.dequantize and (lambda: rearranged(self.dequantized().read(), change)),
            is_mapped=False,
        )


@dataclass(frozen=True, repr=False)
class UncountedValue:
    """A value that tells how a model was stored or last used. If it differs, it is only named."""

    value: object

    def __repr__(self) -> str:
        return repr(self.value)


@dataclass(frozen=True, repr=False)
class LongList:
    """A list with too many numbers to keep, which is compared by its digest."""

    digest: str

    def __repr__(self) -> str:
        return f"numbers with SHA-256 {self.digest[:12]}"


@dataclass(frozen=True)
class Contents:
    """The tensors and the other values that one reader found in a file."""

    entries: list[Entry]
    values: list[tuple[str, object]] = field(default_factory=list)  # a step, a learning rate
    end: int | None = None  # in the file, where more may have been appended


def one_line(cause: object) -> str:
    """Words an error or any other cause as one line of bounded length."""
    text = cause.strerror if isinstance(cause, OSError) and cause.strerror else str(cause)
    return shortened(" ".join(text.split()) or type(cause).__name__)


def shortened(text: str) -> str:
    """Cuts the middle out of a long text.

    A damaged file can put any amount into a key or an error.
    """
    half = _LONGEST_CAUSE // 2
    return text if len(text) <= _LONGEST_CAUSE else f"{text[:half]} ... {text[-half:]}"


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def dtype_of(array: Array) -> str:
    """Names the dtype in which an array is stored, such as "bfloat16" or "Q4_K"."""
    array = array.values if isinstance(array, Sparse) else array
    return dtype_name(array.dtype) if isinstance(array, torch.Tensor) else array.dtype


def check_expansion(nbytes: int) -> None:
    """Raises `Refused` if what a file expands to would take over half of the machine's memory."""
    if nbytes > os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE // 2:
        raise Refused(f"it expands to {nbytes / 2**30:.0f} GiB, over half of the memory")


def mapped(path: Path, start: int, nbytes: int) -> torch.Tensor:
    """Maps part of a file as a tensor of bytes, which leave memory with the tensor."""
    import numpy

    if nbytes == 0:
        return torch.from_numpy(numpy.empty(0, "u1"))
    return torch.from_numpy(numpy.memmap(path, "u1", "c", start, nbytes))


def values_of(array: Array) -> torch.Tensor | None:
    """Gives the numbers of an array, or None if it is opaque or sparse."""
    if isinstance(array, Opaque | Sparse):
        return None
    return array.values if isinstance(array, Dequantized) else array


def bytes_of(array: Array) -> torch.Tensor:
    """Gives the bytes of a plain or an opaque array, in row-major order."""
    if isinstance(array, Opaque):
        return array.data
    assert isinstance(array, torch.Tensor)
    return array.view(BITS[array.element_size()]).contiguous().view(-1).view(torch.uint8)


def rearranged(array: Array, change: Callable[[torch.Tensor], torch.Tensor]) -> Array:
    """Applies `change`, which moves elements. An opaque or a sparse array stays as it is."""
    if isinstance(array, Opaque | Sparse):
        return array
    return array.map(change) if isinstance(array, Dequantized) else change(array)


@functools.cache
def _operators_read(dtype: torch.dtype) -> bool:
    element = torch.zeros(dtype.itemsize, dtype=torch.uint8).view(dtype)
    try:
        allclose(element, element)
    except (TypeError, RuntimeError):
        return False
    return True


def _comparable(stored: Array, device: torch.device) -> Array:
    """Makes an array ready for the operators on `device`, or opaque if they lack its dtype."""
    if isinstance(stored, Opaque | Sparse):
        return stored
    if isinstance(stored, Dequantized):
        atol = None if stored.atol is None else stored.atol.to(device)
        return replace(stored, values=stored.values.to(device), atol=atol)
    nbytes = stored.numel() * stored.element_size()
    if stored.layout != torch.strided and stored.numel() > _MOST_MADE_DENSE:
        return as_sparse(stored, device)
    if stored.layout == torch.strided and nbytes > stored.untyped_storage().nbytes():
        check_expansion(nbytes)
    plain = stored.dequantize() if stored.is_quantized else stored.to_dense()
    if plain.data_ptr() % plain.element_size():  # other zip programs do not align their records
        plain = plain.clone()
    if _operators_read(plain.dtype):
        return plain.to(device)
    return Opaque(dtype_name(plain.dtype), tuple(plain.shape), bytes_of(plain))


def _drop_pages(tensor: torch.Tensor) -> None:
    """Takes a mapped tensor out of this process's memory. The page cache keeps it."""
    last = span(tensor.shape, tensor.stride()) - 1
    storage = tensor.untyped_storage()  # four-bit elements end sooner than their strides say
    end = min(
        tensor.data_ptr() + last * tensor.element_size(), storage.data_ptr() + storage.nbytes()
    )
    start = -(-tensor.data_ptr() // mmap.PAGESIZE) * mmap.PAGESIZE
    length = (end - start) // mmap.PAGESIZE * mmap.PAGESIZE
    if tensor.numel() > 0 and length > 0:
        ctypes.CDLL(None).madvise(
            ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_DONTNEED
        )


class _Heap:
    """Returns freed memory to the system.

    glibc keeps freed blocks of up to 32 MiB, and the next tensor may fit none of them.
    """

    used = 0  # elements since the last trimming, which takes too long to do for every small tensor

    @classmethod
    def trim(cls) -> None:
        if cls.used > _WORTH_TRIMMING and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
            libc.malloc_trim(0)
            cls.used = 0


@contextmanager
def loaded(entry: Entry, device: torch.device) -> Iterator[Array]:
    """Reads an entry for the operators on `device`, and afterwards frees the pages that it mapped.

    A failure to read it raises `Trouble`.
    """
    if not entry.is_mapped:
        _Heap.trim()
    with blamed_on(entry.path):
        stored = entry.read()
        ready = _comparable(stored, device)
        _Heap.used += math.prod(ready.shape)
    pages = stored.data if isinstance(stored, Opaque) else values_of(stored)
    pages = pages if entry.is_mapped else None
    del stored  # `ready` may be a copy of it
    yield ready
    if pages is not None:
        _drop_pages(pages)
