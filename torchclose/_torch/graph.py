"""Reads autograd's graph."""

from collections.abc import Iterable
from typing import Any

import torch

from .private import missing


def nodes_under(outputs: Iterable[torch.Tensor]) -> list[Any]:
    """Each node once, in an order that depends on the graph alone."""
    pending = [output.grad_fn for output in outputs if output.grad_fn]
    seen = dict.fromkeys(pending)
    while pending:
        for edge, _ in pending.pop().next_functions:
            if edge and edge not in seen:
                seen[edge] = None
                pending.append(edge)
    return list(seen)


def leaves_under(outputs: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """The tensors with no history of their own that get a gradient from these outputs."""
    outputs = list(outputs)
    found = [x for x in outputs if x.is_leaf and x.requires_grad]
    found += [node.variable for node in nodes_under(outputs) if hasattr(node, "variable")]
    return list({id(x): x for x in found}.values())


def feeds(tensor: torch.Tensor, nodes: Iterable[Any]) -> bool:
    """Whether any of these nodes of a graph passes a gradient to the tensor."""
    edges = (edge for node in nodes for edge, _ in node.next_functions if edge)
    return any(x is tensor.grad_fn or getattr(x, "variable", None) is tensor for x in edges)


def dtypes_into(nodes: Iterable[Any]) -> set[torch.dtype]:
    """Of the gradients that these nodes of a graph take."""
    try:
        entries = [entry for node in nodes for entry in node._input_metadata]
    except AttributeError:
        raise missing("Node._input_metadata", "the gradient check") from None
    # An output that is not differentiable has an entry with no shape, which reads as float32.
    return {entry.dtype for entry in entries if entry.is_nested_tensor or entry.shape}


def convolves(nodes: Iterable[Any]) -> bool:
    """Whether a graph has a node that cuDNN may run in TF32."""
    return any(kind in node.name() for node in nodes for kind in ("Convolution", "Rnn"))
