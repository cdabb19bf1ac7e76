"""The forward pass of a one-step call with LayerNorm, in two launches. No program waits for another.

Centring the weights, as `norm` does for a time loop, would take longer than the step. So the first launch writes the
products as they are, to a (direction, row, norm, 3H) buffer in the precision of the gate arithmetic. In the second a
program owns whole rows, and finds their means and then their variances before it computes the gates.
"""

import triton
import triton.language as tl

from . import norm, steps
from .dialect import Tile, Tiles
from .one_step import input_products, state_products, tile_coords
from .operands import zeros
from .records import Batch, Buffers, Weights
from .sequence import TileCoords, load_biases, load_initial, step_mask, store_state, write


@triton.jit
def own_elements(products: Tile, NORM: tl.constexpr, batch: Batch, coords: TileCoords, S: tl.constexpr) -> Tiles:
    """Pointers to the tile in a norm's first gate, and its mask. Norm 1 is the separate form's, of the input."""
    row = coords.direction.to(tl.int64) * batch.rows + coords.row
    exists = (coords.row < batch.rows) & (coords.unit < S.hidden)
    return products + (row * S.norms + NORM) * (3 * S.hidden) + coords.unit, exists


@triton.jit
def store_triple(
    products: Tile, NORM: tl.constexpr, triple: Tiles, batch: Batch, coords: TileCoords, S: tl.constexpr
) -> None:
    at, exists = own_elements(products, NORM, batch, coords, S)
    for i in tl.static_range(3):
        tl.store(at + i * S.hidden, triple[i], exists)


@triton.jit
def load_centred(
    products: Tile, NORM: tl.constexpr, mean: Tiles, batch: Batch, coords: TileCoords, S: tl.constexpr
) -> Tiles:
    at, exists = own_elements(products, NORM, batch, coords, S)
    triple = ()  # type: Tiles
    for i in tl.static_range(3):
        triple = triple + (tl.where(exists, tl.load(at + i * S.hidden, exists, 0.0) - mean[0] - mean[1], 0.0),)
    return triple


@triton.jit
def step_products(batch: Batch, buffers: Buffers, weights: Weights, products: Tile, S: tl.constexpr) -> None:
    """The grid is (row tiles, unit tiles, directions), and `buffers.gates` is the input itself."""
    coords, zero = tile_coords(batch, tl.program_id(1) * S.block_h, S.block_h, S), zeros(S.block_b, S.block_h, S)
    sums = input_products(batch, buffers, weights, coords, S)
    if S.norms == 2:
        store_triple(products, 1, sums, batch, coords, S)
        sums = (zero, zero, zero)
    store_triple(products, 0, state_products(sums, batch, buffers, weights, coords, S), batch, coords, S)


@triton.jit
def statistics(products: Tile, NORM: tl.constexpr, batch: Batch, S: tl.constexpr) -> Tiles:
    """Each row's mean as a sum of two terms, and its sum of squares around that mean.

    The second pass finds what the first has missed, which would matter if the mean is large.
    """
    mean = (zeros(S.block_b, 1, S), zeros(S.block_b, 1, S))
    for _ in tl.static_range(2):
        total, squares = zeros(S.block_b, S.block_h, S), zeros(S.block_b, S.block_h, S)
        for unit in range(0, S.hidden, S.block_h):
            coords = tile_coords(batch, tl.cast(unit, tl.int32), S.block_h, S)
            triple = load_centred(products, NORM, mean, batch, coords, S)
            total += triple[0] + triple[1] + triple[2]
            squares += norm.inner(triple, triple)
        mean = (mean[0] + mean[1], tl.sum(total, 1)[:, None] * (1 / (3 * S.hidden)))
    return mean, tl.maximum(tl.sum(squares, 1)[:, None] - mean[1] * mean[1] * (3 * S.hidden), 0.0)


@triton.jit
def step_after_products(batch: Batch, buffers: Buffers, weights: Weights, products: Tile, S: tl.constexpr) -> None:
    """The grid is (row tiles, 1, directions)."""
    mean, squares = statistics(products, 0, batch, S)
    if S.norms == 2:
        input_mean, input_squares = statistics(products, 1, batch, S)
        inverse = norm.inverse_std(input_squares, batch.norm_eps, S)
    for unit in range(0, S.hidden, S.block_h):
        coords, zero = tile_coords(batch, tl.cast(unit, tl.int32), S.block_h, S), zeros(S.block_b, S.block_h, S)
        now, projection = step_mask(batch, coords, coords.start, S), (zero, zero, zero)
        if S.norms == 2:
            projection = norm.times(
                load_centred(products, 1, input_mean, batch, coords, S), (inverse, inverse, inverse)
            )
            if buffers.saved is not None:
                write(buffers.saved, S.slots.input_norm, projection + (inverse + zero,), coords, now, S)
        inputs = steps.ForwardInputs(projection, steps.load_scale(batch, coords, now, S), steps.no_entry())
        h = steps.begin(load_initial(batch, buffers, coords, S), batch, buffers, coords, S)
        triple = load_centred(products, 0, mean, batch, coords, S)
        bias = load_biases(weights, coords.direction, coords.unit, S)
        h, values = steps.forward(h, triple, inputs, bias, batch, coords, now, S, squares)
        steps.record_forward(values, batch, buffers, coords, coords.start, S)
        store_state(buffers.final, h, batch, coords, S)
