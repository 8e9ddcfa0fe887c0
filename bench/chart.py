"""Draws the chart that the README shows."""

import matplotlib
from matplotlib.figure import Figure


def draw(results, path):
    """A bar for each result: the peer's time over Tegula's, with the range of the rounds."""
    figure = Figure(figsize=(8, 0.36 * len(results) + 0.8), layout="constrained")
    axes = figure.subplots()
    labels, ratios = [f"{r.name}  vs {r.peer}" for r in results], [r.ratio for r in results]
    spread = [r.ratio - min(r.ratios) for r in results], [max(r.ratios) - r.ratio for r in results]
    bars = axes.barh(labels, ratios, xerr=spread, color="#c8553d", error_kw={"linewidth": 0.8})
    axes.bar_label(bars, [f"{ratio:.2f}x" for ratio in ratios], padding=4)
    axes.axvline(1, color="0.3", linewidth=0.8, linestyle="--")
    axes.set_xlabel("speed, as a multiple of the peer's")
    axes.margins(x=0.15, y=0.02)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "tegula"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
