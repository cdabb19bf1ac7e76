"""LayerNorm: its arithmetic within a step, and the kernels that run outside the time loop.

A product W v has the mean w v, where w is the mean of W's rows. So `centre` subtracts w from every row, and the
products of those weights have a mean of zero. A large mean then never meets a rounding. A step needs one sum for each
row, to which padded units add zero: of the squares in forward, and of gradient times value in backward.

The separate form's norm of the input projection does not depend on the state, so `normalise_input` applies it first.

A *triple* is a tile for each of the three gates.
"""

import triton
import triton.language as tl

from .dialect import Tile, Tiles, inverse_sqrt
from .operands import zeros
from .records import Epsilon, Positions, Weights
from .sequence import direction_and_group, of_direction, widen


@triton.jit
def inner(a: Tiles, b: Tiles) -> Tile:
    """Each unit's share of the inner product of two triples."""
    return widen(a[0]) * widen(b[0]) + widen(a[1]) * widen(b[1]) + widen(a[2]) * widen(b[2])


@triton.jit
def times(a: Tiles, b: Tiles) -> Tiles:
    return widen(a[0]) * b[0], widen(a[1]) * b[1], widen(a[2]) * b[2]


@triton.jit
def inverse_std(sum_of_squares: Tile, eps: Epsilon, S: tl.constexpr) -> Tile:
    variance = sum_of_squares * (1 / (3 * S.hidden))
    if S.precision == "fp64":
        return 1 / tl.sqrt(variance + eps.bits.to(tl.float64, bitcast=True))
    else:
        return inverse_sqrt(variance + eps.bits.to(tl.int32).to(tl.float32, bitcast=True))


@triton.jit
def largest_factors(gains: Tiles, eps: Epsilon, S: tl.constexpr) -> Tiles:
    """The most by which the norm and its gains can multiply each gate's product."""
    most = inverse_std(0.0, eps, S)
    return tl.abs(gains[0]) * most, tl.abs(gains[1]) * most, tl.abs(gains[2]) * most


@triton.jit
def normalise_backward(gradient: Tile, normalised: Tile, inverse: Tile, inner_product: Tile, S: tl.constexpr) -> Tile:
    """The gradient of a centred product, from that of its normalised value and the row's sum of gradient * value."""
    return widen(inverse) * (gradient - widen(normalised) * (inner_product * (1 / (3 * S.hidden))))


@triton.jit
def centre_columns(weights: Tiles, centred: Tiles, tile: Tile, COLUMNS: tl.constexpr, S: tl.constexpr) -> None:
    GATES: tl.constexpr = 3 * S.hidden
    column = tile * S.block_h + tl.arange(0, S.block_h)[None, :]
    row = tl.arange(0, S.block_b)[:, None].to(tl.int64)
    source = of_direction(weights, tl.program_id(2), COLUMNS, S) + column
    target = of_direction(centred, tl.program_id(2), COLUMNS, S) + column
    # Differences from the first row are small even if the mean is large, so their sum loses nothing.
    first = widen(tl.load(source, column < COLUMNS, 0.0))
    total = tl.full([S.block_b, S.block_h], 0.0, first.dtype)
    for start in range(0, GATES, S.block_b):
        mask = (start + row < GATES) & (column < COLUMNS)
        total += tl.where(mask, widen(tl.load(source + (start + row) * COLUMNS, mask, 0.0)) - first, 0.0)
    mean = tl.sum(total, 0)[None, :] * (1 / GATES)
    for start in range(0, GATES, S.block_b):
        mask = (start + row < GATES) & (column < COLUMNS)
        values = widen(tl.load(source + (start + row) * COLUMNS, mask, 0.0)) - first - mean
        tl.store(target + (start + row) * COLUMNS, values.to(target.dtype.element_ty), mask)


@triton.jit
def centre(weights: Weights, w_ih: Tiles, w_hh: Tiles, S: tl.constexpr) -> None:
    """Writes both matrices without their mean rows. The grid is (column tiles of both, 1, D * G)."""
    INPUT_TILES: tl.constexpr = (S.inputs + S.block_h - 1) // S.block_h
    if tl.program_id(0) < INPUT_TILES:
        centre_columns(weights.w_ih, w_ih, tl.program_id(0), S.inputs, S)
    else:
        centre_columns(weights.w_hh, w_hh, tl.program_id(0) - INPUT_TILES, S.hidden, S)


@triton.jit
def own_positions(order: Positions, S: tl.constexpr) -> Tiles:
    """The rows of a (D * G, N, ...) buffer that this program takes, and which of them exist."""
    position = tl.program_id(0).to(tl.int64) * S.block_b + tl.arange(0, S.block_b)[:, None]
    return tl.program_id(2) * order.size + position, position < order.size


