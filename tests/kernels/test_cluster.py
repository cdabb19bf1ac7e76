"""`sharded` with its exchange inside a thread-block cluster."""

import contextlib
import itertools

import pytest
import torch

import tritongru
from tritongru.core.errors import ClusterRefused
from tritongru.launch.kernel import Kernel
from tritongru.plan import devices, planner
from tritongru.plan.clusters import cluster_tilings
from tritongru.plan.problem import Problem
from tritongru.runtime import dispatch

from ..conftest import EMULATOR
from ..support import DEVICE
from ..variants import variant
from .harness import FEATURES, PRECISIONS, Case, compiled, same_bits


@pytest.fixture(autouse=True)
def device():
    found = devices.facts(torch.device(DEVICE))
    if not found.clusters:
        pytest.skip("this GPU is planned without clusters")
    return found


@pytest.fixture
def at_once(monkeypatch, device):
    """Plans as if so many clusters of any size ran at once, which decides how many rows each gets."""

    def limit(count):
        limited = device._replace(clusters=tuple(min(count, fits) for fits in device.clusters))
        monkeypatch.setattr(dispatch, "facts", lambda place: limited)

    return limit


def cluster_plan(case, **wanted):
    """The planner's best tilings with a cluster and these fields."""
    module, device = case.module, devices.facts(torch.device(DEVICE))
    features = [name for name in case.controls if not (case.packed and name == "lengths")] + ["packed"] * case.packed
    features += [module.layer_norm] * bool(module.layer_norm)
    fields = {"directions": 1 + module.bidirectional, "features": features, "reset_after": module.reset_after}
    problem = Problem(variant(case.precision, module.hidden_size, **fields), *case.x.shape[1::-1])
    ranked = [planner.ranked_tilings("sharded", problem, backward, device) for backward in (False, True)]
    tilings = [next(t for t in ts if t.cluster and t._replace(**wanted) == t) for ts in ranked]
    return planner.assemble("sharded", problem, *tilings[: 1 + case.training])


def check(case, launches, **wanted):
    case.check("sharded", plan=cluster_plan(case, **wanted))
    assert launches and all(spec.cluster for spec in launches)


@pytest.mark.smoke
@pytest.mark.parametrize("reset_after", [True, False])
def test_each_stage_is_used_three_times(reset_after, launches, at_once):
    at_once(1)
    check(Case("fp16", 130, rows=3, steps=5, reset_after=reset_after), launches, block_h=64, cluster=3)


@pytest.mark.parametrize("precision", ["bf16", "tf32", "fp32"])
def test_operand_formats(precision, launches, at_once):
    at_once(1)
    check(Case(precision, 130, rows=2, steps=2, reset_after=precision != "tf32"), launches, cluster=6, block_k=16)


