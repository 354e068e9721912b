"""The one way to the disk: it replaces only what we wrote, and a file appears whole or not at all.

The pytest entry point runs this file by its path, so it imports neither torch nor the package.
"""

import contextlib
import errno
import fcntl
import os
import secrets
import shutil
import stat
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

_LOCKS = ".torchclose-{}.lock"


class Destination:
    """A path that is to get a file. Make it before the work, so that a bad path costs none.

    `kind` names what may be replaced, as in "a recording", and `is_of_kind` recognises that.
    Raises OSError if anything else is there, or if the path cannot be written.
    """

    def __init__(self, path: Path, kind: str, is_of_kind: Callable[[BinaryIO], bool]) -> None:
        self.path = path
        self._target = Path(os.path.realpath(path))  # a link stays one
        self._kind, self._is_of_kind = kind, is_of_kind
        with self._errors_named():
            self._mode_to_keep()
            with _draft_folder(self._target.parent):
                pass

    def write(self, fill: Callable[[Path], object]) -> None:
        """Calls `fill` with the path of a draft, which then takes the destination's place."""
        with self._errors_named(), _draft_folder(self._target.parent) as folder:
            draft = folder / "draft"
            draft.touch()
            usual_mode = draft.stat().st_mode  # a library may choose its own
            fill(draft)
            with draft.open("rb") as file:
                draft.chmod(self._mode_to_keep() or usual_mode)
                os.fsync(file.fileno())
            draft.replace(self._target)

    def _mode_to_keep(self) -> int | None:
        """Returns the mode of the file that is there, if any. Raises OSError if it must stay."""
        try:
            found = self._target.stat()
        except FileNotFoundError:
            return None
        if not stat.S_ISREG(found.st_mode):  # merely opening a pipe can wait for ever
            raise OSError(errno.EINVAL, "Expected a regular file, but got a folder or a device")
        with self._target.open("rb") as file:
            if found.st_size and not self._is_of_kind(file):
                raise OSError(
                    errno.EEXIST,
                    f"Expected a new file or {self._kind}, but got another file, which is not "
                    "replaced. Delete it, or choose another name",
                )
        # A rename would not ask, and the system lets root write anything.
        if not (found.st_mode & 0o222 and os.access(self._target, os.W_OK)):
            raise OSError(errno.EACCES, "Expected a file that can be written, but it is read-only")
        return found.st_mode

    @contextlib.contextmanager
    def _errors_named(self) -> Iterator[None]:
        """Makes an OSError name the user's path, and not the draft's."""
        try:
            yield
        except OSError as error:
            raise OSError(error.errno, error.strerror or str(error), str(self.path)) from None


@contextlib.contextmanager
def _draft_folder(parent: Path) -> Iterator[Path]:
    """Gives a temporary folder in `parent`, after removing those that dead writers have left.

    It is a whole folder, because a library that fills the draft may make files of its own beside
    it. Its writer holds a lock, which the system releases if the writer is killed.
    """
    for other in parent.glob(_LOCKS.format("*")):
        with contextlib.suppress(OSError), other.open("r+") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            _discard(other)
    while True:  # until it is locked before another writer takes it for abandoned
        lock = parent / _LOCKS.format(secrets.token_hex(8))
        try:
            with lock.open("x") as file:
                with contextlib.suppress(OSError):  # without locks, nobody discards it either
                    fcntl.flock(file, fcntl.LOCK_EX)
                if lock.exists():
                    (folder := lock.with_suffix(".draft")).mkdir(0o700)
                    yield folder
                    return
        finally:
            _discard(lock)


def _discard(lock: Path) -> None:
    shutil.rmtree(lock.with_suffix(".draft"), ignore_errors=True)
    with contextlib.suppress(OSError):
        lock.unlink()
