"""The chart of the performance page."""

import textwrap

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

RIVALS = {
    "inductor": {"label": "against TorchInductor", "marker": "o", "color": "#0072b2", "ms": 5},
    "eager": {"label": "against eager PyTorch", "marker": "D", "color": "#d55e00", "mfc": "none"},
}
STYLE = {"svg.fonttype": "none", "svg.hashsalt": "crossfuse", "font.size": 9}


@matplotlib.rc_context(STYLE)
def draw(panels, path, identifier):
    """`panels` maps each machine to its workloads, and each of those to its speedups.

    The workloads that train come last.
    """
    figure = Figure(figsize=(9.5, 7.5), layout="constrained")
    all_axes = figure.subplots(1, len(panels), sharex=True, sharey=True)
    for axes, (machine, rows) in zip(all_axes, panels.items(), strict=True):
        for rival, style in RIVALS.items():
            axes.plot([row[rival] for row in rows.values()], list(rows), linestyle="", **style)
        first = min(i for i, label in enumerate(rows) if "_train" in label)
        axes.axhspan(first - 0.5, len(rows) - 0.5, color="0.95", zorder=0, label="with a backward")
        axes.axvline(1, color="black", linewidth=1)
        axes.set(xscale="log", xlabel="Crossfuse's speedup (right of 1x is faster)", ymargin=0.02)
        axes.set_title(textwrap.fill(machine, 32), parse_math=False, fontweight="bold")
        axes.xaxis.set_major_locator(LogLocator(base=2))
        axes.xaxis.set_minor_locator(NullLocator())
        axes.xaxis.set_major_formatter(FuncFormatter(lambda x, _: f"{x:g}x"))
        axes.tick_params(length=0)
        axes.spines[:].set_visible(False)
        axes.grid(color="0.88")
    all_axes[0].invert_yaxis()
    entries = all_axes[0].get_legend_handles_labels()
    figure.legend(*entries, loc="outside upper right", ncols=3, frameon=False)
    figure.savefig(path, metadata={"Identifier": identifier, "Date": None, "Creator": None})
