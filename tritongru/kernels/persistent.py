"""The time loop of the two engines whose weights stay on chip, forward and backward.

A program loads its weights once, keeps its tile of the state in registers, and then runs the steps. The `resident` and
`sharded` modules say what a program owns, whom it waits for and when each is chosen. They differ in how an operand
reaches the next product: each has a `Stage` that holds one step's operands, `send` to fill it, `receive` to read it,
`collect` to turn the tensor cores' sums into a tile, and `row_sums` for LayerNorm. The grid is (row tiles, shards of
the units, directions), or as `cluster` describes it.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from . import cluster, resident, sharded, steps
from .dialect import Spec, Tile, Tiles, barrier, cluster_wait, gl, jit
from .fragments import load_gate, load_peaks, multiply
from .records import Batch, Buffers, Scratch, Weights
from .sequence import (
    Biases,
    TileCoords,
    load_biases,
    load_initial,
    load_state,
    locate,
    masked,
    of_direction,
    step_mask,
    store_state,
    write,
)


class Program(NamedTuple):
    """What stays the same for the whole launch."""

    batch: Batch
    buffers: Buffers
    w: Tiles
    bias: Biases


@jit
def send(stage: Tiles, FIRST: tl.constexpr, values: Tiles, S: tl.constexpr) -> None:
    if S.engine == "resident":
        resident.send(stage, FIRST, values, S)
    else:
        sharded.send(stage, FIRST, values, S)


@jit
def products(w: Tiles, stage: Tiles, FIRST: tl.constexpr, COUNT: tl.constexpr, S: tl.constexpr) -> Tiles:
    """Wait for the operands of COUNT gates, and multiply."""
    OPERAND: tl.constexpr = FIRST if S.backward else FIRST // 2
    if S.engine == "resident":
        operands = resident.receive(stage, OPERAND, COUNT if S.backward else 1, S)
    else:
        operands = sharded.receive(stage, OPERAND, COUNT if S.backward else 1, S)
    sums = multiply(w, FIRST, COUNT, operands, S)
    if S.engine == "resident":
        return resident.collect(stage, FIRST, OPERAND, sums, S)
    else:
        return sharded.collect(stage, FIRST, sums, S)


@jit
def row_sums(stage: Tiles, shares: Tile, S: tl.constexpr) -> Tile:
    """The (1, row) sums of a tile over all of the layer's units."""
    if S.engine == "resident":
        return resident.row_sums(stage, shares, S)
    else:
        return sharded.row_sums(stage, shares, S)


@jit
def forward_step(h: Tile, x: Tiles, p: Program, coords: TileCoords, step: Tile, stages: Tiles, S: tl.constexpr) -> Tile:
    now = step_mask(p.batch, coords, step, S)
    recurrent = products(p.w, stages[0], 0, 3 if S.reset_after else 2, S)
    if not S.reset_after:
        send(stages[0], 1, (masked(steps.gated_state(h, recurrent[0], x, p.bias, now), p.batch, coords),), S)
        recurrent = recurrent + products(p.w, stages[0], 2, 1, S)
    sums = row_sums(stages[0], steps.forward_shares(recurrent, x, S), S) if S.norms else ()
    h, values = steps.forward(h, recurrent, x, p.bias, p.batch, coords, now, S, sums)
    send(stages[1], 0, (masked(h, p.batch, coords),), S)
    steps.record_forward(values, p.batch, p.buffers, coords, step, S)
    return h


@jit
def backward_step(
    d_h: Tile, x: Tiles, p: Program, coords: TileCoords, step: Tile, stages: Tiles, S: tl.constexpr
) -> Tile:
    now, x = step_mask(p.batch, coords, step, S), steps.restore_gates(x, p.bias, S)
    d_h += masked(products(p.w, stages[0], 0, 3 if S.reset_after else 2, S)[0], p.batch, coords)
    d_h, d_z, d_n, controls = steps.backward(d_h, x, p.bias, now, S)
    if S.reset_after:
        d_h_n, d_r = steps.reset_backward(d_n, x, p.bias, now, S)
        operands = (d_r, d_z, d_h_n)
        if S.norms:
            sums = row_sums(stages[0], steps.backward_shares(operands, x, p.bias), S)
            operands = steps.norm_backward(operands, sums, x, p.bias, S)
        send(stages[1], 0, operands, S)
        steps.record_gates((d_r, d_z, d_h_n), d_n, p.buffers, coords, now, S)
    else:
        send(stages[1], 1, (d_z, d_n), S)
        d_gated = masked(products(p.w, stages[1], 2, 1, S)[0], p.batch, coords)
        through_reset, d_r = steps.reset_backward(d_gated, x, p.bias, now, S)
        send(stages[1], 0, (d_r,), S)
        write(p.buffers.gates, S.slots.r, (d_r, d_z, d_n), coords, now, S)
        d_h += through_reset
    steps.record_controls(controls, p.batch, p.buffers, coords, step, S)
    return d_h


