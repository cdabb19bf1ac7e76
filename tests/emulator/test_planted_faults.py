"""The kernel tests can fail on the emulator: each fault is planted in a copy of the package, and a test must catch it.

All are in barriers, orderings, layouts or assembly, which Triton's interpreter leaves out.
"""

import shutil
from typing import NamedTuple

import pytest
import triton
from packaging.version import Version

from ..support import ROOT, python

pytestmark = pytest.mark.emulator


class Fault(NamedTuple):
    edits: list[tuple[str, str, str]]  # a file of tritongru/kernels, the right text and the wrong
    test: str  # in tests/kernels, where it passes without the edits
    report: str  # words of its failure
    harmless_from: str = ""  # the version of Triton whose compiler mends it


STORE_HALVES = "{ .reg .b16 low, high; mov.b32 {low, high}, $2; st.relaxed.gpu.global.v2.b16 [$1], {low, high}; }"
BIAS_BY_DOT = "bias = dot(tl.trans(d), tl.full([S.block_k, 16], 1, d.dtype), bias, S, AS_LOADED=True)"
CLUSTER = "test_cluster.py::test_each_stage_is_used_three_times[True]"
NORM_CLUSTER = "test_cluster.py::test_layer_norm[separate-fp16-3]"
SUMS = "test_norm.py::test_programs_exchange_their_sums"
ACQUIRE = "fence.acquire.sync_restrict::shared::cluster.cluster;"
FAULTS = {
    "a tile that is overwritten while wgmma reads it": Fault(
        [("products.py", BIAS_BY_DOT, "bias += tl.sum(d.to(tl.float32), 0)[:, None]")],
        "test_streamed_with_large_tiles",
        "while a wgmma reads it",
    ),
    "registers that are overwritten while wgmma reads them": Fault(
        [("operands.py", "total = opaque(total)", "pass")],
        "test_products.py::test_large_products_round_their_weights_once",
        "a register has changed while a wgmma reads it",
        harmless_from="3.7",  # in the PTX. tests/compiled/test_wgmma.py covers what `ptxas` makes of it.
    ),
    "a 32-bit poll of 16-bit stores": Fault(
        [("ptx.py", "st.relaxed.gpu.global.b32 [$1], $2;", STORE_HALVES)],
        "test_sharded_with_every_feature",
        "mixed-size race",
    ),
    "no barrier before the release": Fault(
        [("streamed.py", "    tl.debug_barrier()\n    if S.split:", "    if S.split:")],
        "test_streamed_with_large_tiles",
        "global-memory race",
        harmless_from="3.9",
    ),
    "no release": Fault(
        [("streamed.py", 'sem="release"', 'sem="relaxed"')], "test_streamed_with_large_tiles", "global-memory race"
    ),
    "a layout's registers swapped, without the compile-time checks": Fault(
        [
            ("fragments.py", "range(vector.bit_length() - 1)]", "range(vector.bit_length() - 1)][::-1]"),
            ("fragments.py", "assert_trivial=True", "assert_trivial=False"),
            ("dialect.py", "ptx.runs_held(gl.to_linear_layout(pointers.type.layout, pointers.shape), VECTOR)", "1"),
        ],
        "test_sharded_with_every_feature",
        "output: error",
    ),
    "a poll that skips its last word": Fault(
        [("ptx.py", "for i in loaded]", "for i in loaded[:-1]]")],
        "test_sharded_with_every_feature",
        "error nan",
    ),
    "mbarriers that no fence publishes": Fault(
        [("ptx.py", "fence.mbarrier_init.release.cluster;", "")], CLUSTER, "not known to be initialised"
    ),
    "a send before the cluster has met": Fault(
        [("persistent.py", "    cluster_wait()\n", "")], CLUSTER, "not known to be initialised"
    ),
    "a wait that acquires nothing": Fault([("ptx.py", ACQUIRE, "")], CLUSTER, "before a wait has acquired"),
    "one stage in the mailbox": Fault(
        [("cluster.py", "first.data + odd * stage_bytes(S)", "first.data")], CLUSTER, "cluster race"
    ),
    "one mbarrier for both stages": Fault(
        [("cluster.py", "odd * (8 * mbarriers_per_stage(S))", "0"), ("cluster.py", "(step >> 1) & 1", "odd")],
        CLUSTER,
        "could count for the phase before",
    ),
    "an exit while peers still send": Fault(
        [("cluster.py", "    wait(last, 0, DTYPE, S)\n", "")], CLUSTER, "exits before it has waited"
    ),
    "a mailbox in Triton's own shared memory": Fault(
        [("ptx.py", "sub.u32 $0, $0, {size};", "mov.u32 $0, global_smem;")], CLUSTER, "access to the mbarrier"
    ),
    "a wait for bytes that are never sent": Fault(
        [("cluster.py", "box.rows * ROW_BYTES", "S.block_b * ROW_BYTES")], CLUSTER, "deadlock"
    ),
    "LayerNorm's shares, read without a poll": Fault(
        [("sharded.py", "poll(start + offsets, 1, 0, 1)[0]", "gl.load(start + offsets)")],
        f"{SUMS}[sharded-joint]",
        "global-memory race",
    ),
    "LayerNorm's shares, read before the counter has them": Fault(
        [("streamed.py", "< epoch.to(tl.int64) * tl.num", "< (epoch.to(tl.int64) - 1 | 1) * tl.num")],
        f"{SUMS}[streamed-joint]",
        "global-memory race",
    ),
    "LayerNorm's shares, read from a mailbox without a wait": Fault(
        [("cluster.py", "    wait_for_bytes(mbarrier, box.parity, box.rows * (S.cluster * 4))\n", "")],
        NORM_CLUSTER,
        "uninitialised shared byte",
    ),
    "LayerNorm's shares, sent for spare rows too": Fault(
        [("cluster.py", "(peer < S.cluster) & (row < box.rows)", "(peer < S.cluster) & (row >= 0)")],
        NORM_CLUSTER,
        "cluster race",
    ),
}
SMOKE = ["a tile that is overwritten while wgmma reads it", "a 32-bit poll of 16-bit stores"]


@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.smoke] * (name in SMOKE)) for name in FAULTS])
def test_a_planted_fault_is_caught(name, tmp_path):
    fault = FAULTS[name]
    if fault.harmless_from and Version(triton.__version__) >= Version(fault.harmless_from):
        pytest.skip(f"Triton {fault.harmless_from} and later mend this fault")
    for folder in ("tritongru", "tests"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    shutil.copy(ROOT / "pyproject.toml", tmp_path)  # its `pythonpath` puts the copy first
    for file, right, wrong in fault.edits:
        path = tmp_path / "tritongru" / "kernels" / file
        assert path.read_text().count(right) == 1, f"{file} no longer has {right!r}"
        path.write_text(path.read_text().replace(right, wrong))
    test = f"{tmp_path}/tests/kernels/{fault.test if '::' in fault.test else 'test_sizes.py::' + fault.test}"
    done = python("-m", "pytest", "-q", "--tb=line", "--backend", "emulator", "--arch", "90", test)
    assert done.returncode == pytest.ExitCode.TESTS_FAILED, done.stdout + done.stderr
    assert fault.report in done.stdout, done.stdout
