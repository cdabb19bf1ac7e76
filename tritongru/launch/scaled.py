"""The host side of the large TF32 products, which multiply the fp16 copies of `kernels.scaled_copies`.

Each copy is freed before a larger tensor is allocated, or lies over what it copies, so peak memory hardly grows.
"""

import torch
from torch import Tensor

from ..core.layer import Layer, Options, Wanted, empty_input_gradient
from ..kernels.products import SUMMING_PROGRAMS, Inverses, Scaled
from ..kernels.records import Positions
from ..kernels.scaled_copies import Matrix
from ..plan.tilings import cdiv
from .kernel import Kernel
from .projections import InputGradient, InputProjection, WeightGradients
from .runner import Runner

# The copy of a wide input is made in parts of about this size, or that of the output if it is larger.
COPY_BYTES = 64 * 2**20
COLUMN_PROGRAMS = 5 * 132  # those of `column_peaks` that an H100 runs at once


def matrix(tensor: Tensor) -> Matrix:
    return Matrix(tensor, tensor.shape[0], tensor.shape[1] // 8, tensor.stride(0) // 8)


def scaled_by_rows(kernel: Kernel, sources: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
    """The copies of matrices of one shape, stacked, and the inverses of their rows' scales."""
    rows, columns = sources[0].shape
    copies = sources[0].new_empty(len(sources), rows, columns, dtype=torch.float16)
    inverses = sources[0].new_empty(len(sources), rows)
    for i, source in enumerate(sources):
        kernel.launch((cdiv(rows, kernel.spec.block_b), 1, 1), matrix(source), matrix(copies[i]), inverses[i], None)
    return copies, inverses


def scaled_by_columns(
    kernels: list[Kernel], sources: list[Tensor], factors: tuple[Tensor, ...] | None = None
) -> tuple[Tensor, Tensor]:
    """The same by columns. `factors` multiplies each source's rows first."""
    (rows, columns), spec = sources[0].shape, kernels[0].spec
    copies = sources[0].new_empty(len(sources), rows, columns, dtype=torch.float16)
    inverses = sources[0].new_empty(len(sources), columns)
    tiles = cdiv(columns, spec.block_h)
    grid = (tiles, min(spec.block_b, cdiv(rows, spec.block_b), max(1, COLUMN_PROGRAMS // tiles)), 1)
    peaks = sources[0].new_empty(grid[1], columns)
    for i, source in enumerate(sources):
        shared = (matrix(source), None if factors is None else factors[i], peaks)
        kernels[0].launch(grid, *shared)
        kernels[1].launch(grid, *shared, matrix(copies[i]), inverses[i])
    return copies, inverses


class ScaledProjection(InputProjection):
    def __init__(self, runner: Runner, layer: Layer, options: Options) -> None:
        super().__init__(runner, layer, options)
        self.scale_rows, (positions, inputs), spec = runner.scale_inputs, self.x.shape, self.kernel.spec
        self.column_tiles, self.part = cdiv(3 * layer.hidden, spec.block_h), positions
        most = max(COPY_BYTES, 4 * positions * layer.hidden) // (2 * inputs)
        if most < positions:  # a part is whole waves of programs
            across, sms = self.column_tiles * layer.directions, runner.properties.sms
            waves = max(1, most // spec.block_b * across // sms)
            self.part = max(1, waves * sms // across) * spec.block_b

    def __call__(self, x: Tensor, w_ih: tuple[Tensor, ...]) -> Tensor:
        x = self.x(x)
        gates, (w, w_inverses) = x.new_empty(*self.shape), scaled_by_rows(self.scale_rows, w_ih)
        for first in range(0, len(x), self.part):
            self.project(x[first : first + self.part], w.unbind(), w_inverses, gates[first:])
        return gates

    def project(self, x: Tensor, w: tuple[Tensor, ...], w_inverses: Tensor, gates: Tensor) -> None:
        copy, inverses = scaled_by_rows(self.scale_rows, (x,))
        grid = (cdiv(len(x), self.kernel.spec.block_b) * self.column_tiles, 1, len(w))
        scales = Inverses((inverses,), w_inverses, self.order.size)
        self.kernel.launch(grid, copy, w, None, scales, gates, Positions(len(x), 0))


class ScaledGradients:
    """The gradients of the input and of the weights. They share one copy, which overwrites the gate gradients."""

    def __init__(self, runner: Runner, layer: Layer, options: Options, wanted: Wanted) -> None:
        self.runner, self.options, self.wanted = runner, options, wanted
        self.for_x, self.for_weights = InputGradient(runner, layer, options), WeightGradients(runner, layer, options)

    def __call__(
        self, d_gates: Tensor, saved: Tensor, x: Tensor, w_ih: tuple[Tensor, ...]
    ) -> tuple[Tensor | None, Tensor | None]:
        runner, d_x, d_weights = self.runner, None, None
        (directions, positions, _), columns = d_gates.shape, 4 * runner.variant.hidden
        sources, copies = d_gates[..., :columns], d_gates.view(torch.float16)[..., :columns]
        inverses = tuple(x.new_empty(positions) for _ in range(directions))  # apart, so that each is aligned
        sums = x.new_empty(directions, SUMMING_PROGRAMS.value, columns)
        for i in range(directions):
            arguments = matrix(sources[i]), matrix(copies[i]), inverses[i], sums[i]
            runner.scale_gradients.launch((SUMMING_PROGRAMS.value, 1, 1), *arguments)
        if self.wanted.weights:
            d_weights = self.weight_gradients(copies, inverses, sums, saved, self.for_weights.x(x))
        if self.wanted.x:
            w, w_inverses = scaled_by_columns(runner.scale_weights, list(w_ih))
            d_x, plain = empty_input_gradient(x, self.options), self.for_x
            scales = Inverses(inverses, w_inverses, positions)
            plain.kernel.launch(plain.grid, copies, w.unbind(), None, scales, d_x, plain.order)
        return d_x, d_weights

    def weight_gradients(
        self, d_gates: Tensor, inverses: tuple[Tensor, ...], sums: Tensor, saved: Tensor, x: Tensor
    ) -> Tensor:
        spec, kernels = self.for_weights.kernel.spec, self.runner.scale_operand
        x, x_inverses = scaled_by_columns(kernels, [x] * len(saved), inverses)
        states = saved.narrow(-1, spec.slots.operand * spec.hidden, spec.hidden)
        states, state_inverses = scaled_by_columns(kernels, list(states), inverses)
        scaled = Scaled(x_inverses, state_inverses, sums)
        return self.for_weights.by_kernel(d_gates, x, states, self.for_weights.rows, scaled)
