"""PyTorch's private names stand only in `_torch`, and a missing one costs only its feature."""

import ast
import collections
import re
from pathlib import Path

import pytest
import torch
from support.process import run_python

import torchclose

PACKAGE = Path(torchclose.__file__).parent
SOURCES = {path.relative_to(PACKAGE): ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")}
PRIVATE = re.compile(r"_(?!_)\w+")
OF_INSTANCES = {x for x in (*dir(torch.Tensor), *dir(torch.nn.Module())) if PRIVATE.fullmatch(x)}


def chain_of(node):
    """Without the arguments of calls, whose names are looked at on their own."""
    if isinstance(node, ast.Attribute):
        return f"{chain_of(node.value)}.{node.attr}"
    return chain_of(node.func) if isinstance(node, ast.Call) else ast.unparse(node)


def dotted_names(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Attribute):
            yield chain_of(node)


def is_private_to_pytorch(name):
    first, *rest = name.split(".")
    if name.startswith("torch.ops.torchclose") or not rest:
        return False
    is_of_an_instance = rest[-1] in OF_INSTANCES and name != f"self.{rest[-1]}"
    return is_of_an_instance or (first == "torch" and any(map(PRIVATE.fullmatch, rest)))


def test_only_one_package_uses_them():
    users = {
        path: names
        for path, tree in SOURCES.items()
        if (names := set(filter(is_private_to_pytorch, dotted_names(tree))))
    }
    assert any(path.parts[0] == "_torch" for path in users)
    assert {str(path): x for path, x in users.items() if path.parts[0] != "_torch"} == {}


def test_the_product_does_not_import_unittest():
    names = {name for tree in SOURCES.values() for name in dotted_names(tree)}
    assert "torch" in names
    assert [name for name in names if name.startswith("unittest")] == []


def test_no_two_classes_share_a_name():
    places = collections.defaultdict(list)
    for path, tree in SOURCES.items():
        for node in tree.body:
            if isinstance(node, ast.ClassDef):
                places[node.name.lstrip("_")].append(str(path))
    assert {name: paths for name, paths in places.items() if len(paths) > 1} == {}


@pytest.mark.slow
def test_without_them_plain_comparisons_work_and_the_rest_says_why():
    code = """
        import pkgutil, pytest, torch

        resolve = pkgutil.resolve_name
        def without_private_names(name):
            if "._" in name and not name.endswith("_is_any_autocast_enabled"):
                raise AttributeError(name)
            return resolve(name)
        pkgutil.resolve_name = without_private_names

        import torchclose
        from torchclose.testing import assert_close

        x = torch.rand(8, 8) + 1
        assert torchclose.allclose(x, x) and not torchclose.compare(x, -x)
        assert_close({"x": x}, {"x": x}, mask=x > 0)
        with pytest.raises(AssertionError, match="actual is 2 times expected"):
            assert_close(2 * x, x)
        with pytest.raises(RuntimeError, match="inside autocast needs torch._C._DisableAutocast"):
            with torch.autocast("cpu"):
                assert_close(2 * x, x)
        with pytest.raises(RuntimeError, match="the pytest plugin needs torch._C"):
            import torchclose._plugin.session
        print("done")
    """
    assert run_python(code) == "done\n"