@triton.constexpr_function
def sector(S: Spec) -> int:
    """Elements in the 32 bytes that L2 fetches at once."""
    return 16 if S.precision in ("fp16", "bf16") else 8


@triton.constexpr_function
def prefetch_sectors(S: Spec) -> int:
    """Sectors of one row's inputs, rounded up to a power of two that gives each thread its own."""
    return max((8 if S.backward else 4) * S.block_h // sector(S), 32 * S.warps // S.block_b)


@triton.constexpr_function
def tile_layout(S: Spec) -> Any:
    return resident.tile_layout(S) if S.engine == "resident" else sharded.tile_layout(S)


@jit
def prefetch_coords(batch: Batch, coords: TileCoords, tile: Tile, S: tl.constexpr) -> Tiles:
    """The coordinates and the slot of each sector of the tile's inputs, one to a thread."""
    LAYOUT: tl.constexpr = gl.BlockedLayout([1, 1], [32 // S.block_b, S.block_b], [S.warps, 1], [0, 1])
    column = gl.arange(0, prefetch_sectors(S), gl.SliceLayout(1, LAYOUT))[:, None] * sector(S)
    row = cluster.batch_row(batch, tile, gl.arange(0, S.block_b, gl.SliceLayout(0, LAYOUT))[None, :], S)
    unit = cluster.shard(S) * S.block_h + column % S.block_h
    return locate(batch, coords.direction, unit, row, coords.start, coords.stop, S), column // S.block_h


@jit
def advance(state: Tile, x: Tiles, p: Program, coords: TileCoords, step: Tile, stages: Tiles, S: tl.constexpr) -> Tile:
    """One step, whose operands arrive in stages[0] and leave in stages[1]."""
    if S.backward:
        return backward_step(state, x, p, coords, step, stages, S)
    else:
        return forward_step(state, x, p, coords, step, stages, S)


@jit
def begin(state: Tile, p: Program, coords: TileCoords, stage: Tiles, S: tl.constexpr) -> Tile:
    if S.backward:
        zero = gl.full([S.block_h, S.block_b], 0, gl.float32, tile_layout(S))
        send(stage, 0, (zero, zero, zero), S)
    else:
        state = steps.begin(state, p.batch, p.buffers, coords, S)
        send(stage, 0, (masked(state, p.batch, coords),), S)
    return state


@jit
def own_units(S: tl.constexpr) -> Tile:
    return cluster.shard(S) * S.block_h + gl.arange(0, S.block_h, gl.SliceLayout(1, tile_layout(S)))[:, None]


@jit
def tile_coords(batch: Batch, direction: Tile, tile: Tile, start: Tile, stop: Tile, S: tl.constexpr) -> TileCoords:
    row = cluster.batch_row(batch, tile, gl.arange(0, S.block_b, gl.SliceLayout(0, tile_layout(S)))[None, :], S)
    return locate(batch, direction, own_units(S), row, start, stop, S)


@jit
def load_weights(weights: Weights, direction: Tile, S: tl.constexpr, row_peaks: Tiles = None) -> Tiles:
    w_hh, first = of_direction(weights.w_hh, direction, S.hidden, S), cluster.shard(S) * S.block_h
    w, peaks = (), ()  # type: Tiles, Tiles
    for gate in gl.static_range(3):
        if S.operand_format == "fp16x1":
            tiles, peak = load_gate(w_hh, gate, first, S, of_direction(row_peaks, direction, 1, S))
            peaks = peaks + (load_peaks(of_direction(row_peaks, direction, 1, S), gate, own_units(S), S),)
        else:
            tiles, peak = load_gate(w_hh, gate, first, S)
        w = w + (tiles,)
        if S.operand_format == "fp16x2":
            peaks = peaks + (gl.convert_layout(peak, gl.SliceLayout(1, tile_layout(S)), assert_trivial=False)[:, None],)
    return w, peaks, load_biases(weights, direction, own_units(S), S)


@jit
def resident_step(
    state: Tile, x: Tiles, p: Program, coords: TileCoords, step: Tile, stages: Tiles, extras: Tiles, S: tl.constexpr
) -> Tile:
    sector_coords, w_ih = extras
    steps.prefetch_inputs(p.batch, p.buffers, sector_coords, step + S.prefetch_depth, S)
    return advance(state, steps.project(x, w_ih, S) if S.inputs > 0 else x, p, coords, step, stages, S)


@jit
def resident_steps(
    state: Tile, inputs: Tiles, p: Program, coords: TileCoords, extras: Tiles, scaling: Tiles, S: tl.constexpr
) -> Tile:
    """All steps, two an iteration. Two stages alternate, so a step needs one barrier. A step past T does nothing."""
    TWO_EARLY: tl.constexpr = len(inputs) == 2
    # The loop's end moves or repacks inputs and would wait for a recent load, so the first step loads for both.
    TOGETHER: tl.constexpr = TWO_EARLY or S.precision == "fp16" or S.precision == "bf16"
    batch, buffers, first, second = p.batch, p.buffers, inputs[0], inputs[len(inputs) - 1]
    even, odd = resident.allocate_stage(scaling, S), resident.allocate_stage(scaling, S)
    state = begin(state, p, coords, even, S)
    for step in range(0, batch.steps + S.backward, 2):
        x, next_x = first, second if TWO_EARLY else steps.load_inputs(batch, buffers, coords, step + 1, S)
        if TOGETHER:
            first = steps.load_inputs(batch, buffers, coords, step + 2, S)
        if TWO_EARLY:
            second = steps.load_inputs(batch, buffers, coords, step + 3, S)
        state = resident_step(state, x, p, coords, step, (even, odd), extras, S)
        if not TOGETHER:
            first = steps.load_inputs(batch, buffers, coords, step + 2, S)
        state = resident_step(state, next_x, p, coords, step + 1, (odd, even), extras, S)
    return state


@jit
def resident_gru(batch: Batch, buffers: Buffers, weights: Weights, S: tl.constexpr) -> None:
    w, weight_peaks, bias = load_weights(weights, gl.program_id(2), S)
    p = Program(batch, buffers, w, bias)
    coords = tile_coords(batch, gl.program_id(2), gl.program_id(0), gl.to_tensor(0), batch.steps, S)
    w_ih = steps.load_narrow_weights(weights, coords.direction, coords.unit, S)
    extras = (prefetch_coords(batch, coords, gl.program_id(0), S), w_ih)
    # Inputs are loaded a step early, or two where a step is shorter than L2's latency.
    inputs = (steps.load_inputs(batch, buffers, coords, coords.start, S),)  # type: Tiles
    if S.block_b == 2 and S.block_h <= 64 and S.smem_tiles == 0:
        inputs = inputs + (steps.load_inputs(batch, buffers, coords, coords.start + 1, S),)
    state = load_initial(batch, buffers, coords, S)
    scalings = resident.plan_scaling(weight_peaks, bias, state, batch, coords, weights, S)
    # Each way to scale has a loop of its own, because a branch in the step would lie on its critical path.
    if len(scalings) == 1:
        state = resident_steps(state, inputs, p, coords, extras, scalings[0], S)
    elif scalings[2]:
        state = resident_steps(state, inputs, p, coords, extras, scalings[1], S)
    else:
        state = resident_steps(state, inputs, p, coords, extras, scalings[0], S)
    store_state(buffers.final, state, batch, coords, S)


@jit
def resume(p: Program, coords: TileCoords, tile: Tile, scratch: Scratch, partials: Tiles, S: tl.constexpr) -> Tile:
    """Take up a tile's state where the previous launch left it."""
    if coords.start == 0:
        state = load_initial(p.batch, p.buffers, coords, S)
    else:
        state = load_state(scratch.carry, p.batch, coords, S)
    first = sharded.stage_start(scratch.exchange, 0, tile, gl.cdiv(p.batch.rows, S.block_b), S)
    return begin(state, p, coords, sharded.Stage(first, partials), S)


@jit
def sharded_step(
    state: Tile, x: Tiles, p: Program, coords: TileCoords, tile: Tile, step: Tile, memory: Tiles, S: tl.constexpr
) -> Tile:
    exchange, partials = memory
    tiles, index = gl.cdiv(p.batch.rows, S.block_b), step - coords.start
    sharded.prefetch_stage(
        sharded.stage_start(exchange, index + S.prefetch_depth, tile, tiles, S),
        step + S.prefetch_depth <= coords.stop,
        S,
    )
    incoming = sharded.Stage(sharded.stage_start(exchange, index, tile, tiles, S), partials)
    outgoing = sharded.Stage(sharded.stage_start(exchange, index + 1, tile, tiles, S), partials)
    return advance(state, x, p, coords, step, (incoming, outgoing), S)


@jit
def sharded_gru(
    batch: Batch, buffers: Buffers, weights: Weights, scratch: Scratch, start: Tile, stop: Tile, S: tl.constexpr
) -> None:
    """Steps [start, stop). With `multi_tile`, a program works on several row tiles at each step."""
    direction = gl.program_id(2) if scratch.direction is None else scratch.direction
    if S.groups > 1 and scratch.direction is not None:
        direction += gl.program_id(2)
    w, weight_peaks, bias = load_weights(weights, direction, S, scratch.weight_peaks)
    p = Program(batch, buffers, w, bias)
    partials = sharded.allocate_partials(weight_peaks, S)
    memory = (scratch.exchange, partials)
    if S.multi_tile:
        first, tiles, groups = gl.program_id(0), gl.cdiv(batch.rows, S.block_b), gl.num_programs(0)
        for tile in range(first, tiles, groups):
            coords = tile_coords(batch, direction, tile, start, stop, S)
            store_state(scratch.carry, resume(p, coords, tile, scratch, partials, S), batch, coords, S)
        for step in range(start, stop + S.backward):
            for tile in range(first, tiles, groups):
                barrier()  # where two warps hold the same elements, only one of them stored the carry
                coords = tile_coords(batch, direction, tile, start, stop, S)
                x = steps.load_inputs(batch, buffers, coords, step, S)
                steps.prefetch_inputs(
                    batch, buffers, prefetch_coords(batch, coords, tile, S), step + S.prefetch_depth, S
                )
                state = sharded_step(load_state(scratch.carry, batch, coords, S), x, p, coords, tile, step, memory, S)
                store_state(scratch.carry, state, batch, coords, S)
        barrier()
        for tile in range(first, tiles, groups):
            coords = tile_coords(batch, direction, tile, start, stop, S)
            store_state(buffers.final, load_state(scratch.carry, batch, coords, S), batch, coords, S)
    else:
        tile = gl.program_id(0)
        coords = tile_coords(batch, direction, tile, start, stop, S)
        sector_coords, x = prefetch_coords(batch, coords, tile, S), steps.load_inputs(batch, buffers, coords, start, S)
        state = resume(p, coords, tile, scratch, partials, S)
        for step in range(start, stop + S.backward):
            upcoming = steps.load_inputs(batch, buffers, coords, step + 1, S)
            steps.prefetch_inputs(batch, buffers, sector_coords, step + S.prefetch_depth, S)
            state = sharded_step(state, x, p, coords, tile, step, memory, S)
            x = upcoming
        store_state(scratch.carry, state, batch, coords, S)
        store_state(buffers.final, state, batch, coords, S)


@jit
def cluster_gru(batch: Batch, buffers: Buffers, weights: Weights, row_peaks: Tiles, S: tl.constexpr) -> None:
    """All steps of `sharded`, where the programs that share rows are a thread-block cluster."""
    mailbox = cluster.initialise(batch, S)
    w, weight_peaks, bias = load_weights(weights, gl.program_id(2), S, row_peaks)
    p = Program(batch, buffers, w, bias)
    partials = sharded.allocate_partials(weight_peaks, S)
    coords = tile_coords(batch, gl.program_id(2), 0, gl.to_tensor(0), batch.steps, S)
    sector_coords, x = prefetch_coords(batch, coords, 0, S), steps.load_inputs(batch, buffers, coords, coords.start, S)
    state = load_initial(batch, buffers, coords, S)
    cluster_wait()
    state = begin(state, p, coords, sharded.Stage(mailbox, partials), S)
    if S.backward and not S.reset_after:  # the first stage's last operand has no product
        cluster.wait(mailbox, 2, sharded.exchange_dtype(S), S)
    for step in range(batch.steps + S.backward):
        incoming = sharded.Stage(cluster.at_step(mailbox, step, S), partials)
        outgoing = sharded.Stage(cluster.at_step(mailbox, step + 1, S), partials)
        steps.prefetch_inputs(batch, buffers, sector_coords, step + S.prefetch_depth, S)
        cluster.wait(incoming.exchange, 0, sharded.exchange_dtype(S), S)
        upcoming = steps.load_inputs(batch, buffers, coords, step + 1, S)  # after the wait, which they would lengthen
        state, x = advance(state, x, p, coords, step, (incoming, outgoing), S), upcoming
    store_state(buffers.final, state, batch, coords, S)
    cluster.close(cluster.at_step(mailbox, batch.steps + S.backward, S), sharded.exchange_dtype(S), S)
