"""Arguments, exit status, and trouble as one line."""

import argparse
import gc
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

from .. import __version__
from .._core.devices import HOST
from .._core.text import printable, strict_json
from .info import info_lines
from .read.entries import one_line, shortened

CLOSE, DIFFERENT, TROUBLE = 0, 1, 2


def _tolerance(text: str) -> float:
    value = float(text)
    if not value >= 0:
        raise argparse.ArgumentTypeError(f"expected zero or more, but got {text}")
    return value


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a whole number, zero or more, but got {text}")
    return int(text)


def _check_rule(pattern: str, replacement: str) -> None:
    try:
        re.sub(pattern, replacement, "")
    except (re.error, IndexError) as error:
        raise ValueError(
            f"expected --rename to have a regular expression and its replacement, but got "
            f"'{pattern}' and '{replacement}': {error}"
        ) from None


def _device(text: str) -> torch.device:
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    known = ["cpu", *(["cuda", *gpus] if gpus else [])]
    if text not in known:
        raise argparse.ArgumentTypeError(f"expected one of {', '.join(known)}, but got {text!r}")
    return torch.device(text)


def _parser() -> argparse.ArgumentParser:
    # Abbreviations would break as soon as a flag is added.
    parser = argparse.ArgumentParser(prog="torchclose", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"torchclose {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="print what a bug report needs")
    diff = commands.add_parser(
        "diff",
        allow_abbrev=False,
        help="compare two saved sets of tensors",
        description="Compares two saved sets of tensors: safetensors, torch.save, GGUF, .npy, .npz "
        "or folders of them. Exit status: 0 close, 1 different, 2 trouble.",
    )
    add = diff.add_argument
    add("a", metavar="A", type=Path, help="the tensors to check")
    add("b", metavar="B", type=Path, help="the reference")
    add("--rtol", type=_tolerance, help="default: 0, or one rounding where the dtypes differ")
    add("--atol", type=_tolerance, help="default: 0, or that rounding of a subnormal number")
    add("--equal-nan", action="store_true", help="count two NaNs as close")
    add("--symmetric", action="store_true", help="use the rule of math.isclose")
    add("--check-dtype", action="store_true", help="count a change of dtype as a difference")
    add(
        "--strip-prefix",
        action="append",
        default=[],
        metavar="PREFIX",
        help="remove PREFIX from the keys of both sides; may be repeated",
    )
    add(
        "--rename",
        action="append",
        nargs=2,
        default=[],
        metavar=("REGEX", "REPLACEMENT"),
        help="rewrite the keys of A, or of B if it matches none of A's; may be repeated",
    )
    add(
        "--ignore",
        action="append",
        default=[],
        metavar="GLOB",
        help="leave out the keys, or the files of a folder, that match; may be repeated",
    )
    add("--dequantize", action="store_true", help="compare quantized weights by their values")
    add(
        "--by-content",
        action="store_true",
        help="pair tensors by what they hold where keys or layouts differ, and let them pass",
    )
    add("--top", type=_count, metavar="N", help="show only the first N items of each list")
    add(
        "--device",
        type=_device,
        default=HOST,
        help="where to compare (default: cpu)",
    )
    add("--json", action="store_true", help="print the report as JSON")
    add("--plot", type=Path, metavar="FILE", help="save a picture of the worst tensor")
    return parser


def _write(text: str) -> None:
    """Prints the report. A closed pipe is no error, and any other failure raises OSError."""
    try:
        print(text, flush=True)
    except OSError as error:
        # Or Python would try again on its way out, and exit with 120.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if not isinstance(error, BrokenPipeError):  # a reader such as head has seen enough
            raise OSError(f"cannot write the report: {one_line(error)}") from None


def _complain(text: str) -> None:
    if sys.stderr is not None:  # print would take standard output in its place
        print(f"torchclose: {printable(text)}", file=sys.stderr)


def _diff(options: argparse.Namespace) -> int:
    """Runs `torchclose diff`, and returns its exit status."""
    from .._weights.keys import Rule
    from .match.checkpoints import Naming, diff
    from .match.flags import Flags
    from .report.document import as_document
    from .report.picture import picture_destination, save_picture
    from .report.text import as_lines

    gc.freeze()  # or the collector would walk all of torch at exit, a tenth of a typical run
    for rule in options.rename:
        _check_rule(*rule)
    # Before the comparison, which can take minutes.
    picture = picture_destination(options.plot) if options.plot else None
    flags = Flags(
        options.rtol,
        options.atol,
        options.equal_nan,
        options.symmetric,
        options.check_dtype,
        options.dequantize,
        options.by_content,
        options.device,
        None if options.json else options.top,
    )
    naming = Naming(options.strip_prefix, [Rule(*rule) for rule in options.rename], options.ignore)
    result = diff(options.a, options.b, naming, flags)
    if result.pairs or result.different:
        lines = (
            [strict_json(as_document(result))] if options.json else as_lines(result, options.top)
        )
        _write("\n".join(lines))
    if result.not_compared and not result.different:
        first = result.not_compared[0]
        _complain(f"cannot compare {shortened(first.key) or 'the array'}: {first.cause}")
        return TROUBLE
    if picture:
        if worst := next((pair for pair in result.pairs if pair.comparison is not None), None):
            save_picture(worst, flags, picture)
        else:
            _complain("no picture was saved, since no mismatch was measured")
    return DIFFERENT if result.different else CLOSE


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs the command, and returns its exit status: 0 for close, 1 for different, 2 for trouble.

    An error becomes one line on standard error. Only argparse exits by itself.
    """
    options = _parser().parse_args(arguments)
    try:
        if options.command == "diff":
            return _diff(options)
        _write("\n".join(info_lines()))
        return 0
    except ModuleNotFoundError as error:
        package = str(error.name).partition(".")[0]
        _complain(f"this needs the package {package}: pip install {package}")
    except Exception as error:  # a traceback's status would be 1, which means "different"
        _complain(str(error) or type(error).__name__)
    return TROUBLE
