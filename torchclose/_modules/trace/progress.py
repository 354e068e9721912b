"""One line on a terminal, for runs that take a while."""

import sys
import threading
from dataclasses import dataclass

from ..._running.state import State

_DELAY, _INTERVAL = 1.0, 0.2  # seconds
_ERASE = "\r\x1b[K"


@dataclass
class Progress:
    """The line to show. A run sets `text`, and a thread prints it."""

    task: str
    text: str = ""


def _show(progress: Progress, done: threading.Event) -> None:
    is_done = done.wait(_DELAY)
    while not is_done:
        print(f"{_ERASE}{progress.task}: {progress.text}", end="", file=sys.stderr, flush=True)
        if is_done := done.wait(_INTERVAL):
            print(_ERASE, end="", file=sys.stderr, flush=True)


def _stop(thread: threading.Thread, done: threading.Event) -> None:
    done.set()
    if thread.is_alive():
        thread.join()


def shown_progress(state: State, task: str) -> Progress:
    """Shows progress on a terminal until `state` is restored, if that takes over a second.

    A thread prints it, since a run without hooks could not.
    """
    progress, done = Progress(task), threading.Event()
    if sys.stderr is not None and sys.stderr.isatty():
        thread = threading.Thread(target=_show, args=(progress, done), daemon=True)
        state.on_restore(_stop, thread, done)
        thread.start()
    return progress
