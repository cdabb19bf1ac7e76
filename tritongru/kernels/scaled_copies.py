"""Copies of fp32 matrices in the fp16x1 format, for the large products outside the time loop.

fp16 has TF32's 11 bits, at twice its rate and in half its traffic, and `wgmma` reads it either way round. A matrix is
scaled along the axis that its product sums over, as `scaling` describes, so the scales can be undone on the result.

The gate gradients enter two products. They are scaled by rows, which suits the input's gradient. The weight gradients
sum over those rows, so there each row of the other operand first takes on the inverse of that row's scale.

No program waits for another. These kernels are bound by memory.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .dialect import Tile, largest
from .operands import zeros
from .records import Pointer, Scalar
from .scaling import scale_for


class Matrix(NamedTuple):
    """Its last stride is 1. The width and the pitch count vectors of 8 elements, whose alignment is then known."""

    data: Pointer
    rows: Scalar
    width: Scalar
    pitch: Scalar


@triton.jit
def elements(matrix: Matrix, row: Tile, column: Tile) -> Tile:
    return matrix.data + row.to(tl.int64) * matrix.pitch * 8 + column


@triton.jit
def is_inside(matrix: Matrix, row: Tile, column: Tile) -> Tile:
    return (row < matrix.rows) & (column < matrix.width * 8)


@triton.jit
def finite_magnitude(tile: Tile) -> Tile:
    """An infinity or a NaN stays one at any scale, so it must not decide that of its neighbours."""
    return tl.where(tl.abs(tile) < float("inf"), tl.abs(tile), 0.0)


@triton.jit
def scale_rows(source: Matrix, target: Matrix, inverses: Tile, sums: Tile, S: tl.constexpr) -> None:
    """Each row gets a scale, whose inverse is stored, or 0 for a row of zeros. The target may lie over the source.

    A tile holds whole rows, and the programs take tiles in turn. `sums` is None, or gets each program's sum of rows.
    """
    column = tl.arange(0, S.block_h)[None, :]
    total = zeros(S.block_b, S.block_h, S)
    for first in range(tl.program_id(0) * S.block_b, source.rows, tl.num_programs(0) * S.block_b):
        row = first + tl.arange(0, S.block_b)[:, None]
        tile = tl.load(elements(source, row, column), is_inside(source, row, column), 0.0)
        total += tile
        peak = largest(finite_magnitude(tile), 1)[:, None]
        scale, inverse = scale_for(peak)
        tl.debug_barrier()  # all threads have read these rows
        tl.store(elements(target, row, column), (tile * scale).to(tl.float16), is_inside(source, row, column))
        tl.store(inverses + row, tl.where(peak > 0, inverse, 0.0), row < source.rows)
    if sums is not None:
        at = sums + tl.program_id(0) * source.width * 8 + column
        tl.store(at, tl.sum(total, 0)[None, :], column < source.width * 8)


@triton.jit
def load_weighted(source: Matrix, factors: Tile, row: Tile, column: Tile) -> Tile:
    """A row whose factor is 0 may hold anything, as the padding of an input does."""
    tile = tl.load(elements(source, row, column), is_inside(source, row, column), 0.0)
    if factors is not None:
        factor = tl.load(factors + row, row < source.rows, 0.0)
        tile = tl.where(factor > 0, tile * factor, 0.0)
    return tile


@triton.jit
def column_peaks(source: Matrix, factors: Tile, peaks: Tile, S: tl.constexpr) -> None:
    """The peaks (shares, columns) of the rows times their factors. The grid is (column tiles, shares of the rows)."""
    column = tl.program_id(0) * S.block_h + tl.arange(0, S.block_h)[None, :]
    peak = zeros(S.block_b, S.block_h, S)
    for first in range(tl.program_id(1) * S.block_b, source.rows, tl.num_programs(1) * S.block_b):
        row = first + tl.arange(0, S.block_b)[:, None]
        peak = tl.maximum(peak, finite_magnitude(load_weighted(source, factors, row, column)))
    at = peaks + tl.program_id(1) * source.width * 8 + column
    tl.store(at, largest(peak, 0)[None, :], column < source.width * 8)


@triton.jit
def scale_columns(source: Matrix, factors: Tile, peaks: Tile, target: Matrix, inverses: Tile, S: tl.constexpr) -> None:
    """Each column gets a scale, whose inverse is stored. The grid is `column_peaks`'s, of at most `block_b` shares."""
    column, share = tl.program_id(0) * S.block_h + tl.arange(0, S.block_h)[None, :], tl.arange(0, S.block_b)[:, None]
    shares = Matrix(peaks, tl.num_programs(1), source.width, source.width)
    scale, inverse = scale_for(largest(load_weighted(shares, None, share, column), 0)[None, :])
    tl.store(inverses + column, inverse, (column < source.width * 8) & (tl.program_id(1) == 0))
    for first in range(tl.program_id(1) * S.block_b, source.rows, tl.num_programs(1) * S.block_b):
        row = first + tl.arange(0, S.block_b)[:, None]
        tile = load_weighted(source, factors, row, column) * scale
        tl.store(elements(target, row, column), tile.to(tl.float16), is_inside(source, row, column))
