"""Sets the process up when it is the torchclose command, and otherwise does nothing.

Python imports the package before the command's first line runs. That takes seconds and fails
without a build, and a traceback's status would be 1, which means "different".
"""

import io
import os
import signal
import sys
from types import TracebackType


def _is_the_command() -> bool:
    if sys.argv[:1] == ["-m"]:  # so it reads while Python looks for the module
        return sys.orig_argv[-len(sys.argv)].split("m", 1)[-1] == "torchclose"
    return bool(sys.argv) and os.path.basename(os.path.realpath(sys.argv[0])) == "torchclose"


def _end_in_trouble(
    kind: type[BaseException], error: BaseException, _: TracebackType | None
) -> None:
    try:
        cause = " ".join(str(error).split()) or kind.__name__
        os.write(2, f"torchclose: {cause}\n".encode(errors="backslashreplace"))
    finally:
        os._exit(2)


if _is_the_command():
    sys.excepthook = _end_in_trouble
    # Python's handler would wait for an operator to return.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
