"""Reads pytest-benchmark's JSON into rows, and holds them against the speed targets."""

import itertools
import json
import statistics
from typing import NamedTuple

from . import cases
from .cases import MODES
from .pages import table
from .workloads import Workload

MEAN_TARGET, ROW_TARGET = 5, 1.5  # speed-ups over `nn.GRU`
STEP_TARGETS = {64: 0.15, 128: 0.28, 256: 0.45, 512: 0.7, 1024: 1.1}  # microseconds of a forward step, by H


class NotFromAGpu(ValueError):
    """The file is a rehearsal's, or otherwise holds no GPU's times."""


class Timing(NamedTuple):
    median: float
    spread: float  # the interquartile range, as a share of the median

    @classmethod
    def of(cls, samples):
        median = statistics.median(samples)
        low, _, high = statistics.quantiles(samples * 2 if len(samples) == 1 else samples, method="inclusive")
        return cls(median, (high - low) / median)

    def __str__(self):
        return f"{duration(self.median)} ±{50 * self.spread:.0f}%"


def duration(seconds):
    scale, unit = (1e6, "µs") if seconds < 0.9995e-3 else (1e3, "ms") if seconds < 0.9995 else (1, "s")
    return f"{seconds * scale:.3g} {unit}"


class Row:
    """One benchmark. Its `extra_info` gives the attributes; host benchmarks have only these defaults."""

    suite, name, precision, training = "host", "", "", False

    def __init__(self, entry):
        info, stats = entry["extra_info"], entry["stats"]
        self.test, self.time = entry["name"], Timing(stats["median"], stats["iqr"] / stats["median"])
        if "suite" in info:
            vars(self).update(info, size=Workload(**info["size"]))

    @property
    def mode(self):
        return MODES[self.training]

    def peer_time(self, name):
        """For all of the row's steps: the eager loop is timed on fewer, and scaled."""
        if peer := self.peers.get(name):
            return Timing.of([sample * self.size.steps / peer["steps"] for sample in peer["samples"]])

    def speedup(self, name):
        return (peer := self.peer_time(name)) and peer.median / self.time.median

    def memory_ratio(self):
        theirs = self.peers.get("nn.GRU", {}).get("peak_bytes")
        return self.peak_bytes / theirs if theirs else None


def rows_of(results):
    if not results["machine_info"].get("gpu"):
        raise NotFromAGpu("it was not measured on a GPU")
    return [Row(entry) for entry in results["benchmarks"]]


def load(folder):
    """For each GPU model: its files' contents, oldest first, and the latest row of each benchmark."""
    files = sorted(
        ((json.loads(path.read_text()), path) for path in folder.glob("*.json")), key=lambda f: f[0]["datetime"]
    )
    found = {}
    for results, path in files:
        try:
            rows = rows_of(results)
        except NotFromAGpu as error:
            raise NotFromAGpu(f"{path} is refused: {error}") from None
        runs, latest = found.setdefault(results["machine_info"]["gpu"], ({}, {}))
        runs[path.name] = results
        latest.update((row.test, row) for row in rows)
    return {gpu: (runs, list(latest.values())) for gpu, (runs, latest) in found.items()}


def speedup(peer):
    return lambda row: row.speedup(peer)


def slowdown(row):
    return row.speedup("plain") and 1 / row.speedup("plain")


def step_microseconds(row):
    return 1e6 * row.time.median / row.size.steps


def judged_workloads():
    return [case for case in cases.workloads() if case.precision != "bf16"]  # cuDNN's bf16 path would flatter us


