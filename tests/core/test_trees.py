"""The walk finds every tensor, and says what it could not enter."""

import collections
import dataclasses
import functools
import logging
import types

import numpy
import pytest
import torch
from torch import nn
from torch.utils import _pytree

from torchclose._core.trees import Walk, path_name, replaced

Named = collections.namedtuple("Named", "w")


@dataclasses.dataclass(frozen=True)
class Frozen:
    w: object


class Slotted:
    __slots__ = ("unset", "w")

    def __init__(self, w):
        self.w = w


class Config(dict):
    pass


class Registered:
    def __init__(self, w):
        self.hidden = w


_pytree.register_pytree_node(Registered, lambda x: ([x.hidden], None), lambda x, _: Registered(*x))


def beside_items(w):
    config = Config()
    config.w = w
    return config


HOLDERS = {
    "dict": (lambda w: {"w": w}, "['w']"),
    "dict subclass": (lambda w: Config(w=w), "['w']"),
    "attribute of a dict": (beside_items, ".w"),
    "UserDict": (lambda w: collections.UserDict(w=w), "['w']"),
    "UserList": (lambda w: collections.UserList([w]), "[0]"),
    "deque": (lambda w: collections.deque([w]), "[0]"),
    "namedtuple": (Named, ".w"),
    "dataclass": (Frozen, ".w"),
    "slots": (Slotted, ".w"),
    "namespace": (lambda w: types.SimpleNamespace(w=w), ".w"),
    "partial": (lambda w: functools.partial(torch.add, w), ".args[0]"),
    "ParameterList": (lambda w: nn.ParameterList([w]), "[0]"),
    "ParameterDict": (lambda w: nn.ParameterDict({"w": w}), ".w"),
    "registered": (Registered, "[0]"),
}


def found(tree):
    return [(path_name(leaf.path), id(leaf.value)) for leaf in Walk(tree).tensors()]


@pytest.mark.parametrize(("hold", "path"), HOLDERS.values(), ids=HOLDERS)
def test_each_holder_is_entered_once_and_can_be_rebuilt(hold, path):
    old, new, other = (nn.Parameter(torch.ones(1)) for _ in range(3))
    tree = [hold(old), {"other": other}]
    assert found(tree) == [(f"[0]{path}", id(old)), ("[1]['other']", id(other))]
    twin = replaced(tree, {id(old): new})
    assert found(twin)[0] == (f"[0]{path}", id(new))
    assert type(twin[0]) is type(tree[0])
    assert twin[1] is tree[1]
    assert found(tree)[0][1] == id(old)


def test_arrays_and_objects_without_tensors_are_leaves():
    values = [numpy.ones(3), types.SimpleNamespace(size=3), "text", None, 1.5, torch.add]
    walk = Walk(values)
    assert [id(leaf.value) for leaf in walk.leaves] == list(map(id, values))
    assert walk.closed == []


def test_what_cannot_be_entered_is_named():
    x = torch.ones(1)
    walk = Walk({"lazy": (x for _ in range(1)), "set": {x}, "words": {"a"}})
    assert [closed.describe("output") for closed in walk.closed] == [
        "output['lazy'] (a generator: reading it would use it up)",
        "output['set'] (a set: its items have no order)",
    ]


def test_a_shared_object_has_each_of_its_paths_and_a_cycle_ends():
    shared = types.SimpleNamespace(w=torch.ones(1), log=logging.getLogger())
    shared.itself = shared
    assert [path for path, _ in found([shared, shared])] == ["[0].w", "[1].w"]


@pytest.mark.parametrize(("width", "depth", "text"), [(1, 200, "deep"), (2, 60, "repeats")])
def test_limits(width, depth, text):
    tree = torch.ones(1)
    for _ in range(depth):
        tree = [tree] * width
    with pytest.raises(ValueError, match=f"expected `args` .*{text}"):
        Walk(tree, "`args`")


def test_a_container_that_cannot_be_rebuilt_is_refused():
    class Stubborn(list):
        def __deepcopy__(self, memo):
            return self

    x = torch.ones(1)
    for tree in (Stubborn([x]), types.MappingProxyType({"x": x})):
        with pytest.raises(TypeError, match="can be copied"):
            replaced(tree, {id(x): x + 1})
