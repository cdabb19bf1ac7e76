"""The products outside the time loop: the input projection, the input's gradient and the weight gradients."""

import pytest
import torch

from tritongru.launch import projections, runner
from tritongru.launch.kernel import Kernel
from tritongru.plan import planner, tilings
from tritongru.plan.devices import facts
from tritongru.plan.problem import Problem
from tritongru.plan.tilings import has_large_products
from tritongru.tuning import selfcheck

from ..support import DEVICE
from ..variants import variant
from .harness import PRECISIONS, Case, compiled

PRODUCTS = [
    *((precision, 128, 128) for precision in ("fp16", "bf16", "tf32")),
    *((precision, 130, 44) for precision in PRECISIONS["streamed"]),
    ("tf32", 67, 75),
]


@pytest.fixture
def products(monkeypatch):
    """The grid and `Spec` of each product kernel that ran, by its name and whether it belongs to backward."""
    ran, launch = {}, Kernel.launch

    def noting(kernel, grid, *arguments):
        if kernel.spec.engine == "products":
            ran[kernel.function.__name__, kernel.spec.backward] = grid, kernel.spec
        launch(kernel, grid, *arguments)

    monkeypatch.setattr(Kernel, "launch", noting)
    return ran


def large_plan(case):
    """The case's `streamed` plan, with the products of a much longer call."""
    module, (steps, rows, _) = case.module, case.x.shape
    sizes = (module.hidden_size, module.input_size, 1 + module.bidirectional)
    problem = Problem(variant(case.precision, *sizes), rows, steps)
    return planner.plan(problem, facts(torch.device(DEVICE)), ("streamed",), False)._replace(large_products=True)


@pytest.mark.parametrize("settings", [{"bidirectional": True}, {"reset_after": False, "features": ["lengths"]}])
def test_weight_gradients_by_the_library(settings, products, monkeypatch):
    monkeypatch.setattr(projections, "LIBRARY_WORK", 0)
    case = Case("fp16", 129, steps=2, **settings)
    if case.controls:
        case.x[:, 1] = torch.nan  # a row of length 0
    case.check("streamed", block_h=64, split=False)
    assert ("weight_gradients", True) not in products


@pytest.mark.parametrize("precision", ["fp16", "tf32"])
def test_products_over_several_tiles_and_splits(precision, products, monkeypatch):
    monkeypatch.setattr(projections, "POSITIONS_PER_SPLIT", 16)
    Case(precision, 44, rows=70, steps=2, inputs=130).check("streamed", block_b=128, block_h=64, split=False)
    (_, splits, _), _ = products["weight_gradients", True]
    assert splits > 1


@pytest.mark.parametrize(("precision", "inputs", "hidden"), compiled(PRODUCTS, every=2))
def test_products_in_their_steady_state(precision, inputs, hidden, monkeypatch):
    """Each program of `weight_gradients` gets more blocks of positions than its pipeline has stages."""
    monkeypatch.setattr(projections, "best_splits", lambda *sizes: 2)
    Case(precision, hidden, 70, 9, inputs, features=["lengths"], bidirectional=True).check("streamed")


@pytest.mark.parametrize(
    ("inputs", "hidden", "rows", "steps", "settings"),
    [
        (132, 136, 5, 2, {"bidirectional": True}),
        *compiled(
            [
                (260, 200, 50, 4, {"reset_after": False, "features": ["packed"]}),
                (256, 256, 50, 4, {"bidirectional": True}),
                (131, 75, 50, 4, {"features": ["lengths"]}),
            ]
        ),
    ],
)
def test_large_products_round_their_weights_once(inputs, hidden, rows, steps, settings, products):
    case = Case("tf32", hidden, rows, steps, inputs, **settings)
    case.check("streamed", plan=large_plan(case))
    assert {("round_weights", False), ("round_weights", True)} <= products.keys()
    _, spec = products["weight_gradients", True]
    assert (spec.block_b == 256) == (spec.arch == 90 and hidden % 8 == 0)


