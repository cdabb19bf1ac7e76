"""The time loop of the `streamed` engine, in plain Triton: a tiled product with the gates as its epilogue.

A program owns a tile of rows and some or all of their units. Nothing stays on chip between steps: the weights, the
state and the operands are reread from L2. With `split`, several programs divide the units of the same rows, and wait
for each other at a counter after each product. With `multi_tile` too, they then go on to another tile of rows. The
engine serves any size and dtype, and is chosen for fp64, for weights that do not fit on chip and for large batches.

The grid is (row tiles at once, splits, directions). Tiles are (row, unit).
"""

import triton
import triton.language as tl

from . import steps, streamed_norm
from .dialect import Spec, Tile, Tiles, keep_waiting
from .operands import dot, load_matrix, to_operand, zeros
from .records import Batch, Buffers, Scratch, Weights
from .sequence import (
    TileCoords,
    load_biases,
    load_initial,
    load_state,
    masked,
    of_direction,
    step_mask,
    store_state,
    write,
)
from .strips import prefetch_tile, store_carry, strip_coords, strip_count, strips_of, unit_of, whole_tile


@triton.jit
def grid_barrier(counters: Tile, epoch: Tile, S: tl.constexpr) -> None:
    """Order all earlier accesses of the programs that share these rows before all later ones.

    `epoch` is the number of this barrier within the launch, from 1.
    """
    # One thread does the atomics, so the program's other threads join it before the release and after the acquire.
    tl.debug_barrier()
    if S.split:
        counter = counters + tl.program_id(2) * tl.num_programs(0) + tl.program_id(0)
        tl.atomic_add(counter, 1, sem="release", scope="gpu")
        tries = 0
        while tl.atomic_add(counter, 0, sem="acquire", scope="gpu") < epoch.to(tl.int64) * tl.num_programs(1):
            tries = keep_waiting(tries)
        tl.debug_barrier()


@triton.jit
def operand_rows(exchange: Tile, step: Tile, index: Tile, coords: TileCoords, S: tl.constexpr) -> Tile:
    """The exchange buffer is (direction, row tile, step % 2, operand, row, padded unit)."""
    tile = tl.program_id(2).to(tl.int64) * tl.num_programs(0) + tl.program_id(0)
    operand = (tile * 2 + step % 2) * S.operands + index
    return exchange + (operand * S.block_b + (coords.row & S.block_b - 1)) * S.padded_hidden


@triton.jit
def send(exchange: Tile, step: Tile, FIRST: tl.constexpr, values: Tiles, coords: TileCoords, S: tl.constexpr) -> None:
    for i in tl.static_range(len(values)):
        operand = to_operand(values[i], S)
        tl.store(operand_rows(exchange, step, FIRST + i, coords, S) + coords.unit, operand)


@triton.constexpr_function
def packs_weights(S: Spec) -> bool:
    """Whether the time loop reads W_hh from a copy by `pack_weights`.

    A tile goes from memory straight to the tensor cores only if it needs no rounding, and its rows are whole vectors.
    Strips also need the units in an order of their own.
    """
    ragged = S.operand_format in ("fp16", "bf16") and S.hidden % 8 != 0
    return S.operand_format == "tf32" or ragged or S.strips


@triton.jit
def pack_weights(w_hh: Tiles, packed: Tile, S: tl.constexpr) -> None:
    """Writes (D, gate, column, input of the product) operands, with H padded. The grid is (tiles, 3, D)."""
    PADDED: tl.constexpr = S.padded_hidden
    TILES: tl.constexpr = PADDED // S.block_k
    column = tl.program_id(0) // TILES * S.block_h + tl.arange(0, S.block_h)[:, None]
    k = tl.program_id(0) % TILES * S.block_k + tl.arange(0, S.block_k)[None, :]
    gate, unit = tl.program_id(1).to(tl.int64), unit_of(column, S)
    w = of_direction(w_hh, tl.program_id(2), S.hidden, S) + gate * S.hidden * S.hidden
    tile = load_matrix(w, k if S.backward else unit, unit if S.backward else k, S.hidden, S.hidden, S)
    tl.store(packed + ((tl.program_id(2) * 3 + gate) * PADDED + column) * PADDED + k, tile)


