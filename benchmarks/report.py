"""Turns the pytest-benchmark JSON in benchmarks/results/ into docs/results.md and its plots, losses included."""

import argparse
import re
import sys
from pathlib import Path

from matplotlib.ticker import LogLocator

from .cases import MODES
from .pages import DOCS, table, write_page
from .plots import add_legend, panels, picture, speedup_bars
from .rows import MEAN_TARGET, NotFromAGpu, headline, load, slowdown

NONE = "There are no results: no benchmark has been run on a GPU and committed."
LEGEND = (
    "A time is a median ± half the interquartile range. A speed-up is the peer's time over ours; a loss is in bold. "
    "The eager loop is timed on the first steps and scaled to the full length. "
    "The last column is our time over the hardware floor, with the bound that sets it. "
    "[benchmarks.md](benchmarks.md) has the protocol."
)


def against(row, peer):
    speedup = row.speedup(peer)
    if speedup is None:
        return "not run" if peer in row.left_out else ""
    cell = f"{row.peer_time(peer)}, {speedup:.2f}x"
    return f"**{cell}**" if speedup < 1 else cell


def memory(row):
    sizes = [row.peak_bytes, row.peers.get("nn.GRU", {}).get("peak_bytes")]
    cell = " / ".join(f"{size / 2**20:,.1f}" for size in sizes if size is not None)
    return f"**{cell}**" if (row.memory_ratio() or 0) > 1 else cell


def distance(row):
    return f"{row.time.median / row.floor:,.1f}x {row.bound}"


def over_plain(row):
    return f"{ratio:.2f}x" if (ratio := slowdown(row)) else ""


def comparison(rows):
    peers = list(dict.fromkeys(peer for row in rows for peer in (*row.peers, *row.left_out)))
    sizes = "Peak MiB, ours / `nn.GRU`" if "nn.GRU" in peers else "Peak MiB"
    last = {"Over our plain layer": over_plain} if "plain" in peers else {}
    last |= {sizes: memory, "Over the floor": distance}

    def cells(r):
        times = [r.time, *(against(r, peer) for peer in peers)]
        return [r.name, r.precision, r.mode, r.engine, *times, *(cell(r) for cell in last.values())]

    return table(["Case", "Precision", "Pass", "Engine", "Ours", *peers, *last], list(map(cells, rows)))


def per_step(row, timing):
    return timing._replace(median=timing.median / row.size.steps)


def recurrence_table(rows):
    def cells(r):
        through_l2 = per_step(r, r.peer_time("L2")) if "L2" in r.peers else ""
        return [r.name, "backward" if r.training else "forward", r.engine, per_step(r, r.time), through_l2, distance(r)]

    return table(["Size", "Pass", "Engine", "A step", "Without a cluster", "Over the floor"], list(map(cells, rows)))


def exchange_table(rows):
    return table(
        ["Size", "Programs", "Value as flag, a step", "Counter barrier, a step", "Over the floor"],
        [[r.name, r.programs, per_step(r, r.time), per_step(r, r.peer_time("counter")), distance(r)] for r in rows],
    )


def host_table(rows):
    return table(["Call", "Time"], [[f"`{row.test}`", row.time] for row in rows])


def workload_plot(rows):
    speedups = {(row.name, row.precision, row.mode): [value] for row in rows if (value := row.speedup("nn.GRU"))}
    figure, pair = speedup_bars(speedups, "speed-up over nn.GRU")
    for axes in pair:
        axes.axvline(MEAN_TARGET, color="black", linestyle=":", label="target of the mean")
    add_legend(figure)
    return figure


def sweep_plot(rows):
    figure, grid = panels(3, 3, height=2.8, sharex="col")
    for column, (dimension, symbol) in zip(grid.T, {"hidden": "H", "batch": "B", "steps": "T"}.items(), strict=True):
        for axes, mode in zip(column, (*MODES, "training"), strict=True):
            swept = [r for r in rows if r.name.startswith(dimension) and r.mode == mode and "nn.GRU" in r.peers]
            swept.sort(key=lambda row: getattr(row.size, dimension))
            if axes is column[-1]:
                lines = [(row.peak_bytes / 2**20, row.peers["nn.GRU"]["peak_bytes"] / 2**20) for row in swept]
            else:
                lines = [(1e3 * row.time.median, 1e3 * row.peer_time("nn.GRU").median) for row in swept]
            for side, name in enumerate(("tritongru", "nn.GRU")):
                sizes = [getattr(row.size, dimension) for row in swept]
                axes.loglog(sizes, [line[side] for line in lines], ".-", label=name)
            for axis in (axes.xaxis, axes.yaxis):
                axis.set_major_formatter("{x:g}")
                axis.set_minor_formatter("")
            axes.yaxis.set_major_locator(LogLocator(subs=(1, 3)))
        column[-1].set_xlabel(symbol)
    for axes, label in zip(grid[:, 0], ("forward, ms", "training, ms", "training, peak MiB"), strict=True):
        axes.set_ylabel(label)
    grid[0, 0].legend()
    return figure


SECTIONS = {
    "workloads": ("Workloads", comparison, workload_plot),
    "recurrence": ("The recurrence alone", recurrence_table, None),
    "exchange": ("The bare exchange", exchange_table, None),
    "features": ("Features", comparison, None),
    "interfaces": ("Interfaces", comparison, None),
    "host": ("Host time", host_table, None),
    "sweeps": ("Sweeps", comparison, sweep_plot),
}


def gpu_blocks(gpu, runs, rows, docs):
    yield f"## {gpu}"
    yield "\n".join(
        f"- `{name}`, {run['datetime'][:10]}: "
        + ", ".join(f"{package} {version}" for package, version in run["machine_info"]["versions"].items())
        for name, run in runs.items()
    )
    yield headline(rows)
    for suite, (title, tabulate, plot) in SECTIONS.items():
        yield f"### {title}"
        if not (chosen := [row for row in rows if row.suite == suite]):
            yield "Not measured."
            continue
        if plot:
            yield picture(plot(chosen), docs / f"{suite}-{re.sub('[^a-z0-9]+', '-', gpu.lower())}.png", title)
        yield tabulate(chosen)


def report(folder, docs):
    found = load(folder)
    blocks = [block for gpu, (runs, rows) in found.items() for block in gpu_blocks(gpu, runs, rows, docs)]
    if not found:
        print(NONE)
    opening = LEGEND if found else f"{NONE} [benchmarks.md](benchmarks.md) says how to make them."
    write_page(docs / "results.md", ["# Benchmark results", opening, *blocks])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=Path(__file__).parent / "results")
    parser.add_argument("--docs", type=Path, default=DOCS, help="the folder to write to")
    arguments = parser.parse_args()
    try:
        report(arguments.results, arguments.docs)
    except NotFromAGpu as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
