"""A picture of a comparison."""

import math
from typing import TYPE_CHECKING

import torch

from .._core.comparison import compare_under
from .._core.indexing import ravel
from .._core.sharding import is_sharded
from .._core.tolerance import tolerance_for
from .error_map import DECADES, ErrorMap, pool_errors

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_PASSING, _FAILING, _NONFINITE = "#6b9ac4", "#d7301f", "#000000"


def _draw_map(axes: "Axes", pooled: ErrorMap, shape: torch.Size) -> None:
    from matplotlib import colors

    # Two ramps that do not meet, so that no failing cell can look like a passing one.
    ramps = [(0, "#ffffff"), (0.5, _PASSING), (0.5, "#fdae61"), (0.75, _FAILING), (1, "#7f0000")]
    palette = colors.LinearSegmentedColormap.from_list("torchclose", ramps)
    used = pooled.cells.clamp(10.0**-DECADES, 10.0**DECADES)
    used = used.where(used != 1, 0.999).where(pooled.cells < math.inf, math.nan)
    height, width = used.shape[0] * pooled.cell_rows, used.shape[1] * pooled.cell_columns
    image = axes.imshow(
        used.numpy(),
        cmap=palette.with_extremes(bad=_NONFINITE),
        norm=colors.LogNorm(10.0**-DECADES, 10.0**DECADES),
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


def _draw_histogram(axes: "Axes", pooled: ErrorMap) -> None:
    half = len(pooled.histogram) // 2
    edges = torch.logspace(-DECADES, DECADES, 2 * half + 1).tolist()
    counts = pooled.histogram.tolist()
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
    atol: float | None = None,
    equal_nan: bool = False,
    symmetric: bool = False,
) -> "Figure":
    """A map of error over tolerance, pooled by maximum, beside its histogram. Needs matplotlib.

    The arguments are those of `compare`.
    """
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise ImportError("torchclose.plot needs matplotlib: pip install matplotlib") from error

    tolerance = tolerance_for(actual, expected, rtol, atol, equal_nan, symmetric)
    if is_sharded(actual) or is_sharded(expected):
        raise TypeError(
            "torchclose: expected plain tensors to plot, but got a DTensor; call full_tensor()"
        )
    found = compare_under(actual, expected, tolerance)
    if found.numel == 0:
        raise ValueError(
            "torchclose: expected `actual` and `expected` to have elements, but got none"
        )
    device = expected.device if actual.is_cpu else actual.device
    actual, expected = torch.broadcast_tensors(
        actual.detach().to(device), expected.detach().to(device)
    )
    pooled = pool_errors(actual, expected, tolerance)

    figure = Figure(figsize=(11, 4.5), layout="constrained")
    map_axes, histogram_axes = figure.subplots(1, 2, width_ratios=(3, 2))
    _draw_map(map_axes, pooled, actual.shape)
    _draw_histogram(histogram_axes, pooled)
    if found.worst_index and found.tolerance_used > 1:
        row, column = divmod(ravel(found.worst_index, actual.shape), actual.shape[-1])
        map_axes.scatter(
            column + 0.5, row + 0.5, s=160, facecolors="none", edgecolors="black", clip_on=False
        )
    figure.suptitle(
        f"{str(found).splitlines()[0]} (rtol={tolerance.rtol:g}, atol={tolerance.atol:g})"
    )
    return figure
