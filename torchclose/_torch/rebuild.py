"""Makes a tensor from the arguments that torch.save wrote for it."""

import warnings
from collections.abc import Callable
from typing import Any

import torch

from .private import required

PREFIX = "torch._utils._rebuild_"
SUBCLASS = "torch._tensor._rebuild_from_type"
_FEATURE = "reading a torch.save file"


def typed_storage(data: torch.Tensor, dtype: torch.dtype) -> Any:
    return torch.TypedStorage(wrap_storage=data.untyped_storage(), dtype=dtype, _internal=True)


def rebuilt(kind: str, arguments: Callable[[], Any]) -> torch.Tensor:
    """Calls PyTorch's function that rebuilds this kind of tensor, and validates a sparse result."""
    with warnings.catch_warnings(), torch.sparse.check_sparse_tensor_invariants():
        warnings.simplefilter("ignore")  # about deprecated and experimental kinds of tensor
        tensor: torch.Tensor = required(PREFIX + kind, _FEATURE)(*arguments())
        if kind == "sparse_tensor":
            required("torch._utils._validate_loaded_sparse_tensors", _FEATURE)()
    return tensor.detach()
