"""Importing under a torch that the package has no adapter for.

A script stands in for the compiler, and hands out the adapter that this process has loaded.
`make wheel-check` lets a real compiler do it.
"""

import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

import torchclose
from torchclose._core import library
from torchclose._core.compiler import OPERATORS, Torch

COMPILER = """#!/bin/sh
for target; do :; done
case "$target" in
  --version) echo stand-in ;;
  *.so) echo "$target" >> {folder}/linked; cp {adapter}/"${{target##*/}}" "$target" ;;
  *) touch {folder}/started; sleep "${{DELAY:-0}}"; touch "$target" ;;
esac
"""
JOB = "import torch, torchclose; print(torchclose.allclose(torch.ones(2), torch.zeros(2)))"


@pytest.fixture
def start(tmp_path):
    package = tmp_path / "torchclose"
    shutil.copytree(torchclose.__path__[0], package, ignore=shutil.ignore_patterns("torch2*"))
    compiler = tmp_path / "compiler"
    compiler.write_text(COMPILER.format(folder=tmp_path, adapter=library.PATH.parent))
    compiler.chmod(0o755)
    settings = {"CXX": compiler, "XDG_CACHE_HOME": tmp_path, "LD_LIBRARY_PATH": package / "_lib"}

    def start(**changes):
        return subprocess.Popen(
            [sys.executable, "-W", "ignore", "-c", JOB],
            cwd=tmp_path,
            env={**os.environ, **settings, **changes},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )

    return start


def output(process):
    return process.communicate(timeout=300)[0]


@pytest.mark.slow
def test_processes_share_one_build_and_a_killed_one_blocks_nobody(start, tmp_path):
    killed = start(DELAY="600")
    try:
        while not (tmp_path / "started").exists():
            assert killed.poll() is None, output(killed)
            time.sleep(0.05)
        waiting = [start(DELAY="2") for _ in range(2)]
        killed.kill()  # but not its compilers
        builder, other = sorted(map(output, waiting), key=len, reverse=True)
    finally:
        os.killpg(killed.pid, signal.SIGKILL)
        killed.communicate()
    notice, result = builder.splitlines()
    assert f"compiling an adapter for torch {torch.__version__}" in notice
    assert (result, other) == ("tensor(False)", "tensor(False)\n")
    assert len((tmp_path / "linked").read_text().splitlines()) == 2
    assert not list(tmp_path.glob("torchclose/adapters/*partial*"))
    assert output(start(CXX="", PATH="")) == "tensor(False)\n"


@pytest.mark.slow
def test_an_adapter_that_does_not_load_is_replaced(start, tmp_path):
    shipped = tmp_path / "torchclose/_lib" / Torch(Path(), torch.__version__).adapter_name
    shutil.copytree(library.PATH.parent, shipped)
    (shipped / OPERATORS).write_bytes(b"")
    assert output(start()).endswith("takes about a minute.\ntensor(False)\n")


@pytest.mark.slow
def test_an_emptied_or_truncated_cache_is_built_again(start, tmp_path):
    output(start())
    (operators,) = tmp_path.glob(f"torchclose/adapters/*/{OPERATORS}")
    os.truncate(operators, operators.stat().st_size // 2)
    assert output(start()).endswith("takes about a minute.\ntensor(False)\n")
    for file in operators.parent.iterdir():
        file.unlink()
    assert output(start()).endswith("takes about a minute.\ntensor(False)\n")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "advice"),
    [
        ({"CXX": "", "PATH": ""}, "apt install g++"),
        ({"XDG_CACHE_HOME": "/dev/null"}, "Set XDG_CACHE_HOME"),
    ],
)
def test_the_error_says_what_to_do(start, changes, advice):
    last = output(start(**changes)).splitlines()[-1]
    assert last.startswith("ImportError") and torch.__version__ in last and advice in last


@pytest.mark.parametrize(
    ("version", "name"),
    [
        ("2.11.0", "torch2.11"),
        ("2.12.1+cu130", "torch2.12"),
        ("2.13.0.post100", "torch2.13"),
        ("2.14.0+rocm7.1", "torch2.14"),
        ("2.16.0a0+git1a2b3c", "torch2.16.0a0+git1a2b3c"),
        ("2.16.0.dev20260901+cpu", "torch2.16.0.dev20260901+cpu"),
    ],
)
def test_only_releases_share_an_adapter(version, name):
    assert Torch(Path(), version).adapter_name == name
