"""The `streamed` engine, in plain Triton: a tiled product with the gates as its epilogue.

A program owns a tile of rows and some or all of their units. Nothing stays on chip between steps: the weights, the
state and the operands are reread from L2. With `split`, several programs divide the units of the same rows, and wait
for each other at a counter after each product. With enough rows there is no split and no waiting. The engine serves any
size and dtype, and is chosen for fp64, for weights that do not fit on chip, for large batches and for T=1.

A one-step call has kernels of its own, `streamed_step` and `streamed_step_backward`, which need no scratch memory.

The grid is (row tiles, splits, directions). Tiles are (row, unit).
"""

import triton
import triton.language as tl

from . import steps, streamed_norm
from .dialect import Spec, Tile, Tiles, keep_waiting
from .operands import dot, for_projection, is_operand, load_matrix, to_operand, zeros
from .products import shuffled, shuffled_rows, unshuffled
from .records import Batch, Buffers, Scratch, Weights
from .sequence import (
    TileCoords,
    address,
    load_biases,
    load_initial,
    load_state,
    locate,
    masked,
    of_direction,
    step_mask,
    store_state,
    widen,
    write,
)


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
def tile_coords(batch: Batch, first_unit: Tile, WIDTH: tl.constexpr, S: tl.constexpr) -> TileCoords:
    row = tl.program_id(0) * S.block_b + tl.arange(0, S.block_b)[:, None]
    unit = tl.multiple_of(first_unit, WIDTH) + tl.arange(0, WIDTH)[None, :]
    return locate(batch, tl.program_id(2), unit, row, tl.cast(0, tl.int32), batch.steps, S)


@triton.jit
def operand_rows(exchange: Tile, step: Tile, index: Tile, S: tl.constexpr) -> Tile:
    """The exchange buffer is (direction, row tile, step % 2, operand, row, padded unit)."""
    tile = tl.program_id(2).to(tl.int64) * tl.num_programs(0) + tl.program_id(0)
    operand = (tile * 2 + step % 2) * S.operands + index
    return exchange + (operand * S.block_b + tl.arange(0, S.block_b)[:, None]) * S.padded_hidden


@triton.jit
def send(exchange: Tile, step: Tile, FIRST: tl.constexpr, values: Tiles, coords: TileCoords, S: tl.constexpr) -> None:
    for i in tl.static_range(len(values)):
        operand = to_operand(values[i], S)
        tl.store(operand_rows(exchange, step, FIRST + i, S) + coords.unit, operand)


@triton.constexpr_function
def packs_weights(S: Spec) -> bool:
    """Whether the time loop reads W_hh from a copy by `pack_weights`.

    A tile goes from memory straight to the tensor cores only if it needs no rounding, and its rows are whole vectors.
    """
    return S.operand_format == "tf32" or (S.operand_format in ("fp16", "bf16") and S.hidden % 8 != 0)


@triton.jit
def pack_weights(w_hh: Tiles, packed: Tile, S: tl.constexpr) -> None:
    """Writes (D, gate, unit, input of the product) operands, with H padded. The grid is (tiles, 3, D)."""
    PADDED: tl.constexpr = S.padded_hidden
    TILES: tl.constexpr = PADDED // S.block_k
    unit = tl.program_id(0) // TILES * S.block_h + tl.arange(0, S.block_h)[:, None]
    k = tl.program_id(0) % TILES * S.block_k + tl.arange(0, S.block_k)[None, :]
    gate = tl.program_id(1).to(tl.int64)
    w = of_direction(w_hh, tl.program_id(2), S.hidden, S) + gate * S.hidden * S.hidden
    tile = load_matrix(w, k if S.backward else unit, unit if S.backward else k, S.hidden, S.hidden, S)
    tl.store(packed + ((tl.program_id(2) * 3 + gate) * PADDED + unit) * PADDED + k, tile)


