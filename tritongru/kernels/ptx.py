"""The text of the inline assembly that `dialect` uses.

These are constexpr functions because Triton's disk cache hashes their source, and not that of plain functions.
"""

from typing import Any

import triton


@triton.constexpr_function
def prefetch() -> str:
    return "{ .reg .pred p; setp.ne.b32 p, $2, 0; @p prefetch.global.L2 [$1]; mov.b32 $0, 0; }"


@triton.constexpr_function
def store_relaxed() -> str:
    return "st.relaxed.gpu.global.b32 [$1], $2; mov.b32 $0, 0;"


@triton.constexpr_function
def count_try(result: str = "$0", tries: str = "$1", bits: int = 26) -> str:
    """A try takes at least one access to L2 (0.15 us), so 2^26 of them last 10 s or more of running time."""
    return f"{{ .reg .pred late; add.u32 {result}, {tries}, 1; setp.gt.u32 late, {result}, {1 << bits}; @late trap; }}"


@triton.constexpr_function
def vector_of(words: int) -> str:
    return f".v{words}" if words > 1 else ""


@triton.constexpr_function
def poll(count: int, stride: int, vector: int, width: int, runs: int, scales: int, scale_stride: int) -> str:
    """Each thread rereads its share of some tiles until no 32-bit word in its warp is all ones.

    It has `runs` vectors of `width`-bit elements in each of `count` tiles, and for each vector one word in each of
    `scales` further tiles. That word is copied to all the vector's places.
    """
    words = vector * width // 32
    first_scale = count * runs * words
    first_pointer = first_scale + scales * runs * vector
    pointers = "".join(
        [
            f".reg .b64 at{j}; mov.b64 at{j}, ${first_pointer + j * vector};\n"
            for j in range(runs * (2 if scales else 1))
        ]
    )
    loads, copies = "", ""
    for i in range(scales * runs):
        first = first_scale + i * vector
        loads += f"ld.relaxed.gpu.global.b32 ${first}, [at{runs + i % runs} + {i // runs * scale_stride * 4}];\n"
        copies += "".join([f"mov.b32 ${first + j}, ${first};\n" for j in range(1, vector)])
    for i in range(count * runs):
        registers = ", ".join([f"${i * words + j}" for j in range(words)])
        offset = i // runs * stride * width // 8
        loads += f"ld.relaxed.gpu.global{vector_of(words)}.b32 {{{registers}}}, [at{i % runs} + {offset}];\n"
    loaded = [*range(first_scale, first_pointer, vector), *range(first_scale)]
    folds = "".join([f"max.u32 seen, seen, ${i};\n" for i in loaded])
    return (
        f"{{ .reg .pred p; .reg .b32 seen, tries; mov.b32 tries, 0;\n{pointers}"
        f"AGAIN:\n{loads}mov.b32 seen, 0;\n{folds}setp.eq.u32 p, seen, 0xFFFFFFFF;\n"
        # A try is counted only once it has failed. With a branch between the loads and their first use, ptxas makes
        # the loads wait for all earlier ones.
        "vote.sync.any.pred p, p, 0xFFFFFFFF; @!p bra.uni DONE;\n"
        f"{count_try('tries', 'tries')}\nbra.uni AGAIN;\nDONE:\n{copies}}}"
    )


