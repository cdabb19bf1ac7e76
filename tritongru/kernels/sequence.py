"""Where a tile's data is at each step, and which of its elements take part: directions, lengths and packing.

With G groups, the direction axis has D * G entries, ordered by direction and then by group.

Nothing here depends on a tile's layout or orientation, so Gluon and plain Triton kernels share it.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from .dialect import Tile, Tiles
from .records import Batch, Buffers, Strided, Weights


class TileCoords(NamedTuple):
    """The elements that a program works on, and the steps [start, stop) that this launch covers."""

    direction: Tile
    unit: Tile
    row: Tile
    length: Tile  # 0 for a row past the batch; T + 1 for a length out of range
    start: Tile
    stop: Tile
    state_mask: Tile


class StepMask(NamedTuple):
    """Where a tile is in time at one step, and which of its elements take part."""

    t: Tile
    origin: Tile  # what the time stride multiplies
    live: Tile  # elements that take this step
    stored: Tile  # elements that exist in memory: the live ones and any padding


class Biases(NamedTuple):
    r: Tile
    z: Tile
    x_n: Tile
    h_n: Tile
    gain_ih: Tiles  # LayerNorm's, for each gate, or empty
    gain_hh: Tiles


@triton.constexpr_function
def vector(width: int) -> int:
    return math.gcd(width, 8)


@triton.jit
def widen(x: Tile) -> Tile:
    return x if x.dtype == tl.float64 else x.to(tl.float32)


@triton.jit
def direction_and_group(direction: Tile, S: tl.constexpr) -> Tiles:
    """The two parts of an index along the direction axis."""
    return direction // S.groups, (direction % S.groups).to(tl.int64)


@triton.jit
def of_direction(pointers: Tiles, direction: Tile, COLUMNS: tl.constexpr, S: tl.constexpr) -> Tile:
    """The (3H, COLUMNS) weights at an index along the direction axis."""
    if S.groups > 1:
        direction, group = direction_and_group(direction, S)
    if len(pointers) == 1:
        start = pointers[0]
    else:
        start = tl.where(direction == 0, pointers[0], pointers[1])
    if S.groups > 1:
        start += group * (3 * S.hidden * COLUMNS)
    return start


@triton.jit
def row_lengths(batch: Batch, row: Tile) -> Tile:
    if batch.lengths is None:
        return tl.where(row < batch.rows, batch.steps, 0)
    else:
        length = tl.load(batch.lengths + row, row < batch.rows, 0)
        return tl.where((length < 0) | (length > batch.steps), batch.steps + 1, length.to(tl.int32))


@triton.jit
def locate(batch: Batch, direction: Tile, unit: Tile, row: Tile, start: Tile, stop: Tile, S: tl.constexpr) -> Tiles:
    coords = TileCoords(direction, unit, row, row_lengths(batch, row), start, stop, tl.cast(1.0, tl.float32))
    if batch.mask is None:
        return coords
    else:
        return TileCoords(direction, unit, row, coords.length, start, stop, load_state(batch.mask, batch, coords, S))


@triton.jit
def masked(x: Tile, batch: Batch, coords: TileCoords) -> Tile:
    """An operand on its way into a forward product, or the result of a backward one."""
    return x if batch.mask is None else x * coords.state_mask


@triton.jit
def is_reverse(coords: TileCoords, S: tl.constexpr) -> Tile:
    if S.directions == 1:
        return tl.cast(S.reverse, tl.int1)
    else:
        return coords.direction == 1 if S.groups == 1 else coords.direction >= S.groups


@triton.jit
def real_units(mask: Tile, coords: TileCoords, S: tl.constexpr) -> Tile:
    if S.hidden % S.block_h == 0 and S.hidden % (S.k_warps * S.block_k) == 0:
        return mask
    else:
        return mask & (coords.unit < S.hidden)


@triton.jit
def step_mask(batch: Batch, coords: TileCoords, step: Tile, S: tl.constexpr) -> StepMask:
    """Any step may be asked for: outside the launch's range nothing is live or stored."""
    t = tl.where(is_reverse(coords, S) != S.backward, batch.steps - 1 - step, step)
    inside = (step - coords.start).to(tl.uint32) < (coords.stop - coords.start).to(tl.uint32)
    # Unsigned, which halves the multiplications of an address. A negative t is never live.
    origin = t.to(tl.uint32).to(tl.int64) if batch.offsets is None else tl.load(batch.offsets + t, inside, 0)
    exists = real_units(inside & (coords.row < batch.rows), coords, S)
    live = exists if batch.lengths is None else real_units(inside & (t < coords.length), coords, S)
    return StepMask(t, origin, live, exists if S.padded else live)


