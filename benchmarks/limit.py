"""The yardstick: limit.cpp, compiled for this processor and run on torch's OpenMP threads."""

import ctypes
import functools
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch


@functools.cache
def _read_both() -> Callable[..., int]:
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_suffix(".cpp"), Path(folder, "limit.so")
        flags = ["-std=c++20", "-O3", "-march=native", "-fopenmp", "-shared", "-fPIC"]
        subprocess.run(["c++", *flags, source, "-o", library], check=True)
        function = ctypes.CDLL(str(library)).read_both
    function.argtypes = [ctypes.c_void_p, ctypes.c_int64] * 3 + [ctypes.c_int]
    return function


def _span(tensor: torch.Tensor) -> tuple[int, int]:
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), (last + 1) * tensor.element_size()


def reader(a: torch.Tensor, b: torch.Tensor, fills_mask: bool = False) -> Callable[[], object]:
    """Reads the bytes that the two span. With `fills_mask` it also fills a new mask."""

    def run() -> int:
        mask = torch.empty(a.numel() * fills_mask, dtype=torch.bool)
        return _read_both()(*_span(a), *_span(b), *_span(mask), torch.get_num_threads())

    return run
