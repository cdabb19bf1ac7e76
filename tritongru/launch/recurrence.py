"""The host side of one pass over the sequence: an engine's grid, scratch memory and launches."""

from collections.abc import Callable

import torch

from ..core.layer import record
from ..kernels.records import Batch, Buffers, Scratch, Spec, Weights
from ..kernels.sharded import stage_size
from ..kernels.streamed import packs_weights
from ..kernels.streamed_norm import row_size
from ..plan.clusters import cluster_count
from ..plan.tilings import cdiv, grid
from .runner import Runner

# A sharded launch covers as many steps as fit in this much exchange buffer: under the 40 to 50 MB of L2 in an A100
# or H100. It also takes at least MINIMUM_CHUNK steps, which outlast its fill and its loading of the weights.
EXCHANGE_BYTES = 24 * 2**20
MINIMUM_CHUNK = 32


def all_tiles(spec: Spec, rows: int) -> tuple[int, int, int]:
    """The grid that gives each tile of rows and units a program."""
    return cdiv(rows, spec.block_b), cdiv(spec.hidden, spec.block_h), spec.directions * spec.groups


class Recurrence:
    def __init__(self, runner: Runner, backward: bool, steps: int, rows: int, chunk: int | None = None) -> None:
        """`chunk` limits the steps of a sharded launch, so that a short check covers their hand-over too."""
        variant, plan = runner.variant, runner.plan
        self.kernel = runner.backward if backward else runner.forward
        self.spec, self.engine, self.dtype = self.kernel.spec, plan.engine, variant.dtype
        tiling = plan.backward if backward and plan.backward else plan.forward
        row_tiles = cdiv(rows, tiling.block_b)
        self.finish: Callable[[Batch, Buffers, Weights], None] | None = None  # a launch that backward makes later
        if plan.one_step and (not backward or self.spec.strips or variant.norm):
            self.grid, self.needs_scratch = all_tiles(self.spec, rows), False
            if backward:  # the gates and the product each fill the GPU with their own tiles. Any norm comes between.
                product, product_grid = self.kernel, self.grid
                self.finish = lambda *arguments: product.launch(product_grid, *arguments, None)
                self.kernel, self.grid = runner.gate_gradients, all_tiles(runner.gate_gradients.spec, rows)
            return
        self.scaled = self.spec.operand_format == "fp16x1"
        if tiling.cluster:
            self.grid = (cluster_count(variant, rows, tiling, runner.properties), 1, variant.scans)
            self.needs_scratch = True  # at most the weights' peaks
            return
        self.grid = grid(plan.engine, variant, rows, tiling, runner.properties)
        if plan.engine == "streamed":  # a program's row tiles share its scratch memory. A check gives it at least two.
            row_tiles = min(self.grid[0], cdiv(row_tiles, 2)) if chunk and tiling.multi_tile else self.grid[0]
            self.grid = (row_tiles, *self.grid[1:])
        self.needs_scratch = plan.engine != "resident"
        if self.needs_scratch:
            self.carry_size = variant.scans * rows * variant.hidden
            self.carry_dtype = torch.float64 if variant.precision == "fp64" else torch.float32
            self.tiles = row_tiles * self.grid[2]
            # The first direction of each launch, or None for a launch that takes all.
            self.directions = (None,) if self.grid[2] == variant.scans else range(0, variant.scans, self.grid[2])
            self.step_size = self.tiles * stage_size(self.spec)  # the elements that all programs hand on in one step
            self.unnormalised_size = self.tiles * tiling.block_b * row_size(self.spec)  # for `streamed`
            self.exchange_dtype = torch.float16 if self.scaled else self.dtype
            self.one_step = plan.one_step
            self.packer = runner.packing(self.spec) if plan.engine == "streamed" and packs_weights(self.spec) else None
            # `streamed` rereads the weights at every step, so under autocast a cast pays.
            self.casts_weights = plan.engine == "streamed" and {*variant.stored("w_hh", "w_hh_reverse")} != {self.dtype}
            longest = chunk or max(MINIMUM_CHUNK, EXCHANGE_BYTES // (self.step_size * self.exchange_dtype.itemsize))
            self.chunk = cdiv(steps, cdiv(steps, longest))

    def run(self, batch: Batch, buffers: Buffers, weights: Weights) -> None:
        if not self.needs_scratch:
            return self.kernel.launch(self.grid, batch, buffers, weights)
        peaks = (
            tuple(torch.linalg.vector_norm(w, torch.inf, 1, dtype=torch.float32) for w in weights.w_hh)
            if self.scaled
            else None
        )
        if self.spec.cluster:
            return self.kernel.launch(self.grid, batch, buffers, weights, peaks)
        like = buffers.gates.data
        counters = like.new_zeros(self.tiles, dtype=torch.int64) if self.spec.split else None
        if self.one_step:
            return self.kernel.launch(self.grid, batch, buffers, weights, counters)
        carry = like.new_empty(self.carry_size, dtype=self.carry_dtype)
        if self.engine == "streamed":
            if self.packer:
                padded, directions = self.spec.padded_hidden, self.spec.directions * self.spec.groups
                packed = like.new_empty(directions * 3 * padded * padded)
                tiles = padded * padded // (self.spec.block_h * self.spec.block_k)
                self.packer.launch((tiles, 3, directions), weights.w_hh, packed)
                weights = weights._replace(w_hh=(packed,))
            elif self.casts_weights:
                weights = weights._replace(w_hh=tuple(w.to(self.dtype) for w in weights.w_hh))
            unnormalised = carry.new_empty(self.unnormalised_size) if self.spec.norms else None
            scratch = record(Scratch, (like.new_empty(2 * self.step_size), carry, counters, None, None, unnormalised))
            return self.kernel.launch(self.grid, batch, buffers, weights, scratch)
        # Each step sends into the next slot, and backward has a dead step after its last.
        exchange = like.new_empty((self.chunk + 1 + self.spec.backward) * self.step_size, dtype=self.exchange_dtype)
        words = exchange.view(torch.int32)
        for direction in self.directions:
            scratch = record(Scratch, (exchange, carry, None, peaks, direction, None))
            for start in range(0, batch.steps, self.chunk):
                stop = min(start + self.chunk, batch.steps)
                words.fill_(-1)
                self.kernel.launch(self.grid, batch, buffers, weights, scratch, start, stop)