@pytest.mark.parametrize(("inputs", "bidirectional"), [(10, False), (16, True)])
def test_narrow_16_bit_projections_take_one_launch_of_ours(inputs, bidirectional, products):
    Case("fp16", 32, inputs=inputs, bidirectional=bidirectional).check("streamed")
    assert {("project", False), ("project", True)} <= products.keys()


@pytest.mark.parametrize("large", [False, True])
@pytest.mark.parametrize("scale", [2.0**-100, 2.0**100])
def test_tf32_products_round_to_nearest_at_any_scale(scale, large):
    """Tensor cores would truncate these operands, which lie just below a power of two, and lose 2^-11 on each."""
    below_one, case = 1 - 2.0**-13, Case("tf32", 64, rows=4, steps=2, inputs=128)
    exact = case.x.sign() * scale, case.module.weight_ih_l0.detach().sign() / 64 / scale

    def results(factor):
        case.x, case.module.weight_ih_l0.data = (tensor * factor for tensor in exact)
        return case.ours("streamed", plan=large_plan(case)._replace(large_products=large))

    rounded, expected = results(below_one), results(1)
    for name in ("output", "x", "weight_ih_l0"):
        assert expected[name].isfinite().all()
        assert expected[name].any()
        assert torch.equal(rounded[name], expected[name]), name


def test_the_layers_switch_decides_when_only_matmul_allows_tf32(products, monkeypatch):
    monkeypatch.setattr(projections, "LIBRARY_WORK", 0)
    torch.backends.cuda.matmul.allow_tf32 = True
    try:
        Case("fp32", 132, steps=2, inputs=70).check("streamed", block_h=64, split=False)
    finally:
        torch.backends.cuda.matmul.allow_tf32 = False
    assert products.keys() == {("project", False), ("project", True), ("weight_gradients", True)}


def test_only_long_tf32_products_are_large():
    def is_large(precision, width, batch, steps):
        return has_large_products(Problem(variant(precision, width, width), batch, steps))

    assert is_large("tf32", 1024, 64, 128)
    assert not is_large("fp16", 1024, 64, 128)
    assert not is_large("tf32", 4096, 4, 128)
    assert not is_large("tf32", 64, 64, 128)


@pytest.mark.parametrize(("tiles", "positions", "expected"), [(24, 1000, 1), (24, 16000, 11), (132, 10**6, 1)])
def test_splits_fill_whole_waves(tiles, positions, expected):
    assert projections.best_splits(tiles, 132, positions, tiles * 128 * 128, positions * 1024) == expected


def checked(kind, rows, steps, engine="streamed", **plan_fields):
    """Runs the check on first use, which raises if a result is wrong."""
    problem, device = Problem(kind, rows, steps), facts(torch.device(DEVICE))
    plan = planner.plan(problem, device._replace(clusters=()), (engine,))._replace(**plan_fields)
    plan = plan._replace(forward=plan.forward._replace(block_k=32))
    selfcheck.compare(runner.Runner(kind, plan, device), problem, torch.device(DEVICE))


def test_autocast_to_float32_takes_16_bit_tensors(products, monkeypatch):
    """Only CUDA's autocast has that dtype. The copies of the weights and their peaks must be in fp32 all the same."""
    monkeypatch.setattr("tritongru.plan.products.NARROWEST_SCALED", 8)
    monkeypatch.setattr(tilings, "FP32_FORWARD_LIMIT", 0)
    monkeypatch.setattr(selfcheck, "STEPS", 2)
    checked(variant("tf32", 16, inputs=128, stored=torch.bfloat16), 3, 2, "sharded", large_products=True)
    assert ("round_weights", False) in products


def test_the_check_runs_the_weight_gradients_that_a_shorter_call_would(products, monkeypatch):
    kind = variant("fp16", 130, inputs=4)
    monkeypatch.setattr(projections, "LIBRARY_WORK", 3 * 130 * (4 + 130 + 2) * 3)
    monkeypatch.setattr(projections, "FEWEST_POSITIONS", 2)
    monkeypatch.setattr(selfcheck, "extent", lambda *arguments: (3, 2))
    checked(kind, 3, 2)
    assert ("weight_gradients", True) in products
