import functools
import os
from contextlib import closing

import pytest
import torch
from hypothesis import HealthCheck, settings
from support import strict as strict_device
from support.backends import Operators
from support.cuda_host import NATIVE, CudaOnHost, make

from torchclose import _native

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=int(os.environ.get("TORCHCLOSE_EXAMPLES", 100)),
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def _needs_gpu():
    if not torch.cuda.is_available():
        pytest.skip("no GPU")


def pytest_addoption(parser):
    parser.addoption(
        "--strict-device",
        action="store_true",
        help="run the Python layers' device tests on the emulated device, and no other tests",
    )


def pytest_configure(config):
    # For xdist's workers and other children, whose spinning threads would halve each other's speed.
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    if config.option.strict_device:
        strict_device.start()


# These test the kernels and CUDA itself, which the emulated device does not have.
_BELOW_PYTHON = {"operators", "cuda_kernels"}


def pytest_collection_modifyitems(config, items):
    def is_wanted(item):
        if item.get_closest_marker("strict") is None:
            return not config.option.strict_device
        return config.option.strict_device and item.path.parent.name not in _BELOW_PYTHON

    config.hook.pytest_deselected(items=[item for item in items if not is_wanted(item)])
    items[:] = filter(is_wanted, items)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.failed and strict_device.is_the_tests_own_float64(call.excinfo):
        report.outcome, report.longrepr = "skipped", (*item.location[:2], "the test needs float64")
    if report.skipped and os.environ.get("TORCHCLOSE_FORBID_SKIPS"):
        report.outcome, report.longrepr = "failed", f"skips are forbidden: {report.longrepr}"
    return report


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


_ON_GPU = pytest.param("cuda", marks=pytest.mark.gpu)


@pytest.fixture(
    params=[pytest.param("cpu", marks=pytest.mark.rehearsal), _ON_GPU, *strict_device.EVERY_MODE]
)
def device(request):
    if request.param == "cuda":
        _needs_gpu()
    if request.param in strict_device.MODES:
        with strict_device.in_mode(strict_device.MODES[request.param]):
            yield strict_device.NAME
    else:
        yield request.param


@pytest.fixture(params=strict_device.EVERY_MODE)
def strict(request):
    """Each mode of the device "strict", for a test that makes sense on no other."""
    with strict_device.in_mode(strict_device.MODES[request.param]):
        yield strict_device.MODES[request.param]


@pytest.fixture(params=[_ON_GPU])
def gpu(request):
    _needs_gpu()
    return request.param


_INSTRUCTION_SETS = [
    pytest.param(name, marks=[pytest.mark.rehearsal] * (name == _native.instruction_set()))
    for name in _native.instruction_sets()
]


_ON_HOST = [pytest.param(name, marks=pytest.mark.slow) for name in ("host-asan", "host-tsan")]
_CUDA_KERNELS = [*_ON_HOST, _ON_GPU]


def _cuda_kernels(name):
    if name == "cuda":
        _needs_gpu()
        yield Operators("cuda")
    else:
        with closing(CudaOnHost(_host_program(name.removeprefix("host-")))) as host:
            yield host


@pytest.fixture(params=_CUDA_KERNELS)
def cuda_kernels(request):
    """The CUDA sources on the host under each sanitizer, and on a GPU, which ignores `.gpu`."""
    yield from _cuda_kernels(request.param)


def _forced(name):
    before = _native.instruction_set()
    _native.force_instruction_set(name)
    yield Operators("cpu")
    _native.force_instruction_set(before)


@pytest.fixture(params=_native.instruction_sets())
def cpu_kernels(request):
    yield from _forced(request.param)


@pytest.fixture(params=[*_INSTRUCTION_SETS, *_CUDA_KERNELS])
def backend(request):
    """Each instruction set, and each of `cuda_kernels`."""
    if request.param in _native.instruction_sets():
        yield from _forced(request.param)
    else:
        yield from _cuda_kernels(request.param)


@functools.cache
def _host_program(sanitizer):
    return make(NATIVE / sanitizer / "cuda_host")
