"""`torch.compile`."""

import contextlib

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.export import export
from torch.nn.utils.rnn import pack_padded_sequence
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import tritongru
from tritongru.core.layer import ARGUMENTS
from tritongru.core.state import state as process

from ..support import DEVICE
from .support import (
    BACKWARD,
    FORWARD,
    INPUTS,
    Functional,
    all_controls,
    assert_identical,
    from_oracle,
    loss,
    make,
    our_nodes,
    outcome,
    pair,
    randn,
    sandwiches,
    sequence,
    state,
    tensors,
)


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


@pytest.fixture
def allow_rnn():
    with torch._dynamo.config.patch(allow_rnn=True):
        yield


def compiled(function, backend="aot_eager", fullgraph=True, **settings):
    counter = CompileCounterWithBackend(backend)
    return torch.compile(function, backend=counter, fullgraph=fullgraph, **settings), counter


def test_inductor_makes_one_graph_for_every_size(allow_rnn, launches):
    ours, theirs = sandwiches()
    model = torch.compile(ours, fullgraph=True, dynamic=True)
    for x, stance in ((sequence(5, 2), "default"), (sequence(2, 4), "fail_on_recompile")):
        with torch.compiler.set_stance(stance):
            assert_close(outcome(ours, x, call=model), outcome(theirs, x))
    assert launches.engines == {"resident"}
    assert launches.passes.count(BACKWARD) == 2


def test_the_graph_does_not_grow_with_the_steps(allow_rnn):
    model = sandwiches(num_layers=2)[0]
    short, long = (export(model, (sequence(steps),), strict=True).graph for steps in (5, 500))
    assert len(short.nodes) == len(long.nodes)
    assert len(our_nodes(long)) == 2


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_the_module_with_every_feature(backend, allow_rnn, launches):
    module = make(num_layers=2, bidirectional=True, batch_first=True, reset_after=False, zoneout=0.25).eval()
    controls = all_controls(2, 2)
    call = compiled(module, backend, dynamic=True)[0]
    x, hx = sequence(2, 2), state(4)
    actual = outcome(module, x, hx, call=call, **controls)
    with tritongru.use_engine("torch"):
        assert_close(actual, outcome(module, x, hx, **controls))
    assert launches.passes == [FORWARD] * 2 + [BACKWARD] * 2


def test_without_allow_rnn_the_graphs_are_those_around_torchs_layer(launches):
    results, graphs, x = [], [], sequence(2)
    for model in sandwiches():
        torch.compiler.reset()
        call, counter = compiled(model, fullgraph=False)
        results.append(outcome(model, x, call=call))
        graphs.append((counter.frame_count, counter.op_count))
    assert_close(*results)
    assert graphs[0] == graphs[1]
    assert launches.passes == [FORWARD, BACKWARD]


def test_a_compiled_training_step_without_allow_rnn(launches):
    """Dynamo is still watching when autograd calls our backward."""
    (ours, theirs), x = pair(), sequence(2)
    compiled(lambda x: ours(x)[0].sum().backward(), fullgraph=False)[0](x)
    theirs(x)[0].sum().backward()
    assert_close(*([weight.grad for weight in module.parameters()] for module in (ours, theirs)))
    assert launches.passes == [FORWARD, BACKWARD]


def test_packed_input_ends_the_graph(allow_rnn, launches):
    ours, theirs = pair()
    call, counter = compiled(ours, fullgraph=False)
    for lengths in ([2, 1], [1, 3]):
        x = pack_padded_sequence(sequence(requires_grad=False), lengths, enforce_sorted=False)
        assert_close(tensors(call(x)), tensors(theirs(x)))
    assert counter.op_count == 0
    assert launches.passes == [FORWARD] * 2


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_the_function_needs_no_flag(backend, launches):
    module, x, hx, controls = Functional(make()), sequence(), state(), all_controls()
    call = compiled(module, backend)[0]
    expected = outcome(module, x, hx, call=lambda *args, **kwargs: from_oracle(module, *args, **kwargs), **controls)
    assert_close(outcome(module, x, hx, call=call, **controls), expected)
    assert launches.passes == [FORWARD, BACKWARD]


@pytest.mark.parametrize("form", [list, torch.tensor])
def test_lengths_out_of_range_raise_when_compiled(form):
    with pytest.raises(RuntimeError, match="lengths must be between"):
        compiled(Functional(make()))[0](sequence(), lengths=form([1, 4]))


