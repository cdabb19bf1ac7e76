"""A layer's forward and backward pass on the kernels, prepared for tensors of one signature.

`__init__` gets `TensorInfo`s in place of tensors, and works out every size, stride and grid. What is left for
`__call__` is to allocate and to launch. Neither pass changes its inputs.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ..core.internals import current_gpu, on_gpu
from ..core.layer import Gradients, Layer, Options, Results, Wanted, record, result_shapes
from ..core.signature import contiguous_strides
from ..kernels.records import Buffers, Strided
from .arguments import (
    LayerArguments,
    SequenceArgument,
    allocator,
    buffer_strides,
    dense_copy,
    is_dense,
    scan_strides,
    sequence_strides,
)
from .controls import control_gradient, mask_gradient, restored_gradient
from .norm import CentredWeights, InputNorm, NormalisedStep, NormGradients, epsilon
from .projected import ProjectedGradient, ProjectedInput, RecurrentGradients
from .projections import InputGradient, InputProjection, WeightGradients
from .recurrence import Recurrence
from .runner import Runner
from .scaled import ScaledGradients, ScaledProjection


class Pass:
    """What the two passes share. Backward has the gradients of forward's tensors in the same places of `Buffers`."""

    output_strides: Sequence[Any]
    copies_output = False

    def __init__(self, runner: Runner, layer: Layer, options: Options, initial: Any, has_output: bool) -> None:
        norm, device = layer.norm, layer.x.device
        self.options, self.shapes, self.gpu = options, result_shapes(layer, options), device.index
        self.arguments = LayerArguments(layer, epsilon(options) if norm else None)
        self.centred = CentredWeights(runner, layer, options) if norm and not runner.plan.one_step else None
        self.copies_initial = initial is not None and (initial.dtype != options.state_dtype or not is_dense(initial))
        self.new_state = allocator(self.shapes.h_n, options.state_dtype, device)
        saved = self.shapes.saved
        self.saved_strides = buffer_strides(saved[-1], layer, options.batch_major) if saved else ()
        # Where a tensor is absent, another of its dtype takes its place, and a flag keeps the kernel from using it.
        if not has_output:
            nothing = allocator((0,), options.dtype, device)()
            self.no_output = Strided(nothing, scan_strides(0, 0, layer.groups), 0, 0)

    def buffers(self, gates: Strided, saved: Any, output: Any, initial: Any, final: Tensor) -> Buffers:
        if self.copies_initial:
            initial = dense_copy(initial, final.dtype)
        if self.copies_output:
            output = dense_copy(output)
        fields = (
            gates,
            None if saved is None else record(Strided, (saved, *self.saved_strides)),
            self.no_output if output is None else record(Strided, (output, *self.output_strides)),
            final if initial is None else initial,
            final,
            0 if output is None else 1,
            0 if initial is None else 1,
        )
        return record(Buffers, fields)


class Forward(Pass):
    def __init__(self, runner: Runner, layer: Layer, options: Options, chunk: int | None = None) -> None:
        super().__init__(runner, layer, options, layer.hx, options.form != "cell")
        variant, device = runner.variant, layer.x.device
        if shape := self.shapes.output:
            self.output_strides = sequence_strides(contiguous_strides(shape), variant.groups, variant.hidden)
        self.new_output = allocator(shape, options.dtype, device)
        self.new_saved = allocator(self.shapes.saved, options.dtype, device)
        self.recurrence: Recurrence | NormalisedStep = Recurrence(runner, False, *self.arguments.extent, chunk)
        self.projection = self.input_norm = None
        if layer.norm and runner.plan.one_step:
            self.recurrence = NormalisedStep(runner, layer.extent()[1])
        elif layer.norm == "separate":
            self.input_norm = InputNorm(runner, layer, options)
        if layer.w_ih is None:
            self.x: SequenceArgument = ProjectedInput(layer.x, options)
        elif runner.forward.spec.inputs:  # the kernel projects the input itself
            self.x = SequenceArgument(layer.x, variant.groups)
        else:
            self.projection = (ScaledProjection if runner.scaled[False] else InputProjection)(runner, layer, options)
            self.gate_strides = buffer_strides(3 * layer.hidden, layer, options.batch_major)

    def __call__(self, layer: Layer) -> Results:
        if self.gpu is not None and self.gpu != current_gpu():
            with on_gpu(self.gpu):
                return self(layer)
        x = layer.x
        batch, weights = self.arguments.bind(layer)
        if self.centred is not None:
            weights = self.centred(weights)
        if self.projection is None:
            gates = self.x.bind(x)
        else:
            gates = record(Strided, (self.projection(x, weights.w_ih), *self.gate_strides))
        output, h_n, saved = self.new_output(), self.new_state(), self.new_saved()  # once any copy of x is freed
        if self.input_norm is not None:
            self.input_norm(gates.data, saved)
        self.recurrence.run(batch, self.buffers(gates, saved, output, layer.hx, h_n), weights)
        return output, h_n, saved


