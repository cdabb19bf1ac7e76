"""The host side of LayerNorm's kernels. Each class is built once from `TensorInfo`s, and then given the tensors."""

import math
import struct

import torch
from torch import Tensor

from ..core.layer import Layer, Options, gains_shape
from ..kernels.records import Batch, Buffers, Epsilon, Positions, Weights
from ..plan.tilings import cdiv
from .recurrence import all_tiles
from .runner import Runner


def epsilon(options: Options) -> Epsilon:
    packed = struct.pack("<d" if options.dtype == torch.float64 else "<f", options.norm_eps)
    return Epsilon(int.from_bytes(packed, "little"))


class CentredWeights:
    """The weights without their mean rows, in the layer's dtype. Each pass makes them anew, so none are kept."""

    def __init__(self, runner: Runner, layer: Layer, options: Options) -> None:
        self.kernel, self.dtype, width = runner.centre, options.dtype, runner.centre.spec.block_h
        self.grid = (cdiv(layer.inputs, width) + cdiv(layer.hidden, width), 1, runner.variant.scans)

    def __call__(self, weights: Weights) -> Weights:
        w_ih, w_hh = (tuple([w.new_empty(*w.shape, dtype=self.dtype) for w in own]) for own in weights[:2])
        self.kernel.launch(self.grid, weights, w_ih, w_hh)
        return weights._replace(w_ih=w_ih, w_hh=w_hh)


class InputNorm:
    """The separate form's norm of the input projection."""

    def __init__(self, runner: Runner, layer: Layer, options: Options) -> None:
        self.kernel, positions = runner.normalise_input, math.prod(layer.x.shape[:-1])
        self.grid = (cdiv(positions, self.kernel.spec.block_b), 1, runner.variant.scans)
        self.constants = epsilon(options), Positions(positions, 0)

    def __call__(self, gates: Tensor, saved: Tensor | None) -> None:
        self.kernel.launch(self.grid, gates, saved, *self.constants)


class NormalisedStep:
    """Takes the place of a `Recurrence` in the forward pass of a one-step call."""

    def __init__(self, runner: Runner, rows: int) -> None:
        self.products, self.gates, variant = runner.forward, runner.step_after_products, runner.variant
        self.grids = all_tiles(self.products.spec, rows), (cdiv(rows, self.gates.spec.block_b), 1, variant.scans)
        self.size = variant.scans * rows * self.gates.spec.norms * 3 * variant.hidden
        self.dtype = torch.promote_types(variant.dtype, torch.float32)

    def run(self, batch: Batch, buffers: Buffers, weights: Weights) -> None:
        products = buffers.final.new_empty(self.size, dtype=self.dtype)
        self.products.launch(self.grids[0], batch, buffers, weights, products)
        self.gates.launch(self.grids[1], batch, buffers, weights, products)


class NormGradients:
    """Takes the gate gradients back through the norms, in place, so that the other products need not know of them."""

    def __init__(self, runner: Runner, layer: Layer, positions: int) -> None:
        self.kernel, self.order = runner.norm_gradients, Positions(positions, 0)
        (directions, norms, gates), tiles = gains_shape(layer), cdiv(positions, self.kernel.spec.block_b)
        self.grid, self.shape = (tiles, norms, runner.variant.scans), (tiles, directions, 2, norms, gates)
        self.dtype = torch.promote_types(runner.variant.dtype, torch.float32)

    def __call__(self, d_gates: Tensor, saved: Tensor, weights: Weights) -> tuple[Tensor, ...]:
        """The gradients of the gains and of the biases, each (D, norms, G * 3H)."""
        sums = saved.new_empty(*self.shape, dtype=self.dtype)
        self.kernel.launch(self.grid, d_gates, saved, weights, sums, self.order)
        return (sums[0] if len(sums) == 1 else sums.sum(0)).unbind(1)