@pytest.mark.parametrize(
    ("rows", "steps", "block_h", "settings"),
    [
        (2, 3, 64, {}),
        (2, 2, 64, {"reset_after": False}),
        *compiled(
            [
                (3, 7, 16, {"reset_after": False, "bidirectional": True}),
                (5, 7, 32, {"layer_norm": "separate"}),
                (8, 7, 64, {"features": FEATURES}),
            ]
        ),
    ],
)
def test_scales_travel_with_one_fp16_term(rows, steps, block_h, settings, launches, at_once):
    """Each group of units has gradients of another size, so a scale that met the wrong values would show."""
    at_once(2 if settings.get("bidirectional") else 1)
    case = Case("tf32", 200, rows, steps, **settings)
    case.d_output *= 2.0 ** (torch.arange(case.d_output.shape[-1], device=DEVICE) // 16 % 5)
    check(case, launches, block_h=block_h, block_k=32)
    assert {spec.operand_format for spec in launches} == {"fp16x1"}


@pytest.mark.parametrize(("form", "precision", "cluster"), [("separate", "fp16", 3), ("joint", "tf32", 6)])
def test_layer_norm(form, precision, cluster, launches, at_once):
    at_once(1)
    check(Case(precision, 130, rows=3, steps=4, layer_norm=form, features=["state_mask"]), launches, cluster=cluster)


@pytest.mark.parametrize(("block_h", "rows"), compiled([(16, 1), (16, 8), (32, 13), (64, 5)], every=2))
def test_layer_norm_in_each_shape(block_h, rows, launches, at_once):
    at_once(1)
    check(Case("bf16", 250, rows, steps=7, layer_norm="separate"), launches, block_h=block_h)


def test_every_feature_in_waves(launches, at_once):
    at_once(2)
    features = [*FEATURES, "reset_state"]
    check(Case("bf16", 136, rows=11, steps=3, features=features, bidirectional=True), launches, cluster=3)


@pytest.mark.parametrize(("rows", "fit", "clusters"), [(1, 3, 1), (4, 3, 2), (7, 3, 3), (17, 2, 3)])
def test_rows_spread_over_the_clusters_that_fit(rows, fit, clusters, at_once, launches, monkeypatch):
    at_once(fit)
    grids, launch = [], Kernel.launch
    monkeypatch.setattr(Kernel, "launch", lambda kernel, *args: (grids.append(args[0]), launch(kernel, *args)))
    check(Case("fp16", 130, rows, steps=2, training=False), launches, cluster=3)
    assert grids[-1] == (clusters, 1, 1)


@pytest.mark.parametrize(("precision", "hidden", "block_k"), [("fp16", 130, 32), ("tf32", 130, 16), ("tf32", 200, 32)])
def test_both_exchanges_give_the_same_bits(precision, hidden, block_k, at_once):
    at_once(1)
    case = Case(precision, hidden, rows=3, steps=2, features=["packed"])
    plan = cluster_plan(case, block_h=64, block_k=block_k)
    assert same_bits(case.ours("sharded", plan=plan), case.ours("sharded", plan=plan, cluster=0))


def test_a_row_of_nan_reaches_no_other(at_once):
    """The last row is also what the spare columns hold."""
    at_once(1)
    case = Case("fp16", 130, rows=2, steps=2)
    case.hx.view(torch.int16)[0, 1] = -1
    results = case.ours("sharded", plan=cluster_plan(case, cluster=3))
    for name in ("h_n", "hx"):
        assert results[name][0, 0].isfinite().all() and results[name][0, 1].isnan().all()


@pytest.mark.interpreter
@pytest.mark.parametrize("seed", [1, 2, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(3, 20))])
def test_interleavings(seed, at_once, launches, monkeypatch):
    monkeypatch.setattr("tritongru.offline.interpreter.seed", seed)
    at_once(1)
    check(Case("fp16", 130, rows=2, steps=4, reset_after=seed % 2 == 0), launches, cluster=3)


def unpinned(case):
    return case.evaluate(case.call, lambda tensor: tensor)


def assert_ends_through_l2(launches):
    assert launches[0].cluster
    assert [(spec.engine, spec.cluster) for spec in launches[-2:]] == [("sharded", 0)] * 2


def test_a_refused_launch_leads_to_the_exchange_through_l2(launches, monkeypatch):
    launch = Kernel.launch

    def refusing(kernel, *arguments):
        if kernel.spec.cluster:
            launches.append(kernel.spec)
            raise ClusterRefused("cluster misconfiguration")
        launch(kernel, *arguments)

    monkeypatch.setattr(Kernel, "launch", refusing)
    case = Case("fp16", 130, rows=1, steps=2)
    with pytest.warns(RuntimeWarning, match="refused to launch thread-block clusters.*sharded .* serves") as caught:
        case.assert_accurate(unpinned(case))
    assert len(caught) == 1
    assert_ends_through_l2(launches)
    wider = tritongru.GRU(5, 256).to(case.x)
    assert "cluster" not in str(tritongru.explain(wider, case.x).layers[0].plan)


