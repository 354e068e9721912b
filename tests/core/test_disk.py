"""The one way to the disk."""

import errno
import fcntl
import os
import signal
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

from torchclose._core import disk


@pytest.fixture
def path(tmp_path):
    return tmp_path / "file"


def destination(path):
    return disk.Destination(path, "a note", lambda file: file.read(4) == b"note")


def write(path, text="note: new"):
    destination(path).write(lambda draft: draft.write_text(text))


def contents(folder):
    return {x.name: x.read_text() for x in folder.iterdir()}


@pytest.mark.parametrize("old", ["", "note: old"])
def test_an_empty_file_or_its_own_kind_is_replaced_and_keeps_its_mode(path, old):
    path.write_text(old)
    path.chmod(0o604)
    write(path)
    assert contents(path.parent) == {"file": "note: new"}
    assert stat.S_IMODE(path.stat().st_mode) == 0o604


def test_a_new_file_has_the_usual_mode(path):
    destination(path).write(lambda draft: draft.chmod(0o400))
    (usual := path.with_name("usual")).touch()
    assert path.stat().st_mode == usual.stat().st_mode


@pytest.mark.parametrize(
    ("old", "mode", "error"),
    [("source", 0o644, FileExistsError), ("note: old", 0o444, PermissionError)],
)
def test_other_files_are_refused_before_the_work(path, old, mode, error):
    path.write_text(old)
    path.chmod(mode)
    with pytest.raises(error, match=str(path)):
        destination(path)
    assert contents(path.parent) == {"file": old}


def test_paths_that_cannot_be_written_are_refused_before_the_work(path):
    os.mkfifo(path)
    for bad in (
        path,
        path / "below",
        path.parent,
        path.parent / "no/file",
        path.parent / ("x" * 999),
    ):
        with pytest.raises(OSError) as raised:
            destination(bad)
        assert raised.value.filename == str(bad)


def test_a_file_that_appears_meanwhile_is_kept(path):
    with pytest.raises(FileExistsError):
        destination(path).write(lambda draft: (draft.touch(), path.write_text("source")))
    assert contents(path.parent) == {"file": "source"}


def test_a_link_stays_one(path):
    (link := path.with_name("link")).symlink_to(path)
    write(link)
    assert link.is_symlink() and path.read_text() == "note: new"


def test_a_killed_writer_leaves_the_old_file_and_the_next_clears_its_draft(path):
    write(path, "note: old")
    code = f"""
import os, pathlib, runpy
def fill(draft):
    draft.write_text("no"), draft.with_name(".tmp").touch(), os.kill(os.getpid(), 9)
Destination = runpy.run_path({disk.__file__!r})["Destination"]
Destination(pathlib.Path({str(path)!r}), "a note", bool).write(fill)"""
    assert subprocess.call([sys.executable, "-c", code]) == -signal.SIGKILL
    assert len(list(path.parent.iterdir())) > 1
    write(path.with_name("other"))
    assert contents(path.parent) == {"file": "note: old", "other": "note: new"}


def test_writers_leave_each_others_drafts_alone(path):
    names = [str(i) for i in range(200)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda name: write(path.with_name(name), name), names))
    assert contents(path.parent) == {name: name for name in names}


def test_a_file_system_without_locks(path):
    with mock.patch.object(fcntl, "flock", side_effect=OSError(errno.ENOSYS, "no locks")):
        destination(path).write(lambda draft: (draft.touch(), write(path.with_name("other"))))
    assert contents(path.parent) == {"file": "", "other": "note: new"}
