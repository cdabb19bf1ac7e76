"""Recorded programs: `torch.export`, TorchScript and `torch.fx`, and the ops that they hold."""

import io

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.export import Dim, export
from torch.nn.utils.rnn import pack_padded_sequence
from torch.testing import assert_close

import tritongru
from tritongru.core.layer import Layer, Options, Wanted, to_arguments
from tritongru.runtime import ops
from tritongru.runtime.eligibility import dry_run

from ..support import DEVICE, ROOT
from .support import (
    BACKWARD,
    FORWARD,
    INPUTS,
    B,
    H,
    T,
    WithLengths,
    all_controls,
    assert_identical,
    assert_same,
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
)

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.* is deprecated")
needs_torchscript = pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript")


def reloaded(save, load, program):
    save(program, buffer := io.BytesIO())
    buffer.seek(0)
    return load(buffer)


def exported(module, **controls):
    time, rows = Dim("T"), Dim("B")
    sizes = {"input": {0: time, 1: rows}, "hx": {1: rows}}
    sizes |= {name: {0: rows} if name == "lengths" else sizes["input"] for name in controls}
    program = export(module, (sequence(5, 6), state(1, 6)), controls, dynamic_shapes=sizes)
    return reloaded(torch.export.save, torch.export.load, program).module()


def test_an_exported_program_is_saved_loaded_and_run_at_other_sizes(launches):
    module, x, hx, controls = make(), sequence(), state(), all_controls()
    program = exported(module, **all_controls(5, 6))
    assert [node.args[-1] for node in our_nodes(program.graph)] == [False]  # it saves nothing for backward
    expected = outcome(module, x, hx, call=lambda *args, **kwargs: from_oracle(module, *args, **kwargs), **controls)
    assert_close(outcome(program, x, hx, **controls), expected)
    assert launches.passes == [FORWARD, FORWARD, BACKWARD]


def test_an_exported_program_obeys_the_off_switch_and_takes_an_empty_batch(launches, monkeypatch):
    ours, theirs = pair()
    program = exported(ours)
    assert program(sequence(rows=0), state(rows=0))[0].shape == (T, 0, H)
    monkeypatch.setenv("TRITONGRU_ENGINE", "torch")
    assert_same(program, theirs, sequence(), state())
    assert not launches


def test_a_switch_between_a_graphs_two_passes_cannot_spoil_its_gradients(launches):
    (ours, theirs), x = pair(), sequence(2)
    layer, options = operands(ours, x)
    with tritongru.use_engine("torch"):
        results = ops.forward_op(*to_arguments(layer, options))[:2]
    assert_close(torch.autograd.grad(loss(results), layer.x)[0], outcome(theirs, x)[2])
    assert launches.passes == [FORWARD, BACKWARD]


def test_an_exported_program_drops_no_tangent():
    program, x = exported(make()), sequence(requires_grad=False)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        program(forward_ad.make_dual(x, x), state())
    with torch.no_grad(), pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(lambda x: program(x, state()), (x,), (x,))


def test_a_loop_exported_on_the_cpu_serves_any_length(no_interpreter):
    module = make(reset_after=False, device="cpu").to(DEVICE)
    assert_same(exported(module), module, sequence(), state())


@needs_torchscript
def test_a_trace_is_saved_loaded_and_run_at_other_sizes(launches):
    ours, theirs = sandwiches(batch_first=True)
    traced = reloaded(torch.jit.save, torch.jit.load, torch.jit.trace(ours, sequence(1, 2)))
    launches.clear()
    assert_same(traced, theirs, sequence(2, 3))
    assert launches.passes == [FORWARD, FORWARD, BACKWARD]


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("reset_after", [True, False])
@needs_torchscript
def test_a_trace_on_the_cpu_keeps_neither_sizes_nor_lengths(packed, reset_after, no_interpreter):
    model = WithLengths(make(reset_after=reset_after), packed)
    traced = torch.jit.trace(model, (sequence(2, 2), torch.tensor([2, 1])))
    x, lengths = sequence(4, 3), torch.tensor([4, 2, 2])
    assert_close(traced(x, lengths), model(x, lengths))


@needs_torchscript
def test_a_traced_cell(launches):
    ours, theirs = pair("GRUCell")
    traced, x, hx = torch.jit.trace(ours, (randn(1, INPUTS), randn(1, H))), randn(B, INPUTS), randn(B, H)
    assert_close(traced(x, hx), theirs(x, hx))
    assert launches.engines == {"streamed"}


