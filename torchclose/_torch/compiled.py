"""Finds compiled code, and decides whether it runs compiled."""

import sys
from collections.abc import Callable
from types import CodeType

import torch
from torch import nn

from .private import optional, required

# The attribute under which torch.compile's wrapper keeps the module.
WRAPPED = "_orig_mod"
_FEATURE = "checking a function after torch.compile"

# Takes a step that undoes a change, and the arguments of that step.
OnRestore = Callable[..., None]


def is_compiled(model: nn.Module) -> bool:
    """Whether torch.compile has been applied to a model, or to any of its modules."""
    return any(
        WRAPPED in dict(module.named_children())
        or getattr(module, "_compiled_call_impl", None)
        or hasattr(vars(module).get("forward"), "_torchdynamo_orig_callable")
        for module in model.modules()
    )


def _is_in_use() -> bool:
    """Whether the compiler is imported. Without it nothing is compiled, and importing is slow."""
    return "torch._dynamo" in sys.modules


def run_uncompiled(on_restore: OnRestore) -> None:
    """Makes compiled functions run as written until the restore, so that their operators show."""
    if _is_in_use():
        # The public call tells the old stance only once it is changed, too late for an interrupt.
        frames = required("torch._dynamo.eval_frame", _FEATURE)
        on_restore(required("torch._dynamo.eval_frame._set_stance", _FEATURE), frames._stance)
        torch.compiler.set_stance("force_eager")


def _compiled_versions() -> dict[CodeType, int]:
    if not _is_in_use():
        return {}
    seen = required("torch._dynamo.convert_frame.input_codes", _FEATURE).seen
    versions = required("torch._dynamo.eval_frame._debug_get_cache_entry_list", _FEATURE)
    return {code: len(versions(code)) for weak in seen if (code := weak())}


def _forget(code: CodeType) -> None:
    required("torch._dynamo.eval_frame.remove_from_cache", _FEATURE)(code)


class Recompilations:
    """Keeps compiled code from falling back to eager, during a check or because of it.

    Dynamo compiles a function again for new strides, and after eight versions runs it eagerly.
    """

    def __init__(self, on_restore: OnRestore) -> None:
        self._on_restore, self._before = on_restore, _compiled_versions()
        self._is_unlimited = False
        on_restore(self.forget_new)

    def allow(self) -> None:
        """Lifts Dynamo's limits until the restore.

        Call it before each call of the function, which may be the one that imports the compiler.
        """
        if self._is_unlimited or not _is_in_use():
            return
        self._is_unlimited = True
        config = required("torch._dynamo.config", _FEATURE)
        for code, versions in self._before.items():
            if versions >= config.recompile_limit:  # Dynamo may have given it up already
                _forget(code)
                self._before[code] = 0
        settings = {
            "recompile_limit": sys.maxsize,
            "accumulated_recompile_limit": sys.maxsize,
            "fail_on_recompile_limit_hit": True,  # a function may have a limit of its own
            "suppress_errors": False,
        }
        for name, value in settings.items():
            self._on_restore(setattr, config, name, getattr(config, name))
            setattr(config, name, value)

    def forget_new(self) -> bool:
        """Drops all versions of each function that has gained some, and returns whether any had."""
        grown = [x for x, count in _compiled_versions().items() if count > self._before.get(x, 0)]
        for code in grown:
            _forget(code)
            self._before[code] = 0
        return bool(grown)


def is_recompile_limit(error: BaseException) -> bool:
    return _is_in_use() and isinstance(
        error, optional("torch._dynamo.exc.FailOnRecompileLimitHit") or ()
    )
