"""The plots on the pages that the benchmarks write."""

from matplotlib.figure import Figure

from .cases import MODES
from .workloads import WORKLOADS


def panels(columns, rows=1, height=3.4, **options):
    figure = Figure((max(7, 3.7 * columns), height * rows), layout="constrained")
    grid = figure.subplots(rows, columns, squeeze=False, **options)
    for axes in grid.flat:
        axes.grid(alpha=0.3)
        axes.set_axisbelow(True)
    return figure, grid


def speedup_bars(speedups, xlabel):
    """A bar for each (workload, precision, pass). Its value is one speed-up, or three: lowest, likely and highest."""
    figure, (pair,) = panels(2, height=6, sharex=True, sharey=True)
    precisions = list(dict.fromkeys(precision for _, precision, _ in speedups))
    height = 0.8 / max(1, len(precisions))
    for (name, precision, mode), values in speedups.items():
        axes, index, likely = pair[MODES.index(mode)], precisions.index(precision), values[len(values) // 2]
        place = list(WORKLOADS).index(name) + height * (index - (len(precisions) - 1) / 2)
        axes.barh(place, likely - 1, height, left=1, label=precision, color=f"C{index}")
        if len(values) > 1:
            axes.hlines(place, values[0], values[-1], color="black", linewidth=0.7, label="range of the estimate")
    labels = [f"{name}: H={size.hidden}, B={size.batch}, T={size.steps}" for name, size in WORKLOADS.items()]
    figure.set_figwidth(10)
    for axes, mode in zip(pair, MODES, strict=True):
        axes.axvline(1, color="black")
        axes.set(title=mode, xlabel=xlabel)
        axes.set_yticks(range(len(labels)), labels)
    pair[0].set_xscale("log", base=2)
    pair[0].xaxis.set_major_formatter("{x:g}x")
    pair[0].invert_yaxis()
    return figure, pair


def add_legend(figure):
    """Each label once."""
    handles = {label: h for axes in figure.axes for h, label in zip(*axes.get_legend_handles_labels(), strict=True)}
    figure.legend(handles.values(), handles, loc="outside lower center", ncols=len(handles) or 1)


def modelled_chart(speedups, path):
    """The README's chart, which says in itself that nothing was timed."""
    figure, _ = speedup_bars(speedups, "modelled speed-up over nn.GRU")
    figure.suptitle("MODELLED for an H100, not measured on a GPU", weight="bold")
    add_legend(figure)
    return picture(figure, path, "Modelled speed-up over nn.GRU for each workload")


def picture(figure, path, caption):
    """Saves the figure, and returns the Markdown that shows it on a page in the same folder."""
    figure.savefig(path, dpi=100)
    return f"![{caption}]({path.name})"