@triton.constexpr_function
def poll_constraints(count: int, vector: int, width: int, runs: int, scales: int) -> str:
    elements = runs * vector
    return ",".join(["=r"] * (elements * (count * width + scales * 32) // 32) + ["l"] * elements * (2 if scales else 1))


@triton.constexpr_function
def poll_dtypes(dtype: Any, count: int, scale_dtype: Any, scales: int) -> tuple[Any, ...]:
    return (dtype,) * count + (scale_dtype,) * scales


@triton.constexpr_function
def runs_held(layout: Any, vector: int) -> int:
    """How many runs of `vector` neighbours along axis 1 a thread's registers hold, lowest first; 0 if anything else."""
    run = [[0, 1 << i, 0] for i in range(vector.bit_length() - 1)]
    bases = [list(basis) for basis in layout.reg_bases]
    return 2 ** (len(bases) - len(run)) if bases[: len(run)] == run else 0


# The exchange within a cluster. It needs sm_90 and PTX 8.6.


@triton.constexpr_function
def open_mailbox(size: int, mbarriers: int) -> str:
    """$0 becomes the address of the last `size` bytes of dynamic shared memory, which start with the mbarriers."""
    inits = "".join([f"@first mbarrier.init.shared::cta.b64 [$0 + {8 * i}], 1;\n" for i in range(mbarriers)])
    return (
        "{ .reg .pred first; .reg .b32 t; mov.u32 t, %tid.x; setp.eq.u32 first, t, 0;\n"
        f"mov.u32 $0, global_smem; mov.u32 t, %dynamic_smem_size; add.u32 $0, $0, t; sub.u32 $0, $0, {size};\n"
        f"{inits}fence.mbarrier_init.release.cluster; }}"
    )


@triton.constexpr_function
def cluster_arrive() -> str:
    """Relaxed, because a release would wait for all earlier global stores."""
    return "barrier.cluster.arrive.relaxed.aligned; mov.b32 $0, 0;"


@triton.constexpr_function
def cluster_wait() -> str:
    return "barrier.cluster.wait.aligned; mov.b32 $0, 0;"


@triton.constexpr_function
def lanes_per_vector(layout: Any) -> int:
    """How many neighbouring lanes hold four neighbouring words of a (word, 1, row) tile. 0 if they lie otherwise."""
    in_thread, in_warp = [list(basis) for basis in layout.reg_bases], [list(basis) for basis in layout.lane_bases]
    copy, one, two = [0, 0, 0], [1, 0, 0], [2, 0, 0]
    if copy in in_warp[1:] or copy in [list(basis) for basis in layout.warp_bases]:
        return 0  # some bytes would be stored and counted twice
    if in_thread == [one]:
        return 2 if in_warp[0] == two else 0
    return 0 if in_thread else 4 if in_warp[:2] == [one, two] else 8 if in_warp[:3] == [copy, one, two] else 0


@triton.constexpr_function
def words_per_lane(lanes: int) -> int:
    return max(1, 4 // lanes)


@triton.constexpr_function
def store_to_cluster(count: int, stride: int, lanes: int, programs: int) -> str:
    """For each tile, each group of `lanes` lanes gathers its 16 bytes, and shares out the programs to store them to.

    The arguments are the addresses, the mask, and each tile's words and mbarrier. All shuffles come first, because
    ptxas branches around a guarded `st.async` and moves nothing across it.
    """
    held = words_per_lane(lanes)
    text = (
        f"{{ .reg .pred wanted, p; .reg .b32 w<{4 * count}>, first, rank, at, data, counter;\n"
        f"and.b32 at, ${held}, -16; setp.ne.b32 wanted, ${2 * held}, 0;\n"
        f"mov.u32 first, %laneid; and.b32 first, first, {lanes - 1};\n"
    )
    for i in range(4 * count):
        word, source = (3 + i // 4 * 2) * held + i % held, i % 4 * lanes // 4
        text += f"shfl.sync.idx.b32 w{i}, ${word}, {source}, {(32 - lanes) << 8 | 31}, -1;\n"
    for skipped in range(0, programs, lanes):
        text += (
            f"add.u32 rank, first, {skipped}; setp.lt.u32 p, rank, {programs}; and.pred p, p, wanted;\n"
            f"min.u32 rank, rank, {programs - 1}; mapa.shared::cluster.u32 data, at, rank;\n"
        )
        for i in range(count):
            vector = ", ".join([f"w{4 * i + j}" for j in range(4)])
            text += (
                f"mapa.shared::cluster.u32 counter, ${(4 + 2 * i) * held}, rank;\n"
                "@p st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 "
                f"[data + {i * stride}], {{{vector}}}, [counter];\n"
            )
    return text + "".join([f"mov.b32 ${i}, 0; " for i in range(held)]) + "}"


@triton.constexpr_function
def store_to_peers() -> str:
    """The arguments are the address, the mask, the word, the mbarrier and the program's rank in the cluster."""
    return (
        "{ .reg .pred p; .reg .b32 data, counter; setp.ne.b32 p, $2, 0;\n"
        "mapa.shared::cluster.u32 data, $1, $5; mapa.shared::cluster.u32 counter, $4, $5;\n"
        "@p st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [data], $3, [counter]; mov.b32 $0, 0; }"
    )


@triton.constexpr_function
def constraints(outputs: int, inputs: int) -> str:
    return ",".join(["=r"] * outputs + ["r"] * inputs)


@triton.constexpr_function
def wait_for_bytes() -> str:
    """Thread 0 announces $3 bytes on the mbarrier $1, and all wait for the end of the phase whose parity is $2.

    `try_wait` sleeps for a time that the ISA leaves open, so only the first try uses it. Each later one takes at least
    an access to shared memory (10 ns), so 2^30 of them last 10 s or more of running time.
    """
    return (
        "{ .reg .pred p; .reg .b32 t, tries; mov.u32 t, %tid.x; setp.eq.u32 p, t, 0; mov.b32 tries, 0;\n"
        "@p mbarrier.arrive.expect_tx.shared::cta.b64 _, [$1], $3;\n"
        "mbarrier.try_wait.parity.relaxed.cluster.shared::cta.b64 p, [$1], $2; @p bra DONE;\n"
        f"AGAIN:\n{count_try('tries', 'tries', 30)}\n"
        "mbarrier.test_wait.parity.relaxed.cluster.shared::cta.b64 p, [$1], $2; @!p bra AGAIN;\n"
        # An acquire that is not restricted to shared memory would also empty L1.
        "DONE:\nfence.acquire.sync_restrict::shared::cluster.cluster; mov.b32 $0, 0; }"
    )


@triton.constexpr_function
def load_mailbox(count: int, stride: int, vector: int, width: int, repeated: bool) -> str:
    """Each thread reads `count` vectors of `width`-bit elements, which lie `stride` elements apart.

    If `repeated`, it reads only a vector's first word, and copies that to the other places.
    """
    words = vector * width // 32
    loaded = 1 if repeated else words
    text = f"{{ .reg .b32 at; mov.b32 at, ${count * words};\n"
    for i in range(count):
        registers = ", ".join([f"${i * words + j}" for j in range(loaded)])
        text += f"ld.shared{vector_of(loaded)}.b32 {{{registers}}}, [at + {i * stride * width // 8}];\n"
        text += "".join([f"mov.b32 ${i * words + j}, ${i * words};\n" for j in range(loaded, words)])
    return text + "}"
