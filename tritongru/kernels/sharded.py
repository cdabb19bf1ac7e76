"""How the `sharded` engine hands an operand to the next product: through L2, where a value is its own ready flag.

A program owns `block_h` units for one or more tiles of rows. The weights of those units stay in its registers and
shared memory. At each step it waits for the programs that own the other units of the same rows, so the launch is
cooperative. The engine is chosen when the weights outgrow one SM and the programs all fit on the GPU at once.
With `Spec.cluster`, the same words travel as `cluster` describes, and none of what follows applies.

The exchange buffer is (step, direction, row tile, operand, input // block_k, row, input % block_k). In the fp16x1
format a sender scales each row in groups of 16 units, and a stage ends with the inverses of those scales, in fp32, as
(operand, group, row). With LayerNorm it then holds each program's shares of the rows' sums, in fp32, as
(row, program). The buffer's contract:
- Every access is a relaxed one of whole 32-bit words, at GPU scope. The PTX memory model makes those atomic only
  against accesses of the same size, so two 16-bit values travel as one word.
- Before each launch every bit of it is set, and `send` never writes a word with that pattern.
- Within a launch each word gets one value, so a reader that sees any other pattern has the right value.
  Nothing depends on the order of accesses to different addresses, and no fence is needed.
- A poll loads vectors, and relies only on each of their words being whole: old or new.
- Programs send all elements, padded units and rows too, and send a step's before they wait for them.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from . import cluster
from .cluster import GROUP, SCALE_GROUP
from .dialect import Spec, Tile, Tiles, barrier, gl, jit, poll, prefetch, store_relaxed
from .fragments import arrival_layout, chunks, in_unit_order, indices
from .operands import operand_dtype, to_operand
from .scaling import fp16_terms, invert, peak_of, scale_for, unscale, weight_inverses


class Partials(NamedTuple):
    """The shared memory in which the warps add up their partial products."""

    sums: Tiles  # (k_warp, unit, row) for each gate
    state_inverse: Any  # if scaled: (k_warp, 1, row), the inverse of the scale that a warp gave its part of a row
    weight_inverses: Any  # if scaled, in registers: (unit, 1) for each gate


class Stage(NamedTuple):
    """One step's operands for one tile of rows."""

    exchange: Any  # where they start in the exchange buffer, or a `cluster.Mailbox`
    partials: Partials


@triton.constexpr_function
def units_per_word(S: Spec) -> int:
    return 2 if S.operand_format in ("fp16", "bf16", "fp16x1") else 1


@triton.constexpr_function
def exchange_dtype(S: Spec) -> Any:
    return operand_dtype(S) if units_per_word(S) == 2 else tl.float32


@triton.constexpr_function
def operand_size(S: Spec) -> int:
    return S.padded_hidden * S.block_b


@triton.constexpr_function
def is_scaled(S: Spec) -> bool:
    return S.operand_format in ("fp16x1", "fp16x2")


@triton.constexpr_function
def shares_offset(S: Spec) -> int:
    """The elements of a stage's operands and scales. Operands that are always sent together share their scales."""
    scale_sets = 0 if S.operand_format != "fp16x1" else 1 if S.reset_after else S.operands
    per_row = cluster.scale_pitch(S) if S.cluster else S.padded_hidden // SCALE_GROUP
    return S.operands * operand_size(S) + scale_sets * 2 * S.block_b * per_row


@triton.constexpr_function
def shards(S: Spec) -> int:
    return S.padded_hidden // S.block_h


@triton.constexpr_function
def stage_size(S: Spec) -> int:
    """In elements of the exchange buffer."""
    shares = S.block_b * shards(S) * units_per_word(S)
    return shares_offset(S) + (shares if S.norms and S.engine == "sharded" else 0)


