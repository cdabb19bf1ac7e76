"""The kernels that carry out a plan. They serve every T and B, and each is compiled at its first launch."""

import dataclasses
import functools
from typing import Any

from ..kernels import norm, products, scaled_copies
from ..kernels.one_step import streamed_step, streamed_step_backward, streamed_step_gates
from ..kernels.one_step_norm import step_after_products, step_products
from ..kernels.persistent import cluster_gru, resident_gru, sharded_gru
from ..kernels.records import Spec
from ..kernels.streamed import pack_weights, streamed_gru
from ..plan.devices import DeviceProperties
from ..plan.problem import Plan, Tiling, Variant
from ..plan.tilings import cdiv, next_power_of_2, projects_input, safe_warps
from .kernel import Kernel
from .specs import make_spec

TIME_LOOPS = {"resident": resident_gru, "sharded": sharded_gru, "streamed": streamed_gru}
NARROWEST_SCALED = 384  # below this I or H, scaled copies take longer than fp16 saves, by the cycle model
WIDEST_SCALED = 16384  # a longer row outgrows the registers of the program that scales it


def widest_tile(size: int, gain: float) -> int:
    """256, which is `gain` times as fast as 128, unless its padding costs more than that."""
    return 256 if 2 * cdiv(size, 256) < gain * cdiv(size, 128) else 128


