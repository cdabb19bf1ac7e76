"""The `streamed` engine's kernels for a call of one step, in plain Triton. Neither needs scratch memory.

A forward program owns a tile of rows and units, and waits for no other. A backward program owns a tile of rows and some
or all of their units. With `split`, it waits once for the programs that have the others.

The grid is (row tiles, tiles or splits of the units, directions). Tiles are (row, unit).
"""

import triton
import triton.language as tl

from . import norm, steps
from .dialect import Tile, Tiles
from .operands import dot, for_projection, is_operand, load_matrix, to_operand, zeros
from .products import shuffled, shuffled_rows, unshuffled
from .records import Batch, Buffers, Weights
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
)
from .streamed import grid_barrier
from .strips import strip_coords, strip_count, strip_of, strips_of, unit_of


@triton.jit
def tile_coords(batch: Batch, first_unit: Tile, WIDTH: tl.constexpr, S: tl.constexpr) -> TileCoords:
    row = tl.program_id(0) * S.block_b + tl.arange(0, S.block_b)[:, None]
    unit = tl.multiple_of(first_unit, WIDTH) + tl.arange(0, WIDTH)[None, :]
    return locate(batch, tl.program_id(2), unit, row, tl.cast(0, tl.int32), batch.steps, S)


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
def input_products(batch: Batch, buffers: Buffers, weights: Weights, coords: TileCoords, S: tl.constexpr) -> Tiles:
    PROJECTION: tl.constexpr = for_projection(S)
    now, zero = step_mask(batch, coords, coords.start, S), zeros(S.block_b, S.block_h, S)
    w_ih, sums = of_direction(weights.w_ih, coords.direction, S.inputs, S), (zero, zero, zero)
    for k in range(0, S.inputs, S.block_k):
        source = tile_coords(batch, tl.cast(k, tl.int32), S.block_k, S)
        pointers = address(buffers.gates, source, now.origin, S.inputs, S)
        x = tl.load(pointers, (coords.length > 0) & (source.unit < S.inputs), 0.0)
        sums = accumulate(sums, x, w_ih, k, S.inputs, coords, PROJECTION, is_operand(x.dtype, PROJECTION))
    return sums


@triton.jit
def state_products(
    sums: Tiles, batch: Batch, buffers: Buffers, weights: Weights, coords: TileCoords, S: tl.constexpr
) -> Tiles:
    """Adds the products of the initial state, after any reset and mask, to `sums`."""
    w_hh = of_direction(weights.w_hh, coords.direction, S.hidden, S)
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
        sums = accumulate(sums, masked(operand, batch, source), w_hh, k, S.hidden, coords, S, AS_LOADED)
    return sums


@triton.jit
def streamed_step(batch: Batch, buffers: Buffers, weights: Weights, S: tl.constexpr) -> None:
    """The whole forward pass of a one-step call, input projection included: `buffers.gates` is the input itself.

    Every program reads the initial state for itself, so none waits and there is no scratch memory.
    """
    corner = (tl.program_id(0), tl.program_id(1) * S.block_h)
    at = tile_coords(batch, corner[1], S.block_h, S)
    coords = locate(batch, at.direction, unit_of(at.unit, S), at.row, at.start, at.stop, S)
    if S.inputs > 0:
        projected = input_products(batch, buffers, weights, coords, S)
    else:  # the input is already projected
        projected = steps.load_inputs(batch, buffers, coords, coords.start, S).gates
    ahead = load_initial(batch, buffers, strip_coords(batch, corner, 0, S), S)  # it arrives during the product
    # The sums for r and z run on through both products, which saves a third of the registers.
    x_n, zero = projected[2], zeros(S.block_b, S.block_h, S)
    recurrent = state_products((widen(projected[0]), widen(projected[1]), zero), batch, buffers, weights, coords, S)
    for i in tl.static_range(strip_count(S)):
        strip, h = strip_coords(batch, corner, i, S), ahead
        if i % 2 == 0:
            bias = load_biases(weights, strip.direction, strip.unit, S)
        if i + 1 < strip_count(S):
            ahead = load_initial(batch, buffers, strip_coords(batch, corner, i + 1, S), S)
        live, sums = step_mask(batch, strip, strip.start, S), strips_of((zero, x_n) + recurrent, i, S)
        inputs = steps.ForwardInputs(
            (sums[0], sums[0], sums[1]), steps.load_scale(batch, strip, live, S), steps.no_entry()
        )
        h, values = steps.forward(
            steps.begin(h, batch, buffers, strip, S), sums[2:], inputs, bias, batch, strip, live, S
        )
        steps.record_forward(values, batch, buffers, strip, strip.start, S)
        store_state(buffers.final, h, batch, strip, S)


@triton.jit
def one_step_long(at: TileCoords) -> TileCoords:
    """With constant bounds, the compiler drops every load and gate of the steps before and after."""
    return TileCoords(at.direction, at.unit, at.row, at.length, at.start, tl.cast(1, tl.int32), at.state_mask)


