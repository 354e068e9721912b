"""Recent versions of PyTorch keep TorchScript only under these names."""

from torch.jit._script import script
from torch.jit._serialization import load
from torch.jit._trace import trace

__all__ = ["load", "script", "trace"]
