"""Every test passes, with or without the flags."""

import gc
import inspect
import pickle
import weakref

import numpy as np
import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import torchclose
from torchclose.testing import _message

one, two = torch.ones(3), torch.full((3,), 2.0)


def compare_in_every_way():
    torch.allclose(one, two), torch.equal(one, one), torchclose.allclose(one, one)
    assert_close(one, one)
    np.testing.assert_allclose([1.0], [1.0])


def test_the_message_is_pytorchs():
    with pytest.raises(AssertionError, match=r"\(up to 1.3e-06 allowed\)$") as caught:
        assert_close(one, two)
    assert not vars(caught.value) and caught.value.__context__ is None
    seen = []
    with pytest.raises(AssertionError, match=r"^None$"):
        assert_close(one, two, msg=lambda text: str(seen.append(text)))
    assert seen == [str(caught.value)]


def test_a_dispatch_mode_sees_what_it_would():
    class Log(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            names.append(str(func))
            return func(*args, **kwargs or {})

    names = []
    with Log():
        compare_in_every_way()
    assert names[:3] == [
        f"{x}.default" for x in ("aten.allclose", "aten.equal", "torchclose.allclose")
    ]
    assert len(names) > 3 and all(name.startswith("aten.") for name in names[3:])


def test_a_function_mode_sees_what_it_would():
    class Log(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            names.append(func.__name__)
            return func(*args, **kwargs or {})

    names = []
    with Log():
        compare_in_every_way()
    assert names[:3] == ["allclose", "equal", "allclose"]
    assert "isclose" in names and not {"compare", "allclose"} & set(names[3:])


def test_the_profiler_sees_what_it_would():
    with torch.autograd.profiler.profile() as profile:
        compare_in_every_way()
    names = [event.name for event in profile.function_events]
    assert [name for name in names if "torchclose" in name] == ["torchclose::allclose"]


def test_a_subclass_sees_what_it_would():
    class Logged(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            functions.append(func)
            return super().__torch_function__(func, types, args, kwargs)

    functions, logged = [], one.as_subclass(Logged)
    assert torch.allclose(logged, one) and not torch.equal(logged, two)
    assert functions == [torch.allclose, torch.equal]
    functions.clear()
    inspect.unwrap(assert_close)([logged], [one])
    alone, functions[:] = list(functions), []
    assert_close([logged], [one])
    assert functions == alone


def test_no_graph_is_added():
    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    @torch.compile(backend=backend)
    def checked(a):
        assert torch.equal(a + 1, two)
        return a * 3

    graphs = []
    checked(one)
    targets = [str(node.target) for graph in graphs for node in graph.graph.nodes]
    assert len(graphs) <= 2 and not any("torchclose" in target for target in targets)


def test_default_device():
    with torch.device("meta"):
        assert torch.allclose(one, one) and not torch.equal(one, two)
        assert_close(one, one)


def test_the_functions_can_be_pickled():
    for function in (assert_close, np.testing.assert_allclose, torchclose.testing.assert_close):
        assert pickle.loads(pickle.dumps(function)) is function


def test_an_expected_failure_is_not_diagnosed_or_kept(monkeypatch):
    diagnosed = []
    monkeypatch.setattr(_message, "diagnose", lambda *args, **_: diagnosed.append(args))
    large = torch.zeros(5_000_000)
    storage = StorageWeakRef(large.untyped_storage())
    assert not torch.allclose(large, torch.ones(()))
    with pytest.raises(AssertionError):
        assert_close(large, large + 1)
    del large
    gc.collect()  # PyTorch's exception is part of a cycle
    assert storage.expired() and not diagnosed


@pytest.fixture
def freed_at_teardown():
    storages = []
    yield storages.append
    assert [storage.expired() for storage in storages] == [True]


def test_a_false_that_might_have_failed_is_freed(freed_at_teardown):
    large = torch.zeros(5_000_000)
    freed_at_teardown(StorageWeakRef(large.untyped_storage()))
    tensor = weakref.ref(large)
    assert torch.allclose(large, torch.ones(())) or large.dim() == 1
    del large
    assert tensor() is None
