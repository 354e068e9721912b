"""Following a variable through a test's source."""

import ast
from unittest import mock

import pytest

from torchclose._plugin.source import SourceFile


def reads_after_each_store(tmp_path, body, variable="ok"):
    (file := tmp_path / f"test_{len(body)}.py").write_text(f"def test():\n{body}")
    source = SourceFile(str(file))
    stores = [x for x in source.parent if isinstance(x, ast.Assign)]
    assert all(source.is_local(x, variable) for x in stores)
    return {x.lineno: [read.lineno for read in source.later_reads(x, variable)] for x in stores}


def test_a_store_hides_an_earlier_one_only_in_its_own_block(tmp_path):
    body = """\
    ok = f()
    if g():
        print(ok)
        ok = f()
        print(ok)
    print(ok)
    ok = f()
    print(ok)
"""
    assert reads_after_each_store(tmp_path, body) == {2: [4, 7], 5: [6, 7], 8: [9]}


@pytest.mark.parametrize("step", ["ok = f(); assert ok", "ok = ok and f()", "x = ok.append(f())"])
def test_the_work_grows_with_the_length_of_the_function(tmp_path, step):
    def work(count):
        with mock.patch.object(SourceFile, "ancestors", autospec=True, side_effect=climb) as spy:
            reads_after_each_store(tmp_path, "    ok = []\n" + f"    {step}\n" * count)
        return spy.call_count

    climb = SourceFile.ancestors
    assert work(80) <= 4 * work(20)
