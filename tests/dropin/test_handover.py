"""A plain fp32 or fp64 call goes to cuDNN where that is faster, and the user notices nothing else."""

import contextlib

import pytest
import torch
from torch.nn.utils.rnn import pack_padded_sequence
from torch.testing import assert_close

import tritongru
from tritongru.core.state import state as process
from tritongru.plan import cudnn
from tritongru.plan.devices import KNOWN, facts
from tritongru.plan.planner import plan
from tritongru.plan.problem import ON_TORCH, Problem
from tritongru.tuning import choices, search

from ..support import DEVICE
from ..variants import variant
from .support import FORWARD, Functional, all_controls, assert_same, loss, make, outcome, pair, sequence, state, tensors

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "error:RNN module weights")


@pytest.fixture
def cudnn_wins(monkeypatch):
    monkeypatch.setattr(cudnn, "cost", lambda problem, device: 0)


def packed():
    return pack_padded_sequence(sequence(requires_grad=False), [1, 3], enforce_sorted=False)


CALLS = {
    "stack": lambda: (*pair(num_layers=2, bidirectional=True, batch_first=True), sequence(2, 3), state(4)),
    "packed": lambda: (*pair(bias=False), packed(), state()),
    "fp64": lambda: (*pair(dtype=torch.float64), sequence(dtype=torch.float64)),
    "cell": lambda: (*pair("GRUCell"), sequence()[0], state()[0]),
    "function": lambda: (Functional((modules := pair())[0]), modules[1], sequence()),
}


@pytest.mark.parametrize("name", CALLS)
def test_it_gives_torchs_results_and_explain_says_so(name, cudnn_wins, launches):
    ours, theirs, *arguments = CALLS[name]()
    for _ in range(2):
        assert_same(ours.eval(), theirs, *arguments)
    assert not launches
    assert "torch's own operator runs: it is estimated to beat" in str(tritongru.explain(ours, *arguments))


@pytest.mark.parametrize("name", CALLS)
def test_second_derivatives_and_edits_in_place_still_work(name, monkeypatch):
    module, _, *arguments = CALLS[name]()

    def penalised(*arguments):
        results = [result.mul_(2) for result in tensors(module(*arguments))]
        return torch.autograd.grad(loss([r.square() for r in results]), module.parameters(), create_graph=True)

    expected = outcome(module, *arguments, call=penalised)
    monkeypatch.setattr(cudnn, "cost", lambda problem, device: 0)
    process.replan()
    assert_close(outcome(module, *arguments, call=penalised), expected, rtol=1e-4, atol=1e-4)
    assert any(call.handed_over for calls in process.prepared.values() for call in calls)


KEPT = {
    "tf32 at a small H": lambda: (make(), {}, torch.backends.cudnn.flags(enabled=True, allow_tf32=True)),
    "16 bits": lambda: (make(), {}, torch.autocast(DEVICE, torch.float16)),
    "a control": lambda: (make(), {"resets": all_controls()["resets"]}, contextlib.nullcontext()),
    "textbook": lambda: (make(reset_after=False), {}, contextlib.nullcontext()),
    "pinned": lambda: (make(), {}, tritongru.use_engine("resident")),
    "cuDNN is off": lambda: (make(), {}, torch.backends.cudnn.flags(enabled=False)),
    "deterministic": lambda: (make(), {}, torch.backends.cudnn.flags(True, deterministic=True, allow_tf32=False)),
}


@pytest.mark.parametrize("name", KEPT)
def test_these_stay_on_the_kernels(name, cudnn_wins, launches):
    module, controls, context = KEPT[name]()
    with context:
        module(sequence(), **controls)
    assert launches.passes == [FORWARD]


def test_a_recorded_graph_hands_over_only_its_inference(cudnn_wins, launches):
    torch.compiler.reset()
    (ours, theirs), x = pair(), sequence(2)
    call = torch.compile(Functional(ours), backend="aot_eager", fullgraph=True)
    with torch.no_grad():
        assert_close(call(x), theirs(x))
    assert not launches
    assert_close(outcome(ours, x, call=call), outcome(theirs, x))
    assert len(launches) == 2


@pytest.mark.parametrize(
    ("precision", "hidden", "rows", "steps", "handed_over"),
    [
        ("fp32", 512, 50_000, 1, True),
        ("fp64", 1024, 4096, 16, True),
        ("tf32", 512, 8192, 1, True),
        ("tf32", 256, 32, 512, False),
        ("fp32", 64, 8, 1, False),
        ("fp64", 1024, 4096, 2**16, False),  # too long for cuDNN
    ],
)
def test_the_estimate(precision, hidden, rows, steps, handed_over):
    problem = Problem(variant(precision, hidden, hidden), rows, steps)
    assert cudnn.is_faster(plan(problem, KNOWN[90]), problem, KNOWN[90]) == handed_over


@pytest.mark.parametrize("fastest", ["torch", "resident"])
def test_the_tuner_times_it_and_overrules_the_estimate(fastest, monkeypatch, launches):
    def timer(problem, candidate):
        calls = search.sample_passes(problem, candidate, properties, x.device) if candidate == ON_TORCH else []
        assert all(tensors(call()) for call in calls) and len(calls) == 2 * (candidate == ON_TORCH)
        return [1 + (candidate.engine != fastest)] * 2

    monkeypatch.setattr(cudnn, "cost", lambda problem, device: 0 if fastest != "torch" else float("inf"))
    monkeypatch.setattr(search, "gpu_timer", lambda device, place: timer)
    (ours, theirs), x = pair(), sequence()
    properties = facts(x.device)
    ((winner, *_),) = tritongru.autotune(ours, packed())
    assert winner.plan.engine == fastest
    process.reset()  # so that the choice is read from the file
    assert [chosen.engine for chosen in choices.choices().values()] == [fastest]
    assert_same(ours, theirs, packed())
    assert launches.engines == {fastest} - {"torch"}


def test_it_takes_the_strides_that_the_kernels_take(cudnn_wins, launches):
    (ours, theirs), x, hx = pair(), sequence(), state(rows=1).expand(-1, 2, -1)
    ours.weight_hh_l0.data = ours.weight_hh_l0.data.T.contiguous().T
    assert_close(ours(x, hx), theirs(x, hx.contiguous()))
    assert not launches
