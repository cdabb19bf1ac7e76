"""The layer works wherever `nn.GRU` does: beside other threads, at exit, in odd modes, and under torch's tools."""

import logging
import textwrap
import threading
import types

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import tritongru
from tritongru.launch import kernel

from ..support import DEVICE, python
from .support import (
    BACKWARD,
    FORWARD,
    B,
    Functional,
    all_controls,
    assert_follows_oracle,
    assert_same,
    make,
    pair,
    randn,
    sequence,
    state,
)

TRACERS = {
    "onnx": lambda model, x: torch.onnx.export(model, (x,), verbose=False),
    "export": lambda model, x: torch.export.export(model, (x,)),
}


@pytest.mark.parametrize("name", TRACERS)
def test_another_threads_tracing_changes_no_eager_call(name, launches):
    inside, finished, x = threading.Event(), threading.Event(), sequence(2)

    class Waiting(nn.Linear):
        def forward(self, x):
            inside.set()
            finished.wait(60)
            return super().forward(x)

    tracing = threading.Thread(target=TRACERS[name], args=(Waiting(2, 2).eval(), torch.zeros(1, 2)))
    tracing.start()
    try:
        assert inside.wait(60)
        assert_same(*pair(), sequence(2))
        assert_follows_oracle(make(), sequence(2), state(), **all_controls(2))
        assert launches.passes == [FORWARD, BACKWARD] * 2
        with FlopCounterMode(display=False):  # under a mode the call goes through our operator
            assert_close(*(module(x) for module in pair()))
        assert_same(*pair("GRUCell"), sequence()[0])
    finally:
        finished.set()
        tracing.join()


def test_the_first_call_may_come_after_the_main_thread_has_ended():
    script = f"""
        import atexit, threading, torch, tritongru
        def work(hidden):
            module, x = tritongru.GRU(3, hidden, device="{DEVICE}"), torch.randn(2, 1, 3, device="{DEVICE}")
            module(x)[0].sum().backward()
            print(*(f"{{r.plan.engine}}:{{r.checked}}" for r in tritongru.core.state.state.runners.values()))
        atexit.register(work, 5)
        threading.Thread(target=lambda: (threading.main_thread().join(), work(4))).start()
    """
    result = python("-c", textwrap.dedent(script), interpret=DEVICE == "cpu")
    assert result.stdout.split() == ["resident:True"] * 3, result.stderr


@pytest.mark.parametrize("form", ["GRU", "GRUCell", "function"])
def test_enable_grad_inside_inference_mode(form, launches):
    ours, theirs = pair("GRUCell" if form == "GRUCell" else "GRU")
    x = sequence()[0] if form == "GRUCell" else sequence()
    with torch.inference_mode(), torch.enable_grad():
        assert_close((Functional(ours) if form == "function" else ours)(x), theirs(x))
    assert len(launches) == 1


def test_a_cell_goes_by_its_weights_as_torchs_does(launches):
    ours, theirs = pair("GRUCell")
    ours.weight_ih = theirs.weight_ih = nn.Parameter(randn(12, 7))
    assert_same(ours, theirs, randn(B, 7))
    assert launches.engines == {"streamed"}


@pytest.mark.parametrize(("inputs", "hidden"), [(0, 2), (2, 0)])
def test_a_cell_may_have_no_inputs_or_no_units(inputs, hidden):
    theirs, x = nn.GRUCell(inputs, hidden), torch.ones(B, inputs)
    expected = theirs(x)
    assert_close(tritongru.convert(theirs)(x), expected)


def test_a_tensor_that_has_outlived_its_transform(launches):
    leaked, (ours, theirs) = [], pair()
    torch.func.grad(lambda x: leaked.append(x) or x.sum())(sequence(requires_grad=False))
    assert_close(ours(leaked[0]), theirs(leaked[0]))
    assert launches.passes == [FORWARD]


