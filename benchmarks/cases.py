"""What is measured, suite by suite, the most informative first."""

from typing import NamedTuple

from .workloads import WORKLOADS, Workload

PRECISIONS = ("fp16", "fp32", "bf16")  # fp32 is float32 under PyTorch's default switches, as `nn.GRU` runs it
MODES = ("forward", "training")
INTERFACES = ("module", "function", "cell", "packed", "graph", "compiled")
FEATURES = ("lengths", "resets", "reset_state", "update_scale", "state_decay", "zoneout", "reset_before", "projected")
NORMS = {"separate_norm": "separate", "joint_norm": "joint"}
IN_THE_PRODUCT = ("recurrent_dropout", *NORMS)  # features that act on the recurrent product


class Case(NamedTuple):
    suite: str
    name: str
    size: Workload
    precision: str
    training: bool
    peers: tuple[str, ...]
    interface: str = "module"
    feature: str = ""

    def __str__(self):
        return f"{self.name}-{self.precision}-{MODES[self.training]}"

    def shrunk(self):
        """The same case at a size that the interpreter runs in a moment."""
        size = self.size
        tiny = size._replace(
            inputs=min(size.inputs, 5),
            hidden=min(size.hidden, 12),
            layers=min(size.layers, 2),
            batch=min(size.batch, 2),
            steps=min(size.steps, 3),
            resets=size.resets and 0.5,
            groups=min(size.groups, 2),
        )
        return self._replace(size=tiny)


def square(hidden, batch, steps):
    return Workload(hidden, hidden, 1, False, batch, steps)


def label(size):
    return f"H{size.hidden}-B{size.batch}-T{size.steps}"


def workloads():
    for precision in PRECISIONS:
        for name, size in WORKLOADS.items():
            torchrl = ("TorchRL",) if size.resets and precision != "fp16" else ()  # it has no fp16
            for training in (False, True)[: 1 + size.training]:
                yield Case("workloads", name, size, precision, training, ("nn.GRU", "loop", "nn.LSTM", *torchrl))


def recurrences():
    for hidden in (32, 64, 128, 256, 512, 1024):
        for batch, training in ((1, False), (16, False), (16, True)):
            size = square(hidden, batch, 2000)
            yield Case("recurrence", label(size), size, "fp16", training, ())


def features():
    for size in (square(128, 32, 256), square(512, 32, 256), square(1024, 1024, 16)):  # one for each engine
        for feature in FEATURES:
            resets = feature in ("resets", "reset_state")
            sized, peers = size._replace(resets=0.03 * resets), ("plain", "loop", *["split"] * resets)
            peers += ("identity",) * (feature == "projected")
            for training in (False, True):
                name = f"{feature}-{label(size)}"
                yield Case("features", name, sized, "fp16", training, peers, feature=feature)
    for size in (square(128, 32, 256), square(256, 32, 256)):
        for feature in IN_THE_PRODUCT:
            for training in (False, True):
                name = f"{feature}-{label(size)}"
                yield Case("features", name, size, "fp16", training, ("plain", "loop"), feature=feature)
    for training in (False, True):
        size = square(512, 16, 64)  # as in dreamerv3-torch
        yield Case(
            "features", f"dreamer-{label(size)}", size, "fp16", training, ("plain", "Dreamer"), "cell", "joint_norm"
        )
        for size in (square(16, 32, 256), square(128, 32, 256)):
            for feature in ("groups", "vmap"):
                name, sized = f"{feature}8-{label(size)}", size._replace(groups=8)
                yield Case("features", name, sized, "fp16", training, ("separate",), feature=feature)
        size = square(256, 1024, 16)._replace(resets=0.03)
        yield Case("features", f"cell-resets-{label(size)}", size, "fp16", training, ("nn.GRU",), "cell", "resets")


def interfaces():
    for interface in INTERFACES:
        for size in (WORKLOADS["forecast"], square(256, 32, 100)):
            sized = size._replace(packed=interface == "packed")
            for training in (False, True):
                yield Case("interfaces", f"{interface}-{label(size)}", sized, "fp16", training, ("nn.GRU",), interface)


def sweeps():
    """A case's name starts with the dimension that it varies. Odd sizes sit just past the engines' limits."""
    sizes = {
        "hidden": [square(h, 32, 256) for h in (10, 25, 64, 75, 128, 129, 224, 256, 400, 512, 513, 768, 1024, 1536)],
        "batch": [square(256, b, 256) for b in (1, 8, 9, 32, 65, 128, 257, 1024)],
        "steps": [square(256, 32, t) for t in (1, 2, 10, 100, 500, 1500, 5000)],
    }
    for dimension, swept in sizes.items():
        for size in swept:
            for training in (False, True):
                yield Case("sweeps", f"{dimension}-{label(size)}", size, "fp16", training, ("nn.GRU",))
