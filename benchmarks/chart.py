"""The picture of the large table."""

from pathlib import Path

from matplotlib.figure import Figure
from peers import OURS


def save_chart(shares: dict[str, dict[str, float]], path: Path) -> None:
    """`shares` gives each contender's share of the limit, by case."""
    shown = {name: row for name, row in shares.items() if "," not in name or len(row) > 1}
    rows = range(len(shown))
    best_peers = [
        max((share for who, share in row.items() if who != OURS), default=0)
        for row in shown.values()
    ]
    bars = {
        "torchclose": ([row[OURS] for row in shown.values()], "#2b6ca3"),
        "the fastest of PyTorch, torch.compile, NumPy and JAX": (best_peers, "#f0a35e"),
        "torch.allclose": ([row.get("torch", 0) for row in shown.values()], "#777777"),
    }
    figure = Figure(figsize=(8, 7), layout="constrained")
    axes = figure.subplots()
    for place, (label, (widths, colour)) in enumerate(bars.items()):
        axes.barh(
            [row + 0.27 * (place - 1) for row in rows], widths, 0.27, label=label, color=colour
        )
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(rows, [name.replace("`", "") for name in shown])
    axes.set(ylim=(len(shown) - 0.4, -0.6), xlabel="speed, where 1 is only reading both tensors")
    figure.suptitle("How near allclose comes to the speed of memory, on CPU tensors of 256 MiB")
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    path.parent.mkdir(exist_ok=True)
    figure.savefig(path)
