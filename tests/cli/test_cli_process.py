"""The command as a process: signals, closed streams and a missing build."""

import os
import pty
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from support.checkpoints import weights
from support.process import ROOT

pytestmark = pytest.mark.slow

MODULE = [sys.executable, "-m", "torchclose"]
SCRIPT = [Path(sys.executable).with_name("torchclose")]


@pytest.fixture(autouse=True)
def _two_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    torch.save({"模": torch.ones(2)}, "a")
    torch.save({"模": torch.zeros(2)}, "b")


def run(*arguments, **options):
    done = subprocess.run(arguments, stderr=subprocess.PIPE, text=True, timeout=120, **options)
    return done.returncode, done.stderr


@pytest.mark.parametrize("command", [MODULE, SCRIPT], ids=["module", "script"])
def test_a_missing_build_is_trouble(command, monkeypatch, tmp_path):
    shutil.copytree(ROOT / "torchclose", "copy/torchclose", ignore=shutil.ignore_patterns("*.so"))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "copy"))
    status, err = run(*command, "diff", "a", "b")
    assert (status, err.count("\n")) == (2, 1) and "not built" in err and "pip install" in err


def test_other_programs_keep_their_handlers():
    Path("program").mkdir()
    Path("program/__init__.py").write_text("import torchclose")
    Path("program/__main__.py").write_text("raise ValueError")
    status, err = run(sys.executable, "-m", "program", "-m", "torchclose")
    assert status == 1 and "Traceback" in err and err.endswith("ValueError\n")


def test_a_reader_that_has_left_changes_no_status():
    reader, writer = os.pipe()
    os.close(reader)
    assert run(*MODULE, "diff", "a", "a", stdout=writer) == (0, "")
    os.close(writer)


def test_a_report_that_cannot_be_written_is_trouble(monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "latin-1")  # which must not be the cause
    with open("/dev/full", "w") as full:
        found = run(*MODULE, "diff", "a", "b", stdout=full)
    assert found == (2, "torchclose: cannot write the report: No space left on device\n")


@pytest.mark.parametrize("mapped", ["libtorch", "/slow"], ids=["importing", "comparing"])
def test_ctrl_c_ends_it_without_a_word(mapped):
    torch.save([torch.ones(1).expand(2**28)] * 10_000, "slow")
    process = subprocess.Popen(
        [*MODULE, "diff", "slow", "slow"],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    try:
        while mapped not in Path(f"/proc/{process.pid}/maps").read_text():
            assert process.poll() is None
            time.sleep(0.01)
        process.send_signal(signal.SIGINT)
        assert (*process.communicate(timeout=60), process.returncode) == (b"", b"", -signal.SIGINT)
    finally:
        process.kill()


def test_progress_on_a_terminal(tmp_path):
    torch.save(weights(), tmp_path / "w")
    screen, terminal = pty.openpty()
    subprocess.run(["stty", "cols", "80", "rows", "24"], stdin=terminal, check=True)
    command = [*MODULE, "diff", tmp_path / "w", tmp_path / "w"]
    assert subprocess.check_output(command, stderr=terminal) == b"close: all 4 tensors\n"
    assert b"0/4" in os.read(screen, 4096)
