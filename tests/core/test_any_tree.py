"""One damaged leaf, anywhere in a random tree, gets past none of the three checks."""

import collections
import dataclasses
import random
import types

import pytest
import torch
from torch import nn
from torch.utils import _pytree

from torchclose import compare_modules
from torchclose.testing import assert_close, check_numeric_gradient

Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass
class Record:
    first: object
    second: object


class Slotted:
    __slots__ = ("first", "second")

    def __init__(self, first, second):
        self.first, self.second = first, second


class Node(Slotted):
    pass


class Options(dict):
    pass


_pytree.register_pytree_node(Node, lambda x: ([x.first, x.second], None), lambda x, _: Node(*x))

# Each makes a container of two items. PyTorch's assert_close refuses the last three.
HOLDERS = [
    lambda a, b: [a, b],
    lambda a, b: (a, b),
    lambda a, b: collections.deque([a, b]),
    lambda a, b: collections.UserList([a, b]),
    lambda a, b: {"first": a, "second": b},
    lambda a, b: Options(first=a, second=b),
    lambda a, b: collections.UserDict(first=a, second=b),
    Pair,
    Record,
    lambda a, b: types.SimpleNamespace(first=a, second=b),
    Slotted,
    Node,
]


class Shape:
    """A random nesting, which can be filled with leaves and emptied again."""

    def __init__(self, rng, size):
        self.size, self.is_for_pytorch = size, True
        if size > 1:
            self.hold, left = rng.choice(HOLDERS), rng.randint(1, size - 1)
            self.parts = Shape(rng, left), Shape(rng, size - left)
            self.is_for_pytorch = self.hold in HOLDERS[:-3] and all(
                part.is_for_pytorch for part in self.parts
            )

    def filled(self, leaves):
        if self.size == 1:
            return leaves[0]
        left, right = self.parts
        return self.hold(left.filled(leaves[: left.size]), right.filled(leaves[left.size :]))

    def emptied(self, tree):
        if self.size == 1:
            return [tree]
        if hasattr(tree, "first"):
            items = tree.first, tree.second
        else:
            items = tree.values() if hasattr(tree, "values") else tree
        return [x for part, item in zip(self.parts, items, strict=True) for x in part.emptied(item)]


class Model(nn.Module):
    def __init__(self, outputs):
        super().__init__()
        self.act, self.outputs = nn.Tanh(), outputs

    def forward(self, x):
        return self.outputs(self.act(x))


@pytest.mark.parametrize("seed", range(30))
def test_no_check_passes_a_damaged_leaf(seed):
    rng = random.Random(seed)
    shape = Shape(rng, rng.randint(2, 5))
    damaged = rng.randrange(shape.size)
    leaves = [torch.rand(2, dtype=torch.float64).add(1).requires_grad_() for _ in range(shape.size)]

    def with_damage(values, damage):
        return [damage(x) if at == damaged else x for at, x in enumerate(values)]

    def larger(x):
        return x * 1.5

    def with_half_the_gradient(x):
        return (x + x.detach()) / 2

    if shape.is_for_pytorch:
        assert_close(shape.filled([x.clone() for x in leaves]), shape.filled(leaves))
    with pytest.raises(AssertionError if shape.is_for_pytorch else TypeError):
        assert_close(shape.filled(with_damage(leaves, larger)), shape.filled(leaves))

    def tree_to_tree(damage):
        return lambda tree: shape.filled(
            [x.exp() for x in with_damage(shape.emptied(tree), damage)]
        )

    check_numeric_gradient(tree_to_tree(torch.clone), [shape.filled(leaves)])
    with pytest.raises(AssertionError):
        check_numeric_gradient(tree_to_tree(with_half_the_gradient), [shape.filled(leaves)])

    def model(damage):
        return Model(lambda x: shape.filled(with_damage(x.unbind(), damage)))

    x = torch.randn(shape.size, 8)
    assert compare_modules(model(torch.clone), model(torch.clone), x)
    assert not compare_modules(model(larger), model(torch.clone), x)