@triton.jit
def only_step(batch: Batch, first_unit: Tile, WIDTH: tl.constexpr, S: tl.constexpr) -> TileCoords:
    return one_step_long(tile_coords(batch, tl.cast(first_unit, tl.int32), WIDTH, S))


@triton.jit
def go_back(d_h: Tile, call: Tiles, coords: TileCoords, step: Tile, S: tl.constexpr) -> Tiles:
    """The state's gradient without the products' share, and the values for `record_gates` and `record_controls`."""
    batch, buffers, weights = call
    x, bias = steps.load_inputs(batch, buffers, coords, step, S), load_biases(weights, coords.direction, coords.unit, S)
    now, x = step_mask(batch, coords, step, S), steps.restore_gates(x, bias, S)
    d_h, d_z, d_n, controls = steps.backward(d_h, x, bias, now, S)
    d_h_n, d_r = steps.reset_backward(d_n, x, bias, now, S)
    return d_h, ((d_r, d_z, d_h_n), d_n), controls


@triton.jit
def write_gate_gradients(call: Tiles, first_unit: Tile, S: tl.constexpr) -> None:
    batch, buffers, _weights = call
    coords = only_step(batch, first_unit, S.block_h, S)
    _direct, gradients, controls = go_back(load_initial(batch, buffers, coords, S), call, coords, coords.start, S)
    steps.record_gates(gradients[0], gradients[1], buffers, coords, step_mask(batch, coords, coords.start, S), S)
    steps.record_controls(controls, batch, buffers, coords, coords.start, S)


@triton.jit
def write_state_gradient(call: Tiles, first_unit: Tile, S: tl.constexpr) -> None:
    """The product reads the gates' gradients where they were written."""
    CHUNKS: tl.constexpr = (S.hidden + S.block_k - 1) // S.block_k
    batch, buffers, weights = call
    coords, total = only_step(batch, first_unit, S.block_h, S), zeros(S.block_b, S.block_h, S)
    w_hh = of_direction(weights.w_hh, coords.direction, S.hidden, S)
    for i in range(3 * CHUNKS):
        gate, k = i // CHUNKS, i % CHUNKS * S.block_k
        source = only_step(batch, k, S.block_k, S)
        now = step_mask(batch, source, source.start, S)
        slot = tl.where(gate == 2, S.slots.d_recurrent_n, S.slots.d_recurrent_rz + gate)
        gradient = tl.load(address(buffers.gates, source, now.origin, S.hidden, S) + slot * S.hidden, now.live, 0.0)
        row = k + shuffled_rows(S.block_h, S)
        at = w_hh + (gate * S.hidden + row).to(tl.int64) * S.hidden + coords.unit
        tile = shuffled(tl.load(at, (row < S.hidden) & (coords.unit < S.hidden), 0.0), S)
        total = dot(to_operand(gradient, S), tile, total, S, is_operand(gradient.dtype, S))
    total = unshuffled(total, S)
    if S.norms == 2:
        rows = only_step(batch, 0, 1, S)
        now = step_mask(batch, rows, rows.start, S)
        saved_at = address(buffers.saved, rows, now.origin, S.hidden, S)
        lacking = now.live & norm.lacks_inverse(saved_at, now.live, S)
        total *= widen(tl.load(saved_at + S.slots.candidate_term * S.hidden, lacking, 1.0))
    for i in tl.static_range(strip_count(S)):
        strip = one_step_long(strip_coords(batch, (tl.program_id(0), tl.cast(first_unit, tl.int32)), i, S))
        # The update's own share is computed again, since storing it would round it or take memory.
        direct = go_back(load_initial(batch, buffers, strip, S), call, strip, strip.start, S)[0]
        d_entering = direct + masked(strip_of(total, i, S, IN_ORDER=True), batch, strip)
        d_h, _gradients, controls = go_back(d_entering, call, strip, strip.stop, S)
        steps.record_controls(controls, batch, buffers, strip, strip.stop, S)
        store_state(buffers.final, d_h, batch, strip, S)


@triton.jit
def streamed_step_backward(batch: Batch, buffers: Buffers, weights: Weights, counters: Tile, S: tl.constexpr) -> None:
    """The backward pass of a one-step call: the gates' gradients, and then their product with W_hh.

    With strips or LayerNorm, `streamed_step_gates` has written the former, and a program takes one tile.
    """
    call, first, stride = (batch, buffers, weights), tl.program_id(1) * S.block_h, tl.num_programs(1) * S.block_h
    if S.strips or S.norms:
        write_state_gradient(call, first, S)
    else:
        for unit in range(first, S.hidden, stride):
            write_gate_gradients(call, unit, S)
        grid_barrier(counters, tl.cast(1, tl.int32), S)
        for unit in range(first, S.hidden, stride):
            write_state_gradient(call, unit, S)


@triton.jit
def streamed_step_gates(batch: Batch, buffers: Buffers, weights: Weights, S: tl.constexpr) -> None:
    write_gate_gradients((batch, buffers, weights), tl.program_id(1) * S.block_h, S)