@triton.jit
def recurrent_weights(weights: Weights, gate: Tile, k: Tile, coords: TileCoords, S: tl.constexpr) -> Tile:
    """The (input, unit) tile of a gate's recurrent weights, for inputs [k, k + block_k)."""
    source = k + tl.arange(0, S.block_k)[:, None]
    if packs_weights(S):
        matrix = weights.w_hh[0] + (coords.direction.to(tl.int64) * 3 + gate) * S.padded_hidden * S.padded_hidden
        unit = coords.unit.to(tl.int64) if S.padded_hidden * S.padded_hidden >= 2**31 else coords.unit
        return tl.load(matrix + (unit * S.padded_hidden + source))
    else:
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
    rows, sums = operand_rows(exchange, step, GATE // 2, S), (zeros(S.block_b, S.block_h, S),) * COUNT
    for k in range(0, S.hidden, S.block_k):
        operand, added = tl.load(rows + k + tl.arange(0, S.block_k)[None, :]), ()  # type: Tile, Tiles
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
    total = zeros(S.block_b, S.block_h, S)
    for i in range(COUNT * CHUNKS):
        gate, k = GATE + i // CHUNKS, i % CHUNKS * S.block_k
        operand = tl.load(operand_rows(exchange, step, gate, S) + k + tl.arange(0, S.block_k)[None, :])
        total = dot(operand, recurrent_weights(weights, gate, k, coords, S), total, S, AS_LOADED=True)
    return total


@triton.jit
def forward_phase(
    LAST: tl.constexpr, call: Tiles, scratch: Scratch, coords: TileCoords, step: Tile, S: tl.constexpr
) -> None:
    batch, buffers, weights = call
    now = step_mask(batch, coords, step, S)
    GATES: tl.constexpr = 3 if S.reset_after else 2 if LAST else 1
    if S.norms and LAST:
        recurrent, sums = streamed_norm.load(scratch.unnormalised, coords, S)
    else:
        recurrent, sums = forward_products(0, GATES, scratch.exchange, step, weights, coords, S), ()
    if LAST and not S.reset_after:
        recurrent = recurrent + forward_products(2, 1, scratch.exchange, step, weights, coords, S)
    x, bias = steps.load_inputs(batch, buffers, coords, step, S), load_biases(weights, coords.direction, coords.unit, S)
    h = load_state(scratch.carry, batch, coords, S)
    if LAST:
        h, values = steps.forward(h, recurrent, x, bias, batch, coords, now, S, sums)
        send(scratch.exchange, step + 1, 0, (masked(h, batch, coords),), coords, S)
        carry_state(h, step == batch.steps - 1, batch, buffers, scratch, coords, S)
        steps.record_forward(values, batch, buffers, coords, step, S)
    elif S.norms:
        streamed_norm.store(scratch.unnormalised, recurrent, steps.forward_shares(recurrent, x, S), coords, S)
    else:
        gated = masked(steps.gated_state(h, recurrent[0], x, bias, now), batch, coords)
        send(scratch.exchange, step, 1, (gated,), coords, S)


@triton.jit
def backward_phase(
    FIRST: tl.constexpr, call: Tiles, scratch: Scratch, coords: TileCoords, step: Tile, S: tl.constexpr
) -> None:
    batch, buffers, weights = call
    total, now = zeros(S.block_b, S.block_h, S), step_mask(batch, coords, step, S)
    if not FIRST:
        total = backward_product(2, 1, scratch.exchange, step + 1, weights, coords, S)
    elif step > 0:
        total = backward_product(0, 2 + S.reset_after, scratch.exchange, step, weights, coords, S)
    x, bias = steps.load_inputs(batch, buffers, coords, step, S), load_biases(weights, coords.direction, coords.unit, S)
    d_h = load_state(scratch.carry, batch, coords, S)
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
    carry_state(d_h, step == batch.steps, batch, buffers, scratch, coords, S)


@triton.jit
def norm_backward_phase(call: Tiles, scratch: Scratch, coords: TileCoords, step: Tile, S: tl.constexpr) -> None:
    batch, buffers, weights = call
    x, bias = steps.load_inputs(batch, buffers, coords, step, S), load_biases(weights, coords.direction, coords.unit, S)
    d_products, sums = streamed_norm.load(scratch.unnormalised, coords, S)
    send(scratch.exchange, step + 1, 0, steps.norm_backward(d_products, sums, x, bias, S), coords, S)


@triton.jit
def carry_state(
    state: Tile, last: Tile, batch: Batch, buffers: Buffers, scratch: Scratch, coords: TileCoords, S: tl.constexpr
) -> None:
    tl.debug_barrier()  # threads that hold copies of an element have all read its carry before one overwrites it
    store_state(scratch.carry, state, batch, coords, S)
    if last:
        store_state(buffers.final, state, batch, coords, S)


@triton.jit
def streamed_gru(batch: Batch, buffers: Buffers, weights: Weights, scratch: Scratch, S: tl.constexpr) -> None:
    """All steps. A step has one phase, or two with LayerNorm or when the reset comes before the product."""
    PHASES: tl.constexpr = 2 if S.norms else 1 if S.reset_after else 2
    first, stride = tl.program_id(1) * S.block_h, tl.num_programs(1) * S.block_h
    for unit in range(first, S.padded_hidden, stride):
        coords = tile_coords(batch, tl.cast(unit, tl.int32), S.block_h, S)
        state = load_initial(batch, buffers, coords, S)
        if not S.backward:
            state = steps.begin(state, batch, buffers, coords, S)
            send(scratch.exchange, coords.start, 0, (masked(state, batch, coords),), coords, S)
        store_state(scratch.carry, state, batch, coords, S)
    for index in range(batch.steps + S.backward):
        step = tl.cast(index, tl.int32)
        for phase in tl.static_range(PHASES):
            grid_barrier(scratch.counters, step * PHASES + phase + 1, S)
            # Addresses that the compiler hoisted out of this loop would spill.
            for unit in tl.range(first, S.padded_hidden, stride, disable_licm=True):
                coords = tile_coords(batch, tl.cast(unit, tl.int32), S.block_h, S)
                if S.backward and S.norms and phase == 1:
                    norm_backward_phase((batch, buffers, weights), scratch, coords, step, S)
                elif S.backward:
                    backward_phase(phase == 0, (batch, buffers, weights), scratch, coords, step, S)
                else:
                    forward_phase(phase == PHASES - 1, (batch, buffers, weights), scratch, coords, step, S)


@triton.jit
def accumulate(
    sums: Tiles,
    x: Tile,
    w: Tile,
    k: Tile,
    WIDTH: tl.constexpr,
    coords: TileCoords,
    S: tl.constexpr,
    AS_LOADED: tl.constexpr,
) -> Tiles:
    """Add to each gate's sum the product of x with inputs [k, k + block_k) of that gate's (H, WIDTH) weights."""
    source = k + tl.arange(0, S.block_k)[:, None]
    operand, added = to_operand(x, S), ()  # type: Tile, Tiles
    for gate in tl.static_range(len(sums)):
        tile = load_matrix(w + gate * S.hidden * WIDTH, coords.unit, source, S.hidden, WIDTH, S)
        added = added + (dot(operand, tile, sums[gate], S, AS_LOADED),)
    return added


@triton.jit
def streamed_step(batch: Batch, buffers: Buffers, weights: Weights, S: tl.constexpr) -> None:
    """The whole forward pass of a one-step call, input projection included: `buffers.gates` is the input itself.

    Every program reads the initial state for itself, so none waits and there is no scratch memory.
    """
    PROJECTION: tl.constexpr = for_projection(S)
    coords = tile_coords(batch, tl.program_id(1) * S.block_h, S.block_h, S)
    now, zero = step_mask(batch, coords, coords.start, S), zeros(S.block_b, S.block_h, S)
    if S.inputs > 0:
        w_ih, projected = of_direction(weights.w_ih, coords.direction, S.inputs, S), (zero, zero, zero)
        for k in range(0, S.inputs, S.block_k):
            source = tile_coords(batch, tl.cast(k, tl.int32), S.block_k, S)
            at = address(buffers.gates, source, now.origin, S.inputs, S)
            x = tl.load(at, (coords.length > 0) & (source.unit < S.inputs), 0.0)
            projected = accumulate(projected, x, w_ih, k, S.inputs, coords, PROJECTION, is_operand(x.dtype, PROJECTION))
    else:  # the input is already projected
        projected = steps.load_inputs(batch, buffers, coords, coords.start, S).gates
    w_hh = of_direction(weights.w_hh, coords.direction, S.hidden, S)
    # The sums for r and z run on through both products, which saves a third of the registers.
    projected, recurrent = (zero, zero, projected[2]), (widen(projected[0]), widen(projected[1]), zero)
    h = load_initial(batch, buffers, coords, S)  # it arrives during the product
    # A reset to zero clears whole rows, so it is a mask of the loads. A decay is not, and takes `streamed_gru`.
    tl.static_assert(S.decay_width == 0)
    rows = tile_coords(batch, coords.start, 1, S)
    kept = steps.load_entry(batch, rows, step_mask(batch, rows, rows.start, S), S).reset == 0
    UNCHANGED: tl.constexpr = batch.restored is None and batch.mask is None
    AS_LOADED: tl.constexpr = UNCHANGED and is_operand(buffers.initial.dtype.element_ty, S)
    for k in range(0, S.hidden, S.block_k):
        source = tile_coords(batch, tl.cast(k, tl.int32), S.block_k, S)
        operand = load_state(buffers.initial, batch, source, S, kept & (buffers.has_initial != 0))
        if batch.restored is not None:
            entry = steps.load_entry(batch, source, step_mask(batch, source, source.start, S), S)
            operand, _ = steps.enter(operand, entry)
        recurrent = accumulate(recurrent, masked(operand, batch, source), w_hh, k, S.hidden, coords, S, AS_LOADED)
    inputs = steps.ForwardInputs(projected, steps.load_scale(batch, coords, now, S), steps.no_entry())
    h = steps.begin(h, batch, buffers, coords, S)
    bias = load_biases(weights, coords.direction, coords.unit, S)
    h, values = steps.forward(h, recurrent, inputs, bias, batch, coords, now, S)
    steps.record_forward(values, batch, buffers, coords, coords.start, S)
    store_state(buffers.final, h, batch, coords, S)


@triton.jit
def only_step(batch: Batch, first_unit: Tile, WIDTH: tl.constexpr, S: tl.constexpr) -> TileCoords:
    """With constant bounds, the compiler drops every load and gate of the steps before and after."""
    at = tile_coords(batch, tl.cast(first_unit, tl.int32), WIDTH, S)
    return TileCoords(at.direction, at.unit, at.row, at.length, at.start, tl.cast(1, tl.int32), at.state_mask)


@triton.jit
def go_back(d_h: Tile, call: Tiles, coords: TileCoords, step: Tile, S: tl.constexpr) -> Tiles:
    """`steps.backward`'s results, then the gradients of the candidate's recurrent product and of r_pre."""
    batch, buffers, weights = call
    x, bias = steps.load_inputs(batch, buffers, coords, step, S), load_biases(weights, coords.direction, coords.unit, S)
    now = step_mask(batch, coords, step, S)
    d_h, d_z, d_n, controls = steps.backward(d_h, x, bias, now, S)
    d_h_n, d_r = steps.reset_backward(d_n, x, bias, now, S)
    return d_h, (d_r, d_z, d_n, d_h_n), controls


@triton.jit
def streamed_step_backward(batch: Batch, buffers: Buffers, weights: Weights, counters: Tile, S: tl.constexpr) -> None:
    """The backward pass of a one-step call: the gates' gradients, and then their product with W_hh.

    The product reads the gradients where they were written, so there is no scratch memory.
    """
    CHUNKS: tl.constexpr = (S.hidden + S.block_k - 1) // S.block_k
    call, first, stride = (batch, buffers, weights), tl.program_id(1) * S.block_h, tl.num_programs(1) * S.block_h
    for unit in range(first, S.hidden, stride):
        coords = only_step(batch, unit, S.block_h, S)
        _direct, gradients, controls = go_back(load_initial(batch, buffers, coords, S), call, coords, coords.start, S)
        write(buffers.gates, S.slots.r, gradients, coords, step_mask(batch, coords, coords.start, S), S)
        steps.record_controls(controls, batch, buffers, coords, coords.start, S)
    grid_barrier(counters, tl.cast(1, tl.int32), S)
    for unit in range(first, S.hidden, stride):
        coords, total = only_step(batch, unit, S.block_h, S), zeros(S.block_b, S.block_h, S)
        w_hh = of_direction(weights.w_hh, coords.direction, S.hidden, S)
        for i in range(3 * CHUNKS):
            gate, k = i // CHUNKS, i % CHUNKS * S.block_k
            source = only_step(batch, k, S.block_k, S)
            now, slot = step_mask(batch, source, source.start, S), tl.where(gate == 2, S.slots.d_recurrent_n, gate)
            gradient = tl.load(address(buffers.gates, source, now.origin, S.hidden, S) + slot * S.hidden, now.live, 0.0)
            row = k + shuffled_rows(S.block_h, S)
            at = w_hh + (gate * S.hidden + row).to(tl.int64) * S.hidden + coords.unit
            tile = shuffled(tl.load(at, (row < S.hidden) & (coords.unit < S.hidden), 0.0), S)
            total = dot(to_operand(gradient, S), tile, total, S, is_operand(gradient.dtype, S))
        # The update's own share is computed again, since storing it would round it or take memory.
        direct = go_back(load_initial(batch, buffers, coords, S), call, coords, coords.start, S)[0]
        d_entering = direct + masked(unshuffled(total, S), batch, coords)
        d_h, _gradients, controls = go_back(d_entering, call, coords, coords.stop, S)
        steps.record_controls(controls, batch, buffers, coords, coords.stop, S)
        store_state(buffers.final, d_h, batch, coords, S)
