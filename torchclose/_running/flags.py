"""PyTorch's global switches, which a user's function may set and leave."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

_Flag = tuple[Callable[[], Any], Callable[[Any], Any]]
_backends: Any = torch.backends


def _attributes(owner: Any, *names: str) -> list[_Flag]:
    return [(partial(getattr, owner, x), partial(setattr, owner, x)) for x in names]


def _old_tf32(flag: _Flag, default: Any) -> _Flag:
    """PyTorch refuses to read such a flag if it disagrees with the new ones. It then reads None."""
    get, put = flag

    def get_unless_mixed() -> Any:
        try:
            return get()
        except RuntimeError:
            return None

    return get_unless_mixed, lambda value: put(default if value is None else value)


_ATTENTION = ("flash", "mem_efficient", "math", "cudnn")
# Setting an old TF32 flag sets new ones too, as does setting a new one of a whole backend. So
# the order is from the most general.
_FLAGS: list[_Flag] = [
    (torch.is_grad_enabled, torch.set_grad_enabled),
    (torch.get_default_dtype, torch.set_default_dtype),
    (torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
    (_backends.mha.get_fastpath_enabled, _backends.mha.set_fastpath_enabled),
    *(
        (getattr(_backends.cuda, f"{x}_sdp_enabled"), getattr(_backends.cuda, f"enable_{x}_sdp"))
        for x in _ATTENTION
    ),
    *_attributes(_backends.cudnn, "enabled", "benchmark", "deterministic"),
    *_attributes(_backends.mkldnn, "enabled"),
    *_attributes(
        _backends.cuda.matmul,
        "allow_fp16_reduced_precision_reduction",
        "allow_bf16_reduced_precision_reduction",
    ),
    _old_tf32((torch.get_float32_matmul_precision, torch.set_float32_matmul_precision), "highest"),
    _old_tf32(_attributes(_backends.cudnn, "allow_tf32")[0], True),
    *(
        flag
        for owner in (
            *(_backends, _backends.cudnn, _backends.mkldnn),
            *(_backends.cuda.matmul, _backends.cudnn.conv, _backends.cudnn.rnn),
            *(_backends.mkldnn.matmul, _backends.mkldnn.conv, _backends.mkldnn.rnn),
        )
        for flag in _attributes(owner, "fp32_precision")
    ),
]


def read() -> list[Any]:
    """Returns the value of every switch, for `restore`."""
    return [get() for get, _ in _FLAGS]


def restore(values: list[Any]) -> None:
    """Sets the switches that differ from `values`, and no other: a test suite may forbid that."""
    for (get, put), value in zip(_FLAGS, values, strict=True):
        if get() != value:
            put(value)
