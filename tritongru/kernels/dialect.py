"""All that differs between a compiled kernel and an interpreted one, inline assembly included.

A Gluon layout says which thread holds a value, never what the value is. So the interpreter runs the same source
with the layouts dropped and checks arithmetic, indexing and masks, while the compiler checks the layouts.
"""

from typing import Any, TypeAlias

import triton
import triton.language as tl

from . import ptx
from .records import Spec

INTERPRETED = triton.knobs.runtime.interpret

# Aliases for annotations: Triton evaluates those of a kernel's parameters, and accepts only plain names there.
Tile: TypeAlias = tl.tensor
Tiles: TypeAlias = tl.tuple

__all__ = ["INTERPRETED", "Spec", "Tile", "Tiles", "barrier", "gl", "jit", "mma"]

if INTERPRETED:
    from ..offline.cluster import cluster_arrive as cluster_arrive
    from ..offline.cluster import cluster_wait as cluster_wait
    from ..offline.cluster import load_mailbox as load_mailbox
    from ..offline.cluster import open_mailbox as open_mailbox
    from ..offline.cluster import store_to_cluster as store_to_cluster
    from ..offline.cluster import store_to_peers as store_to_peers
    from ..offline.cluster import wait_for_bytes as wait_for_bytes
    from ..offline.interpreter import barrier, gl, jit, mma
    from ..offline.interpreter import exp2 as exp2
    from ..offline.interpreter import inverse_sqrt as inverse_sqrt
    from ..offline.interpreter import keep_waiting as keep_waiting
    from ..offline.interpreter import opaque as opaque
    from ..offline.interpreter import poll as poll
    from ..offline.interpreter import prefetch as prefetch
    from ..offline.interpreter import reciprocal as reciprocal
    from ..offline.interpreter import round_tf32 as round_tf32
    from ..offline.interpreter import store_relaxed as store_relaxed

    largest = gl.max
