"""Follows the calls of a model's modules during one run."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from .error import coarsest
from .names import Site
from .tree import Leaf, input_leaves, output_leaves

Key = tuple[int, int]  # a group of modules, and how many of its calls started before this one


@dataclass(eq=False)
class Call:
    site: Site
    key: Key
    number: int  # among the calls of this very module
    inputs: list[Leaf]
    epsilon: float  # of the coarsest dtype among its inputs, its weights and its children's outputs
    originals: list[Leaf] = field(default_factory=list)  # the inputs as they came
    children: list[Key] = field(default_factory=list)  # those that did something, and returned


def own_weights(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    return dict([*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)])


def _does_nothing(module: torch.nn.Module) -> bool:
    """Ports often leave these out, and no error can come from that."""
    kind = type(module)
    return kind is torch.nn.Identity or (kind is torch.nn.Dropout and not module.training)


class Tracer:
    """While `on_start` and `on_return` run, `stack` holds the calls around theirs."""

    def __init__(self) -> None:
        self.stack: list[Call] = []
        self.started = 0
        self.counts: Counter[int] = Counter()  # of calls, by group
        self.numbers: Counter[str] = Counter()  # and by name

    def enter(self, site: Site, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        inputs = input_leaves(args, kwargs)
        epsilon = coarsest([*(x.tensor for x in inputs), *own_weights(site.module).values()])
        key = site.group, self.counts[site.group]
        call = Call(site, key, self.numbers[site.name], inputs, epsilon)
        self.started += 1
        self.counts[site.group] += 1
        self.numbers[site.name] += 1
        self.on_start(call)
        self.stack.append(call)

    def leave(self, site: Site, output: Any) -> Any:
        # A call that raised, in a model that caught the exception, never returns.
        while (call := self.stack.pop()).site is not site:
            pass
        leaves = output_leaves(output)
        output = self.on_return(call, output, leaves)
        if self.stack:
            parent = self.stack[-1]
            if not _does_nothing(site.module):
                parent.children.append(call.key)
            hidden = 0.0 if site.is_matched else call.epsilon
            parent.epsilon = max(parent.epsilon, hidden, coarsest(x.tensor for x in leaves))
        return output

    def on_start(self, call: Call) -> None:
        raise NotImplementedError

    def on_return(self, call: Call, output: Any, leaves: list[Leaf]) -> Any:
        """What the caller gets in place of `output`."""
        raise NotImplementedError

    def close(self) -> None:
        self.stack.clear()
