"""Arguments, exit status, and trouble as one line."""

import argparse
import gc
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

from .._core.text import printable, strict_json
from .info import info_lines

CLOSE, DIFFERENT, TROUBLE = 0, 1, 2


def _tolerance(text: str) -> float:
    value = float(text)
    if not value >= 0:
        raise argparse.ArgumentTypeError(f"expected zero or more, but got {text}")
    return value


def _device(text: str) -> torch.device:
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    known = ["cpu", *(["cuda", *gpus] if gpus else [])]
    if text not in known:
        raise argparse.ArgumentTypeError(f"expected one of {', '.join(known)}, but got {text!r}")
    return torch.device(text)


def _parser() -> argparse.ArgumentParser:
    # Abbreviations would break as soon as a flag is added.
    parser = argparse.ArgumentParser(prog="torchclose", allow_abbrev=False)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="print what a bug report needs")
    diff = commands.add_parser(
        "diff",
        allow_abbrev=False,
        help="compare two saved sets of tensors",
        description="Compares two saved sets of tensors: safetensors (also a folder of shards), "
        "torch.save, .npy or .npz. Exit status: 0 close, 1 different, 2 trouble.",
    )
    add = diff.add_argument
    add("a", metavar="A", type=Path, help="the tensors to check")
    add("b", metavar="B", type=Path, help="the reference")
    add(
        "--rtol", type=_tolerance, help="default: assert_close's, for the looser dtype of each pair"
    )
    add("--atol", type=_tolerance, help="default: likewise")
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
        "--device",
        type=_device,
        default=torch.device("cpu"),
        help="where to compare (default: cpu)",
    )
    add("--json", action="store_true", help="print the report as JSON")
    add("--plot", type=Path, metavar="FILE", help="save a picture of the worst tensor")
    return parser


def _diff(options: argparse.Namespace) -> int:
    from .checkpoint import Checkpoint
    from .diff import Settings, diff, save_plot
    from .report import as_document, as_lines

    gc.freeze()  # or the collector would walk all of torch at exit, a tenth of a typical run
    a, b = (Checkpoint(path, options.strip_prefix) for path in (options.a, options.b))
    settings = Settings(
        options.rtol,
        options.atol,
        options.equal_nan,
        options.symmetric,
        options.check_dtype,
        options.device,
    )
    result = diff(a, b, settings)
    print(strict_json(as_document(result)) if options.json else "\n".join(as_lines(result)))
    if options.plot:
        save_plot(a, b, result, settings, options.plot)
    return CLOSE if result.close else DIFFERENT


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    if options.command == "info":
        print("\n".join(info_lines()))
        return 0
    try:
        return _diff(options)
    except ModuleNotFoundError as error:
        trouble = f"this needs the package {error.name}: pip install {error.name}"
    except Exception as error:  # a traceback's status would be 1, which means "different"
        trouble = str(error)
    print(f"torchclose: {printable(trouble)}", file=sys.stderr)
    return TROUBLE
