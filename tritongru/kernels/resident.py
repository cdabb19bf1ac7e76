"""How the `resident` engine hands an operand to the next product: through shared memory.

A program owns 2, 4 or 8 rows of the batch and all their units, 16 units a warp. The weights and the state stay in its
registers, and it waits for no other program. The engine is chosen while one SM holds the weights: up to H=128, or up
to H=64 for training with TF32 off.

A product has 8 columns. With fewer rows, each row is copied into several columns. The copies land in different
threads, which then share that row's gate arithmetic. In the fp16x2 format an odd column holds the low term of the even
one before it, and both land in the same thread. In a format of one term it holds the next chunk of the inputs.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .dialect import Spec, Tile, Tiles, barrier, gl, jit
from .fragments import arrival_layout, chunks, in_unit_order, pairs_chunks, terms_in_columns
from .norm import largest_factors, times
from .operands import operand_dtype, to_operand
from .records import Batch, Weights
from .scaling import LOW_WEIGHT, fp16_terms, needs_small_states, scale_for, unscale, weight_inverses
from .sequence import Biases, TileCoords


class Scaling(NamedTuple):
    """What the fp16x2 format needs to scale the state, and to undo both scales after the product."""

    weight_inverses: Tiles  # (unit, 1) for each gate
    # Empty if the state's peaks count as `bound`. If each step finds them, it has the least that they count as: 0 or 1.
    least_peak: Tiles
    bound: Tile  # 1, or the peak of a larger state mask


class Stage(NamedTuple):
    """The shared memory that holds one step's operands."""

    operands: Tiles  # for each operand, a (chunk, input, column) buffer for each of its tiles
    peaks: Tiles  # fp16x2, for each operand: each warp's peak of each row
    inverses: Tiles  # fp16x2, for each operand: the inverse of each row's scale
    scaling: Any
    shares: Any  # (part, row): the shares of LayerNorm's sums


@triton.constexpr_function
def tile_layout(S: Spec) -> Any:
    """(unit, row), as the accumulator leaves them."""
    registers = {8: [[1, 0], [0, 1]], 4: [[1, 0]], 2: []}[S.block_b]
    quad = {8: [[0, 2], [0, 4]], 4: [[0, 1], [0, 2]], 2: [[1, 0], [0, 1]]}[S.block_b]
    warps = [[16 << i, 0] for i in range(S.warps.bit_length() - 1)]
    return gl.DistributedLinearLayout(registers, [*quad, [2, 0], [4, 0], [8, 0]], warps, [], [S.block_h, S.block_b])