@triton.jit
def recurrent_weights(weights: Weights, gate: Tile, k: Tile, coords: TileCoords, S: tl.constexpr) -> Tile:
    """The (input, unit) tile of a gate's recurrent weights, for inputs [k, k + block_k)."""
    if packs_weights(S):
        PADDED: tl.constexpr = S.padded_hidden
        unit = coords.direction.to(tl.int64) * (3 * PADDED) + coords.unit
        first = weights.w_hh[0] + (unit * PADDED + tl.arange(0, S.block_k)[:, None])
        return tl.load(first + (tl.cast(gate, tl.int64) * (PADDED * PADDED) + k))
    else:
        source = k + tl.arange(0, S.block_k)[:, None]
        matrix = (
            of_direction(weights.w_hh, coords.direction, S.hidden, S) + tl.cast(gate, tl.int64) * S.hidden * S.hidden
        )
        row, column = (source, coords.unit) if S.backward else (coords.unit, source)
        return load_matrix(matrix, row, column, S.hidden, S.hidden, S)


@triton.jit
def forward_products(
    GATE: tl.constexpr,
    COUNT: tl.constexpr,
    exchange: Tile,
    step: Tile,
    weights: Weights,
    coords: TileCoords,
    S: tl.constexpr,
) -> Tiles:
    """The recurrent products of COUNT gates from GATE on, which share one operand."""
    first = operand_rows(exchange, step, GATE // 2, coords, S) + tl.arange(0, S.block_k)[None, :]
    sums = (zeros(S.block_b, S.block_h, S),) * COUNT
    for k in range(0, S.hidden, S.block_k):
        operand, added = tl.load(first + k), ()  # type: Tile, Tiles
        for i in tl.static_range(COUNT):
            tile = recurrent_weights(weights, GATE + i, k, coords, S)
            added = added + (dot(operand, tile, sums[i], S, AS_LOADED=True),)
        sums = added
    return sums


@triton.jit
def backward_product(
    GATE: tl.constexpr,
    COUNT: tl.constexpr,
    exchange: Tile,
    step: Tile,
    weights: Weights,
    coords: TileCoords,
    S: tl.constexpr,
) -> Tile:
    """The sum of the recurrent products of COUNT gates from GATE on. One loop keeps the pipeline full between gates."""
    CHUNKS: tl.constexpr = (S.hidden + S.block_k - 1) // S.block_k
    first = operand_rows(exchange, step, 0, coords, S) + tl.arange(0, S.block_k)[None, :]
    total = zeros(S.block_b, S.block_h, S)
    for i in range(COUNT * CHUNKS):
        gate, k = GATE + i // CHUNKS, i % CHUNKS * S.block_k
        operand = tl.load(first + (gate * (S.block_b * S.padded_hidden) + k))
        total = dot(operand, recurrent_weights(weights, gate, k, coords, S), total, S, AS_LOADED=True)
    return total


@triton.jit
def products(
    PHASE: tl.constexpr, weights: Weights, exchange: Tile, coords: TileCoords, step: Tile, S: tl.constexpr
) -> Tiles:
    """The recurrent products that a phase begins with."""
    if not S.backward:
        totals = forward_products(0, 3 if S.reset_after else 1 + PHASE, exchange, step, weights, coords, S)
        if PHASE == 1:
            totals = totals + forward_products(2, 1, exchange, step, weights, coords, S)
    elif PHASE == 1:
        totals = (backward_product(2, 1, exchange, step + 1, weights, coords, S),)
    else:
        total = zeros(S.block_b, S.block_h, S)
        if step > 0:
            total = backward_product(0, 2 + S.reset_after, exchange, step, weights, coords, S)
        totals = (total,)
    return totals


@triton.jit
def forward_gates(
    LAST: tl.constexpr, recurrent: Tiles, loaded: Tiles, call: Tiles, scratch: Scratch, step: Tile, S: tl.constexpr
) -> Tile:
    """Returns the state after the phase."""
    batch, buffers, _weights = call
    coords, x, bias, h = loaded
    now, sums = step_mask(batch, coords, step, S), ()
    if S.norms and LAST:
        recurrent, sums = streamed_norm.load(scratch.unnormalised, coords, S)
    if LAST:
        h, values = steps.forward(h, recurrent, x, bias, batch, coords, now, S, sums)
        send(scratch.exchange, step + 1, 0, (masked(h, batch, coords),), coords, S)
        steps.record_forward(values, batch, buffers, coords, step, S)
    elif S.norms:
        streamed_norm.store(scratch.unnormalised, recurrent, steps.forward_shares(recurrent, x, S), coords, S)
    else:
        gated = masked(steps.gated_state(h, recurrent[0], x, bias, now), batch, coords)
        send(scratch.exchange, step, 1, (gated,), coords, S)
    return h


@triton.jit
def backward_gates(
    FIRST: tl.constexpr, total: Tile, loaded: Tiles, call: Tiles, scratch: Scratch, step: Tile, S: tl.constexpr
) -> Tile:
    """Returns the state's gradient after the phase."""
    batch, buffers, _weights = call
    coords, x, bias, d_h = loaded
    now = step_mask(batch, coords, step, S)
    total, x = masked(total, batch, coords), steps.restore_gates(x, bias, S)
    if FIRST:
        d_h, d_z, d_n, controls = steps.backward(d_h + total, x, bias, now, S)
        steps.record_controls(controls, batch, buffers, coords, step, S)
        if S.reset_after:
            d_h_n, d_r = steps.reset_backward(d_n, x, bias, now, S)
            operands = (d_r, d_z, d_h_n)
            if S.norms:
                streamed_norm.store(scratch.unnormalised, operands, steps.backward_shares(operands, x, bias), coords, S)
            else:
                send(scratch.exchange, step + 1, 0, operands, coords, S)
            steps.record_gates(operands, d_n, buffers, coords, now, S)
        else:
            send(scratch.exchange, step + 1, 1, (d_z, d_n), coords, S)
            write(buffers.gates, S.slots.z, (d_z, d_n), coords, now, S)
    else:
        through_reset, d_r = steps.reset_backward(total, x, bias, now, S)
        send(scratch.exchange, step + 1, 0, (d_r,), coords, S)
        write(buffers.gates, S.slots.r, (d_r,), coords, now, S)
        d_h += through_reset
    return d_h


@triton.jit
def norm_backward_phase(call: Tiles, scratch: Scratch, coords: TileCoords, step: Tile, S: tl.constexpr) -> None:
    batch, buffers, weights = call
    x, bias = steps.load_inputs(batch, buffers, coords, step, S), load_biases(weights, coords.direction, coords.unit, S)
    d_products, sums = streamed_norm.load(scratch.unnormalised, coords, S)
    send(scratch.exchange, step + 1, 0, steps.norm_backward(d_products, sums, x, bias, S), coords, S)


@triton.jit
def load_strip(call: Tiles, carry: Tile, corner: Tiles, step: Tile, index: Tile, S: tl.constexpr) -> Tiles:
    batch, buffers, _weights = call
    coords = strip_coords(batch, corner, index, S)
    return coords, steps.load_inputs(batch, buffers, coords, step, S), load_state(carry, batch, coords, S)


@triton.jit
def run_phase(PHASE: tl.constexpr, call: Tiles, scratch: Scratch, corner: Tiles, step: Tile, S: tl.constexpr) -> None:
    """A tile's products, and then its gates. Each strip is loaded while the one before it is computed."""
    batch, buffers, weights = call
    LAST: tl.constexpr = phase_count(S) == PHASE + 1
    if S.strips and PHASE == 0:
        prefetch_tile(batch, buffers, corner, step, S)
    totals = ()  # type: Tiles
    if not (S.norms and LAST):
        totals = products(PHASE, weights, scratch.exchange, whole_tile(batch, corner, S), step, S)
    ahead = load_strip(call, scratch.carry, corner, step, 0, S)
    for i in tl.static_range(strip_count(S)):
        coords, x, state = ahead
        if i % 2 == 0:  # two strips in a row have the same units
            bias = load_biases(weights, coords.direction, coords.unit, S)
        if i + 1 < strip_count(S):
            ahead = load_strip(call, scratch.carry, corner, step, i + 1, S)
        strips, loaded = strips_of(totals, i, S), (coords, x, bias, state)
        if S.backward:
            state = backward_gates(PHASE == 0, strips[0], loaded, call, scratch, step, S)
        else:
            state = forward_gates(LAST, strips, loaded, call, scratch, step, S)
        if LAST or S.backward:
            if not S.strips:  # threads that hold copies of an element all read its carry before one overwrites it
                tl.debug_barrier()
            store_carry(scratch.carry, state, batch, corner, i, S)
            if step == batch.steps - 1 + S.backward:
                store_state(buffers.final, state, batch, coords, S)


@triton.constexpr_function
def phase_count(S: Spec) -> int:
    """A step has one phase, or two with LayerNorm or when the reset comes before the product."""
    return 1 if S.reset_after and not S.norms else 2


@triton.jit
def run_rows(call: Tiles, scratch: Scratch, tile: Tile, epoch: Tile, S: tl.constexpr) -> Tile:
    """All steps of a row tile. `epoch` counts the barriers before them, and the result those up to their end."""
    batch, buffers, _weights = call
    first, stride = tl.program_id(1) * S.block_h, tl.num_programs(1) * S.block_h
    for unit in range(first, S.padded_hidden, stride):
        corner = (tile, tl.cast(unit, tl.int32))
        for i in range(strip_count(S)):
            coords = strip_coords(batch, corner, i, S)
            state = load_initial(batch, buffers, coords, S)
            if not S.backward:
                state = steps.begin(state, batch, buffers, coords, S)
                send(scratch.exchange, coords.start, 0, (masked(state, batch, coords),), coords, S)
            store_carry(scratch.carry, state, batch, corner, i, S)
    for index in range(batch.steps + S.backward):
        step = tl.cast(index, tl.int32)
        for phase in tl.static_range(phase_count(S)):
            epoch += 1
            grid_barrier(scratch.counters, epoch, S)
            # Addresses that the compiler hoisted out of this loop would spill.
            for unit in tl.range(first, S.padded_hidden, stride, disable_licm=True):
                corner = (tile, tl.cast(unit, tl.int32))
                if S.backward and S.norms and phase == 1:
                    for i in range(strip_count(S)):
                        norm_backward_phase(call, scratch, strip_coords(batch, corner, i, S), step, S)
                else:
                    run_phase(phase, call, scratch, corner, step, S)
    return epoch


@triton.jit
def streamed_gru(batch: Batch, buffers: Buffers, weights: Weights, scratch: Scratch, S: tl.constexpr) -> None:
    call, epoch = (batch, buffers, weights), tl.cast(0, tl.int32)
    if S.multi_tile:
        for tile in range(tl.program_id(0), tl.cdiv(batch.rows, S.block_b), tl.num_programs(0)):
            epoch = run_rows(call, scratch, tl.cast(tile, tl.int32), epoch, S) + 1
            grid_barrier(scratch.counters, epoch, S)  # the next row tile reuses the exchange buffer
    else:
        run_rows(call, scratch, tl.program_id(0), epoch, S)
