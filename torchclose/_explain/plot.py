"""A picture of a comparison."""

import itertools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from .._core.comparison import compare_under
from .._core.indexing import ravel
from .._core.sharding import is_sharded
from .._core.tolerance import tolerance_for
from .boxes import Box, join_runs
from .diagnosis import operands_of
from .operands import Operands
from .overview import Overview
from .profile import Axis, Request, Term

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_PASSING, _FAILING, _NONFINITE, _OUTLINE = "#6b9ac4", "#d7301f", "#000000", "#00843d"
# The fold's histogram runs this many powers of ten to each side of 1.
_DECADES = 3
# Fewer than the picture has pixels, so that drawing drops no cell.
_MAX_ROWS, _MAX_COLUMNS = 192, 256


class _ErrorMap(NamedTuple):
    cells: torch.Tensor  # the maximum in each; infinite for a mismatch with a NaN or an infinity
    cell_rows: int
    cell_columns: int
    histogram: list[float]  # the lower half counts close pairs, the upper half finite mismatches


def _pool_errors(operands: Operands) -> _ErrorMap:
    box, dims = operands.box, range(len(operands.box))
    rows, columns = Axis.over(box, dims[:-1], _MAX_ROWS), Axis.over(box, dims[-1:], _MAX_COLUMNS)
    found = operands.fold(box, Request(picture=True, grid=(rows, columns)))
    cells = found.cells[Term.MOST_USED, 1:].view(rows.bins, columns.bins).cpu()
    return _ErrorMap(cells, rows.width, columns.width, found.histogram.tolist())


def _spans(runs: Box, sizes: Sequence[int], gap: int) -> list[range]:
    """Returns the row-major positions of a box, as spans that are more than `gap` apart."""
    spans, stride = [range(1)], 1
    for run, size in zip(reversed(runs), reversed(sizes), strict=True):
        reach = range(spans[0].start, spans[-1].stop)
        if len(spans) == 1 and run.step * stride - len(reach) <= gap:
            spans = [range(run[0] * stride + reach.start, run[-1] * stride + reach.stop)]
        else:
            # Spans are joined across a gap by lengthening them for a moment.
            starts = [at * stride for at in run]
            longer = [range(at + s.start, at + s.stop + gap) for at in starts for s in spans]
            spans = [range(s.start, s.stop - gap) for s in join_runs(longer)]
        stride *= size
    return spans


def _outline(axes: "Axes", boxes: Sequence[Box], pooled: _ErrorMap, shape: Sequence[int]) -> None:
    from matplotlib.patches import Rectangle

    style: dict[str, Any] = {"fill": False, "ec": _OUTLINE, "lw": 1.5, "clip_on": False}
    for box in boxes:
        # Outlines that are closer than this would hide the cells.
        all_rows = _spans(box[:-1], shape[:-1], 2 * (pooled.cell_rows - 1))
        gap = 4 * pooled.cell_columns if box[-1].step > 1 else 0
        all_columns = _spans(box[-1:], shape[-1:], gap)
        for rows, columns in itertools.product(all_rows, all_columns):
            corner = columns.start, rows.start
            axes.add_patch(Rectangle(corner, len(columns), len(rows), **style))


def _draw_map(axes: "Axes", pooled: _ErrorMap, shape: Sequence[int]) -> None:
    from matplotlib import colors

    # Two ramps that do not meet, so that no failing cell can look like a passing one.
    ramps = [(0, "#ffffff"), (0.5, _PASSING), (0.5, "#fdae61"), (0.75, _FAILING), (1, "#7f0000")]
    palette = colors.LinearSegmentedColormap.from_list("torchclose", ramps)
    used = pooled.cells.clamp(10.0**-_DECADES, 10.0**_DECADES)
    used = used.where(used != 1, 0.999).where(pooled.cells < math.inf, math.nan)
    height, width = used.shape[0] * pooled.cell_rows, used.shape[1] * pooled.cell_columns
    image = axes.imshow(
        used.numpy(),
        cmap=palette.with_extremes(bad=_NONFINITE),
        norm=colors.LogNorm(10.0**-_DECADES, 10.0**_DECADES),
        extent=(0, width, height, 0),
        aspect="auto",
        interpolation="nearest",
    )
    axes.figure.colorbar(image, ax=axes, label="error / tolerance (black: NaN or infinity)")
    axes.set_xlabel("column" if len(shape) > 1 else "position")
    if len(shape) > 1:
        axes.set_ylabel("row" if len(shape) == 2 else "row, over all leading dimensions")
    else:
        axes.set_yticks([])


