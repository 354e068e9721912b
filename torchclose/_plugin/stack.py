"""Who made a comparison: the suite's own frames, without those of PyTorch, pytest and ours."""

import enum
import functools
import os
from dataclasses import dataclass
from types import CodeType, FrameType

import pluggy
import torch

_TORCH = os.path.dirname(torch.__file__) + os.sep
_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_RUNNER = os.path.dirname(pluggy.__file__) + os.sep
_STANDARD = os.path.dirname(os.__file__) + os.sep
_RELAYS = (
    _TORCH + "testing/_comparison.py",
    *(_TORCH + name for name in ("_ops.py", "overrides.py", "_compile.py", "_dynamo/eval_frame")),
    # Between a call under vmap and its batching rule.
    *(_TORCH + name for name in ("_functorch/apis.py", "_functorch/vmap.py", "library.py")),
    _TORCH + "_functorch/autograd_function.py",
    *(_OURS + name for name in ("_core/", "_plugin/", "_torch/listening", "_torch/context")),
)
_TEST_CASES = _TORCH + "testing/_internal/common"
_RESUMED = "torch_dynamo_resume_in_"

# The first and last line, and the first and last column.
Span = tuple[int | None, ...]


class _Role(enum.Enum):
    """Whose code a frame runs. LIBRARY is PyTorch's or ours, and RUNNER is pytest's."""

    SUITE = enum.auto()
    INSTALLED = enum.auto()  # any other package
    RELAY = enum.auto()  # it only passes a call on
    GRAPH = enum.auto()  # torch.compile or torch.fx has written it
    LIBRARY = enum.auto()
    RUNNER = enum.auto()


@dataclass(frozen=True, eq=False)
class CallPlace:
    """One call in the source. It holds no frame, which would keep the test's tensors alive.

    There is one object for each place, so places compare and hash by identity.
    """

    file: str
    line: int
    function: str
    role: _Role
    code: int  # its id
    offset: int

    def span(self) -> Span | None:
        """Gives the lines and columns of the call, or None where Python does not keep them."""
        spans = _spans_of(self.code)
        return spans[max(self.offset, 0) // 2] if spans else None


# The innermost first.
Stack = tuple[CallPlace, ...]

_places: dict[tuple[str, str, int, int], CallPlace] = {}
_codes: dict[int, CodeType] = {}  # by id, since the hash of a function's code reads all of it


@functools.lru_cache(maxsize=32)
def _spans_of(code: int) -> list[Span]:
    return list(getattr(_codes[code], "co_positions", tuple)())  # not in Python 3.10


def is_installed(file: str) -> bool:
    """Tells whether the file belongs to the standard library or to an installed package."""
    return file.startswith(_STANDARD) or "site-packages" in file or "dist-packages" in file


def _role(frame: FrameType) -> _Role:
    file, function = frame.f_code.co_filename, frame.f_code.co_name
    module = str(frame.f_globals.get("__name__"))
    if file.startswith(_RUNNER):
        return _Role.RUNNER
    if file.startswith(_RELAYS) or function in ("__torch_function__", "__torch_dispatch__"):
        return _Role.RELAY
    if file.startswith("<eval_with_key>") or module.startswith("torch._inductor.runtime.compile_"):
        return _Role.GRAPH
    # The methods of PyTorch's TestCase are wrappers like the suite's own.
    if file.startswith((_TORCH, _OURS)) and not file.startswith(_TEST_CASES):
        return _Role.LIBRARY
    return _Role.INSTALLED if is_installed(file) else _Role.SUITE


def function_of(frame: FrameType) -> str:
    """Gives the name of the frame's function in the source, also where torch.compile split it."""
    name = frame.f_code.co_name
    return name.removeprefix(_RESUMED).rpartition("_at_")[0] if name.startswith(_RESUMED) else name


def _place(frame: FrameType) -> CallPlace:
    code, line = frame.f_code, frame.f_lineno or 0
    key = code.co_filename, code.co_name, line, frame.f_lasti
    if key not in _places:
        _codes[id(code)] = code
        _places[key] = CallPlace(
            key[0], line, function_of(frame), _role(frame), id(code), frame.f_lasti
        )
    return _places[key]


def suite_stack(frame: FrameType | None) -> Stack:
    """Lists the suite's calls that led to `frame`, the innermost first.

    It is empty for a comparison that PyTorch or we make for our own ends, as in gradcheck.
    """
    stack, is_compiled, is_in_suite = [], False, False
    while frame is not None and (place := _place(frame)).role is not _Role.RUNNER:
        if place.role is _Role.SUITE:
            stack.append(place)
            is_in_suite = True
        elif place.role is _Role.INSTALLED and not is_in_suite:
            # Those further out, such as asyncio and Hypothesis, reach one test by many paths.
            stack.append(place)
        elif place.role is _Role.GRAPH:
            is_compiled = True
        elif place.role is _Role.LIBRARY and not stack and not is_compiled:
            break
        frame = frame.f_back
    return tuple(stack)