else:
    from triton.experimental.gluon import jit  # type: ignore[no-redef]
    from triton.experimental.gluon import language as gl  # type: ignore[no-redef]
    from triton.experimental.gluon.language.nvidia.ampere import mma_v2 as mma  # type: ignore[no-redef]

    barrier = getattr(gl, "barrier", None) or gl.thread_barrier  # renamed in Triton 3.7
    largest = tl.max  # along an axis, for plain Triton

    @triton.jit
    def exp2(x: Tile) -> Tile:
        return tl.inline_asm_elementwise("ex2.approx.ftz.f32 $0, $1;", "=r,r", [x], tl.float32, True, 1)

    @triton.jit
    def reciprocal(x: Tile) -> Tile:
        return tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=r,r", [x], tl.float32, True, 1)

    @triton.jit
    def inverse_sqrt(x: Tile) -> Tile:
        return tl.inline_asm_elementwise("rsqrt.approx.ftz.f32 $0, $1;", "=r,r", [x], tl.float32, True, 1)

    @triton.jit
    def round_tf32(x: Tile) -> Tile:
        """Round to nearest. Tensor cores would truncate, which is biased."""
        return tl.inline_asm_elementwise("cvt.rna.tf32.f32 $0, $1;", "=r,r", [x], tl.float32, True, 1)

    @triton.jit
    def opaque(x: Tile) -> Tile:
        """The same fp32 values, through a use that Triton cannot remove. It takes no machine instruction."""
        return tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], tl.float32, True, 1)

    @triton.jit
    def prefetch(pointers: Tile, mask: Tile) -> None:
        """Ask L2 for the addressed sectors, without waiting."""
        tl.inline_asm_elementwise(ptx.prefetch(), "=r,l,r", [pointers, mask.to(tl.int32)], tl.int32, False, 1)

    @triton.jit
    def store_relaxed(pointers: Tile, words: Tile) -> None:
        """Store 32-bit words so that other programs may poll them. The pointers may have any element type."""
        tl.inline_asm_elementwise(ptx.store_relaxed(), "=r,l,r", [pointers, words], tl.int32, False, 1)

    @jit
    def poll(
        pointers: Tile,
        COUNT: tl.constexpr,
        STRIDE: tl.constexpr,
        VECTOR: tl.constexpr,
        scale_pointers: Tile = None,
        SCALES: tl.constexpr = 0,
        SCALE_STRIDE: tl.constexpr = 0,
    ) -> Tiles:
        """Load the COUNT tiles at `pointers + i * STRIDE`, again and again until no 32-bit word has all bits set.

        A thread holds runs of VECTOR neighbours along axis 1, and reads each in one load.
        SCALES tiles of fp32 at `scale_pointers + i * SCALE_STRIDE` follow them. A thread's run shares one such pointer.
        """
        DTYPE: tl.constexpr = pointers.dtype.element_ty
        WIDTH: tl.constexpr = DTYPE.primitive_bitwidth
        RUNS: tl.constexpr = ptx.runs_held(gl.to_linear_layout(pointers.type.layout, pointers.shape), VECTOR)
        gl.static_assert(RUNS > 0, "a thread must hold one run of axis 1 after another, in order")
        return gl.inline_asm_elementwise(
            ptx.poll(COUNT, STRIDE, VECTOR, WIDTH, RUNS, SCALES, SCALE_STRIDE),
            ptx.poll_constraints(COUNT, VECTOR, WIDTH, RUNS, SCALES),
            [pointers, scale_pointers.to(pointers.dtype)] if SCALES > 0 else [pointers],
            ptx.poll_dtypes(DTYPE, COUNT, tl.float32, SCALES),
            False,
            RUNS * VECTOR,
        )

    @triton.jit
    def keep_waiting(tries: Tile) -> Tile:
        """Count one more try of a wait, and abort the launch when there have been too many."""
        return tl.inline_asm_elementwise(ptx.count_try(), "=r,r", [tries], tl.int32, False, 1)

    @jit
    def open_mailbox(BYTES: tl.constexpr, MBARRIERS: tl.constexpr) -> Tile:
        """The address of the shared memory that the launch has added to Triton's. It starts with the mbarriers."""
        return gl.inline_asm_elementwise(ptx.open_mailbox(BYTES, MBARRIERS), "=r", [], gl.int32, False, 1)

    @jit
    def cluster_arrive() -> None:
        gl.inline_asm_elementwise(ptx.cluster_arrive(), "=r", [], gl.int32, False, 1)

    @jit
    def cluster_wait() -> None:
        """Until every program of the cluster has arrived."""
        gl.inline_asm_elementwise(ptx.cluster_wait(), "=r", [], gl.int32, False, 1)

    @triton.constexpr_function
    def without_copies(layout: Any) -> Any:
        """A thread runs inline assembly once for each copy that it holds of an element."""
        registers = [basis for basis in layout.reg_bases if any(basis)]
        return gl.DistributedLinearLayout(registers, layout.lane_bases, layout.warp_bases, [], layout.shape)

    @jit
    def store_to_cluster(
        addresses: Tile, mask: Tile, tiles: Tiles, mbarriers: Tiles, STRIDE: tl.constexpr, PROGRAMS: tl.constexpr
    ) -> None:
        """Store (word, 1, row) tiles STRIDE bytes apart in each program, and count each on its mbarrier there.

        Each four words must fill an aligned vector of 16 bytes, and agree in their mask.
        """
        LAYOUT: tl.constexpr = without_copies(gl.to_linear_layout(addresses.type.layout, addresses.shape))
        LANES: tl.constexpr = ptx.lanes_per_vector(LAYOUT)
        gl.static_assert(LANES > 0, "only neighbouring threads may hold the words of a vector, in order")
        HELD: tl.constexpr = ptx.words_per_lane(LANES)
        arguments = (
            gl.convert_layout(addresses, LAYOUT, assert_trivial=True),
            gl.convert_layout(mask.to(gl.int32), LAYOUT, assert_trivial=True),
        )  # type: Tiles
        for i in gl.static_range(len(tiles)):
            arguments = arguments + (gl.convert_layout(tiles[i], LAYOUT, assert_trivial=True), mbarriers[i])
        gl.inline_asm_elementwise(
            ptx.store_to_cluster(len(tiles), STRIDE, LANES, PROGRAMS),
            ptx.constraints(HELD, len(arguments) * HELD),
            arguments,
            gl.int32,
            False,
            HELD,
        )

    @jit
    def store_to_peers(addresses: Tile, mask: Tile, words: Tile, mbarrier: Tile, ranks: Tile) -> None:
        """Store each word in the program of its own rank, and count it there. No two threads may hold one element."""
        arguments = [addresses, mask.to(gl.int32), words, mbarrier, ranks]
        gl.inline_asm_elementwise(ptx.store_to_peers(), ptx.constraints(1, 5), arguments, gl.int32, False, 1)

    @jit
    def wait_for_bytes(mbarrier: Tile, parity: Tile, count: Tile) -> None:
        """Until `count` bytes have arrived in this phase. The launch is aborted if they never do."""
        gl.inline_asm_elementwise(ptx.wait_for_bytes(), "=r,r,r,r", [mbarrier, parity, count], gl.int32, False, 1)

    @jit
    def load_mailbox(
        addresses: Tile,
        COUNT: tl.constexpr,
        STRIDE: tl.constexpr,
        DTYPE: tl.constexpr,
        VECTOR: tl.constexpr,
        REPEATED: tl.constexpr = False,
    ) -> Tiles:
        """The COUNT tiles that lie STRIDE elements apart in this program's shared memory.

        A thread holds a run of VECTOR neighbours along axis 1. REPEATED says that they all have the same address.
        """
        WIDTH: tl.constexpr = DTYPE.primitive_bitwidth
        RUNS: tl.constexpr = ptx.runs_held(gl.to_linear_layout(addresses.type.layout, addresses.shape), VECTOR)
        gl.static_assert(RUNS == 1, "a thread must hold one run of axis 1, in order")
        return gl.inline_asm_elementwise(
            ptx.load_mailbox(COUNT, STRIDE, VECTOR, WIDTH, REPEATED),
            ptx.constraints(COUNT * VECTOR * WIDTH // 32, VECTOR),
            [addresses],
            ptx.poll_dtypes(DTYPE, COUNT, None, 0),
            False,
            VECTOR,
        )