@triton.jit
def normalise_input(gates: Tile, saved: Tile, eps: Epsilon, order: Positions, S: tl.constexpr) -> None:
    """Normalises the input projection: in place, or into `saved` if there is one. The grid is (tiles, 1, D * G)."""
    GATES: tl.constexpr = 3 * S.hidden
    row, exists = own_positions(order, S)
    source, total = gates + row * GATES, zeros(S.block_b, S.block_h, S)
    target = source if saved is None else saved + (row * S.slots.saved_count + S.slots.input_norm) * S.hidden
    for start in range(0, GATES, S.block_h):
        column = start + tl.arange(0, S.block_h)[None, :]
        values = widen(tl.load(source + column, exists & (column < GATES), 0.0))
        total += values * values
    inverse = inverse_std(tl.sum(total, 1)[:, None], eps, S)
    for start in range(0, GATES, S.block_h):
        column = start + tl.arange(0, S.block_h)[None, :]
        values = widen(tl.load(source + column, exists & (column < GATES), 0.0)) * inverse
        tl.store(target + column, values.to(gates.dtype.element_ty), exists & (column < GATES))
    if saved is not None:
        tl.store(target + GATES, inverse.to(gates.dtype.element_ty), exists)


@triton.jit
def load_columns(pointers: Tiles, start: Tile, live: Tile, S: tl.constexpr) -> Tiles:
    """Some columns' gradients, normalised values and gains, and then the columns."""
    d_at, saved_at, gain = pointers
    column = start + tl.arange(0, S.block_h)[None, :]
    inside = column < 3 * S.hidden
    d, normalised = tl.load(d_at + column, live & inside, 0.0), tl.load(saved_at + column, live & inside, 0.0)
    return widen(d), widen(normalised), widen(tl.load(gain + column, inside, 0.0)), column


@triton.jit
def lacks_inverse(saved_at: Tile, live: Tile, S: tl.constexpr) -> Tile:
    """For each row, whether the gradient of its recurrent product is stored without the factor 1 / std.

    In the separate form a zero state has no variance, so that factor could overflow fp16, and the weight gradient would
    be infinity times zero. It is zero for any finite factor.
    """
    if S.norms == 2 and S.precision == "fp16":
        size = zeros(S.block_b, 1, S)
        for start in range(0, S.hidden, S.block_h):
            unit = start + tl.arange(0, S.block_h)[None, :]
            state = tl.load(saved_at + S.slots.state * S.hidden + unit, live & (unit < S.hidden), 0.0)
            size += tl.sum(tl.abs(widen(state)), 1)[:, None]
        return size == 0
    else:
        return tl.cast(0, tl.int1)


@triton.jit
def go_back(pointers: Tiles, sums: Tile, live: Tile, without_inverse: Tile, S: tl.constexpr) -> None:
    """One norm's 3H columns, read twice: for the rows' sums, and for the results."""
    GATES: tl.constexpr = 3 * S.hidden
    inverse = widen(tl.load(pointers[1] + GATES, live, 0.0))  # its slot follows the triple's
    inverse = tl.where(without_inverse, 1.0, inverse)
    total, offset, inner_product = zeros(S.block_b, 1, S), zeros(S.block_b, 1, S), zeros(S.block_b, 1, S)
    for start in range(0, GATES, S.block_h):
        d, normalised, gain, column = load_columns(pointers, start, live, S)
        total += tl.sum(d * gain, 1)[:, None]
        offset += tl.sum(normalised, 1)[:, None]
        inner_product += tl.sum(d * gain * normalised, 1)[:, None]
    # The results must add up to zero, or weights with a large mean magnify what is left. The saved values nearly do.
    mean = (total - offset * inner_product * (1 / GATES)) * (1 / GATES)
    for start in range(0, GATES, S.block_h):
        d, normalised, gain, column = load_columns(pointers, start, live, S)
        d_product = normalise_backward(d * gain - mean, normalised, inverse, inner_product, S)
        tl.store(sums + column, tl.sum(d * normalised, 0)[None, :], column < GATES)
        tl.store(sums + S.norms * S.groups * GATES + column, tl.sum(d, 0)[None, :], column < GATES)
        tl.debug_barrier()  # the compiler may load an element in several threads, which all come before its store
        tl.store(pointers[0] + column, d_product.to(pointers[0].dtype.element_ty), live & (column < GATES))


@triton.jit
def norm_gradients(d_gates: Tile, saved: Tile, weights: Weights, sums: Tile, order: Positions, S: tl.constexpr) -> None:
    """Turns the gradients of the pre-activations into those of the products, in place, for a tile of positions.

    It also writes the tile's share of the gains' and the biases' gradients: `sums` is (tile, D, 2, norm, G, 3H).
    The grid is (position tiles, norms, D * G).
    """
    H: tl.constexpr = S.hidden
    scan, norm = tl.program_id(2), tl.program_id(1)
    position, live = own_positions(order, S)
    d_at, saved_at = d_gates + position * (S.slots.gradient_count * H), saved + position * (S.slots.saved_count * H)
    if S.padded:  # the time loop saves a 1 / std of zero in the padding, where the input's values may be NaN
        live = tl.load(saved_at + S.slots.candidate_term * H, live, 0.0) != 0
    direction, group = direction_and_group(scan, S)
    row = (tl.program_id(0).to(tl.int64) * S.directions + direction) * (2 * S.norms) + norm
    sums += (row * S.groups + group) * (3 * H)
    if norm == S.norms - 1:
        gain_hh = of_direction(weights.gain_hh, scan, 1, S)
        go_back((d_at + S.slots.d_recurrent_rz * H, saved_at, gain_hh), sums, live, lacks_inverse(saved_at, live, S), S)
    elif S.norms == 2:
        gain_ih = of_direction(weights.gain_ih, scan, 1, S)
        go_back((d_at, saved_at + S.slots.input_norm * H, gain_ih), sums, live, tl.cast(0, tl.int1), S)
