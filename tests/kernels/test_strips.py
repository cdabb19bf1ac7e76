"""`streamed`'s large tiles, whose gates run in strips. On other GPUs than sm_90 the same tilings have no strips."""

import pytest
import torch

from tritongru.plan import planner
from tritongru.plan.devices import KNOWN, facts
from tritongru.plan.problem import Problem, Tiling
from tritongru.plan.tilings import safe_warps
from tritongru.runtime import dispatch

from ..support import DEVICE
from ..variants import variant
from .harness import FEATURES, Case, compiled, running_on, same_bits
from .test_groups import Grouped

EVERYTHING = {"features": [*FEATURES, "reset_state", "state_mask"], "bidirectional": True}


@pytest.fixture
def device():
    return facts(torch.device(DEVICE))


def plan_for(case, device, forward=(128, 64), backward=(128, 128), **fields):
    problem = Problem(variant(case.precision, case.module.hidden_size), *case.x.shape[1::-1])
    block_k = 128 // problem.variant.itemsize
    tilings = [
        Tiling(rows, units, block_k, safe_warps(rows // 16, device), prefetch_depth=2 + (device.arch == 90), **fields)
        for rows, units in (forward, backward)
    ]
    return planner.assemble("streamed", problem, *tilings)


# Vectors of 8 units, of 4, and none.
@pytest.mark.parametrize(("precision", "hidden"), [("fp16", 40), ("bf16", 36), ("fp16", 35)])
def test_each_strip_finds_its_rows_and_units(precision, hidden, device):
    case = Case(precision, hidden, rows=27, steps=2)
    case.check("streamed", plan=plan_for(case, device, (64, 64), (64, 64)))


@pytest.mark.parametrize(
    ("precision", "hidden", "rows", "steps", "form"),
    [
        ("fp16", 40, 11, 2, "separate"),
        *compiled([("bf16", 136, 270, 3, "separate"), ("tf32", 196, 270, 2, "joint"), ("fp16", 134, 140, 1, "joint")]),
    ],
)
def test_layer_norm(precision, hidden, rows, steps, form, device, monkeypatch):
    case, large = Case(precision, hidden, rows, steps, 20, layer_norm=form), rows > 128
    monkeypatch.setattr(dispatch, "properties_of", lambda _: device._replace(sms=4))
    tiles, shared = [(128, 64) if large else (64, 64)] * 2, large and steps > 1
    case.check("streamed", plan=plan_for(case, device, *tiles, split=shared, multi_tile=shared))


def test_one_step_has_two_backward_launches(device, launches):
    case = Case("fp16", 40, rows=27, steps=1, inputs=20)
    case.check("streamed", plan=plan_for(case, device, (64, 64), (64, 64)))
    backward = [spec.strips for spec in launches if spec.backward and spec.engine == "streamed"]
    assert backward == ([False, True] if device.arch == 90 else [False])


def test_one_step_skips_the_product_for_a_state_that_needs_no_gradient(device, launches):
    case = Case("fp16", 40, rows=27, steps=1, inputs=20, features=["update_scale"])
    plan = plan_for(case, device, (64, 64), (64, 64))
    expected = case.ours("streamed", plan=plan)
    launches.clear()
    with running_on("streamed", "fp16", plan):
        found = case.evaluate(
            lambda weights, x, hx, controls: case.call(weights, x, hx.detach(), controls), lambda t: t
        )
    assert [spec.strips for spec in launches if spec.backward and spec.engine == "streamed"] == [False]
    assert same_bits(found | {"hx": expected["hx"]}, expected)


@pytest.mark.parametrize(
    ("precision", "hidden", "backward"),
    [
        pytest.param("fp16", 136, (128, 64), marks=[pytest.mark.compiled, pytest.mark.smoke]),
        *compiled([("bf16", 264, (128, 256)), ("tf32", 196, (128, 128)), ("fp16", 134, (128, 64))], every=3),
    ],
)
def test_programs_go_on_to_further_rows(precision, hidden, backward, device, monkeypatch):
    """Three row tiles, of which the SMs take at most two at once."""
    case = Case(precision, hidden, rows=270, steps=3)
    monkeypatch.setattr(dispatch, "properties_of", lambda _: device._replace(sms=4))
    case.check("streamed", plan=plan_for(case, device, backward=backward, split=True, multi_tile=True))


@pytest.mark.parametrize(
    ("precision", "hidden", "reset_after"),
    compiled([("fp16", 72, True), ("tf32", 196, False), ("bf16", 75, False)], every=3),
)
def test_every_control(precision, hidden, reset_after, device):
    case = Case(precision, hidden, 140, 3, reset_after=reset_after, **EVERYTHING)
    case.check("streamed", plan=plan_for(case, device, backward=(128, 64), split=True))


@pytest.mark.compiled
def test_small_tiles_with_deep_products(device):
    case = Case("fp16", 520, rows=70, steps=2)
    block_k = 128 if device.arch == 90 else 64  # other GPUs may lack the shared memory
    case.check("streamed", plan=plan_for(case, device, (64, 32), (64, 64), split=True), block_k=block_k)


@pytest.mark.compiled
def test_packed_groups(device):
    case = Grouped("fp16", 72, 70, 3, groups=2, features=["packed"], bidirectional=True)
    case.check("streamed", plan=plan_for(case, device, (64, 64), (64, 64)))


@pytest.mark.parametrize(
    ("precision", "hidden", "inputs", "forward", "backward"),
    compiled(
        [
            ("fp16", 264, 200, (128, 64), (128, 256)),
            ("bf16", 150, 70, (128, 64), (128, 128)),
            ("tf32", 50, 50, (64, 32), (64, 16)),
        ]
    ),
)
def test_one_step_on_large_tiles(precision, hidden, inputs, forward, backward, device):
    case = Case(precision, hidden, 140, 1, inputs, bidirectional=True)
    case.check("streamed", plan=plan_for(case, device, forward, backward))


@pytest.mark.compiled
def test_one_step_with_every_control(device):
    case = Case("fp16", 72, 70, 1, 20, ["lengths", "resets", "reset_state", "update_scale", "state_mask"])
    case.check("streamed", plan=plan_for(case, device, (64, 32), (64, 32)))


def test_a_batch_that_leaves_sms_idle_is_taken_in_rounds():
    chosen = planner.plan(Problem(variant("fp16", 1024), 9216, 128), KNOWN[90])
    assert chosen.engine == "streamed" and chosen.forward.multi_tile


@pytest.mark.parametrize(
    ("inputs", "hidden", "rows", "one_step"),
    [(333, 333, 64, True), (333, 333, 8192, False), (513, 512, 8192, False), (39, 512, 65536, True)],
)
def test_a_large_step_of_odd_width_takes_the_time_loop(inputs, hidden, rows, one_step):
    assert planner.plan(Problem(variant("fp16", hidden, inputs), rows, 1), KNOWN[90]).one_step == one_step
