"""The products outside the time loop, in plain Triton.

A program owns one tile of a result and keeps only that tile's sum on chip. It waits for no other program.

These kernels are chosen where `torch.mm` does not serve. It takes its fp32 precision from a global switch that differs
from `nn.GRU`'s by default. And it needs five launches a direction for the weight and bias gradients, which small layers
cannot hide.

In the fp16x1 format the operands are `scaled_copies`, and the kernels undo their scales on the sums.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .dialect import Spec, Tile, Tiles
from .operands import dot, is_operand, load_matrix, to_operand, zeros
from .records import Batch, Pointer, Positions, Scalar
from .scaling import unscale
from .sequence import direction_and_group, of_direction, row_lengths


class Inverses(NamedTuple):
    """What `project` gets beside scaled copies: the inverses of the scales of its result's rows and columns."""

    rows: Any  # (N,) for each direction that is summed
    columns: Pointer  # (D, columns)
    positions: Scalar  # of a direction of the target, of which a launch may write a part


class Scaled(NamedTuple):
    """What `weight_gradients` gets beside scaled copies."""

    x_inverses: Pointer  # (D, I)
    state_inverses: Pointer  # (D, H)
    sums: Pointer  # (D, SUMMING_PROGRAMS, 4H): partial sums of the gate gradients, from before they were rounded


# Two for each SM of an H100 keep its memory busy.
SUMMING_PROGRAMS = tl.constexpr(264)


@triton.constexpr_function
def slot_count(S: Spec) -> int:
    """The pitch of the gate gradients, in slots. Their scaled copy lies in the first half of each fp32 row."""
    return S.slots.gradient_count * (2 if S.operand_format == "fp16x1" else 1)


