"""Our operator and its peers, as calls on one pair of tensors."""

import importlib.util
import warnings
from collections.abc import Callable
from typing import Any

import numpy
import torch
from cases import Case

import torchclose

OURS = "torchclose"
PEERS = ("torch", "compiled", "numpy", "jax")

Run = Callable[[], object]


def _compiled(name: str, a: torch.Tensor, b: torch.Tensor, tolerance: Any, dynamic: bool) -> Run:
    def fused(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        mask = torch.isclose(a, b, *tolerance)
        return mask.all() if name == "allclose" else mask

    torch.isclose(a[:1], b[:1])  # refuses an input sooner than the compiler would
    torch.compiler.reset()
    function = torch.compile(fused, dynamic=dynamic)
    return lambda: function(a, b)


def _numpy(name: str, a: torch.Tensor, b: torch.Tensor, tolerance: Any) -> Run:
    function, x, y = getattr(numpy, name), a.numpy(), b.numpy()
    return lambda: function(x, y, *tolerance)


def _jax(name: str, a: torch.Tensor, b: torch.Tensor, tolerance: Any) -> Run:
    if not importlib.util.find_spec("jax") or not (a.is_contiguous() and b.is_contiguous()):
        raise TypeError("jax is missing, or would need a copy")
    import jax

    jax.config.update("jax_enable_x64", True)
    function = jax.jit(lambda x, y: getattr(jax.numpy, name)(x, y, *tolerance))
    x, y = jax.numpy.from_dlpack(a), jax.numpy.from_dlpack(b)
    return lambda: function(x, y).block_until_ready()


def contenders(
    name: str,
    a: torch.Tensor,
    b: torch.Tensor,
    case: Case,
    dynamic: bool = False,
    peers: tuple[str, ...] = PEERS,
) -> dict[str, Run]:
    """`name` is allclose or isclose. Peers that refuse the input are left out."""
    tolerance = case.rtol, case.atol, case.equal_nan
    ours, theirs = getattr(torchclose, name), getattr(torch, name)
    makers = {
        OURS: lambda: lambda: ours(a, b, *tolerance, case.symmetric),
        "torch": lambda: lambda: theirs(a, b, *tolerance),
        "compiled": lambda: _compiled(name, a, b, tolerance, dynamic),
        "numpy": lambda: _numpy(name, a, b, tolerance),
        "jax": lambda: _jax(name, a, b, tolerance),
    }
    has_peers = not case.symmetric and case.instruction_set is None
    runs = {}
    for who in (OURS, *peers) if has_peers else (OURS,):
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                run = makers[who]()
                result = run()
        except (TypeError, RuntimeError, ValueError):
            if who == OURS:
                raise
            continue
        # A peer that wrongly finds a mismatch could stop early.
        if numpy.asarray(result).all():
            runs[who] = (lambda run=run: bool(run())) if name == "allclose" else run
    return runs
