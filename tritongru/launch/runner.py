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
from ..plan.products import norm_tiling, product_tiling, row_scaling_tiling, takes_scaled_copies, whole_rows_tiling
from ..plan.tilings import projects_input
from .kernel import Kernel
from .specs import make_spec

TIME_LOOPS = {"resident": resident_gru, "sharded": sharded_gru, "streamed": streamed_gru}


class Runner:
    def __init__(self, variant: Variant, plan: Plan, properties: DeviceProperties) -> None:
        self.variant, self.plan, self.properties = variant, plan, properties
        self.checked = False  # against the reference
        self.packers: dict[Spec, Kernel] = {}
        self.scaled = [takes_scaled_copies(variant, plan, backward) for backward in (False, True)]
        if plan.one_step:
            spec = make_spec(variant, plan.engine, plan.forward, False, properties.arch, variant.inputs)
            self.forward = Kernel(step_products if variant.norm else streamed_step, spec)
        else:
            self.forward = self.time_loop(plan.forward, backward=False)
        self.projection, self.round_weights = self.product("gates"), self.rounding(backward=False)
        if plan.backward:
            self.backward = self.time_loop(plan.backward, backward=True)
            self.input_gradient, self.weight_gradients = self.product("input"), self.product("weights")
            self.round_transposed_weights = self.rounding(backward=True)
        if self.scaled[False]:
            self.scale_inputs = self.kernel(scaled_copies.scale_rows, row_scaling_tiling(variant.inputs))
        if self.scaled[True]:
            self.scale_gradients = self.kernel(scaled_copies.scale_rows, row_scaling_tiling(4 * variant.hidden))
            # One pair is launched with factors for the rows, and the other without.
            self.scale_operand, self.scale_weights = self.column_scaling(), self.column_scaling()
        if variant.norm:
            tiling = norm_tiling(variant)
            # Its tiles are narrow, which spreads a matrix over many SMs.
            self.centre = self.kernel(norm.centre, Tiling(256, 16, 16, 8), inputs=variant.inputs)
            self.normalise_input = self.kernel(norm.normalise_input, tiling._replace(block_b=tiling.block_b // 4))
            self.norm_gradients = self.kernel(norm.norm_gradients, tiling)
            self.norm_gradients.takes_all_registers = True  # or it spills on Triton 3.6
            self.step_after_products = self.kernel(step_after_products, whole_rows_tiling(variant), "streamed")

    def kernel(
        self, function: Any, tiling: Tiling, engine: str = "products", backward: bool = False, inputs: int = 0
    ) -> Kernel:
        """One whose programs wait for no other."""
        return Kernel(function, make_spec(self.variant, engine, tiling, backward, self.properties.arch, inputs))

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

    def column_scaling(self) -> list[Kernel]:
        functions = (scaled_copies.column_peaks, scaled_copies.scale_columns)
        return [self.kernel(function, Tiling(64, 64, 16, 8)) for function in functions]

    @functools.cached_property
    def gate_gradients(self) -> Kernel:
        """The first of a one-step call's backward launches, if it has two. A thread takes one vector."""
        return self.kernel(streamed_step_gates, Tiling(16, 64, 16, 4), "streamed", backward=True)

    def rounding(self, backward: bool) -> Kernel | None:
        """The launch that rounds W_ih once, for a TF32 product that would otherwise round each tile many times."""
        inputs = self.variant.inputs
        if not self.plan.large_products or inputs < 128:  # a narrower product is bound by memory
            return None
        return self.kernel(products.round_weights, Tiling(32, 64, 16, 4), backward=backward, inputs=inputs)

    def product(self, result: str) -> Kernel:
        variant, backward = self.variant, result != "gates"
        tiling = product_tiling(result, variant, self.plan, self.properties)
        spec = make_spec(variant, "products", tiling, backward, self.properties.arch, variant.inputs)
        spec = dataclasses.replace(spec, operand_format="fp16x1") if self.scaled[backward] else spec
        return Kernel(products.weight_gradients if result == "weights" else products.project, spec)
