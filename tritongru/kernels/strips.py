"""How `streamed` divides a large tile into strips, whose gates it computes one after the other.

A product needs a large tile, or it waits for L2. The gates need a small one, or they spill. So a tile's sums stay in
the registers, and the gates take them one strip at a time. A strip has half of the rows, and 16 or 32 units.

`wgmma` gives a warp 16 rows, and a thread two neighbouring columns in every 8 of two of those rows. Loads and stores
want a whole vector in each thread. A strip's rows and the order of the weights' columns are chosen so that the two
agree, and then no value passes through shared memory. Only speed depends on that: any layout gives the same results.

A tile's `corner` is the number of its row tile, and its first unit. Without `Spec.strips`, the tile is its only strip.
"""

import triton
import triton.language as tl

from . import steps
from .dialect import Spec, Tile, Tiles
from .records import Batch, Buffers
from .sequence import TileCoords, locate, store_state, vector


@triton.constexpr_function
def has_long_vectors(S: Spec) -> bool:
    """Whether a thread's 16 bytes are 8 units, and not 4."""
    return S.precision in ("fp16", "bf16") and S.hidden % 8 == 0


@triton.constexpr_function
def strip_units(S: Spec) -> int:
    """A vector for each of a row's four threads."""
    return 32 if has_long_vectors(S) else 16


@triton.constexpr_function
def strip_count(S: Spec) -> int:
    return 2 * S.block_h // strip_units(S) if S.strips else 1


@triton.constexpr_function
def log2(power_of_two: int) -> int:
    return power_of_two.bit_length() - 1


@triton.jit
def unit_of(column: Tile, S: tl.constexpr) -> Tile:
    """The unit whose sum a column of the product must hold."""
    if S.strips:
        UNITS: tl.constexpr = strip_units(S)
        pair, thread = column % UNITS // 8, column % 8 // 2
        column = column // UNITS * UNITS + thread * (UNITS // 4) + pair * 2 + column % 2
    return column


@triton.jit
def within(batch: Batch, corner: Tiles, row: Tile, unit: Tile, S: tl.constexpr) -> TileCoords:
    """The coordinates of these rows and units of a tile."""
    row, unit = corner[0] * S.block_b + row, tl.multiple_of(corner[1], tl.constexpr(S.block_h)) + unit
    if S.strips and S.hidden % 4 != 0:  # or the aligned exchange buffer would ask for another layout than all the rest
        unit = tl.multiple_of(unit, [1, vector(S.hidden)])
    return locate(batch, tl.program_id(2), unit, row, tl.cast(0, tl.int32), batch.steps, S)


@triton.jit
def whole_tile(batch: Batch, corner: Tiles, S: tl.constexpr) -> TileCoords:
    return within(batch, corner, tl.arange(0, S.block_b)[:, None], tl.arange(0, S.block_h)[None, :], S)


@triton.jit
def in_strip(batch: Batch, corner: Tiles, index: Tile, row: Tile, unit: Tile, S: tl.constexpr) -> TileCoords:
    """An even strip has each warp's first 8 rows, and the next strip the other 8 of the same units."""
    return within(batch, corner, row // 8 * 16 + index % 2 * 8 + row % 8, index // 2 * strip_units(S) + unit, S)


@triton.jit
def strip_coords(batch: Batch, corner: Tiles, index: Tile, S: tl.constexpr) -> TileCoords:
    if S.strips:
        row, unit = tl.arange(0, S.block_b // 2)[:, None], tl.arange(0, strip_units(S))[None, :]
        return in_strip(batch, corner, index, row, unit, S)
    else:
        return whole_tile(batch, corner, S)


@triton.jit
def strip_of(total: Tile, INDEX: tl.constexpr, S: tl.constexpr, IN_ORDER: tl.constexpr = False) -> Tile:
    """A strip of a tile of sums, whose columns follow `unit_of` unless they are IN_ORDER. It only renames registers."""
    if S.strips:
        UNITS: tl.constexpr = strip_units(S)
        COUNT: tl.constexpr = strip_count(S)
        # The axes are (warp, half of its rows, row, strip along the units, pair, thread, element of the pair).
        total = tl.reshape(total, [S.warps, 2, 8, COUNT // 2, UNITS // 8, 4, 2])
        total = tl.permute(total, [0, 2, 4, 5, 6, 3, 1]) if IN_ORDER else tl.permute(total, [0, 2, 5, 4, 6, 3, 1])
        for bit in tl.static_range(log2(COUNT)):
            total = tl.split(tl.reshape(total, [S.block_b // 2, UNITS, COUNT >> (bit + 1), 2]))[(INDEX >> bit) % 2]
        total = tl.reshape(total, [S.block_b // 2, UNITS])
    return total


@triton.jit
def strips_of(totals: Tiles, INDEX: tl.constexpr, S: tl.constexpr) -> Tiles:
    strips = ()  # type: Tiles
    for i in tl.static_range(len(totals)):
        strips = strips + (strip_of(totals[i], INDEX, S),)
    return strips


@triton.jit
def prefetch_tile(batch: Batch, buffers: Buffers, corner: Tiles, step: Tile, S: tl.constexpr) -> None:
    """Ask L2 for what the gates will read, so that it leaves DRAM during the product."""
    SECTOR: tl.constexpr = 256 // buffers.gates.data.dtype.element_ty.primitive_bitwidth
    row, unit = tl.arange(0, S.block_b)[:, None], tl.arange(0, S.block_h // SECTOR)[None, :] * SECTOR
    sectors = within(batch, corner, row, unit, S)
    for slot in tl.static_range(tl.constexpr(S.slots.saved_count if S.backward else 3)):
        steps.prefetch_inputs(batch, buffers, (sectors, slot), step, S)


@triton.jit
def store_carry(carry: Tile, state: Tile, batch: Batch, corner: Tiles, index: Tile, S: tl.constexpr) -> None:
    """A thread's 8 values take two vectors in fp32. Triton would move one to another thread, so they go as two rows."""
    if S.strips and has_long_vectors(S):
        ROWS: tl.constexpr = S.block_b // 2
        state = tl.reshape(tl.permute(tl.reshape(state, [ROWS, 4, 2, 4]), [2, 0, 1, 3]), [2 * ROWS, 16])
        row, column = tl.arange(0, 2 * ROWS)[:, None], tl.arange(0, 16)[None, :]
        coords = in_strip(batch, corner, index, row % ROWS, column // 4 * 8 + column % 4 + row // ROWS * 4, S)
    else:
        coords = strip_coords(batch, corner, index, S)
    store_state(carry, state, batch, coords, S)