@pytest.mark.parametrize("with_hx", [False, True])
@pytest.mark.parametrize("kind", ["GRU", "GRUCell"])
def test_flops_are_counted_as_for_torch(kind, with_hx, launches):
    ours, theirs = pair(kind, **{"num_layers": 2, "bidirectional": True} if kind == "GRU" else {})
    arguments = (sequence(2), state(4)) if kind == "GRU" else (sequence()[0], state()[0])
    counts = []
    for module in (ours, theirs.cpu()):  # torch counts nothing for cuDNN
        device = next(module.parameters()).device
        with FlopCounterMode(display=False) as counter:
            results = module(*(t.detach().to(device).requires_grad_() for t in arguments[: 1 + with_hx]))
            counts.append(counter.get_total_flops())
            (results[0] if kind == "GRU" else results).sum().backward()
        counts.append(counter.get_total_flops())
    assert counts[:2] == counts[2:] and counts[0] > 0
    assert {direction for _, direction in launches.passes} == {"forward", "backward"}


@pytest.mark.parametrize("first", ["tritongru", "torch.onnx, torch.utils.flop_counter"])
def test_torchs_tools_learn_our_operators_whichever_is_imported_first(first):
    script = f"""
        import {first}
        import torch, tritongru
        from torch.utils.flop_counter import flop_registry
        from torch.onnx._internal.torchscript_exporter.registration import registry
        assert torch.ops.tritongru.forward in flop_registry and registry.is_registered_op("tritongru::forward", 17)
    """
    result = python("-c", textwrap.dedent(script))
    assert result.returncode == 0, result.stderr


def test_dtensors(tmp_path):
    script = f"""
        import copy, torch, tritongru
        from torch.distributed.tensor import Replicate, Shard, distribute_module, distribute_tensor, init_device_mesh
        torch.distributed.init_process_group("gloo", "file://{tmp_path}/store", rank=0, world_size=1)
        torch.backends.cudnn.allow_tf32 = False
        mesh = init_device_mesh("cpu", (1,))
        calls = [(torch.nn.GRU(3, 4, 2), (5, 2, 3)), (torch.nn.GRUCell(3, 4), (2, 3))]
        for plain, shape in [*calls, (tritongru.GRU(3, 4, reset_after=False), (5, 2, 3))]:
            for placement in [Replicate()] + [Shard(0)] * (len(shape) == 2):  # torch 2.11 cannot shard a layer's B
                x, ours = torch.randn(shape), distribute_module(tritongru.convert(copy.deepcopy(plain)), mesh)
                hx, found = torch.randn((plain.num_layers, 2, 4) if len(shape) == 3 else (2, 4)), []
                spread = [distribute_tensor(t, mesh, [placement]) for t in (x, hx)]
                for module, given in ((plain, (x, hx)), (ours, spread)):
                    output = module(*given)[0] if len(shape) == 3 else module(*given)
                    found.append([output, *torch.autograd.grad(output.square().sum(), module.parameters())])
                torch.testing.assert_close([t.full_tensor() for t in found[1]], found[0], atol=1e-5, rtol=1e-5)
        print("done")
    """
    result = python("-c", textwrap.dedent(script), interpret=True)
    assert result.stdout.split() == ["done"], result.stderr


def test_a_slow_compile_is_logged_once(monkeypatch, caplog):
    clock = [0.0]

    def load(seconds):
        def compile(arguments):
            clock[0] += seconds

        loading = kernel.Kernel(None, types.SimpleNamespace(cluster=0, engine="resident"))
        loading.compile = compile
        loading.load(())
        return len(caplog.records)

    class Driver:
        get_current_stream = get_current_device = staticmethod(lambda: 0)

    monkeypatch.setattr(kernel, "monotonic", lambda: clock[0])
    monkeypatch.setattr(kernel, "driver", type("Config", (), {"active": Driver}))
    with caplog.at_level(logging.WARNING, "tritongru"):
        assert [load(seconds) for seconds in (0.05, 2, 3)] == [0, 1, 1]
    assert "compiling" in caplog.text and "2.0 s" in caplog.text