@triton.constexpr_function
def operand_shape(S: Spec) -> list[int]:
    """(chunk or pair of chunks, input, column)"""
    return [S.block_h // S.block_k // (1 + pairs_chunks(S)), S.block_k, S.block_b * terms_in_columns(S)]


@triton.constexpr_function
def parts_layout(parts: int, S: Spec) -> Any:
    """(part of the units, row): a thread holds every part of the rows that it has in `tile_layout`."""
    registers = [[1 << i, 0] for i in range(parts.bit_length() - 1)] + [[0, 1]] * (S.block_b == 8)
    threads = [[0, S.block_b // 4], [0, S.block_b // 2], [0, 0], [0, 0], [0, 0]]
    warps = [[0, 0] for _ in range(S.warps.bit_length() - 1)]
    return gl.DistributedLinearLayout(registers, threads, warps, [], [parts, S.block_b])


@triton.constexpr_function
def sum_parts(S: Spec) -> int:
    """The shares of a row's sum that pass through shared memory. Halving them adds a shuffle to the step's chain."""
    return 8


@jit
def warp_peaks(x: Tile, S: tl.constexpr) -> Tile:
    """(warp, row): the largest magnitude among each warp's 16 units."""
    # With 2 rows, the row's bit of the thread index lies between the units' bits. Triton 3.7 reduces such an axis
    # wrongly, so it is cut into two.
    return gl.max(gl.max(gl.reshape(gl.abs(x), [S.warps, 8, 2, S.block_b]), 2), 1)


@jit
def tile_peak(x: Tile, S: tl.constexpr) -> Tile:
    return gl.max(gl.max(warp_peaks(x, S), 1), 0)


@jit
def anywhere(condition: Tile, S: tl.constexpr) -> Tile:
    return tile_peak(gl.where(condition, gl.full([S.block_h, S.block_b], 1, gl.float32, tile_layout(S)), 0.0), S) > 0


@jit
def plan_scaling(
    weight_peaks: Tiles,
    bias: Biases,
    initial: Tile,
    batch: Batch,
    coords: TileCoords,
    weights: Weights,
    S: tl.constexpr,
) -> Tiles:
    """A `Scaling` that always serves. If a faster one may, it follows, and then the condition on which it does.

    A step mixes the state with a tanh, so one below 2 stays below 2, unless a control changes it.
    """
    if S.operand_format == "fp16x2":
        one = gl.cast(1.0, gl.float32)
        bound = one if batch.mask is None else gl.maximum(tile_peak(coords.state_mask, S), one)
        peaks = (weight_peaks[0] * bound, weight_peaks[1] * bound, weight_peaks[2] * bound)
        if S.norms:
            peaks = times(peaks, largest_factors(bias.gain_hh, batch.norm_eps, S))
        small, inverses = anywhere(needs_small_states(peaks, bias, S), S), weight_inverses(weight_peaks)
        measured = Scaling(inverses, (1 - small.to(gl.float32),), one)
        # Without biases `small` holds for any weights but zeros, so the kernel needs no branch.
        BOUNDED: tl.constexpr = batch.decay is None and batch.scale is None and batch.restored is None
        if BOUNDED and (weights.b_ih is not None or weights.b_hh is not None):
            return measured, Scaling(inverses, (), bound), ~(small | anywhere(gl.abs(initial) >= 2, S))
        else:
            return (measured,)
    else:
        return ((),)


@jit
def allocate_stage(scaling: Tiles, S: tl.constexpr) -> Stage:
    LAYOUT: tl.constexpr = gl.SwizzledSharedLayout(S.block_k // 2, 2, 2, [1, 2, 0])
    PLAIN: tl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0, 1])
    TILES: tl.constexpr = 2 if S.operand_format == "fp16x2" and S.block_b == 8 else 1
    operands, peaks, inverses = (), (), ()  # type: Tiles, Tiles, Tiles
    for _ in gl.static_range(tl.constexpr(S.operands)):
        tiles = ()  # type: Tiles
        for _ in gl.static_range(TILES):
            tiles = tiles + (gl.allocate_shared_memory(operand_dtype(S), operand_shape(S), LAYOUT),)
        operands = operands + (tiles,)
        if S.operand_format == "fp16x2":
            peaks = peaks + (gl.allocate_shared_memory(gl.float32, [S.warps, S.block_b], PLAIN),)
            inverses = inverses + (gl.allocate_shared_memory(gl.float32, [1, S.block_b], PLAIN),)
    shares = gl.allocate_shared_memory(gl.float32, [sum_parts(S), S.block_b], PLAIN) if S.norms else ()
    return Stage(operands, peaks, inverses, scaling, shares)


@jit
def assumed_peak(stage: Stage, S: tl.constexpr) -> Tile:
    return gl.full([1, S.block_b], 1, gl.float32, tile_layout(S)) * stage.scaling.bound


@jit
def scaled_terms(stage: Stage, OPERAND: tl.constexpr, x: Tile, S: tl.constexpr) -> Tiles:
    """The tiles that carry x in the fp16x2 format."""
    scale, _ = scale_for(assumed_peak(stage, S))
    if len(stage.scaling.least_peak) > 0:
        stage.peaks[OPERAND].store(warp_peaks(x, S))
        barrier()
        peak = gl.maximum(gl.max(stage.peaks[OPERAND].load(parts_layout(S.warps, S)), 0), stage.scaling.least_peak[0])
        peak = gl.convert_layout(peak, gl.SliceLayout(0, tile_layout(S)), assert_trivial=True)
        scale, inverse = scale_for(peak[None, :])
        stage.inverses[OPERAND].store(inverse)
    high, low = fp16_terms(x * scale)
    if terms_in_columns(S) == 2:
        return (gl.join(high, low),)
    else:
        return high, low


@jit
def send(stage: Stage, FIRST: tl.constexpr, values: Tiles, S: tl.constexpr) -> None:
    for i in gl.static_range(len(values)):
        if S.operand_format == "fp16x2":
            tiles = scaled_terms(stage, FIRST + i, values[i], S)
        elif pairs_chunks(S):
            pairs = gl.reshape(to_operand(values[i], S), [S.block_h // S.block_k // 2, 2, S.block_k, S.block_b])
            tiles = (gl.permute(pairs, [0, 2, 3, 1]),)
        else:
            tiles = (to_operand(values[i], S),)
        for j in gl.static_range(len(tiles)):
            stage.operands[FIRST + i][j].store(gl.reshape(tiles[j], operand_shape(S)))
    # The compiler would put this before the next read, and make every warp wait for the step's global stores too.
    barrier()


@jit
def receive(stage: Stage, FIRST: tl.constexpr, COUNT: tl.constexpr, S: tl.constexpr) -> Tiles:
    """The tiles of each chunk of COUNT operands."""
    TOGETHER: tl.constexpr = 1 + pairs_chunks(S)
    received = ()  # type: Tiles
    for i in gl.static_range(FIRST, FIRST + COUNT):
        for chunk in gl.static_range(chunks(S)):
            if chunk % TOGETHER == 0:
                tiles = ()  # type: Tiles
                for j in gl.static_range(len(stage.operands[i])):
                    tile = stage.operands[i][j].slice(chunk // TOGETHER, 1)
                    tiles = tiles + (tile.load(gl.SliceLayout(3, arrival_layout(S))),)
            received = received + (tiles,)
    return received


@jit
def own_share(sums: Tile, S: tl.constexpr) -> Tile:
    """Each thread keeps its share of the copies, and nothing moves between threads."""
    x = gl.reshape(in_unit_order(sums, S), [S.block_h, 8])
    if S.block_b < 8:
        x, odd_columns = gl.split(gl.reshape(x, [S.block_h, 4, 2]))
        if terms_in_columns(S) == 2:
            x += odd_columns if pairs_chunks(S) else odd_columns * LOW_WEIGHT
    if S.block_b == 2:
        # Two threads hold the same pair of units. One keeps the even unit and the other the odd.
        pairs = gl.permute(gl.reshape(x, [S.block_h // 2, 2, 2, 2]), [0, 3, 2, 1])  # (pair, copy, row, unit)
        even, odd = gl.split(pairs)
        even = gl.convert_layout(gl.reshape(even, [S.block_h, 2]), tile_layout(S), assert_trivial=True)
        odd = gl.convert_layout(gl.reshape(odd, [S.block_h, 2]), tile_layout(S), assert_trivial=True)
        x = gl.where(gl.arange(0, S.block_h, gl.SliceLayout(1, tile_layout(S)))[:, None] % 2 == 0, even, odd)
    return gl.convert_layout(x, tile_layout(S), assert_trivial=True)


@jit
def collect(stage: Stage, FIRST: tl.constexpr, OPERAND: tl.constexpr, sums: Tiles, S: tl.constexpr) -> Tiles:
    """The (unit, row) products of the gates from FIRST on."""
    if S.operand_format == "fp16x2":
        MEASURED: tl.constexpr = len(stage.scaling.least_peak) > 0
        state_inverse = (
            stage.inverses[OPERAND].load(tile_layout(S)) if MEASURED else scale_for(assumed_peak(stage, S))[1]
        )
    products = ()  # type: Tiles
    for i in gl.static_range(len(sums)):
        product = own_share(sums[i], S)
        if S.operand_format == "fp16x2":
            product = unscale(product, stage.scaling.weight_inverses[FIRST + i], state_inverse)
        products = products + (product,)
    return products


@jit
def row_sums(stage: Stage, shares: Tile, S: tl.constexpr) -> Tile:
    PARTS: tl.constexpr = sum_parts(S)
    # The axis is cut into two for the same reason as in `warp_peaks`.
    stage.shares.store(gl.sum(gl.sum(gl.reshape(shares, [PARTS, S.block_h // PARTS // 2, 2, S.block_b]), 2), 1))
    barrier()
    total = gl.sum(stage.shares.load(parts_layout(PARTS, S)), 0)
    return gl.convert_layout(total, gl.SliceLayout(0, tile_layout(S)), assert_trivial=True)[None, :]
