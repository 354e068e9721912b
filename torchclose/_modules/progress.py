"""One line on a terminal, for runs that take a while."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

_DELAY, _INTERVAL = 1.0, 0.2  # seconds
_ERASE = "\r\x1b[K"


@dataclass
class Progress:
    text: str = ""


def _show(progress: Progress, done: threading.Event) -> None:
    is_done = done.wait(_DELAY)
    while not is_done:
        print(f"{_ERASE}compare_modules: {progress.text}", end="", file=sys.stderr, flush=True)
        if is_done := done.wait(_INTERVAL):
            print(_ERASE, end="", file=sys.stderr, flush=True)


@contextmanager
def shown_progress() -> Iterator[Progress]:
    """A thread shows it, since a run without hooks cannot."""
    progress, done = Progress(), threading.Event()
    thread = threading.Thread(target=_show, args=(progress, done), daemon=True)
    if sys.stderr is not None and sys.stderr.isatty():
        thread.start()
    try:
        yield progress
    finally:
        done.set()
        if thread.is_alive():
            thread.join()
