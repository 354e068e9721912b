"""Reads autograd's graph."""

from collections.abc import Callable, Iterable
from typing import Any

import torch

from .private import missing

# A node, and the number of one of the gradients that it takes.
Edge = tuple[Any, int]


def nodes_under(outputs: Iterable[torch.Tensor]) -> list[Any]:
    """Returns each node of the outputs' graph once, in an order that depends on the graph alone."""
    pending = [output.grad_fn for output in outputs if output.grad_fn]
    seen = dict.fromkeys(pending)
    while pending:
        for edge, _ in pending.pop().next_functions:
            if edge and edge not in seen:
                seen[edge] = None
                pending.append(edge)
    return list(seen)


def leaves_under(outputs: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """Returns the tensors with no history of their own that get a gradient from these outputs."""
    outputs = list(outputs)
    found = [x for x in outputs if x.is_leaf and x.requires_grad]
    found += [node.variable for node in nodes_under(outputs) if hasattr(node, "variable")]
    return list({id(x): x for x in found}.values())


def edge_of(tensor: torch.Tensor) -> Edge:
    """Returns the edge that takes the gradient of a tensor which requires one."""
    return tensor.grad_fn or torch.autograd.graph.get_gradient_edge(tensor).node, tensor.output_nr


def shared_edges(outputs: list[torch.Tensor], others: list[torch.Tensor]) -> list[Edge]:
    """Returns the edges at which the graph of `outputs` runs into that of `others`.

    For two calls of one function, these lead to the tensors that were there before the calls.
    """
    edges = [edge_of(x) for x in outputs if x.requires_grad]
    other_edges = [edge_of(x) for x in others if x.requires_grad]
    shared = {*nodes_under(others), *(node for node, _ in other_edges)}
    edges += [x for node in nodes_under(outputs) if node not in shared for x in node.next_functions]
    return [edge for edge in dict.fromkeys(edges) if edge[0] in shared]


def cut_history(tensor: torch.Tensor, on_restore: Callable[..., None]) -> None:
    """Keeps a tensor from passing its gradient on, until the restore. It still gets its own."""
    node, number = edge_of(tensor)
    numbers = {number}
    on_restore(numbers.clear)  # an interrupt may keep the hook from being removed

    def drop(gradients: tuple[Any, ...]) -> tuple[Any, ...]:
        return tuple(None if i in numbers else x for i, x in enumerate(gradients))

    on_restore(node.register_prehook(drop).remove)


def dtypes_into(nodes: Iterable[Any]) -> set[torch.dtype]:
    """Returns the dtypes of the gradients that these nodes of a graph take."""
    try:
        entries = [entry for node in nodes for entry in node._input_metadata]
    except AttributeError:
        raise missing("Node._input_metadata", "the gradient check") from None
    # An output that is not differentiable has an entry with no shape, which reads as float32.
    return {entry.dtype for entry in entries if entry.is_nested_tensor or entry.shape}


def convolves(nodes: Iterable[Any]) -> bool:
    """Whether a graph has a node that cuDNN may run in TF32."""
    return any(kind in node.name() for node in nodes for kind in ("Convolution", "Rnn"))