def targets():
    """Each as its name, its cases, a row's value, `min` or `max` for finding the worst, and its bound."""
    honest = judged_workloads()
    long = [case for case in honest if case.size.steps >= 100 and case.size.hidden <= 768 and case.size.batch <= 128]
    yield "Speed-up over `nn.GRU`, every workload", honest, speedup("nn.GRU"), min, ROW_TARGET
    yield "The same, in the sweeps", list(cases.sweeps()), speedup("nn.GRU"), min, 1
    yield "Speed-up over the eager loop, T ≥ 100, H ≤ 768, B ≤ 128", long, speedup("loop"), min, 30
    yield "Speed-up over TorchRL", [c for c in cases.workloads() if "TorchRL" in c.peers], speedup("TorchRL"), min, 2
    yield "Training memory over cuDNN's", [case for case in honest if case.training], Row.memory_ratio, max, 1
    for hidden, bound in STEP_TARGETS.items():
        chosen = [case for case in cases.recurrences() if case.size.hidden == hidden and not case.training]
        yield f"Forward recurrence, µs a step, H={hidden}", chosen, step_microseconds, max, bound
    controls = ("reset_state", "update_scale", "state_decay", "zoneout")
    for bound, *names in [(1.1, "lengths", "resets", "recurrent_dropout"), (1.25, *controls), (2, "reset_before")]:
        chosen = [case for case in cases.features() if case.feature in names]
        yield f"Time over the plain layer's, {', '.join(names)}", chosen, slowdown, max, bound
    for bound, sizes, large in (1.5, "H ≤ 128", False), (2.2, "H > 128", True):
        chosen = [
            case for case in cases.features() if case.feature in cases.NORMS and (case.size.hidden > 128) == large
        ]
        yield f"Time over the plain layer's, layer_norm, {sizes}", chosen, slowdown, max, bound


def judged(name, values, expected, worst, bound):
    """A line of the targets' table, from the value of each row that was measured."""
    label = worst(values, key=values.get, default=None)
    misses = sum(worst(value, bound) != bound for value in values.values())
    return [
        name,
        f"{'≥' if worst is min else '≤'} {bound}",
        f"{values[label]:.2f} ({label})" if label else "",
        f"{len(values)} of {expected}",
        f"**missed** in {misses}" if misses else "incomplete" if len(values) < expected else "met",
    ]


def headline(rows):
    """The targets' table. A target is met only when all of its rows have been measured."""
    lines = []

    def measured(chosen, value_of):
        keys = {(case.suite, case.name, case.precision, case.training) for case in chosen}
        found = [row for row in rows if (row.suite, row.name, row.precision, row.training) in keys]
        return {f"{row.name}, {row.precision} {row.mode}": value for row in found if (value := value_of(row))}

    def mean_line(name, chosen, bound=None):
        values = measured(chosen, speedup("nn.GRU")).values()
        mean = statistics.geometric_mean(values) if values else 0
        verdict = "incomplete" if len(values) < len(chosen) else "met" if mean >= (bound or 0) else "**missed**"
        counted = f"{len(values)} of {len(chosen)}"
        return [name, f"≥ {bound}" if bound else "", f"{mean:.2f}" if values else "", counted, verdict if bound else ""]

    lines.append(mean_line("Geometric mean speed-up over `nn.GRU`, fp16 and fp32", judged_workloads(), MEAN_TARGET))
    for precision, training in itertools.product(cases.PRECISIONS, (False, True)):
        chosen = [case for case in cases.workloads() if (case.precision, case.training) == (precision, training)]
        lines.append(mean_line(f"The same, {precision} {MODES[training]}", chosen))
    for name, chosen, value_of, worst, bound in targets():
        lines.append(judged(name, measured(chosen, value_of), len(chosen), worst, bound))
    host = {row.test.removeprefix("test_one_step"): row.time.median for row in rows if row.suite == "host"}
    pairs = [
        (f"[{ours}-{mode}]", f"[{theirs}-{mode}]")
        for ours, theirs in [("module", "nn.GRU"), ("cell", "nn.GRUCell")]
        for mode in ("inference", "training")
    ]
    ratios = {ours[1:-1]: host[ours] / host[theirs] for ours, theirs in pairs if ours in host and theirs in host}
    lines.append(judged("Host time at T=1 over `nn.GRU`'s and `nn.GRUCell`'s", ratios, len(pairs), max, 1))
    return table(["Measure", "Target", "Mean, or worst row", "Rows", "Verdict"], lines)
