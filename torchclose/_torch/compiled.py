"""Finds the compiled parts of a model, and runs them uncompiled."""

import sys

import torch
from torch import nn

from .._core.state import State
from .private import required

# The attribute under which torch.compile's wrapper keeps the module.
WRAPPED = "_orig_mod"


def is_compiled(model: nn.Module) -> bool:
    return any(
        WRAPPED in dict(module.named_children())
        or getattr(module, "_compiled_call_impl", None)
        or hasattr(vars(module).get("forward"), "_torchdynamo_orig_callable")
        for module in model.modules()
    )


def run_uncompiled(state: State) -> None:
    """Until `state` is restored."""
    if "torch._dynamo" not in sys.modules:  # nothing is compiled, and the import takes seconds
        return
    frames = "torch._dynamo.eval_frame"
    set_stance = required(f"{frames}._set_stance", "compare_modules after torch.compile")
    state.on_restore(set_stance, vars(sys.modules[frames])["_stance"])
    torch.compiler.set_stance("force_eager")
