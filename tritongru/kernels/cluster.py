"""How the programs of `sharded` hand on an operand when they form a thread-block cluster: through shared memory.

A cluster owns up to 8 rows of one direction, and each of its programs `block_h` units. The hardware runs a cluster's
programs together, and no cluster waits for another. So the launch is an ordinary one, and serves any batch in waves.
The grid is (clusters * their size, 1, directions). The rows are dealt evenly to the clusters, and only rows that exist
travel, so a host that has SMs to spare launches more clusters.

Each program has a *mailbox* in shared memory, with two stages that the steps use in turn. A stage is laid out like one
of the exchange buffer's, but for the order of any scales. A program stores its units into every mailbox of the cluster,
its own included. Each store counts its bytes on an mbarrier beside that mailbox, on which the mailbox's owner waits.
The contract:
- The mailbox lies past all shared memory that Triton has allocated. Triton's barrier analysis does not see it.
- Nothing is sent before a cluster barrier has shown that every program runs and has initialised its mbarriers.
- A phase of an mbarrier takes one arrival, with which the owner announces the bytes. They may land before that.
- A stage is written again two steps later, by a peer that has received this program's values of the step between.
  Those are computed from all that this program read from the stage. So no read is pending, and the phase is over.
- A program waits for all that is sent to it, used or not, and then meets its peers before it exits.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .dialect import (
    Spec,
    Tile,
    Tiles,
    cluster_arrive,
    cluster_wait,
    gl,
    jit,
    load_mailbox,
    open_mailbox,
    store_to_cluster,
    store_to_peers,
    wait_for_bytes,
)
from .records import Batch

SCALE_GROUP = 16  # in the fp16x1 format, the units that share a scale: those of the smallest shard
GROUP = tl.constexpr(SCALE_GROUP)
HEADER = tl.constexpr(128)  # bytes before the stages, which hold the mbarriers


class Mailbox(NamedTuple):
    """One stage of a program's mailbox. Addresses are in shared memory, and the same in every program."""

    data: Tile
    mbarriers: Tile
    parity: Tile  # of the phase in which this step's operands arrive
    rows: Tile  # that the cluster owns


@triton.constexpr_function
def products_per_step(S: Spec) -> int:
    """A stage has an mbarrier for each product that waits in a step."""
    return 1 if S.reset_after else 2


@triton.constexpr_function
def mbarriers_per_stage(S: Spec) -> int:
    """LayerNorm's shares have the second, since it never has two products."""
    return 2 if S.norms else products_per_step(S)


@triton.constexpr_function
def mbarrier_offset(operand: int, S: Spec) -> int:
    """Where the reset comes before the product, the last operand has a product of its own."""
    return 8 * (products_per_step(S) - 1) if operand == S.operands - 1 else 0


@triton.constexpr_function
def operands_of_product(first: int, S: Spec) -> int:
    return S.operands + 1 - products_per_step(S) if first == 0 else 1


@triton.constexpr_function
def scale_pitch(S: Spec) -> int:
    """A mailbox has its scales as (row, group), so that a program's travel together. Padding avoids bank conflicts."""
    return S.padded_hidden // SCALE_GROUP + 4


@triton.constexpr_function
def bytes_per_row(first: int, itemsize: int, S: Spec) -> int:
    """That arrive for the product that starts at operand `first`. Operands sent together share their scales."""
    operands = operands_of_product(first, S)
    scale_sets = 0 if S.operand_format != "fp16x1" else 1 if S.reset_after else operands
    return S.padded_hidden * (operands * itemsize) + scale_sets * 4 * S.padded_hidden // SCALE_GROUP


@triton.constexpr_function
def stage_bytes(S: Spec) -> int:
    return (S.mailbox_bytes - HEADER.value) // 2


@triton.jit
def shard(S: tl.constexpr) -> Tile:
    """Which `block_h` units this program owns, in a cluster or not."""
    return tl.program_id(0) % S.cluster if S.cluster else tl.program_id(1)