def test_a_loop_of_cells_needs_no_flag(launches):
    (ours, theirs), x = pair("GRUCell"), sequence(2)
    call = compiled(lambda x: ours(x[1], ours(x[0])))[0]
    assert_close(outcome(ours, x, call=call), outcome(theirs, x, call=lambda x: theirs(x[1], theirs(x[0]))))
    assert launches.passes == [("streamed", "forward")] * 2 + [("streamed", "backward")] * 2


def test_compiled_autocast_equals_eager(launches):
    module, x, hx = Functional(make()), sequence(2), state()
    results = [
        outcome(module, x, hx, call=torch.autocast(DEVICE, torch.bfloat16)(lambda *args, call=call: call(*args)))
        for call in (compiled(module)[0], module)
    ]
    assert_identical(*results)
    assert [spec.precision for spec in launches] == ["bf16"] * 4


def test_compiled_code_follows_the_pin_and_the_gradient_mode(launches):
    module, x = Functional(make()), sequence(2)
    call, counter = compiled(module, "eager")
    expected = call(x)
    with torch.no_grad(), tritongru.use_engine("streamed"):
        assert_close(call(x), expected)
    with tritongru.use_engine("torch"):
        assert_close(call(x), expected)
    assert launches.passes == [FORWARD, ("streamed", "forward")]
    training = ARGUMENTS.index("training")
    assert [[node.args[training] for node in our_nodes(g.graph)] for g in counter.graphs] == [[True], [False], []]


def test_compiled_dropout_and_zoneout_follow_the_random_state(allow_rnn, launches):
    module, x, results = make(num_layers=2, dropout=0.5, zoneout=0.5, recurrent_dropout=0.5), sequence(2), []
    for call in (compiled(module, "eager")[0], module):
        torch.manual_seed(1)
        results.append(outcome(module, x, call=call))
    assert_identical(*results)
    assert launches.passes == ([FORWARD] * 2 + [BACKWARD] * 2) * 2


@pytest.mark.parametrize("counted", [False, True])
def test_the_check_on_first_use_runs_under_a_dispatch_mode(counted, first_use_check):
    """A compiled graph's first run is under one, as is any call that the flop counter sees."""
    module, x = Functional(make()), sequence(2)
    with FlopCounterMode(display=False) if counted else contextlib.nullcontext():
        found = (module if counted else compiled(module, "aot_eager")[0])(x)
    assert [runner.checked for runner in process.runners.values()] == [True] and not process.disabled
    assert_identical(found, module(x))


def test_compiled_autograd(launches):
    (ours, theirs), x = pair(), sequence(2)
    total = loss(ours(x))
    with torch._dynamo.config.patch(compiled_autograd=True):
        torch.compile(lambda: total.backward(), backend="aot_eager")()
    assert_close([leaf.grad for leaf in (x, *ours.parameters())], outcome(theirs, x)[2:])
    assert launches.passes == [FORWARD, BACKWARD]


def test_a_transform_inside_compiled_code(launches):
    module, x = Functional(make()), sequence(2)
    call = compiled(torch.func.grad(lambda x: loss(module(x))))[0]
    assert_close(call(x), outcome(module, x)[2])
    assert launches.passes == [FORWARD, BACKWARD]


def test_checkpointing_inside_compiled_code(launches):
    module, x = Functional(make()), sequence(2)
    call = compiled(lambda x: torch.utils.checkpoint.checkpoint(module, x, use_reentrant=False))[0]
    assert_identical(outcome(module, x, call=call), outcome(module, x))
    assert launches.passes == [FORWARD, FORWARD, BACKWARD, FORWARD, BACKWARD]


@pytest.mark.parametrize("kind", ["GRU", "function", "GRUCell"])
@pytest.mark.parametrize("reset_after", [True, False])
def test_compiling_for_the_cpu(kind, reset_after, no_interpreter, allow_rnn):
    module = make("GRUCell" if kind == "GRUCell" else "GRU", reset_after=reset_after, device="cpu")
    module, x = Functional(module) if kind == "function" else module, randn(2, INPUTS, device="cpu", requires_grad=True)
    assert_close(outcome(module, x, call=compiled(module)[0]), outcome(module, x))