@pytest.mark.parametrize("kind", ["GRU", "GRUCell"])
def test_fx_names_revert(kind):
    with pytest.raises(AttributeError, match=r"tritongru\.revert"):
        torch.fx.symbolic_trace(nn.Sequential(make(kind)))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        pytest.param(lambda x, h, n, r: (sequence(rows=5), h, n, r), "hidden size", id="rows"),
        pytest.param(lambda x, h, n, r: (x[..., :2], h, n, r), "input_size", id="narrow"),
        pytest.param(lambda x, h, n, r: (x.repeat(1, 1, 2), h, n, r), "input_size", id="wide"),
        pytest.param(lambda x, h, n, r: (x[:0], h, n, r[:0]), "sequence length", id="empty"),
        pytest.param(lambda x, h, n, r: (x.half(), h, n, r), "weights' dtype", id="dtype"),
        pytest.param(lambda x, h, n, r: (x, h.repeat(1, 1, 2), n, r), "hidden size", id="hx"),
        pytest.param(lambda x, h, n, r: (x, h, n[:1], r), "lengths size", id="lengths"),
        pytest.param(lambda x, h, n, r: (x, h, n, r[:1]), "resets size", id="resets"),
    ],
)
@needs_torchscript
def test_a_trace_checks_its_arguments_before_any_launch(spoil, message, launches):
    controls = all_controls()
    arguments = (sequence(), state(), controls["lengths"], controls["resets"])
    traced = torch.jit.trace(make(), arguments, check_trace=False)
    launches.clear()
    with pytest.raises(RuntimeError, match=message):
        traced(*spoil(*arguments))
    assert not launches


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64])
def test_an_exported_program_may_be_cast(dtype, launches):
    module, x, hx = make(), sequence(dtype=dtype), state(dtype=dtype)
    program = exported(module).to(dtype)
    assert_identical(outcome(program, x, hx), outcome(module.to(dtype), x, hx))
    assert {spec.precision for spec in launches} == {"fp16" if dtype == torch.float16 else "fp64"}


def test_an_exported_program_runs_under_autocast(launches):
    module, x, hx = make(), sequence(dtype=torch.bfloat16), state()
    program = exported(module)
    with torch.autocast(DEVICE, torch.bfloat16):
        assert_identical(outcome(program, x, hx), outcome(module, x, hx))
    assert {spec.precision for spec in launches} == {"bf16"}


def operands(module, *args, **kwargs):
    calls = []
    with dry_run.noting(lambda layer, options, call: calls.append((layer, options))):
        module(*args, **kwargs)
    layer, options = calls[0]
    return type(layer)(*(t if t is None else t.detach().requires_grad_(t.requires_grad) for t in layer)), options


OPERANDS = {
    "controls": lambda: operands(make(batch_first=True), sequence(2, 2), state(), **all_controls(2, 2)),
    "reset_state": lambda: operands(make(), sequence(2), resets=all_controls(2)["resets"], reset_state=state()),
    "norm": lambda: operands(make(layer_norm="joint", bidirectional=True), sequence(2), state_mask=state(2)),
    "cell": lambda: operands(make("GRUCell", bias=False), randn(B, INPUTS)),
    "packed": lambda: operands(make(bidirectional=True), pack_padded_sequence(sequence(2), [2, 1])),
    "autocast": lambda: torch.autocast(DEVICE, torch.bfloat16)(operands)(make(), sequence(2), state()),
}


@pytest.mark.parametrize(
    "case",
    [
        "controls",
        "reset_state",
        "norm",
        "cell",
        *(pytest.param(case, marks=pytest.mark.slow) for case in ("packed", "autocast")),
    ],
)
def test_opcheck(case, launches):
    layer, options = OPERANDS[case]()
    torch.library.opcheck(ops.forward_op, to_arguments(layer, options))
    with torch.no_grad():
        output, h_n, saved = ops.forward_op(*to_arguments(layer, options))
    wanted = Wanted.of([tensor is not None for tensor in layer])
    d_output = None if case == "cell" else torch.randn_like(output)
    plain = [tensor if tensor is None else tensor.detach() for tensor in layer]
    backward, wanted = (ops.full_backward_op, [*wanted]) if any(wanted[5:]) else (ops.backward_op, [*wanted[:5]])
    torch.library.opcheck(backward, (saved, d_output, torch.randn_like(h_n), wanted, *to_arguments(plain, options)))
    assert {direction for _, direction in launches.passes} == {"forward", "backward"}


def test_the_schemas_list_the_records_fields_and_still_begin_as_released():
    released = torch.export.load(ROOT / "tests/stored/0.1.0/layer.pt2")
    forward, backward = ops.forward_op._schema.arguments, ops.backward_op._schema.arguments
    assert tuple(argument.name for argument in forward) == to_arguments(Layer._fields, Options._fields)
    assert len(ops.backward_op._schema.returns) == 5
    assert [(a.name, str(a.type)) for a in backward[4:]] == [(a.name, str(a.type)) for a in forward]
    count = len(our_nodes(released.graph)[0].args)
    assert all(argument.has_default_value() for argument in forward[count:])
