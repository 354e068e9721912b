"""Runs each page's examples in order, in one empty folder."""

import inspect
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support.manual import examples_in
from support.process import ROOT

import torchclose

PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md"))]


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [*filter(examples_in, PAGES)], ids=lambda x: str(x.relative_to(ROOT))
)
def test_examples_print_what_the_page_shows(page, tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    env = {**os.environ, "PATH": path, "GLOO_SOCKET_IFNAME": "lo", "COLUMNS": "100"}
    for example in examples_in(page):
        command = ["bash", "-o", "pipefail", "-c", example.source]
        if example.language == "python":
            # A file, because TorchScript reads source, and pytest may be asked to collect it.
            name = re.match(r"(?:# (\w+\.py)\n)?", example.source)[1] or "example.py"
            (tmp_path / name).write_text(example.source)
            command = [sys.executable, name]
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
        assert example.matches(done.stdout), f"{example.source}\n{done.stdout}\n{done.stderr}"
        assert done.returncode == example.status, f"{example.source}\n{done.stderr}"


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def leads_somewhere(page, file, anchor):
    target = page.parent / file if file else page
    return target.exists() and (not anchor or anchor in anchors(target))


def test_links_lead_somewhere():
    link = re.compile(r"]\(([^)#: ]*)(?:#([^) ]+))?\)")
    links = [(page, *found) for page in PAGES for found in link.findall(page.read_text())]
    assert len(links) > 10
    assert [(x[0].name, *x[1:]) for x in links if not leads_somewhere(*x)] == []


def test_the_reference_has_each_signature():
    page = " ".join((ROOT / "docs/reference.md").read_text().split())
    public = [getattr(x, name) for x in (torchclose, torchclose.testing) for name in x.__all__]
    functions = list(filter(inspect.isfunction, public))
    assert len(functions) > 10
    for function in functions:
        parameters = inspect.signature(function).parameters.values()
        bare = inspect.Signature([x.replace(annotation=x.empty) for x in parameters])
        assert f" {function.__name__}{bare} " in page


def test_the_manual_stays_short():
    manual = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    assert sum(len(page.read_text().split()) for page in manual) <= 14_000
