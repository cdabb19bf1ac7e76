"""What the machine code must and must not hold: spills, fences and the exchange's order."""

import re

import pytest

from benchmarks.workloads import WORKLOADS
from tritongru.plan.problem import Problem

from ..variants import variant
from . import worker

FENCES = ("MEMBAR", "FENCE", "ERRBAR")
ATOMICS = ("ATOM", "ATOMG", "RED", "REDG")


def recurrent(kernels):
    return [kernel for kernel in kernels if kernel.spec.engine != "products"]


@pytest.mark.parametrize(
    ("engine", "hidden", "batch"), [("resident", 128, 1024), *(("sharded", hidden, 8) for hidden in (256, 512, 1024))]
)
def test_a_step_has_no_spills_fences_or_atomics(offline, engine, hidden, batch):
    forward, backward = recurrent(
        offline(worker.compile_step, Problem(variant("fp16", hidden), batch, 512), 90, engine)
    )
    for kernel in (forward, backward):
        assert (kernel.spec.engine, kernel.spilled_bytes) == (engine, 0)
        assert kernel.mix["HMMA"] and not kernel.mix.keys() & {*FENCES, *ATOMICS}


def workloads():
    for name in WORKLOADS:
        yield from [(name, "fp16"), (name, "tf32"), pytest.param(name, "bf16", marks=pytest.mark.slow)]


@pytest.mark.parametrize(("name", "precision"), list(workloads()))
def test_no_workload_spills(offline, name, precision):
    workload = WORKLOADS[name]
    features = ["packed"] * workload.packed + ["resets"] * bool(workload.resets)
    sizes = (workload.hidden, workload.inputs, 1 + workload.bidirectional, features, workload.bias)
    problem = Problem(variant(precision, *sizes, training=workload.training), workload.batch, workload.steps)
    kernels = offline(worker.compile_step, problem, 90)
    assert recurrent(kernels)
    assert [(kernel.name, kernel.spec.backward) for kernel in kernels if kernel.spilled_bytes] == []


@pytest.mark.parametrize(
    ("precision", "hidden", "batch", "form"),
    [("fp16", 128, 2048, "separate"), ("tf32", 256, 32, "joint"), ("fp16", 1024, 64, "separate")],
)
def test_layer_norm_spills_nothing_and_needs_no_atomics(offline, precision, hidden, batch, form):
    kernels = offline(worker.compile_step, Problem(variant(precision, hidden, features=[form]), batch, 256), 90)
    assert [kernel.name for kernel in kernels if kernel.spilled_bytes or kernel.mix.keys() & {*ATOMICS}] == []
    assert [kernel.spec.norms > 0 for kernel in recurrent(kernels)] == [True, True]


@pytest.mark.parametrize(("precision", "inputs", "hidden"), [("fp16", 39, 127), ("tf32", 75, 90)])
def test_no_spills_at_odd_widths(offline, precision, inputs, hidden):
    problem = Problem(variant(precision, hidden, inputs, features=["lengths"]), 30, 77)
    assert [kernel.name for kernel in offline(worker.compile_step, problem, 90) if kernel.spilled_bytes] == []


def instructions(ptx, pattern):
    """The matching opcodes, in order."""
    return [match[0] for match in re.finditer(rf"\b(?:{pattern})[\w.:]*", ptx)]


def test_the_counter_barrier_has_its_fences(offline):
    """No interleaving can show a missing release or acquire, or a missing barrier around them."""
    for kernel in recurrent(
        offline(worker.compile_step, Problem(variant("fp16", 200), 3, 9), 90, "streamed", split=True)
    ):
        order = instructions(kernel.ptx, r"bar(?:rier)?\.|atom\.|red\.|ld\.global|st\.global|cp\.async\.c|trap")
        (release,) = [i for i, op in enumerate(order) if "release" in op]
        acquires = [i for i, op in enumerate(order) if "acquire" in op]
        assert all(".gpu" in order[i] for i in (release, *acquires))
        assert order[release - 1].startswith("bar")
        assert order[acquires[-1] + 1].startswith("bar")
        assert all(op.startswith(("bar", "trap")) or "acquire" in op for op in order[release + 1 : acquires[-1]])
        assert "trap" in order


@pytest.mark.parametrize("arch", [80, 90])
def test_the_exchange_is_relaxed_bounded_and_sent_first(offline, arch):
    for kernel in recurrent(offline(worker.compile_step, Problem(variant("fp16", 256), 8, 512), arch, "sharded")):
        order = instructions(kernel.ptx, r"ld\.relaxed|st\.relaxed|st\.global|trap|fence|membar|atom\.")
        after_poll = order[order.index("trap") + 1 :]
        operands = 3 if kernel.spec.backward else 1
        assert order.count("trap") == 1  # one poll for all operands, so their latencies overlap
        assert order[order.index("trap") - 1] == "ld.relaxed.gpu.global.v4.b32"
        assert after_poll[:operands] == ["st.relaxed.gpu.global.b32"] * operands
        assert all(op.startswith("st.global") for op in after_poll[operands:])


@pytest.mark.parametrize("hidden", [256, 512])
def test_a_clusters_step_has_a_bounded_wait_and_no_costly_fence(offline, hidden):
    for kernel in recurrent(offline(worker.compile_step, Problem(variant("fp16", hidden), 8, 512), 90)):
        assert kernel.spec.cluster and kernel.grid[0] % kernel.spec.cluster == 0 and not kernel.cooperative
        assert kernel.mix["STAS"] and not kernel.mix.keys() & {*FENCES, *ATOMICS} and not kernel.spilled_bytes
        order = [op.split(".parity")[0] for op in instructions(kernel.ptx, r"mbarrier\.\w+_wait|trap")]
        assert order == ["mbarrier.try_wait", "trap", "mbarrier.test_wait"] * 2  # in the loop and after it
        # Triton takes each block for a program, and leaves the cluster's size to the launch.
        assert "%ctaid.x" in kernel.ptx and not re.search(r"%n?clusterid|ctapercluster|areclusters", kernel.ptx)


def test_poll_checks_the_register_order_that_it_assumes(offline):
    ptx, error = offline(worker.poll_with_a_wrong_layout)
    assert "a thread must hold one run of axis 1" in error
    # The three tiles are 4096 bytes apart, each is one vector a thread, and no register serves twice.
    loads = re.findall(r"ld\.relaxed\.gpu\.global\.v4\.b32 \{(.*?)\}, \[at0 \+ (\d+)\]", ptx)
    assert [offset for _, offset in loads] == ["0", "4096", "8192"]
    assert len({register for registers, _ in loads for register in registers.split(", ")}) == 12


@pytest.mark.parametrize("feature", ["lengths", "resets", "state_decay", "update_scale"])
def test_a_feature_adds_loads_only_when_it_is_used(offline, feature):
    def loads(features):
        problem = Problem(variant("fp16", 32, features=features, training=False), 2, 9)
        (kernel,) = offline(worker.compile_step, problem, 90, "resident")
        return kernel.mix["LDG"], len(re.findall(r"^\s*\.param ", kernel.ptx, re.MULTILINE))

    (plain, plain_parameters), (used, parameters) = loads([]), loads([feature])
    assert plain == 3
    assert used == 3 + (feature != "lengths")
    assert parameters > plain_parameters