def _draw_histogram(axes: "Axes", pooled: _ErrorMap) -> None:
    half = len(pooled.histogram) // 2
    edges = [10 ** (_DECADES * step / half) for step in range(-half, half + 1)]
    counts = pooled.histogram
    axes.stairs(counts[:half], edges[: half + 1], fill=True, color=_PASSING)
    axes.stairs(counts[half:], edges[half:], fill=True, color=_FAILING)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_ylim(0.5, 2 * max(*counts, 1))
    axes.set(xscale="log", yscale="log", xlabel="error / tolerance", ylabel="elements")


def plot(
    actual: torch.Tensor,
    expected: torch.Tensor,
    *,
    rtol: float | None = None,
    atol: float | torch.Tensor | None = None,
    equal_nan: bool = False,
    symmetric: bool = False,
    mask: torch.Tensor | None = None,
) -> "Figure":
    """Draws a map of error over tolerance, with the regions of `explain`, and its histogram.

    Args:
        actual: The result under test.
        expected: The reference.
        rtol: The relative tolerance, as in `compare`.
        atol: The absolute tolerance, a number or a tensor.
        equal_nan: Whether two NaNs are close.
        symmetric: Whether `rtol` applies to the larger of the two sizes.
        mask: Elements where this bool tensor is False are left out.

    Returns:
        A matplotlib figure. Each cell of its map shows the worst of the elements that it covers.

    Raises:
        ImportError: matplotlib is not installed.
        TypeError: A tensor is a DTensor.
        ValueError: There are no elements to compare.

    Example:
        >>> import torch, torchclose
        >>> torchclose.plot(torch.eye(8), torch.zeros(8, 8)).axes[0].get_xlabel()
        'column'
    """
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise ImportError("torchclose.plot needs matplotlib: pip install matplotlib") from error

    tolerance = tolerance_for(actual, expected, rtol, atol, equal_nan, symmetric, mask)
    if is_sharded(actual) or is_sharded(expected):
        raise TypeError(
            "torchclose: expected plain tensors to plot, but got a DTensor; call full_tensor()"
        )
    found = compare_under(actual, expected, tolerance)
    if found.numel == 0:
        raise ValueError(
            "torchclose: expected `actual` and `expected` to have elements to compare, but got none"
        )
    operands = operands_of(actual, expected, tolerance)
    pooled, shape = _pool_errors(operands), operands.shape

    figure = Figure(figsize=(11, 4.5), layout="constrained")
    map_axes, histogram_axes = figure.subplots(1, 2, width_ratios=(3, 2))
    _draw_map(map_axes, pooled, shape)
    _draw_histogram(histogram_axes, pooled)
    if not found.close and (place := Overview(operands).place):
        _outline(map_axes, place.boxes, pooled, shape)
    if found.worst_index and found.tolerance_used > 1:
        row, column = divmod(ravel(found.worst_index, shape), shape[-1])
        map_axes.scatter(
            column + 0.5, row + 0.5, s=160, facecolors="none", edgecolors="black", clip_on=False
        )
    shown_atol = f"={tolerance.atol:g}" if tolerance.atol_tensor is None else " from a tensor"
    figure.suptitle(f"{str(found).splitlines()[0]} (rtol={tolerance.rtol:g}, atol{shown_atol})")
    return figure
