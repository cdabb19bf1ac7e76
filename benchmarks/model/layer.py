"""Microseconds of a whole call of our layer: its launches on the GPU, or the host if that takes longer."""

from typing import NamedTuple

from tritongru.plan.problem import DTYPES

from ..cases import Case
from .cudnn import cudnn_time
from .launches import is_time_loop, steps_of, time_launch
from .machine import LIKELY
from .operators import product_time, streaming
from .recording import HandedToCudnn, Item, Pins, record

# Our host time over that of release 0.1.0, which `Machine.host_layer_us` holds: of an inference call and of a
# training step. Measure both versions in one run, with `pytest benchmarks/test_host.py --rehearse`.
HOST_TIME_RATIO = (0.68, 0.72)
VMAP_HOST_RATIO = (35, 15.7)  # a call under `vmap` over a plain one, from the same benchmark
PARTS = ("recurrence", "products", "other")
UNPINNED = Pins()


class Cost(NamedTuple):
    item: Item
    part: str
    microseconds: float


class Prediction(NamedTuple):
    costs: list[Cost]  # on the GPU
    host: float
    cudnn: float

    @property
    def ours(self):
        return max(sum(cost.microseconds for cost in self.costs), self.host)

    @property
    def speedup(self):
        return self.cudnn / self.ours

    def part(self, name):
        return sum(cost.microseconds for cost in self.costs if cost.part == name)


def cost_of(item, machine):
    part, time = "other", streaming(item.bytes, machine)
    if launch := item.launch:
        timing, is_loop = time_launch(launch, machine), is_time_loop(launch)
        cycles = timing.waves * (timing.fixed + steps_of(launch) * timing.step.total())
        replayed = cycles / (machine.ghz if is_loop else machine.busy_ghz) / 1e3
        # A sharded launch may take only some steps of its tensors. None nears DRAM's pace.
        time = replayed if launch.name == "sharded_gru" else max(time, replayed)
        part = "recurrence" if is_loop else "products"
    elif item.product:
        part, time = "products", product_time(item.product, machine)
    return Cost(item, part, time + machine.launch_us)


def host_time(size, launches, machine, vmapped=False):
    """A further layer repeats about half of the first one's work."""
    layer = machine.host_layer_us[size.training] * HOST_TIME_RATIO[size.training]
    layer *= VMAP_HOST_RATIO[size.training] if vmapped else 1
    return layer * (1 + size.layers) / 2 + launches * machine.host_launch_us


def handed_over(size, itemsize, machine):
    """The host's dispatch, a copy of the weights for cuDNN, `nn.GRU` itself, and in training a copy of each output."""
    cudnn, moved = cudnn_time(size, itemsize, machine), 2 * size.weights() * itemsize
    outputs = size.layers * (1 + size.bidirectional) * size.steps * size.batch * size.hidden
    copy = cost_of(Item("copy_", "weights and outputs", moved + 2 * outputs * itemsize * size.training), machine)
    dispatch = Cost(Item("dispatch", "", 0), "other", host_time(size._replace(training=False, layers=1), 0, machine))
    return Prediction([dispatch, copy, Cost(Item("cuDNN", "", 0), "recurrence", cudnn)], 0, cudnn)


def predict(size, precision, pins=UNPINNED, machines=(LIKELY,)):
    """A `Prediction` for each machine: of a `Workload`'s forward call, or of its training step if it trains."""
    itemsize = DTYPES[precision].itemsize
    try:
        items = record(Case("model", "model", size, precision, size.training, ()), pins)
    except HandedToCudnn:
        return [handed_over(size, itemsize, machine) for machine in machines]
    costs = [[cost_of(item, machine) for machine in machines] for item in items]  # so that they share each trace
    return [
        Prediction(own, host_time(size, len(items), machine), cudnn_time(size, itemsize, machine))
        for machine, *own in zip(machines, *costs, strict=True)
    ]
