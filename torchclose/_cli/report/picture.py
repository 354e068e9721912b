"""diff --plot."""

import gzip
import warnings
from pathlib import Path
from typing import Any, BinaryIO

from ..._core.disk import Destination
from ..._core.text import printable
from ..._explain.plot import plot
from ..match.comparing import Pair, operands_of
from ..match.flags import Flags
from ..match.tolerance import tolerance_of
from ..read.entries import Trouble, blamed_on, loaded, one_line

# In a picture's metadata, it tells ours from the user's own.
_MARK = "torchclose.picture"
_LARGEST_PICTURE = 2**24  # bytes; ours have about a tenth, where they are not compressed
_EXIF_SOFTWARE = 0x0131


def _format_of(path: Path) -> str:
    return path.suffix[1:].lower()


def _marking(format: str) -> dict[str, Any]:
    """Gives the arguments of `savefig` that store the mark, where the format has a place for it."""
    from PIL.Image import Exif

    if format in ("png", "pdf", "svg", "svgz", "ps", "eps"):
        return {"metadata": {"Creator": _MARK}}
    if format in ("jpg", "jpeg", "tif", "tiff", "webp", "avif", "gif"):
        exif = Exif()
        exif[_EXIF_SOFTWARE] = _MARK
        return {"pil_kwargs": {"exif": exif, "comment": _MARK}}
    return {}


def picture_destination(path: Path) -> Destination:
    """Checks the path of --plot, which may replace only an earlier picture, or raises `Trouble`."""
    from matplotlib.backend_bases import FigureCanvasBase

    def is_marked(file: BinaryIO) -> bool:
        reader = gzip.GzipFile(fileobj=file) if _format_of(path) == "svgz" else file
        return _MARK.encode() in reader.read(_LARGEST_PICTURE)

    formats = sorted(FigureCanvasBase.get_supported_filetypes())
    with blamed_on(path):
        path = path if path.suffix else path.with_suffix(".png")
        if _format_of(path) not in formats:
            raise ValueError(f"expected --plot to end in one of .{', .'.join(formats)}")
        return Destination(path, "a picture that --plot saved", is_marked)


def save_picture(pair: Pair, flags: Flags, destination: Destination) -> None:
    """Reads the pair again, and saves the plot of its errors. Any failure raises `Trouble`."""
    device, format = flags.device, _format_of(destination.path)
    try:
        with loaded(pair.entries[0], device) as a, loaded(pair.entries[1], device) as b:
            (x, y), tolerance = operands_of(a, b), tolerance_of(a, b, pair.entries, flags)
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
            destination.write(lambda x: figure.savefig(x, format=format, **_marking(format)))
    except Exception as error:
        raise Trouble(destination.path, f"cannot save the picture: {one_line(error)}") from None