@triton.constexpr_function
def units_held(S: Spec) -> int:
    """The neighbouring units that a thread has of a row: at most the 16 bytes of one load."""
    return min(4, max(1, S.block_h * S.block_b // (32 * S.warps)))


@triton.constexpr_function
def gather_layout(S: Spec) -> Any:
    """(k_warp, unit, row), with all partial sums of an element in one thread."""
    across = S.block_h // units_held(S)
    return gl.BlockedLayout([S.k_warps, units_held(S), 1], [1, across, 32 // across], [1, 1, S.warps], [1, 2, 0])


@triton.constexpr_function
def tile_layout(S: Spec) -> Any:
    return gl.SliceLayout(0, gather_layout(S))


@triton.constexpr_function
def word_layout(S: Spec) -> Any:
    """`tile_layout` as (word, unit in the word, row). A word's two units are in one thread or in two neighbours."""
    across, held = S.block_h // units_held(S), units_held(S)
    in_thread = min(held, units_per_word(S))
    in_warp = units_per_word(S) // in_thread
    threads = [across // in_warp, in_warp, 32 // across]
    return gl.BlockedLayout([held // in_thread, in_thread, 1], threads, [1, 1, S.warps], [1, 0, 2])


@triton.constexpr_function
def partials_layout(S: Spec) -> Any:
    """(k_warp, unit, row) without bank conflicts, for stores of 8 units of rows 0, 2, 4 and 6 and for loads of rows."""
    if S.block_h > 16:
        return gl.SwizzledSharedLayout(8, 2, 4, [1, 2, 0])
    tile = [[0, 1, 0], [0, 2, 0], [0, 4, 0], [0, 8, 0], [0, 0, 1], [0, 8, 2], [0, 0, 5]]
    tile += [[0, 0, 1 << i] for i in range(3, S.block_b.bit_length() - 1)]
    return gl.SharedLinearLayout(tile + [[1 << i, 0, 0] for i in range(S.k_warps.bit_length() - 1)])


@jit
def allocate_partials(weight_peaks: Tiles, S: tl.constexpr) -> Partials:
    buffers = ()  # type: Tiles
    for _ in gl.static_range(1 if S.backward else 3):
        buffers = buffers + (
            gl.allocate_shared_memory(gl.float32, [S.k_warps, S.block_h, S.block_b], partials_layout(S)),
        )
    if is_scaled(S):
        inverse = gl.allocate_shared_memory(
            gl.float32, [S.k_warps, 1, S.block_b], gl.SwizzledSharedLayout(1, 1, 1, [0, 2, 1])
        )
        return Partials(buffers, inverse, weight_inverses(weight_peaks))
    else:
        return Partials(buffers, (), ())


@jit
def stage_start(exchange: Tile, step: Tile, tile: Tile, tiles: Tile, S: tl.constexpr) -> Tile:
    index = (gl.cast(step, gl.int64) * gl.num_programs(2) + gl.program_id(2)) * tiles + tile
    return exchange + index * stage_size(S)


@jit
def scale_pointers(start: Tile, OPERAND: tl.constexpr, group: Tile, row: Tile, S: tl.constexpr) -> Tile:
    first = (start + S.operands * operand_size(S)).to(gl.pointer_type(gl.float32))
    return first + OPERAND * (operand_size(S) // GROUP) + (group * S.block_b + row)


@jit
def own_words(start: Tile, S: tl.constexpr) -> Tile:
    """Pointers (word, 1, row) to the words that this program writes in a stage's first operand."""
    word, _, row = indices(S.block_h // units_per_word(S), units_per_word(S), S.block_b, word_layout(S))
    unit = cluster.shard(S) * S.block_h + word * units_per_word(S)
    return start + ((unit // S.block_k * S.block_b + row) * S.block_k + unit % S.block_k)


@triton.constexpr_function
def group_layout(S: Spec, by_thread: bool = False) -> Any:
    """`tile_layout` as (group, unit in the group, row), or with one element for each thread of a group."""
    held = units_held(S)
    threads = [S.block_h // SCALE_GROUP, SCALE_GROUP // held, 32 * held // S.block_h]
    return gl.BlockedLayout([1, 1 if by_thread else held, 1], threads, [1, 1, S.warps], [1, 0, 2])


@jit
def own_scales(start: Tile, OPERAND: tl.constexpr, S: tl.constexpr) -> Tile:
    """Pointers (group, 1, row) to the inverse scales that this program writes."""
    group, _, row = indices(S.block_h // GROUP, GROUP, S.block_b, group_layout(S))
    return scale_pointers(start, OPERAND, gl.program_id(1) * (S.block_h // GROUP) + group, row, S)


@triton.constexpr_function
def shares_layout(held: int, S: Spec) -> Any:
    """(1, unit or program, row), with the rows in the threads that have them in `tile_layout`."""
    across = S.block_h // units_held(S)
    return gl.BlockedLayout([1, held, 1], [1, across, 32 // across], [1, 1, S.warps], [1, 2, 0])


@jit
def share_offsets(program: Tile, S: tl.constexpr) -> Tile:
    """The words (1, program, row) of a stage that hold these programs' shares."""
    _, _, row = indices(1, 1, S.block_b, shares_layout(1, S))
    return shares_offset(S) // units_per_word(S) + row * shards(S) + program


@jit
def prefetch_stage(start: Tile, wanted: Tile, S: tl.constexpr) -> None:
    """The layer's other traffic may have pushed a later stage out of L2 since it was filled."""
    pointers = own_words(start, S)
    for operand in gl.static_range(tl.constexpr(S.operands)):
        prefetch(pointers + operand * operand_size(S), wanted)
    if S.operand_format == "fp16x1":
        for operand in gl.static_range(1 if S.reset_after else tl.constexpr(S.operands)):
            prefetch(own_scales(start, operand, S), wanted)
    if S.norms:
        prefetch(start.to(gl.pointer_type(gl.float32)) + share_offsets(cluster.shard(S), S), wanted)


@jit
def pack_words(x: Tile, LAYOUT: tl.constexpr) -> Tile:
    """The 32-bit words that a 3D tile fills along its middle axis, which becomes 1 long."""
    if x.shape[1] == 1:
        return x.to(gl.uint32, bitcast=True)
    else:
        _, half, _ = indices(x.shape[0], 2, x.shape[2], LAYOUT)
        bits = x.to(gl.uint16, bitcast=True).to(gl.uint32)
        return gl.sum(bits << (16 * half).to(gl.uint32), 1)[:, None, :]


@jit
def scale_groups(stage: Stage, FIRST: tl.constexpr, values: Tiles, S: tl.constexpr) -> Tiles:
    """Give these operands one scale for each group and row, and send its inverse."""
    grouped, scaled = (), ()  # type: Tiles, Tiles
    for i in gl.static_range(len(values)):
        # Backward sums over the rows of W_hh, so each gradient undoes the scale of the row that it will meet.
        value = values[i] * stage.partials.weight_inverses[FIRST + i] if S.backward else values[i]
        value = gl.reshape(value, [S.block_h // GROUP, GROUP, S.block_b])
        grouped = grouped + (gl.convert_layout(value, group_layout(S), assert_trivial=True),)
    scale, inverse = scale_for(peak_of(grouped)[:, None, :])
    words = inverse.to(gl.uint32, bitcast=True)
    if S.cluster:
        GROUPS: tl.constexpr = S.block_h // GROUP
        group, peer, row = indices(GROUPS, GROUP // units_held(S), S.block_b, group_layout(S, True))
        words = gl.convert_layout(words, group_layout(S, True), assert_trivial=True)
        cluster.send_scales(stage.exchange, FIRST, words, (cluster.shard(S) * GROUPS + group, peer, row), S)
    else:
        store_relaxed(own_scales(stage.exchange, FIRST, S), words)
    for i in gl.static_range(len(values)):
        scaled = scaled + (grouped[i] * scale,)
    return scaled


@jit
def publish(pointers: Tile, words: Tile, LAYOUT: tl.constexpr) -> None:
    # A word with all bits set holds NaNs, and so does the pattern just below it.
    ceiling = gl.full(words.shape, 2**32 - 2, gl.uint32, LAYOUT)
    store_relaxed(pointers, gl.minimum(words, ceiling))


@jit
def send(stage: Stage, FIRST: tl.constexpr, values: Tiles, S: tl.constexpr) -> None:
    if S.operand_format == "fp16x1":
        TOGETHER: tl.constexpr = len(values) if S.reset_after else 1
        scaled = ()  # type: Tiles
        for i in gl.static_range(0, len(values), TOGETHER):
            scaled = scaled + scale_groups(stage, FIRST + i, values if S.reset_after else (values[i],), S)
        values = scaled
    pointers, packed = own_words(0 if S.cluster else stage.exchange, S), ()  # type: Tile, Tiles
    for i in gl.static_range(len(values)):
        # An fp16x2 operand travels in fp32: only its readers know enough of a row to scale it.
        operand = values[i] if S.operand_format == "fp16x2" else to_operand(values[i], S)
        operand = gl.reshape(operand, [S.block_h // units_per_word(S), units_per_word(S), S.block_b])
        words = pack_words(gl.convert_layout(operand, word_layout(S), assert_trivial=True), word_layout(S))
        if S.cluster:
            packed = packed + (words,)
        else:
            publish(pointers + (FIRST + i) * operand_size(S), words, word_layout(S))
    if S.cluster:
        cluster.send(stage.exchange, FIRST, pointers, packed, exchange_dtype(S), S)
    # Frees the partial sums' buffers while the values travel. The compiler would put this after the next product.
    barrier()


@jit
def receive(stage: Stage, FIRST: tl.constexpr, COUNT: tl.constexpr, S: tl.constexpr) -> Tiles:
    """The tiles of each chunk of COUNT operands. If they are scaled, a warp's part of a row gets one scale."""
    TILES: tl.constexpr = COUNT * chunks(S)
    STRIDE: tl.constexpr = S.k_warps * S.block_b * S.block_k
    k_warp, k, row = indices(S.k_warps, S.block_k, S.block_b, gl.SliceLayout(3, arrival_layout(S)))
    offsets = FIRST * operand_size(S) + ((k_warp * S.block_b + row) * S.block_k + k)
    received = ()  # type: Tiles
    if S.operand_format == "fp16x1":
        SCALES: tl.constexpr = chunks(S) if S.reset_after else TILES
        group = (k_warp * S.block_k + k) // GROUP
        if S.cluster:
            tiles = cluster.receive(stage.exchange, FIRST, offsets, TILES, gl.float16, S)
            inverses = cluster.receive_scales(stage.exchange, FIRST, SCALES // chunks(S), group, row, S)
        else:
            scales_at = scale_pointers(stage.exchange, FIRST, group, row, S)
            tiles = poll(stage.exchange + offsets, TILES, STRIDE, S.block_k // 4, scales_at, SCALES, STRIDE // GROUP)
            inverses = tiles[TILES:]
        inverse = peak_of(inverses)[:, None, :]
        stage.partials.state_inverse.store(inverse)
        for i in gl.static_range(TILES):
            received = received + ((tiles[i] * (inverses[i % SCALES] * invert(inverse)).to(gl.float16),),)
    else:
        if S.cluster:
            tiles = cluster.receive(stage.exchange, FIRST, offsets, TILES, exchange_dtype(S), S)
        else:
            tiles = poll(stage.exchange + offsets, TILES, STRIDE, S.block_k // 4)
        if S.operand_format == "fp16x2":
            scale, inverse = scale_for(peak_of(tiles)[:, None, :])
            stage.partials.state_inverse.store(inverse)
        for i in gl.static_range(TILES):
            received = received + (fp16_terms(tiles[i] * scale) if S.operand_format == "fp16x2" else (tiles[i],),)
    return received


@jit
def collect(stage: Stage, FIRST: tl.constexpr, sums: Tiles, S: tl.constexpr) -> Tiles:
    """The (unit, row) products of the gates from FIRST on."""
    partials = stage.partials
    for i in gl.static_range(len(sums)):
        partials.sums[i].store(in_unit_order(sums[i], S))
    if is_scaled(S):
        inverses = partials.state_inverse.load(gather_layout(S))
        inverse = gl.max(inverses, 0)
        to_one_scale = inverses * invert(inverse)[None, :, :]
    products = ()  # type: Tiles
    for i in gl.static_range(len(sums)):
        partial_sums = partials.sums[i].load(gather_layout(S))
        if is_scaled(S):
            product = gl.sum(partial_sums * to_one_scale, 0)
            product = (
                product * inverse if S.backward else unscale(product, partials.weight_inverses[FIRST + i], inverse)
            )
        else:
            product = gl.sum(partial_sums, 0)
        products = products + (product,)
    return products


@triton.constexpr_function
def shard_slots(S: Spec) -> int:
    return 1 << (shards(S) - 1).bit_length()


@jit
def row_sums(stage: Stage, shares: Tile, S: tl.constexpr) -> Tile:
    """A second exchange in the step. Every program adds all the shares in the same order, and so gets the same sums."""
    LAYOUT: tl.constexpr = shares_layout(1, S)
    tile = gl.reshape(shares, [1, S.block_h, S.block_b])
    total = gl.sum(gl.convert_layout(tile, shares_layout(units_held(S), S), assert_trivial=True), 1)[:, None, :]
    words = gl.convert_layout(total, LAYOUT, assert_trivial=True).to(gl.uint32, bitcast=True)
    _, program, row = indices(1, shard_slots(S), S.block_b, LAYOUT)
    own, offsets = share_offsets(cluster.shard(S), S), share_offsets(gl.minimum(program, shards(S) - 1), S)
    if S.cluster:
        _, peer, _ = indices(1, S.block_h // units_held(S), S.block_b, LAYOUT)
        received = cluster.exchange_shares(stage.exchange, words, own, offsets, peer, row, S)
    else:
        start = stage.exchange.to(gl.pointer_type(gl.float32))
        publish(start + own, words, LAYOUT)
        received = poll(start + offsets, 1, 0, 1)[0]
    total = gl.sum(gl.where(program < shards(S), received, 0.0), 1)
    return gl.convert_layout(total, tile_layout(S), assert_trivial=True)
