"""The check of a variant on its first use, and what follows when a kernel is wrong."""

import contextlib

import pytest
import torch

import tritongru
from tritongru.core.errors import BrokenKernel
from tritongru.fallback import reference
from tritongru.launch.kernel import Kernel
from tritongru.launch.passes import Backward
from tritongru.tuning import selfcheck

from ..support import DEVICE
from .harness import Case

pytestmark = pytest.mark.usefixtures("no_tf32")


def run(case):
    def call(parameters, x, hx, controls):
        return torch.func.functional_call(case.module, parameters, (x, hx))

    return case.evaluate(call, lambda tensor: tensor)


@pytest.fixture
def sabotage(monkeypatch):
    """`action(buffers)` follows each launch that `condition(kernel)` picks."""

    def install(condition, action):
        launch = Kernel.launch

        def sabotaged(kernel, grid, *arguments):
            launch(kernel, grid, *arguments)
            if kernel.spec.engine != "products" and condition(kernel):
                action(arguments[1])

        monkeypatch.setattr(Kernel, "launch", sabotaged)

    return install


def fail(error):
    def action(buffers):
        raise error

    return action


def test_it_runs_once_and_leaves_the_callers_state_alone(first_use_check, launches):
    module, x = tritongru.GRU(3, 4).to(DEVICE), torch.randn(2, 2, 3, device=DEVICE)
    state, packed = torch.get_rng_state(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: packed.append(t) or t, lambda t: t):
        module(x)
        first = len(packed)
        module(torch.ones(3, 1, 3, device=DEVICE))
    assert torch.equal(state, torch.get_rng_state())
    assert len(packed) == 2 * first
    forward, backward = ("resident", "forward"), ("resident", "backward")
    assert launches.passes == [forward, forward, backward] + [forward] * 2  # the check's, and the two calls'


def test_it_passes_under_autocast_and_inference_mode(first_use_check, launches):
    module = tritongru.GRU(3, 4, state_dtype=torch.float32).to(DEVICE)
    with torch.inference_mode(), torch.autocast(DEVICE, torch.bfloat16):
        module(torch.randn(2, 2, 3, device=DEVICE), resets=torch.ones(2, 2, dtype=torch.bool, device=DEVICE))
    assert launches.passes == [("resident", "forward")] * 2


@pytest.mark.parametrize("backward", [False, True])
def test_a_wrong_kernel_is_disabled_with_one_warning(first_use_check, backward, launches, sabotage):
    sabotage(lambda k: (k.spec.engine, k.spec.backward) == ("resident", backward), lambda b: b.final.mul_(1.01))
    case = Case("fp32", 4, rows=2, steps=2)
    with pytest.warns(RuntimeWarning, match=r"resident .* is disabled .* differs from the reference") as caught:
        run(case)
        launches.clear()
        case.assert_accurate(run(case))
    assert len(caught) == 1
    assert len(launches.engines) == 1
    assert "resident" not in launches.engines
    assert "is disabled" in str(tritongru.explain(case.module, case.x))


def test_a_pinned_engine_raises_instead(first_use_check, sabotage):
    sabotage(lambda kernel: True, fail(BrokenKernel("it failed to compile")))
    with pytest.raises(tritongru.CannotServe, match=r"resident .* failed to compile"):
        Case("fp32", 4, rows=2, steps=2).ours("resident")


def test_a_fault_that_shows_only_after_several_steps_is_caught(first_use_check, sabotage):
    def late(buffers):
        if len(buffers.output.data) > 10:
            buffers.output.data[10] = 0

    sabotage(lambda kernel: not kernel.spec.backward, late)
    with pytest.raises(tritongru.CannotServe, match="the output differs"):
        Case("fp32", 4, rows=2, steps=2).ours("resident")


@pytest.mark.compiled
@pytest.mark.parametrize(("engine", "steps"), [("resident", 2), ("sharded", 2), ("streamed", 1)])
def test_it_takes_the_weight_gradients_pipeline_to_its_steady_state(engine, steps, first_use_check, monkeypatch):
    tiles, launch = [], Kernel.launch

    def counting(kernel, grid, *arguments):
        if kernel.function.__name__ == "weight_gradients":
            tiles.append(arguments[-2].size / grid[1] / kernel.spec.block_k)
        launch(kernel, grid, *arguments)

    monkeypatch.setattr(Kernel, "launch", counting)
    Case("fp16", 64, rows=1, steps=steps, features=["packed"] * (steps > 1)).check(engine)
    assert tiles[0] > 4


@pytest.mark.parametrize("fault", [None, "one weight gradient", "neighbouring units swapped", "an input's gradient"])
def test_a_wide_layer_is_checked_in_full_against_a_narrow_one(fault, first_use_check, monkeypatch):
    widths, scan, backward = [], reference.scan, Backward.__call__

    def faulty(*arguments):
        gradients = backward(*arguments)
        if fault == "one weight gradient":
            gradients.weights[1000] += 0.05
        elif fault == "neighbouring units swapped":
            gradients.hx[..., [14, 15]] = gradients.hx[..., [15, 14]]
        elif fault:
            gradients.x[..., -1] *= 1.01
        return gradients

    monkeypatch.setattr(selfcheck, "NARROW", 7)
    monkeypatch.setattr(reference, "scan", lambda layer, *rest: widths.append(layer.w_ih.shape) or scan(layer, *rest))
    monkeypatch.setattr(Backward, "__call__", faulty)
    features = ["lengths", "resets", "state_decay", "update_scale", "reset_state"] * (not fault)
    case = Case("fp32", 16, rows=1, steps=2, inputs=30, features=features, bidirectional=not fault)
    with pytest.raises(tritongru.CannotServe, match="differs") if fault else contextlib.nullcontext():
        case.ours("resident")
    assert set(widths) == {(21, 7)}


@pytest.mark.gpu
def test_it_is_put_off_during_capture(monkeypatch, launches):
    checks = []
    monkeypatch.setattr(selfcheck, "check", lambda *args: checks.append(args))
    module, x = tritongru.GRU(3, 21).to("cuda", torch.float16), torch.randn(5, 2, 3, device="cuda").half()
    torch.mm(x[0], x[0].T)  # cuBLAS cannot start up during a capture
    with torch.no_grad():
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            captured = module(x)[0]
        assert not checks
        graph.replay()
        assert torch.equal(captured, module(x)[0])
    assert len(checks) == 1
    assert launches.engines == {"resident"}