def norm_kernels(variant: Variant, properties: DeviceProperties) -> list[Kernel]:
    """LayerNorm's kernels outside the time loop. Their tiles are the fastest that the cycle model has found."""
    # The warps lie side by side along a row, so that a column's sum needs no shared memory.
    columns = {2: 256, 4: 128, 8: 64}[variant.itemsize if variant.hidden % 8 == 0 else 8]
    warps = min(8, next_power_of_2(cdiv(variant.hidden, columns)))
    rows, columns = (16, columns // 2) if variant.hidden <= columns // 2 else (8, columns * warps)
    tilings = [
        (norm.centre, Tiling(256, 16, 16, 8)),  # narrow, which spreads a matrix over many SMs
        (norm.normalise_input, Tiling(rows // 4, columns, 16, warps)),
        (norm.norm_gradients, Tiling(rows, columns, 16, warps)),
    ]
    return [
        Kernel(function, make_spec(variant, "products", tiling, False, properties.arch, variant.inputs))
        for function, tiling in tilings
    ]


def takes_scaled_copies(variant: Variant, plan: Plan, backward: bool) -> bool:
    """Whether a pass's TF32 products outside the time loop multiply `kernels.scaled_copies` instead."""
    widths = (variant.inputs, variant.hidden)
    fits = all(width % 8 == 0 and width >= NARROWEST_SCALED for width in widths) and variant.groups == 1
    fits &= max(variant.inputs, 4 * variant.hidden) <= WIDEST_SCALED
    fits &= {*variant.stored("x", "w_ih", "w_ih_reverse")} == {variant.dtype}  # not so under autocast to float32
    # Backward overwrites the gate gradients with their copy, and copies only one operand of W_hh.
    plain = variant.reset_after and not variant.norm
    return plan.large_products and not variant.library_products and fits and (plain or not backward)


class Runner:
    def __init__(self, variant: Variant, plan: Plan, properties: DeviceProperties) -> None:
        self.variant, self.plan, self.properties = variant, plan, properties
        self.checked = False  # against the reference
        self.packers: dict[Spec, Kernel] = {}
        self.scaled = [takes_scaled_copies(variant, plan, backward) for backward in (False, True)]
        if self.scaled[False]:
            self.scale_inputs = self.row_scaling(variant.inputs)
        if self.scaled[True]:
            self.scale_gradients = self.row_scaling(4 * variant.hidden)
            # Each twice: with and without factors for the rows.
            self.scale_operand, self.scale_weights = (
                [
                    self.copying(function, 64, 64)
                    for function in (scaled_copies.column_peaks, scaled_copies.scale_columns)
                ]
                for _ in range(2)
            )
        if plan.one_step:
            spec = make_spec(variant, plan.engine, plan.forward, False, properties.arch, variant.inputs)
            self.forward = Kernel(step_products if variant.norm else streamed_step, spec)
        else:
            self.forward = self.time_loop(plan.forward, backward=False)
        self.projection = self.product(products.project, 2**31, 3 * variant.hidden, backward=False)
        self.round_weights = self.rounding(backward=False)
        if variant.norm:
            self.centre, self.normalise_input, self.norm_gradients = norm_kernels(variant, properties)
        if plan.backward:
            self.backward = self.time_loop(plan.backward, backward=True)
            self.input_gradient = self.product(products.project, 2**31, variant.inputs, backward=True)
            self.round_transposed_weights = self.rounding(backward=True)
            widest = max(variant.inputs, variant.hidden)
            self.weight_gradients = self.product(products.weight_gradients, variant.hidden, widest, backward=True)

    def time_loop(self, tiling: Tiling, backward: bool) -> Kernel:
        variant, engine = self.variant, self.plan.engine
        inputs = variant.inputs if projects_input(engine, variant, tiling) and not backward else 0
        spec = make_spec(variant, engine, tiling, backward, self.properties.arch, inputs)
        if tiling.cluster:
            return Kernel(cluster_gru, spec, clusters=self.properties.clusters_at_once(tiling.cluster))
        function = streamed_step_backward if self.plan.one_step else TIME_LOOPS[engine]
        return Kernel(function, spec, cooperative=engine == "sharded" or tiling.split)

    def packing(self, spec: Spec) -> Kernel:
        """The launch that copies W_hh for a `streamed` time loop of this `Spec`."""
        if spec not in self.packers:
            self.packers[spec] = Kernel(pack_weights, dataclasses.replace(spec, engine="products"))
        return self.packers[spec]

    def copying(self, function: Any, rows: int, columns: int) -> Kernel:
        tiling = Tiling(rows, columns, 16, 8)
        return Kernel(function, make_spec(self.variant, "products", tiling, False, self.properties.arch))

    def row_scaling(self, width: int) -> Kernel:
        """A tile has whole rows, and 32 elements for each thread if they allow."""
        columns = next_power_of_2(width)
        return self.copying(scaled_copies.scale_rows, max(1, 8192 // columns), columns)

    @functools.cached_property
    def gate_gradients(self) -> Kernel:
        """The first of a one-step call's backward launches, if it has two. A thread takes one vector."""
        spec = make_spec(self.variant, "streamed", Tiling(16, 64, 16, 4), True, self.properties.arch)
        return Kernel(streamed_step_gates, spec)

    @functools.cached_property
    def step_after_products(self) -> Kernel:
        """The second of a one-step call's forward launches with LayerNorm. A thread takes four units at a time."""
        units = min(1024, max(32, next_power_of_2(self.variant.hidden)))
        tiling = Tiling(max(1, 128 // units), units, 16, max(1, units // 128))
        return Kernel(step_after_products, make_spec(self.variant, "streamed", tiling, False, self.properties.arch))

    def rounding(self, backward: bool) -> Kernel | None:
        """The launch that rounds W_ih once, for a TF32 product that would otherwise round each tile many times."""
        variant = self.variant
        if not self.plan.large_products or variant.inputs < 128:  # a narrower product is bound by memory
            return None
        spec = make_spec(variant, "products", Tiling(32, 64, 16, 4), backward, self.properties.arch, variant.inputs)
        return Kernel(products.round_weights, spec)

    def product(self, function: Any, rows: int, columns: int, backward: bool) -> Kernel:
        """A kernel for a product outside the time loop, whose result has this many rows and columns."""
        variant, properties = self.variant, self.properties
        scaled = self.scaled[backward]
        limits = {"fp32": (64, 16), "fp64": (32, 16), "tf32": (128, 32 if scaled else 16)}
        limit, block_k = limits.get(variant.precision, (128, 32))
        # At an odd width each element is a load of its own, and the addresses of a tile 128 wide would spill.
        limit = min(limit, 64) if variant.hidden % 2 else limit
        columns = min(columns, 64) if backward and variant.inputs % 2 and variant.inputs > 64 else columns
        # Twice the depth, where three stages of it fit and whole vectors keep its addresses within the registers.
        if properties.shared_memory > 200 * 1024 and limit == 128 and variant.hidden % 8 == 0:
            block_k *= 2
        block_b, block_h = (min(limit, max(16, next_power_of_2(size))) for size in (rows, columns))
        warps = safe_warps(8 if block_b * block_h >= limit * limit // 2 else 4, properties)
        # Masking a padded input takes the registers that a larger tile needs.
        masked = variant.stored("lengths") and not variant.stored("offsets") and not scaled
        # With `wgmma`, a right operand of 256 columns is faster than one of 128. The gains are the cycle model's.
        aligned = variant.hidden % 8 == variant.inputs % 4 == 0
        if self.plan.large_products and properties.arch == 90 and aligned and block_b == block_h == 128:
            if function is products.weight_gradients:
                block_b = 128 if masked else widest_tile(rows, gain=1.3)
            elif variant.inputs >= 128 and not (scaled and backward and variant.directions == 2):  # which has two sums
                block_h = widest_tile(columns, gain=1.05)
        # A narrow layer's weight gradients are bound by memory's latency, so each warp keeps more positions in flight.
        if function is products.weight_gradients and properties.arch == 90 and variant.hidden % 8 == 0 and not masked:
            if block_b == block_h == 32 and limit == 128:
                block_k, warps = 64, 2
            elif variant.precision == "tf32" and variant.hidden == 128 and aligned:
                block_k = 64
        tiling = Tiling(block_b, block_h, block_k, warps)
        spec = make_spec(variant, "products", tiling, backward, properties.arch, variant.inputs)
        return Kernel(function, dataclasses.replace(spec, operand_format="fp16x1") if scaled else spec)