def test_a_kernel_that_fails_its_check_leads_to_the_exchange_through_l2(launches, first_use_check, monkeypatch):
    launch = Kernel.launch

    def spoiling(kernel, grid, *arguments):
        if kernel.spec.cluster:
            launches.append(kernel.spec)
            arguments[1].final.zero_()
        else:
            launch(kernel, grid, *arguments)

    monkeypatch.setattr(Kernel, "launch", spoiling)
    monkeypatch.setattr("tritongru.tuning.selfcheck.STEPS", 2)
    case = Case("fp16", 130, rows=1, steps=2)
    with pytest.warns(RuntimeWarning, match="differs from the reference.*sharded .* serves") as caught:
        case.assert_accurate(unpinned(case))
    assert len(caught) == 1
    assert_ends_through_l2(launches)
    wider = tritongru.GRU(5, 256).to(case.x)
    assert "cluster" in str(tritongru.explain(wider, case.x).layers[0].plan)


@pytest.fixture
def driver_runs(request, device):
    """Changes the clusters that the emulated driver runs, and not those that the planner expects."""
    emulator = request.config.stash[EMULATOR]
    yield lambda clusters: emulator.describe(device._replace(clusters=clusters))
    emulator.describe(device)


@pytest.mark.emulator
def test_the_drivers_own_refusal_is_known(driver_runs, launches):
    case = Case("fp16", 130, rows=1, steps=2)
    unpinned(case)
    driver_runs(())
    with pytest.warns(RuntimeWarning, match="cluster misconfiguration") as caught:
        case.assert_accurate(unpinned(case))
    assert len(caught) == 1
    assert_ends_through_l2(launches)


@pytest.mark.emulator
@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("largest", [0, 8])
def test_smaller_clusters_are_planned_for_and_only_none_warns(largest, driver_runs, launches, device):
    driver_runs(device.clusters[: largest + 1])
    case = Case("fp16", 256, rows=1, steps=2)
    with contextlib.nullcontext() if largest else pytest.warns(RuntimeWarning, match="no thread-block cluster"):
        case.assert_accurate(unpinned(case))
    assert launches[0].cluster == 16
    assert [(spec.engine, spec.cluster) for spec in launches[-2:]] == [("sharded", largest)] * 2


@pytest.mark.gpu
@pytest.mark.parametrize("reset_after", [True, False])
@pytest.mark.parametrize(("hidden", "rows"), [(256, 1), (256, 32), (384, 128), (512, 16), (192, 1000)])
def test_long_runs_give_the_bits_of_the_exchange_through_l2(hidden, rows, reset_after):
    """Two inputs alternate, so that a stale value in a mailbox is a wrong one."""
    cases = [Case("fp16", hidden, rows, steps=300, reset_after=reset_after) for _ in range(2)]
    plan = cluster_plan(cases[0])
    expected = [case.ours("sharded", plan=plan, cluster=0, multi_tile=rows > 32) for case in cases]
    for _ in range(10):
        for case, results in zip(cases, expected, strict=True):
            assert same_bits(case.ours("sharded", plan=plan), results)


@pytest.mark.gpu
def test_a_graph_replays_a_cluster_that_was_loaded_during_its_capture(launches):
    case, graph = Case("fp16", 256, rows=16, steps=50, training=False), torch.cuda.CUDAGraph()
    torch.mm(case.x[0].T, case.x[0])  # cuBLAS cannot start during a capture
    with torch.no_grad():
        with torch.cuda.graph(graph):
            output, _ = case.module(case.x)
        for _ in range(2):
            case.x.normal_()
            graph.replay()
            assert torch.equal(output, case.module(case.x)[0])
    assert launches and all(spec.cluster for spec in launches)


SIZES = [
    (precision, hidden)
    for hidden, precision in itertools.product((192, 256, 384, 400, 512), PRECISIONS["sharded"])
    if precision != "fp32" or hidden <= 256
]


@pytest.mark.parametrize(("precision", "hidden"), compiled(SIZES, every=3))
def test_sizes(precision, hidden, launches, at_once):
    at_once(2)
    check(Case(precision, hidden, rows=15, steps=4), launches)


@pytest.mark.compiled
@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp16", "tf32"])
def test_every_tile_shape_with_padding(precision, device, launches, at_once):
    at_once(1)
    tilings = list(cluster_tilings(Problem(variant(precision, 200), 5, 3), True, device))
    assert tilings
    for tiling in tilings:
        shape = {field: getattr(tiling, field) for field in ("block_h", "block_k", "k_warps")}
        check(Case(precision, 200, rows=5, steps=3), launches, **shape)
