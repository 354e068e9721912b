"""The client of tests/cuda_host/server.cpp, which runs the real CUDA sources on host threads."""

import ctypes
import fcntl
import struct
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import torch

from torchclose._core.comparison import read_statistics

from .process import ROOT
from .reference import DTYPES

NATIVE = Path("build/native")

_NAMES = "Bool Byte Char UInt16 Short UInt32 Int UInt64 Long Float8_e8m0fnu Float8_e5m2 "
_NAMES += "Float8_e5m2fnuz Float8_e4m3fn Float8_e4m3fnuz BFloat16 Half Float Double "
_NAMES += "ComplexHalf ComplexFloat ComplexDouble"
_NAME_OF = dict(zip(DTYPES, _NAMES.split(), strict=True))


def make(target, *variables):
    (ROOT / NATIVE).mkdir(parents=True, exist_ok=True)
    with open(ROOT / NATIVE / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # pytest-xdist's workers share the folder
        subprocess.run(
            ["make", "--silent", "--jobs=2", str(target), *variables], cwd=ROOT, check=True
        )
    return ROOT / target


class Gpu(NamedTuple):
    max_blocks: int
    threads: int
    max_piece: int
    last_blocks_only: int = 0


# Grids small enough to loop, and pieces small enough to split everyday inputs.
SMALL_GPUS = [Gpu(2, 2, 2**31 - 1), Gpu(3, 4, 100), Gpu(1, 1, 2**31 - 1), Gpu(3, 1, 37)]


class Memory(NamedTuple):
    """An operand's bytes: `size` of them, of which all before `ending` are zero."""

    dtype: torch.dtype
    size: int
    ending: bytes
    shift: int = 0
    flags: tuple = (False, False, False)

    @staticmethod
    def of(tensor, is_host_scalar=False):
        last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
        size = (last + 1) * tensor.itemsize if tensor.numel() else 0
        flags = tensor.is_conj(), tensor.is_neg(), is_host_scalar
        data = ctypes.string_at(tensor.data_ptr(), size) if size else b""
        return Memory(tensor.dtype, size, data, tensor.data_ptr() % 16, flags)

    def encode(self):
        numbers = map(int, [*self.flags, self.shift, self.size, len(self.ending)])
        return f" {_NAME_OF[self.dtype]} {' '.join(map(str, numbers))}\n".encode() + self.ending


def optional(memories):
    return b"".join(b" 0 " if x is None else b" 1" + x.encode() for x in memories)


def bits_of(doubles):
    return [struct.unpack("q", struct.pack("d", x))[0] for x in doubles]


def _operand(tensor):
    """One without dimensions is read as a scalar from the host."""
    return Memory.of(tensor, tensor.dim() == 0)


def _layout(tensor, device="cpu"):
    """With the same strides, but without the lazy flags that an operator would resolve."""
    if tensor is None:
        return None
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)


def dims_of(fold, a, b, tolerance):
    """From the library: (size, and the strides of a, b, out, mask and atol), innermost first."""
    layouts = map(_layout, (a, b, tolerance.mask, tolerance.atol_tensor))
    return torch.tensor(torch.ops.torchclose._dims(fold, *layouts)).view(-1, 6).tolist()


class Crashed(Exception):
    """With the sanitizer's report."""


class CudaOnHost:
    def __init__(self, program):
        self.gpu = None  # None takes the small ones in turn
        self.launches = self.declined_pairs = 0  # of the last call
        self._calls = 0
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        # ThreadSanitizer needs the address space that randomization may take.
        self._server = subprocess.Popen(
            ["setarch", "--addr-no-randomize", program],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            env={"PATH": "/usr/bin:/bin", "TSAN_OPTIONS": "halt_on_error=1"},
        )

    def close(self):
        self._server.kill()
        self._server.communicate()
        self._errors.close()

    def request(self, fold, dims, a, b, tolerance):
        extras = (x if x is None else _operand(x) for x in (tolerance.mask, tolerance.atol_tensor))
        numbers = [len(dims), *(n for dim in dims for n in dim)]
        return self.send(fold, tolerance, numbers, a.encode() + b.encode() + optional(extras))

    def send(self, fold, tolerance, numbers, operands):
        self._calls += 1
        gpu = self.gpu or SMALL_GPUS[self._calls % len(SMALL_GPUS)]
        numbers = [*gpu, *bits_of(tolerance[:2]), *tolerance[2:4], *numbers]
        message = " ".join([fold, *(str(int(n)) for n in numbers)]).encode()
        self._server.stdin.write(message + operands)
        self._server.stdin.flush()
        header = self._server.stdout.readline().split()
        if not header:
            self._server.wait()
            self._errors.seek(0)
            raise Crashed(self._errors.read().decode())
        self.launches, self.declined_pairs, size = map(int, header)
        return self._server.stdout.read(size)

    def _run(self, fold, a, b, tolerance):
        dims = dims_of(fold, a, b, tolerance)
        return self.request(fold, dims, Memory.of(a), _operand(b), tolerance)

    def allclose(self, a, b, tolerance):
        return {b"\0": False, b"\1": True}[self._run("allclose", a, b, tolerance)]

    def isclose(self, a, b, tolerance):
        mask = self._run("isclose", a, b, tolerance)
        assert set(mask) <= {0, 1}, "part of the mask was never written"
        laid_out = torch.ops.torchclose.isclose(_layout(a, "meta"), _layout(b, "meta"))
        return torch.tensor(list(mask), dtype=torch.bool).as_strided(
            laid_out.shape, laid_out.stride()
        )

    def compare(self, a, b, tolerance):
        words = torch.frombuffer(
            bytearray(self._run("compare", a, b, tolerance)), dtype=torch.int64
        )
        return read_statistics(words[:6], words[6:].view(torch.float64), a, b)
