"""Builds and starts the device "strict" of tests/strict_device, and counts its traffic.

It changes the whole process, so its tests run apart from the others: pytest --strict-device.
"""

import contextlib
import ctypes
import fcntl
import traceback
import types
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

import torchclose
from torchclose._core import devices
from torchclose._core.compiler import Builder, Torch
from torchclose.testing._kernel import guards

from .process import ROOT

NAME = "strict"
COUNT = 2
NO_FLOAT64 = "the strict device has no float64"
PRODUCT = torchclose.__path__[0]


class Mode(NamedTuple):
    has_kernels: bool
    has_float64: bool


MODES = {
    "like_cuda": Mode(has_kernels=True, has_float64=True),
    "like_xpu": Mode(has_kernels=False, has_float64=True),
    "like_mps": Mode(has_kernels=False, has_float64=False),
}
_MARKS = [pytest.mark.strict, pytest.mark.filterwarnings("ignore:torchclose has no kernel")]
EVERY_MODE = [pytest.param(mode, marks=_MARKS) for mode in MODES]
# For tests that take the fixture `strict`.
only_with_kernels = pytest.mark.parametrize("strict", EVERY_MODE[:1], indirect=True)
only_without_kernels = pytest.mark.parametrize("strict", EVERY_MODE[1:], indirect=True)


class Traffic:
    """The host waits for each read from the device, and for each blocking copy to it.

    The text lists where each one was made.
    """

    def __init__(self):
        self.waits = self.bytes_to_host = self.bytes_to_device = self.largest_copy = 0
        self._calls, self._bytes = Counter(), Counter()

    def add(self, kind, operator, size):
        self.waits += kind != "to_device"
        if kind == "to_host":
            self.bytes_to_host += size
            self.largest_copy = max(self.largest_copy, size)
        else:
            self.bytes_to_device += size
        stack = traceback.walk_stack(None)
        places = (f"{frame.f_code.co_filename}:{line}" for frame, line in stack)
        place = next((x.removeprefix(PRODUCT) for x in places if x.startswith(PRODUCT)), "the test")
        self._calls[key := f"{place}: {operator} {kind}"] += 1
        self._bytes[key] += size

    def __str__(self):
        return "\n".join(
            f"{key}, {n} times, {self._bytes[key]} B" for key, n in self._calls.items()
        )


_counting = []


@contextlib.contextmanager
def traffic():
    _counting.append(counts := Traffic())
    try:
        yield counts
    finally:
        _counting.remove(counts)


@ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_char_p, ctypes.c_int64)
def _report(kind, operator, size):
    for counts in _counting:
        counts.add(kind.decode(), operator.decode(), size)


def _load():
    this = Torch(Path(torch.__file__).parent, torch.__version__)
    builder = Builder(ROOT / "tests/strict_device", ROOT / "build/strict_device")
    command = [*builder.cxx, "-std=c++20", "-fPIC", *this.include_flags()]
    with open(builder.scratch / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # pytest-xdist's workers share the folder
        compiled = builder.compile(command, "device.cpp", this.version)
        library = compiled.with_suffix(".so")
        if not library.exists() or library.stat().st_mtime < compiled.stat().st_mtime:
            builder.link(library, [compiled], [f"-L{this.folder / 'lib'}", "-ltorch_cpu", "-lc10"])
        torch.ops.load_library(library)


def _generator(device=NAME):
    index = device if isinstance(device, int) else torch.device(device).index
    return torch.ops.strict.generator(index or 0)


def _seed_all(seed):
    for index in range(COUNT):
        _generator(index).manual_seed(seed ^ 1)  # as on CUDA, not the host's numbers


def _lstm_cell(of_input, of_hidden, cell, input_bias=None, hidden_bias=None):
    gates = sum(x for x in (of_input, of_hidden, input_bias, hidden_bias) if x is not None)
    enter, forget, new, leave = gates.chunk(4, dim=1)
    cell = forget.sigmoid() * cell + enter.sigmoid() * new.tanh()
    return leave.sigmoid() * cell.tanh(), cell, gates


def _gru_cell(of_input, of_hidden, hidden, input_bias=None, hidden_bias=None):
    if input_bias is not None:
        of_input, of_hidden = of_input + input_bias, of_hidden + hidden_bias
    reset, update, _ = (of_input + of_hidden).sigmoid().chunk(3, dim=1)
    new = (of_input.chunk(3, dim=1)[2] + reset * of_hidden.chunk(3, dim=1)[2]).tanh()
    return new + update * (hidden - new), of_input


_aten = torch.library.Library("aten", "IMPL")


def start():
    _load()
    torch.utils.rename_privateuse1_backend(NAME)
    module = types.ModuleType(f"torch.{NAME}")
    module.is_available = module.is_initialized = lambda: True
    module.device_count = lambda: COUNT
    module.current_device = lambda: 0
    module.synchronize = lambda device=None: None
    module.get_amp_supported_dtype = lambda: [torch.float16, torch.bfloat16]
    module.get_rng_state = lambda device=NAME: _generator(device).get_state()
    module.set_rng_state = lambda state, device=NAME: _generator(device).set_state(state)
    module.manual_seed_all = _seed_all
    module._is_in_bad_fork = lambda: False
    torch._register_device_module(NAME, module)
    torch.ops.strict.start(ctypes.cast(_report, ctypes.c_void_p).value)
    # Recurrent layers call these on an accelerator, and the CPU has no kernel for them.
    _aten.impl("_thnn_fused_lstm_cell", _lstm_cell, "AutogradPrivateUse1")
    _aten.impl("_thnn_fused_gru_cell", _gru_cell, "AutogradPrivateUse1")


@contextlib.contextmanager
def in_mode(mode):
    torch.ops.strict.set_mode(*mode)
    # The one place where the product is told of this device.
    if mode.has_kernels:
        devices.TYPES_WITH_KERNELS.add(NAME)
        devices.TYPES_WITH_TF32.add(NAME)
        guards.TYPES_WITH_GUARDS.add(NAME)
    devices.why_no_kernel.cache_clear()
    devices.has_float64.cache_clear()
    yield
    devices.TYPES_WITH_KERNELS.discard(NAME)
    devices.TYPES_WITH_TF32.discard(NAME)
    guards.TYPES_WITH_GUARDS.discard(NAME)
    torch.ops.strict.set_mode(False, True)


def is_the_tests_own_float64(caught):
    if caught is None or NO_FLOAT64 not in str(caught.value):
        return False
    return not any(x.filename.startswith(PRODUCT) for x in traceback.extract_tb(caught.tb))