@triton.jit
def own_rows(batch: Batch, S: tl.constexpr) -> Tiles:
    """The cluster's first row, and its number of rows."""
    share = tl.cdiv(batch.rows, tl.num_programs(0) // S.cluster)
    first = tl.program_id(0) // S.cluster * share
    return first, tl.minimum(share, batch.rows - first)


@triton.jit
def batch_row(batch: Batch, tile: Tile, column: Tile, S: tl.constexpr) -> Tile:
    """The row in each column of a tile, in a cluster or not. A spare column gets one past the batch."""
    if S.cluster:
        first, count = own_rows(batch, S)
        return tl.where(column < count, first + column, batch.rows)
    else:
        return tile * S.block_b + column


@jit
def initialise(batch: Batch, S: tl.constexpr) -> Mailbox:
    """`cluster_wait` must come between this and the first `send`."""
    start = open_mailbox(S.mailbox_bytes, 2 * mbarriers_per_stage(S))
    cluster_arrive()
    return Mailbox(start + HEADER, start, gl.to_tensor(0), own_rows(batch, S)[1])


@jit
def at_step(first: Mailbox, step: Tile, S: tl.constexpr) -> Mailbox:
    odd = step & 1
    mbarriers = first.mbarriers + odd * (8 * mbarriers_per_stage(S))
    return Mailbox(first.data + odd * stage_bytes(S), mbarriers, (step >> 1) & 1, first.rows)


@jit
def send(box: Mailbox, FIRST: tl.constexpr, offsets: Tile, words: Tiles, DTYPE: tl.constexpr, S: tl.constexpr) -> None:
    """The operands from FIRST on. `offsets` counts elements of DTYPE from the start of an operand."""
    ITEMSIZE: tl.constexpr = DTYPE.primitive_bitwidth // 8
    OPERAND: tl.constexpr = S.padded_hidden * S.block_b * ITEMSIZE
    gl.static_assert(S.operands * OPERAND <= stage_bytes(S), "the mailbox is too small")
    mbarriers = ()  # type: Tiles
    for i in gl.static_range(len(words)):
        mbarriers = mbarriers + (box.mbarriers + mbarrier_offset(FIRST + i, S),)
    exists = offsets // S.block_k % S.block_b < box.rows
    store_to_cluster(box.data + FIRST * OPERAND + offsets * ITEMSIZE, exists, words, mbarriers, OPERAND, S.cluster)


@jit
def wait(box: Mailbox, FIRST: tl.constexpr, DTYPE: tl.constexpr, S: tl.constexpr) -> None:
    """For the operands of the product that starts at operand FIRST. It also waits for all earlier global loads."""
    ROW_BYTES: tl.constexpr = bytes_per_row(FIRST, DTYPE.primitive_bitwidth // 8, S)
    wait_for_bytes(box.mbarriers + mbarrier_offset(FIRST, S), box.parity, box.rows * ROW_BYTES)


@jit
def receive(
    box: Mailbox, FIRST: tl.constexpr, offsets: Tile, COUNT: tl.constexpr, DTYPE: tl.constexpr, S: tl.constexpr
) -> Tiles:
    """COUNT chunks, of which the first is at `offsets`. The time loop has waited for a step's first product.

    A spare column repeats the last row, and its products are dropped.
    """
    if FIRST > 0:
        wait(box, FIRST, DTYPE, S)
    STRIDE: tl.constexpr = S.k_warps * S.block_k * S.block_b
    ITEMSIZE: tl.constexpr = DTYPE.primitive_bitwidth // 8
    spare = gl.maximum(offsets // S.block_k % S.block_b - (box.rows - 1), 0)
    return load_mailbox(box.data + (offsets - spare * S.block_k) * ITEMSIZE, COUNT, STRIDE, DTYPE, S.block_k // 4)


@jit
def scale_address(box: Mailbox, OPERAND: tl.constexpr, group: Tile, row: Tile, S: tl.constexpr) -> Tile:
    START: tl.constexpr = 2 * S.operands * S.padded_hidden * S.block_b
    gl.static_assert(
        START + 4 * (OPERAND + 1) * S.block_b * scale_pitch(S) <= stage_bytes(S), "the mailbox is too small"
    )
    return box.data + START + ((OPERAND * S.block_b + row) * scale_pitch(S) + group) * 4


@jit
def send_words(
    box: Mailbox, addresses: Tile, words: Tile, mbarrier: Tile, peer: Tile, row: Tile, S: tl.constexpr
) -> None:
    """The threads that hold the same word of a row each store it in one peer."""
    gl.static_assert(peer.shape[1] >= S.cluster, "each peer needs a thread")
    store_to_peers(addresses, (peer < S.cluster) & (row < box.rows), words, mbarrier, gl.minimum(peer, S.cluster - 1))


@jit
def send_scales(box: Mailbox, OPERAND: tl.constexpr, words: Tile, place: Tiles, S: tl.constexpr) -> None:
    """`place` is (group, peer, row)."""
    group, peer, row = place
    mbarrier = box.mbarriers + mbarrier_offset(OPERAND, S)
    send_words(box, scale_address(box, OPERAND, group, row, S), words, mbarrier, peer, row, S)


@jit
def receive_scales(
    box: Mailbox, FIRST: tl.constexpr, SETS: tl.constexpr, group: Tile, row: Tile, S: tl.constexpr
) -> Tiles:
    """For each chunk that `receive` has returned. `group` is that of each element of the first chunk."""
    CHUNK: tl.constexpr = S.k_warps * S.block_k
    scales = ()  # type: Tiles
    for i in gl.static_range(SETS):
        at = scale_address(box, FIRST + i, group, gl.minimum(row, box.rows - 1), S)
        scales = scales + load_mailbox(at, S.padded_hidden // CHUNK, CHUNK // GROUP, gl.float32, S.block_k // 4, True)
    return scales


@jit
def exchange_shares(
    box: Mailbox, words: Tile, own: Tile, offsets: Tile, peer: Tile, row: Tile, S: tl.constexpr
) -> Tile:
    """Send a word of each row to the place `own` in every mailbox, and return the words that arrive at `offsets`.

    A spare column repeats the last row.
    """
    mbarrier = box.mbarriers + 8
    send_words(box, box.data + own * 4, words, mbarrier, peer, row, S)
    wait_for_bytes(mbarrier, box.parity, box.rows * (S.cluster * 4))
    spare = gl.maximum(row - (box.rows - 1), 0)
    return load_mailbox(box.data + (offsets - spare * S.cluster) * 4, 1, 0, gl.float32, 1)[0]


@jit
def close(last: Mailbox, DTYPE: tl.constexpr, S: tl.constexpr) -> None:
    """`last` is the stage that the last step has sent to, and that no product reads."""
    wait(last, 0, DTYPE, S)
    cluster_arrive()
    cluster_wait()
