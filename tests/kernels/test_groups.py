"""`groups=G` on every engine, against the oracle run on each group alone."""

from types import SimpleNamespace

import pytest
import torch

from tritongru.launch.kernel import Kernel
from tritongru.plan import planner
from tritongru.plan.devices import KNOWN
from tritongru.plan.problem import Plan, Problem, Tiling
from tritongru.plan.tilings import grid
from tritongru.runtime import dispatch
from tritongru.tuning import selfcheck

from .. import oracle
from ..variants import variant
from .harness import ENGINES, FEATURES, SIZES, Case, compiled


class Grouped(Case):
    """`hidden` and `inputs` are those of one group."""

    def __init__(self, precision, hidden, *sizes, groups=3, inputs=5, **settings):
        super().__init__(precision, groups * hidden, *sizes, inputs=groups * inputs, groups=groups, **settings)

    def each_alone(self, precision, parameters, x, hx, controls):
        module, groups, results = self.module, self.module.groups, []
        norm = {"layer_norm": module.layer_norm, "norm_eps": module.norm_eps}
        one = SimpleNamespace(**vars(module) | norm | {"hidden_size": module.hidden_size // groups})
        for g in range(groups):
            weights = {name: weight.chunk(groups)[g] for name, weight in parameters.items()}
            own = {k: v.chunk(groups, -1)[g] if v.dim() > 2 and v.shape[-1] > 1 else v for k, v in controls.items()}
            results.append(
                oracle.stack(one, weights, x.chunk(groups, -1)[g], hx.chunk(groups, -1)[g], precision, **own)
            )
        by_direction = zip(*(output.chunk(1 + module.bidirectional, -1) for output, _ in results), strict=True)
        return torch.cat([part for parts in by_direction for part in parts], -1), torch.cat([h for _, h in results], -1)

    def truth(self, factor=1):
        return self.on_cpu(lambda *arguments: self.each_alone(None, *arguments), torch.float64, factor)

    def model(self, factor=1):
        return self.on_cpu(lambda *arguments: self.each_alone(self.precision, *arguments), torch.float32, factor)


EVERYTHING = {"features": [*FEATURES, "reset_state"], "reset_after": False, "bidirectional": True}


@pytest.mark.parametrize(
    ("engine", "precision", "hidden", "rows", "everything"),
    [
        *((e, p, 7, 3, p == "fp32") for e in ENGINES for p in ("fp32", "tf32")),
        *compiled(((e, p, SIZES[e], 11, p == "bf16") for e in ENGINES for p in ("fp16", "tf32", "bf16")), every=4),
    ],
)
def test_values_and_gradients(engine, precision, hidden, rows, everything):
    Grouped(precision, hidden, rows, 3, **EVERYTHING if everything else {}).check(engine)


@pytest.mark.parametrize(
    "settings",
    [
        {"hidden": 1, "inputs": 1, "features": ["state_decay", "update_scale"]},
        {"hidden": 8, "inputs": 2, "features": ["state_decay", "update_scale"], "width": 1, "bias": False},
        {"hidden": 4, "features": ["packed"], "bidirectional": True, "num_layers": 2},
    ],
    ids=["one unit", "shared factors", "packed stack"],
)
def test_layouts(settings):
    Grouped("fp16", groups=2, **settings).check("resident")


def test_both_directions_in_our_own_products():
    case = Grouped("tf32", 4, groups=2, bidirectional=True, features=["lengths"])
    case.x = case.x.transpose(0, 1).contiguous().transpose(0, 1)
    case.check("resident")


def test_one_step_of_all_groups_is_one_launch(monkeypatch):
    names, launch = [], Kernel.launch
    monkeypatch.setattr(Kernel, "launch", lambda k, *rest: names.append(k.function.__name__) or launch(k, *rest))
    Grouped("fp16", 20, 5, 1, features=["resets", "reset_state"]).check("streamed")
    assert names[0] == "streamed_step"
    assert len(names) == 3


def test_sharded_takes_equal_shares_of_groups_that_do_not_fit_together(monkeypatch, launches):
    properties = dispatch.properties_of
    monkeypatch.setattr(dispatch, "properties_of", lambda device: properties(device)._replace(sms=2, clusters=()))
    Grouped("fp16", 16, 2, 2, groups=3, bidirectional=True).check("sharded")
    assert launches.passes == [("sharded", "forward")] * 3 + [("sharded", "backward")] * 3


@pytest.mark.compiled
def test_each_group_scales_its_own_weights(launches):
    case = Grouped("tf32", 200, 3, 2, groups=2)
    case.module.weight_hh_l0.data[:600] *= 2**-20
    case.check("sharded", plan=Plan("sharded", *[Tiling(8, 16, 32, 4, 4, prefetch_depth=4)] * 2))
    assert {spec.operand_format for spec in launches} == {"fp16x1"}


def test_wide_products_round_each_groups_weights(monkeypatch):
    monkeypatch.setattr(planner, "has_large_products", lambda problem: True)
    monkeypatch.setattr(planner, "plan", planner.plan.__wrapped__)
    names, launch = [], Kernel.launch
    monkeypatch.setattr(Kernel, "launch", lambda k, *rest: names.append(k.function.__name__) or launch(k, *rest))
    Grouped("tf32", 4, 2, 2, groups=2, inputs=128, bidirectional=True).check("resident")
    assert names.count("round_weights") == 2


def test_the_check_on_first_use_passes_on_wide_groups(first_use_check, monkeypatch, launches):
    monkeypatch.setattr(selfcheck, "NARROW", 7)
    monkeypatch.setattr(selfcheck, "FEW_GROUPS", 2)
    case = Grouped("fp32", 9, 1, 2, inputs=8, bidirectional=True, features=["state_decay", "update_scale"])
    case.controls["update_scale"] = case.controls["update_scale"][..., :1]
    case.check("resident")
    assert len(launches) > 2


@pytest.mark.parametrize("hidden", [16, 200, 1024])
@pytest.mark.parametrize("groups", [7, 500])
def test_programs_that_wait_fit_the_gpu(hidden, groups):
    problem, device = Problem(variant("fp16", hidden, directions=2, groups=groups), 32, 64), KNOWN[80]
    for engine in ("sharded", "streamed"):
        tiling = planner.plan(problem, device, (engine,)).forward
        tiles, shards, scans = grid(engine, problem.variant, problem.batch, tiling, device)
        assert 2 * groups % scans == 0
        assert tiles * shards * scans <= device.sms or (engine == "streamed" and not tiling.split)