@triton.jit
def address(
    sequence: Strided,
    coords: TileCoords,
    origin: Tile,
    WIDTH: tl.constexpr,
    S: tl.constexpr,
    BY_UNIT: tl.constexpr = True,
) -> Tile:
    """Pointers to the tile in a sequence's first slot. A row's units share its first value if WIDTH is 1."""
    if S.groups == 1:
        fixed = coords.direction.to(tl.int64) * sequence.direction
    else:
        direction, group = direction_and_group(coords.direction, S)
        fixed = direction.to(tl.int64) * sequence.direction[0] + group * sequence.direction[1]
    fixed += coords.row.to(tl.int64) * sequence.row
    pointers = sequence.data + fixed * vector(WIDTH) + (coords.unit if BY_UNIT and WIDTH > 1 else coords.unit * 0)
    return pointers + origin * (sequence.time * vector(WIDTH))


@triton.jit
def write(
    sequence: Strided, FIRST: tl.constexpr, values: Tiles, coords: TileCoords, now: StepMask, S: tl.constexpr
) -> None:
    """Store H-wide slots, from slot FIRST on, in the padding too."""
    pointers = address(sequence, coords, now.origin, S.hidden, S)
    for i in tl.static_range(len(values)):
        tl.store(pointers + (FIRST + i) * S.hidden, values[i].to(pointers.dtype.element_ty), now.stored)


@triton.jit
def blank_padding(value: Tile, now: StepMask, S: tl.constexpr) -> Tile:
    """Zero the padding of what the user or a product reads whole. The time loop itself never loads the padding."""
    return tl.where(now.live, value, 0.0) if S.padded else value


@triton.jit
def state_elements(batch: Batch, coords: TileCoords, S: tl.constexpr) -> Tiles:
    """Offsets and mask of the tile in a (D, B, G * H) state."""
    if S.groups == 1:
        vectors = coords.direction.to(tl.int64) * batch.rows + coords.row
    else:
        direction, group = direction_and_group(coords.direction, S)
        vectors = (direction.to(tl.int64) * batch.rows + coords.row) * S.groups + group
    offsets = vectors * S.hidden + coords.unit
    return offsets, real_units(coords.row < batch.rows, coords, S)


@triton.jit
def load_state(state: Tile, batch: Batch, coords: TileCoords, S: tl.constexpr, wanted: Tile = True) -> Tile:
    offsets, mask = state_elements(batch, coords, S)
    return widen(tl.load(state + offsets, mask & wanted, 0.0))


@triton.jit
def store_state(state: Tile, value: Tile, batch: Batch, coords: TileCoords, S: tl.constexpr) -> None:
    offsets, mask = state_elements(batch, coords, S)
    tl.store(state + offsets, value.to(state.dtype.element_ty), mask)


@triton.jit
def load_initial(batch: Batch, buffers: Buffers, coords: TileCoords, S: tl.constexpr) -> Tile:
    return load_state(buffers.initial, batch, coords, S, buffers.has_initial != 0)


@triton.jit
def load_bias(pointers: Tiles, GATE: tl.constexpr, direction: Tile, unit: Tile, S: tl.constexpr) -> Tile:
    if pointers is None:
        return tl.cast(0.0, tl.float32)
    else:
        return widen(tl.load(of_direction(pointers, direction, 1, S) + GATE * S.hidden + unit, unit < S.hidden, 0.0))


@triton.jit
def load_gains(pointers: Tiles, direction: Tile, unit: Tile, S: tl.constexpr) -> Tiles:
    gains = ()  # type: Tiles
    for gate in tl.static_range(0 if pointers is None else 3):
        gains = gains + (load_bias(pointers, gate, direction, unit, S),)
    return gains


@triton.jit
def load_biases(weights: Weights, direction: Tile, unit: Tile, S: tl.constexpr) -> Biases:
    r = load_bias(weights.b_ih, 0, direction, unit, S) + load_bias(weights.b_hh, 0, direction, unit, S)
    z = load_bias(weights.b_ih, 1, direction, unit, S) + load_bias(weights.b_hh, 1, direction, unit, S)
    x_n, h_n = load_bias(weights.b_ih, 2, direction, unit, S), load_bias(weights.b_hh, 2, direction, unit, S)
    if S.norms == 1:  # the reset gate multiplies all of the candidate
        x_n, h_n = tl.cast(0.0, tl.float32), x_n + h_n
    gain_ih, gain_hh = load_gains(weights.gain_ih, direction, unit, S), load_gains(weights.gain_hh, direction, unit, S)
    return Biases(r, z, x_n, h_n, gain_ih, gain_hh)
