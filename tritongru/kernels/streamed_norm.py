"""What `streamed` keeps between the two phases of a step with LayerNorm, while a row's sums are not yet known.

The buffer is (direction, row tile at once, row, column), in the precision of the gate arithmetic. A row holds a triple
of padded width, and then each strip's share of the row's sum. A `grid_barrier` lies between a store and any load.
"""

import triton
import triton.language as tl

from .dialect import Spec, Tile, Tiles
from .sequence import TileCoords
from .strips import strip_units


@triton.constexpr_function
def share_units(S: Spec) -> int:
    return strip_units(S) if S.strips else S.block_h


@triton.constexpr_function
def share_slots(S: Spec) -> int:
    """The strips of a row, rounded up to a power of two and to whole vectors."""
    return max(4, 1 << (S.padded_hidden // share_units(S) - 1).bit_length())


@triton.constexpr_function
def row_size(S: Spec) -> int:
    return 3 * S.padded_hidden + share_slots(S)


@triton.jit
def own_rows(buffer: Tile, coords: TileCoords, S: tl.constexpr) -> Tile:
    tile = tl.program_id(2).to(tl.int64) * tl.num_programs(0) + tl.program_id(0)
    return buffer + (tile * S.block_b + (coords.row & S.block_b - 1)) * row_size(S)


@triton.jit
def store(buffer: Tile, triple: Tiles, shares: Tile, coords: TileCoords, S: tl.constexpr) -> None:
    rows = own_rows(buffer, coords, S)
    for i in tl.static_range(3):
        tl.store(rows + i * S.padded_hidden + coords.unit, triple[i])
    at = rows + 3 * S.padded_hidden + coords.unit // share_units(S)
    total, _ = tl.broadcast(tl.sum(shares, 1)[:, None], at)
    tl.store(at, total, coords.unit % share_units(S) == 0)


@triton.jit
def load(buffer: Tile, coords: TileCoords, S: tl.constexpr) -> Tiles:
    """The triple, and the rows' sums. Every program adds the shares in the same order."""
    rows, strip = own_rows(buffer, coords, S), tl.arange(0, share_slots(S))[None, :]
    triple = ()  # type: Tiles
    for i in tl.static_range(3):
        triple = triple + (tl.load(rows + i * S.padded_hidden + coords.unit),)
    shares = tl.load(rows + 3 * S.padded_hidden + strip, strip < S.padded_hidden // share_units(S), 0.0)
    return triple, tl.sum(shares, 1)[:, None]
