"""The yardstick: limit.cpp, compiled for this processor and run on torch's OpenMP threads."""

import ctypes
import functools
import subprocess
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path

import torch
from timing import medians

LIMIT = "the limit"
# In bytes. Which is best depends on the processor.
PREFETCH_DISTANCES = 0, 512, 1024, 2048


@functools.cache
def _read_both() -> Callable[..., int]:
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_suffix(".cpp"), Path(folder, "limit.so")
        flags = ["-std=c++20", "-O3", "-march=native", "-fopenmp", "-shared", "-fPIC"]
        subprocess.run(["c++", *flags, source, "-o", library], check=True)
        function = ctypes.CDLL(str(library)).read_both
    function.argtypes = [ctypes.c_void_p, ctypes.c_int64] * 3 + [ctypes.c_int] * 2
    return function


def _span(tensor: torch.Tensor) -> tuple[int, int]:
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), (last + 1) * tensor.element_size()


def medians_and_limit(
    contenders: Mapping[str, Callable[[], object]],
    a: torch.Tensor,
    b: torch.Tensor,
    rounds: int,
    fills_mask: bool = False,
) -> dict[str, float]:
    """Each contender's seconds, and under LIMIT those of the quickest loop that only reads.

    The loops read the bytes that `a` and `b` span. With `fills_mask` they also fill a new mask.
    """

    def read(ahead: int) -> int:
        mask = torch.empty(a.numel() * fills_mask, dtype=torch.bool)
        return _read_both()(*_span(a), *_span(b), *_span(mask), torch.get_num_threads(), ahead)

    loops = {f"read {ahead}": functools.partial(read, ahead) for ahead in PREFETCH_DISTANCES}
    seconds = medians({**loops, **contenders}, rounds)
    limit = min(seconds.pop(name) for name in loops)
    return {**seconds, LIMIT: limit}
