"""Every public name documents itself, with an example that runs."""

import dataclasses
import doctest
import inspect
import re

import pytest

import torchclose

PUBLIC = {
    name: value
    for module in (torchclose, torchclose.testing)
    for name in module.__all__
    if callable(value := getattr(module, name))
}


def entries(docstring, heading):
    section = re.search(rf"^{heading}:\n((?: .*\n|\n)*)", docstring + "\n", re.M)
    assert section, f"no {heading}"
    return re.findall(r"^    (\w+):", section[1], re.M)


@pytest.mark.parametrize("name", PUBLIC)
def test_it_lists_its_arguments_or_fields(name):
    value = PUBLIC[name]
    docstring = inspect.getdoc(value)
    if inspect.isfunction(value):
        assert entries(docstring, "Args") == list(inspect.signature(value).parameters)
        assert entries(docstring, "Raises") and "\nReturns:\n" in docstring
    else:
        is_dataclass = dataclasses.is_dataclass(value)
        fields = [x.name for x in dataclasses.fields(value)] if is_dataclass else value._fields
        assert {x for x in fields if x[0] != "_"} <= set(entries(docstring, "Attributes"))


@pytest.mark.parametrize("name", PUBLIC)
def test_its_example_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    example = doctest.DocTestParser().get_doctest(inspect.getdoc(PUBLIC[name]), {}, name, None, 0)
    result = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(example)
    assert result.attempted and not result.failed
