"""Every kind of kernel compiles through the real launcher for each architecture, within its resources."""

import itertools

import pytest
import torch

from tritongru.plan.devices import KNOWN
from tritongru.plan.planner import ranked_tilings
from tritongru.plan.problem import Problem

from ..variants import variant
from . import worker

EVERYTHING = {"features": ["lengths", "resets", "state_decay", "update_scale"], "directions": 2}
# (engine, B, T, hidden, fields of the variant): together these reach every branch that is chosen at compile time.
KINDS = [
    ("resident", 1, 9, 1, {"inputs": 3, "bias": False, "reverse": True, "training": False}),
    ("resident", 200, 9, 25, {"reset_after": False, **EVERYTHING}),
    ("resident", 4000, 9, 64, {"features": ["packed", "update_scale"], "state_dtype": torch.float32}),
    ("sharded", 9, 9, 131, {"features": ["packed"], "directions": 2}),
    ("sharded", 300, 9, 192, {"reset_after": False, **EVERYTHING}),
    ("sharded", 150, 9, 380, {"reset_after": False, **EVERYTHING}),
    ("streamed", 3, 9, 200, {"reset_after": False, **EVERYTHING}),
    ("streamed", 20000, 9, 256, {"features": ["packed"], "inputs": 256}),
    ("streamed", 4096, 1, 256, {"inputs": 49, "features": ["lengths", "resets", "update_scale"], "directions": 2}),
    ("resident", 300, 9, 50, {"features": ["separate", "state_mask", "lengths"], "directions": 2}),
    ("sharded", 40, 9, 200, {"features": ["joint", "state_mask"]}),
    ("streamed", 70, 9, 90, {"features": ["separate", "packed"]}),
    ("streamed", 16, 1, 512, {"features": ["joint", "resets"], "inputs": 512}),
]
PRECISIONS = {"resident": ["fp16", "bf16", "tf32", "fp32"], "sharded": ["tf32", "fp32", "fp16", "bf16"]}
PRECISIONS["streamed"] = [*PRECISIONS["resident"], "fp64"]


def cases():
    """By default each kind meets half the architectures, in rotating precisions. The slow run has the whole product."""
    for (i, kind), (j, arch) in itertools.product(enumerate(KINDS), enumerate(KNOWN)):
        precisions = PRECISIONS[kind[0]]
        for precision in precisions:
            usual = (i + j) % 2 == 0 and precision == precisions[(i + j // 2) % len(precisions)]
            name = f"{kind[0]}-H{kind[3]}-B{kind[1]}-{precision}-sm{arch}"
            yield pytest.param(kind, precision, arch, marks=() if usual else pytest.mark.slow, id=name)


@pytest.mark.parametrize(("kind", "precision", "arch"), list(cases()))
def test_compiles(offline, kind, precision, arch):
    engine, batch, steps, hidden, fields = kind
    if precision == "fp64":
        fields = {name: value for name, value in fields.items() if name != "state_dtype"}
    problem = Problem(variant(precision, hidden, **fields), batch, steps)
    kernels = offline(worker.compile_step, problem, arch, engine)
    launches = 2 if steps == 1 and problem.variant.norm else 1
    assert sum(kernel.spec.engine == engine for kernel in kernels) == launches * (1 + problem.variant.training)
    for kernel in kernels:
        assert f".target sm_{arch}" in kernel.ptx
        assert kernel.shared <= KNOWN[arch].shared_memory
        waits = (kernel.spec.engine == "sharded" and not kernel.spec.cluster) or kernel.spec.split
        assert kernel.cooperative == (waits and kernel.spec.engine != "products")
        assert not kernel.cooperative or kernel.grid[0] * kernel.grid[1] * kernel.grid[2] <= KNOWN[arch].sms


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp16", "tf32", "fp32"])
@pytest.mark.parametrize(("engine", "hidden"), [("resident", 50), ("sharded", 250), ("streamed", 250)])
def test_every_tiling_that_the_tuner_may_try_compiles(offline, engine, hidden, precision):
    problem = Problem(variant(precision, hidden), 20, 9)
    for tiling in ranked_tilings(engine, problem, True, KNOWN[90]):
        kernels = offline(worker.compile_step, problem, 90, engine, **tiling._asdict())
        assert [kernel.spec.block_h for kernel in kernels if kernel.spec.engine == engine] == [tiling.block_h] * 2


@pytest.mark.parametrize(("engine", "steps"), [("resident", 9), ("streamed", 1)])
def test_autocast_fits_the_smallest_shared_memory(offline, engine, steps):
    problem = Problem(variant("bf16", 128, inputs=256, stored=torch.float32), 4096, steps)
    assert all(kernel.shared <= 99 * 1024 for kernel in offline(worker.compile_step, problem, 86, engine))


@pytest.mark.parametrize("engine", ["resident", "sharded", "streamed"])
def test_sizes_strides_and_alignment_compile_nothing_new(offline, engine):
    problem = Problem(variant("fp16", 25), 17, 16)
    first, *others = offline(worker.keys_by_shape, problem, engine, [(1, 1), (16, 16), (17, 3), (2, 70000)])
    assert len(first) == (5 if engine == "streamed" else 3)  # `streamed` packs the weights for each pass
    assert all(keys == first for keys in others)


def test_the_direct_launch_differs_from_tritons_own_only_in_the_hooks(offline):
    ours, tritons = offline(worker.launcher_arguments)
    assert ours[:6] + ours[9:] == tritons[:6] + tritons[9:]
    assert ours[6:9] == ["None"] * 3
    assert ["LazyDict" in tritons[6], "HookChain" in tritons[7], "HookChain" in tritons[8]] == [True] * 3
