"""Each feature that serves a whole model, against the code that it replaces."""

from tritongru.plan.problem import DTYPES

from .. import cases
from ..comparison import Comparison
from ..pages import table
from .cudnn import cudnn_time
from .layer import UNPINNED, Prediction, cost_of, host_time
from .machine import LIKELY
from .recording import Recorder, record
from .tables import spread

PEERS = ("separate", "split", "identity", "nn.GRU")  # as docs/benchmarks.md describes them
LOOPS = ("loop", "Dreamer")  # the only peers of a feature that `nn.GRU` cannot be made to compute
LARGEST_HIDDEN = 256  # larger layers would only add compile time


def loop_time(case, peer):
    """The longer of the GPU's time for the loop's operators and the host's time to issue them. Views are free."""
    contender = Comparison(case, "meta").peer(peer)
    with Recorder() as recorder:
        contender.run()
    on_gpu = sum(cost_of(item, LIKELY).microseconds for item in recorder.items)
    return max(on_gpu, len(recorder.items) * LIKELY.host_launch_us) * case.size.steps / contender.steps


def peer_time(case, peer):
    """Only its calls of `nn.GRU` count, and not the operators between them."""
    size, calls = case.size._replace(training=case.training), 1
    if peer == "separate":
        calls = size.groups
    elif peer == "identity":
        size = size._replace(inputs=3 * size.hidden)
    else:
        starts_a_call = 1 if case.interface == "cell" else 1 - (1 - size.resets) ** size.batch
        calls = 1 + (size.steps - 1) * starts_a_call
        size = size._replace(steps=size.steps / calls)
    return cudnn_time(size, DTYPES[case.precision].itemsize, LIKELY, calls)


def predict(case, peer=None):
    items, calls = record(case, UNPINNED), case.size.steps if case.interface == "cell" else 1
    size = case.size._replace(training=case.training)
    host = calls * host_time(size, len(items) / calls, LIKELY, vmapped=case.feature == "vmap")
    their_time = 0 if peer is None else (loop_time if peer in LOOPS else peer_time)(case, peer)
    return Prediction([cost_of(item, LIKELY) for item in items], host, their_time)


def modelled():
    """The benchmark's own cases. The host's time in training is known only for one call, not for a loop of cells."""
    for case in cases.features():
        if not case.training if case.interface == "cell" else case.size.hidden <= LARGEST_HIDDEN:
            peers = LOOPS if case.feature in cases.IN_THE_PRODUCT else PEERS
            yield from ((case, peer) for peer in case.peers if peer in peers)


def compared(pairs):
    """A table of microseconds. Groups also get their time loops' time over that of one group."""

    def cells(case, peer):
        ours, over_plain, over_one = predict(case, peer), "", ""
        plain = case._replace(size=case.size._replace(groups=1, resets=0), feature="")
        if case.size.groups > 1:
            over_one = spread([ours.part("recurrence") / predict(plain).part("recurrence")], 2)
        elif "plain" in case.peers:
            over_plain = spread([ours.ours / predict(plain).ours], 2)
        times = [spread([time], 0) for time in (ours.ours, ours.host, ours.cudnn)]
        return [case.name, cases.MODES[case.training], peer, *times, spread([ours.speedup], 2), over_plain, over_one]

    header = ["Case", "Pass", "Peer", "Ours", "host", "The peer", "Speed-up"]
    header += ["Over our plain layer", "Time loop over one group's"]
    return table(header, [cells(*pair) for pair in pairs])
