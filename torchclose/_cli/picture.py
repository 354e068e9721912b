"""diff --plot."""

import os
import warnings
from pathlib import Path

from .._core.text import printable
from .._explain.plot import plot
from .entries import Trouble, loaded, one_line, values_of
from .pairs import Flags, Pair, tolerance_of


def check_destination(path: Path) -> None:
    """Before the comparison, which can take minutes."""
    from matplotlib.backend_bases import FigureCanvasBase

    suffixes = sorted(f".{name}" for name in FigureCanvasBase.get_supported_filetypes())
    if path.suffix and path.suffix.lower() not in suffixes:
        raise Trouble(path, f"expected --plot to end in one of {', '.join(suffixes)}")
    if path.is_dir() or path.is_fifo() or not os.access(path.parent, os.W_OK):
        raise Trouble(path, "expected --plot to name a file in a folder that can be written")


def save_picture(pair: Pair, flags: Flags, path: Path) -> None:
    device = flags.device
    try:
        with loaded(pair.entries[0], device) as a, loaded(pair.entries[1], device) as b:
            x, y, tolerance = values_of(a), values_of(b), tolerance_of(a, b, pair.entries, flags)
            assert x is not None and y is not None
            figure = plot(
                x,
                y,
                rtol=tolerance.rtol,
                atol=tolerance.atol if tolerance.atol_tensor is None else tolerance.atol_tensor,
                equal_nan=tolerance.equal_nan,
                symmetric=tolerance.symmetric,
            )
        figure.suptitle(f"{printable(pair.key)}\n{figure.get_suptitle()}", parse_math=False)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph")  # one for each character that the font lacks
            figure.savefig(path)
    except Exception as error:
        raise Trouble(path, f"cannot save the picture: {one_line(error)}") from None