@triton.constexpr_function
def rows_per_thread(columns: int, S: Spec) -> int:
    """The rows of a (block_k, columns) tile that `shuffled` gathers in each thread, or 0 where it does not pay."""
    if S.operand_format != "tf32" or S.arch != 90 or columns < 64:
        return 0
    return min(4, S.block_k * columns // (4 * 32 * S.warps))


@triton.jit
def shuffled_rows(COLUMNS: tl.constexpr, S: tl.constexpr) -> Tile:
    """The order in which to load the rows of a tile for `shuffled`."""
    ROWS: tl.constexpr = rows_per_thread(COLUMNS, S)
    row = tl.arange(0, S.block_k)[:, None]
    if ROWS > 0:
        row = row % (S.block_k // ROWS) * ROWS + row // (S.block_k // ROWS)
    return row


@triton.jit
def shuffled(tile: Tile, S: tl.constexpr) -> Tile:
    """A row-major tile as a right operand, its rows back in order and its columns in one that `unshuffled` undoes.

    `wgmma` reads TF32 only column-major, so the threads transpose the tile as they write it to shared memory. Each has
    loaded four neighbouring columns of several rows. In the plain order their stores meet 16-way bank conflicts. In
    this order each thread writes one vector of a column, and neighbouring threads write neighbouring columns.
    """
    COLUMNS: tl.constexpr = tile.shape[1]
    ROWS: tl.constexpr = rows_per_thread(COLUMNS, S)
    if ROWS > 0:
        parts = tl.reshape(tile, [ROWS, S.block_k // ROWS, COLUMNS // 4, 4])
        tile = tl.reshape(tl.permute(parts, [1, 0, 3, 2]), [S.block_k, COLUMNS])
    # Rounding comes last. Otherwise Triton tries to permute the shared memory itself, and fails to compile.
    return to_operand(tile, S)


@triton.jit
def unshuffled(product: Tile, S: tl.constexpr) -> Tile:
    ROWS: tl.constexpr = product.shape[0]
    COLUMNS: tl.constexpr = product.shape[1]
    if rows_per_thread(COLUMNS, S) > 0:
        product = tl.reshape(tl.permute(tl.reshape(product, [ROWS, 4, COLUMNS // 4]), [0, 2, 1]), [ROWS, COLUMNS])
    return product


@triton.jit
def round_weights(w_ih: Tiles, rounded: Tile, S: tl.constexpr) -> None:
    """Writes W, or W^T in backward, as operands that `project` hands from memory straight to the tensor cores.

    The grid is (row tiles * column tiles of W, 1, D * G).
    """
    GATES: tl.constexpr = 3 * S.hidden
    TILES: tl.constexpr = column_tiles(S.inputs, S)
    gate = (tl.program_id(0) // TILES).to(tl.int64) * S.block_b + tl.arange(0, S.block_b)[:, None]
    column = (tl.program_id(0) % TILES).to(tl.int64) * S.block_h + tl.arange(0, S.block_h)[None, :]
    tile = load_matrix(of_direction(w_ih, tl.program_id(2), S.inputs, S), gate, column, GATES, S.inputs, S)
    rounded += tl.program_id(2).to(tl.int64) * (GATES * S.inputs)
    rounded += column * GATES + gate if S.backward else gate * S.inputs + column
    tl.store(rounded, tile, (gate < GATES) & (column < S.inputs))


@triton.jit
def project(
    source: Tile, w_ih: Tiles, rounded: Tile, inverses: Inverses, target: Tile, order: Positions, S: tl.constexpr
) -> None:
    """Forward: gates (D, N, 3H) = x (N, I) W^T. Backward: d_x = the sum over directions of d_gates W.

    `rounded` is the result of `round_weights`, or None to round the weights here.
    The grid is (position tiles * column tiles, 1, D * G or G). Neighbouring programs share their positions, in L2.
    """
    positions = order.size
    GATES: tl.constexpr = 3 * S.hidden
    INNER: tl.constexpr = GATES if S.backward else S.inputs
    PITCH: tl.constexpr = slot_count(S) * S.hidden if S.backward else S.groups * S.inputs
    COLUMNS: tl.constexpr = S.inputs if S.backward else GATES
    TILES: tl.constexpr = column_tiles(COLUMNS, S)
    position = (tl.program_id(0) // TILES).to(tl.int64) * S.block_b + tl.arange(0, S.block_b)[:, None]
    column = tl.program_id(0) % TILES * S.block_h + tl.arange(0, S.block_h)[None, :]
    total, unscaled = zeros(S.block_b, S.block_h, S), zeros(S.block_b, S.block_h, S)
    SUMMED: tl.constexpr = S.directions if S.backward else 1
    if S.groups > 1:  # x has its groups side by side, and the gates have theirs one after the other
        source += direction_and_group(tl.program_id(2), S)[1] * (positions * PITCH if S.backward else S.inputs)
    for i in tl.static_range(SUMMED):
        direction = tl.program_id(2) + i * S.groups
        w, rows = of_direction(w_ih, direction, S.inputs, S), source + (position + i * S.groups * positions) * PITCH
        for start in range(0, INNER, S.block_k):
            k = start + tl.arange(0, S.block_k)
            a = tl.load(rows + k[None, :], (position < positions) & (k[None, :] < INNER), 0.0)
            if rounded is not None:
                columns = rounded + (direction.to(tl.int64) * COLUMNS + column) * INNER
                b = tl.load(columns + k[:, None], (column < COLUMNS) & (k[:, None] < INNER), 0.0)
            elif S.backward:
                gate = (start + shuffled_rows(S.block_h, S)).to(tl.int64)
                b = shuffled(tl.load(w + gate * S.inputs + column, (gate < GATES) & (column < COLUMNS), 0.0), S)
            else:
                b = load_matrix(w, column, k[:, None], GATES, S.inputs, S)
            total = dot(to_operand(a, S), b, total, S, is_operand(a.dtype, S))
        if inverses is not None:
            of_row = tl.load(inverses.rows[i] + position, position < positions, 0.0)
            product = unscale(
                total, tl.load(inverses.columns + direction * COLUMNS + column, column < COLUMNS, 0.0), of_row
            )
            total, unscaled = zeros(S.block_b, S.block_h, S), product if i == 0 else unscaled + product
    if inverses is not None:
        total = unscaled
    elif S.backward and rounded is None:
        total = unshuffled(total, S)
    if S.backward and S.groups > 1:
        target += (position * S.groups + tl.program_id(2)) * COLUMNS + column
    else:
        pitch = positions if inverses is None else inverses.positions
        target += (tl.program_id(2).to(tl.int64) * pitch + position) * COLUMNS + column
    tl.store(target, total.to(target.dtype.element_ty), (position < positions) & (column < COLUMNS))


@triton.constexpr_function
def column_tiles(columns: int, S: Spec) -> int:
    return -(-columns // S.block_h)


@triton.jit
def is_live(batch: Batch, position: Tile, batch_major: Tile) -> Tile:
    inner = tl.where(batch_major, batch.steps, batch.rows)
    major = position // inner
    minor = position - major * inner
    return tl.where(batch_major, minor, major) < row_lengths(batch, tl.where(batch_major, major, minor))


@triton.jit
def store_sum(targets: Tiles, offsets: Tile, value: Tile, mask: Tile) -> None:
    """A split's partial sum stays wide. A sum over all positions takes its final dtype."""
    if tl.num_programs(1) > 1:
        tl.store(targets[0] + offsets, value, mask)
    else:
        tl.store(targets[1] + offsets, value.to(targets[1].dtype.element_ty), mask)


@triton.jit
def summed_earlier(sums: Tile, unit: Tile, S: tl.constexpr) -> Tile:
    """This split's share of `Scaled.sums`, for some units of one slot."""
    ROWS: tl.constexpr = 64
    total = zeros(ROWS, S.block_b, S)
    for first in range(tl.program_id(1) * ROWS, SUMMING_PROGRAMS, tl.num_programs(1) * ROWS):
        row = first + tl.arange(0, ROWS)[:, None]
        total += tl.load(sums + row * (4 * S.hidden) + unit[None, :], (row < SUMMING_PROGRAMS) & (unit < S.hidden), 0.0)
    return tl.sum(total, 0)


@triton.jit
def reduce_positions(
    gradients: Tile,
    slot: Tile,
    source: Tile,
    starts: Tiles,
    tile: Tile,
    work: Tiles,
    scaled: Scaled,
    RECURRENT: tl.constexpr,
    S: tl.constexpr,
) -> None:
    """One tile of one slot's d_gate^T source, over this program's share of the positions, and its bias gradient."""
    COLUMNS: tl.constexpr = S.hidden if RECURRENT else S.inputs
    SCALED: tl.constexpr = S.operand_format == "fp16x1"
    PITCH: tl.constexpr = COLUMNS * (1 if SCALED else S.slots.saved_count if RECURRENT else S.groups)
    batch, targets, first_unit, order = work
    d_gate, positions = gradients + slot * S.hidden, order.size
    unit, column = first_unit + tl.arange(0, S.block_b), tile * S.block_h + tl.arange(0, S.block_h)
    # A 16-bit tile goes from memory to `dot` unchanged. If anything but a `dot` uses it too, Triton 3.6 to 3.9 load a
    # later tile over it while `wgmma` still reads it (triton-lang/triton#6691). So its sum is a product with ones.
    # A wider tile is the right operand, which passes through the registers that also sum it.
    SUM_BY_DOT: tl.constexpr = d_gate.dtype.element_ty.primitive_bitwidth == 16
    ROWS: tl.constexpr = max(1, rows_per_thread(S.block_b, S))
    total = zeros(S.block_b, S.block_h, S) if SUM_BY_DOT else zeros(S.block_h, S.block_b, S)
    bias = zeros(S.block_b, 16, S) if SUM_BY_DOT else zeros(S.block_k // ROWS, S.block_b, S)
    for block in range(tl.program_id(1), tl.cdiv(positions, S.block_k), tl.num_programs(1)):
        first = tl.cast(block, tl.int64) * S.block_k
        remaining = tl.minimum(positions - first, S.block_k).to(tl.int32)
        d_row = shuffled_rows(S.block_b, S)
        d_at = d_gate + (first + d_row) * (slot_count(S) * S.hidden) + unit[None, :]
        d = tl.load(d_at, (d_row < remaining) & (unit < S.hidden), 0.0)
        # The source is loaded the way round that `dot` takes it. After `tl.trans`, its loads would not be vectors.
        row = tl.expand_dims(tl.arange(0, S.block_k), 1 if SUM_BY_DOT else 0)
        across = tl.expand_dims(column, 0 if SUM_BY_DOT else 1)
        values = tl.load(source + (first + row) * PITCH + across, (row < remaining) & (across < COLUMNS), 0.0)
        if S.padded and not RECURRENT and not SCALED:  # the input's padding may hold NaN
            values = tl.where(is_live(batch, first + row, order.batch_major != 0), values, 0.0)
        if SUM_BY_DOT:
            total = dot(tl.trans(d), to_operand(values, S), total, S, AS_LOADED=True)
            if not SCALED:
                bias = dot(tl.trans(d), tl.full([S.block_k, 16], 1, d.dtype), bias, S, AS_LOADED=True)
        else:
            total = dot(to_operand(values, S), shuffled(d, S), total, S)
            bias += tl.sum(tl.reshape(d, [ROWS, S.block_k // ROWS, S.block_b]), 0)
    if not SUM_BY_DOT:
        total = tl.trans(unshuffled(total, S))
    if SCALED:
        inverses = scaled.state_inverses if RECURRENT else scaled.x_inverses
        total *= tl.load(inverses + tl.program_id(2) * COLUMNS + column, column < COLUMNS, 0.0)[None, :]
    matrix = starts[0] + unit[:, None].to(tl.int64) * COLUMNS + column[None, :]
    store_sum(targets, matrix, total, (unit[:, None] < S.hidden) & (column[None, :] < COLUMNS))
    if not SCALED:
        bias_sum = tl.sum(bias, 1) / 16 if SUM_BY_DOT else tl.sum(bias, 0)
        store_sum(targets, starts[1] + unit, bias_sum, (unit < S.hidden) & (tile == 0))
    elif tile == 0:
        sums = scaled.sums + (tl.program_id(2) * (4 * SUMMING_PROGRAMS) + slot) * S.hidden
        store_sum(targets, starts[1] + unit, summed_earlier(sums, unit, S), unit < S.hidden)


@triton.jit
def weight_gradients(
    d_gates: Tile, x: Tile, saved: Tile, targets: Tiles, batch: Batch, order: Positions, scaled: Scaled, S: tl.constexpr
) -> None:
    """Sums (splits, D, [w_ih | w_hh | b_ih | b_hh]) over interleaved shares of the positions.

    With `scaled`, x and `saved` are copies for each direction, and the latter holds only the state.
    The grid is (gates * unit tiles * column tiles of both matrices, splits, D * G).
    """
    H: tl.constexpr = S.hidden
    INPUT_TILES: tl.constexpr = column_tiles(S.inputs, S)
    TILES: tl.constexpr = INPUT_TILES + column_tiles(H, S)
    tile, gate, first_unit = tl.program_id(0) % TILES, tl.program_id(0) // TILES % 3, tl.program_id(0) // (3 * TILES)
    work = (batch, targets, first_unit * S.block_b, order)
    first = tl.program_id(2).to(tl.int64) * order.size
    gradients = d_gates + first * slot_count(S) * H
    if scaled is None:
        state = saved + (first * S.slots.saved_count + S.slots.operand) * H
    else:
        x, state = x + first * S.inputs, saved + first * H
    GATES: tl.constexpr = S.groups * 3 * H
    direction, block = tl.program_id(2), gate  # `block` counts the H-row blocks of a direction's weights
    if S.groups > 1:
        direction, group = direction_and_group(direction, S)
        x, block = x + group * S.inputs, 3 * group + gate
    start = (tl.program_id(1).to(tl.int64) * S.directions + direction) * (GATES * (S.inputs + H + 2))
    bias = start + GATES * (S.inputs + H) + block * H
    if tile < INPUT_TILES:
        reduce_positions(
            gradients, gate, x, (start + block.to(tl.int64) * (H * S.inputs), bias), tile, work, scaled, False, S
        )
    else:
        # The candidate's recurrent product has a gradient slot of its own, or else an operand of its own.
        slot = gate
        starts = (start + GATES * S.inputs + block.to(tl.int64) * (H * H), bias + GATES)
        if S.reset_after:
            slot = tl.where(gate == S.slots.n, S.slots.d_recurrent_n, S.slots.d_recurrent_rz + gate)
        else:
            state += tl.where(gate == S.slots.n, (S.slots.candidate_term - S.slots.operand) * H, 0)
        reduce_positions(gradients, slot, state, starts, tile - INPUT_TILES, work, scaled, True, S)