class Backward(Pass):
    def __init__(
        self,
        runner: Runner,
        layer: Layer,
        options: Options,
        saved: Any,
        d_output: Any,
        d_h_n: Any,
        wanted: Wanted,
        chunk: int | None = None,
    ) -> None:
        super().__init__(runner, layer, options, d_h_n, d_output is not None)
        if d_output is not None:
            output = SequenceArgument(d_output, layer.groups, layer.hidden)
            self.copies_output, self.output_strides = output.copied, output.strides
        self.variant, self.wanted, self.copies_saved = runner.variant, wanted, not is_dense(saved)
        self.recurrence, self.slots = Recurrence(runner, True, *layer.extent(), chunk), runner.backward.spec.slots
        columns = self.slots.gradient_count * layer.hidden
        self.new_gates = allocator((*saved.shape[:-1], columns), options.dtype, layer.x.device)
        self.gate_strides = buffer_strides(columns, layer, options.batch_major)
        projects = layer.w_ih is not None
        for_x, for_weights = (InputGradient, WeightGradients) if projects else (ProjectedGradient, RecurrentGradients)
        self.scaled = ScaledGradients(runner, layer, options, wanted) if runner.scaled[True] else None
        self.input_gradient = for_x(runner, layer, options) if wanted.x and not self.scaled else None
        self.weight_gradients = None
        if wanted.weights and not self.scaled:
            self.weight_gradients = for_weights(runner, layer, options, chunk is not None)
        self.norm_gradients = NormGradients(runner, layer, saved.shape[1]) if layer.norm else None

    def __call__(self, layer: Layer, saved: Tensor, d_output: Tensor | None, d_h_n: Tensor | None) -> Gradients:
        if self.gpu is not None and self.gpu != current_gpu():
            with on_gpu(self.gpu):
                return self(layer, saved, d_output, d_h_n)
        batch, weights = self.arguments.bind(layer)
        if self.centred is not None:
            weights = self.centred(weights)
        if self.copies_saved:
            saved = dense_copy(saved)
        d_gates, d_hx, wanted = self.new_gates(), self.new_state(), self.wanted
        gates = record(Strided, (d_gates, *self.gate_strides))
        buffers = self.buffers(gates, saved, d_output, d_h_n, d_hx)
        self.recurrence.run(batch, buffers, weights)
        d_x = d_gains = d_weights = None
        if self.norm_gradients is not None:
            d_gains, d_biases = self.norm_gradients(d_gates, saved, weights)
        if self.recurrence.finish is not None and (wanted.hx or wanted.restored):  # it writes only those two
            self.recurrence.finish(batch, buffers, weights)
        slots, options = self.slots, self.options
        d_mask = mask_gradient(d_gates, saved, weights, slots, layer, options, self.variant) if wanted.mask else None
        if self.scaled is not None:  # it overwrites the gates' slots
            d_x, d_weights = self.scaled(d_gates, saved, layer.x, weights.w_ih)
        elif self.weight_gradients is not None:
            d_weights = self.weight_gradients(d_gates, saved, layer, batch)
            if d_gains is not None:  # the biases come after the norms, so their gradients are not the products'
                directions, _, gates_of_all = d_gains.shape
                d_weights.view(directions, -1, gates_of_all)[:, -2:].copy_(d_biases)
        gradients = (
            d_x if self.input_gradient is None else self.input_gradient(d_gates, layer.x, weights.w_ih),
            d_hx if wanted.hx else None,
            control_gradient(d_gates, slots.d_decay, layer.decay, layer, options) if wanted.decay else None,
            control_gradient(d_gates, slots.d_scale, layer.scale, layer, options) if wanted.scale else None,
            d_weights,
            restored_gradient(d_gates, slots, layer, options) if wanted.restored else None,
            d_mask,
            dense_copy(d_gains, weights.gain_hh[0].dtype) if wanted.gains and d_gains is not None else None,
        )
        return record(Gradients, gradients)
