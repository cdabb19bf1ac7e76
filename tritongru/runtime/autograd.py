"""The layer's derivative, for the recorded operator and for plain eager calls.

Eager calls skip the dispatcher, whose cost would rule a short call, through an `autograd.Function` of their own.
"""

from collections.abc import Callable, Sequence
from itertools import compress, zip_longest
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from .. import launch
from ..core.internals import (
    direct_apply,
    forward_mode,
    is_batched,
    is_eager,
    register_autograd,
    saved_tensor_hooks,
    transformed,
)
from ..core.layer import (
    DIFFERENTIABLE,
    Gradients,
    Layer,
    Options,
    Wanted,
    from_arguments,
    record,
    to_arguments,
    weight_places,
)
from ..core.signature import aligned, guard_for
from ..fallback import layers, reference
from .eligibility import Switches
from .ops import RELEASED_GRADIENTS, BackwardCall, backward_op, forward_kernel, forward_op, full_backward_op, unflatten
from .prepared import NoPlainMemory, prepare


def needs_gradient(layer: Layer) -> bool:
    return layer.w_hh.requires_grad or any(t is not None and t.requires_grad for t in layer[:DIFFERENTIABLE])


def needs_reference(d_output: Tensor | None, d_h_n: Tensor | None) -> bool:
    """Whether the gradients must be differentiable in turn, or come in a batch. Only the reference loop does either."""
    batched = is_eager((d_output, d_h_n)) and (is_batched(d_output) or is_batched(d_h_n))
    return is_grad_enabled() or transformed() or batched


def differentiate(
    layer: Layer, options: Options, saved: Tensor, d_output: Tensor | None, d_h_n: Tensor | None, needed: Sequence[bool]
) -> Sequence[Tensor | None]:
    """The gradients by field of `Layer`, through the backward operator or the reference."""
    if d_output is None and d_h_n is None:
        return [None] * DIFFERENTIABLE
    if needs_reference(d_output, d_h_n):
        return reference.backward(layer, options, d_output, d_h_n, needed)
    return by_operator(layer, options, saved, d_output, d_h_n, needed)


def by_operator(
    layer: Layer, options: Options, saved: Tensor, d_output: Tensor | None, d_h_n: Tensor | None, needed: Sequence[bool]
) -> Sequence[Tensor | None]:
    wanted = Wanted.of([bool(need) for need in needed])
    released, newer = wanted[:RELEASED_GRADIENTS], wanted[RELEASED_GRADIENTS:]
    operator, flags = (full_backward_op, wanted) if any(newer) else (backward_op, released)
    results = operator(saved, d_output, d_h_n, list(flags), *to_arguments(layer, options))
    return Gradients._make(only(wanted, results)).by_field(layer)


def only(needed: Sequence[bool], found: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
    return tuple([gradient if need else None for gradient, need in zip_longest(found, needed)])


def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    """The output is not kept, so users may edit it in place."""
    (layer, ctx.options), (_, _, saved) = unflatten(inputs), output
    ctx.save_for_backward(*layer, saved)
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(saved)


def operator_backward(ctx: Any, d_output: Tensor | None, d_h_n: Tensor | None, _: Any) -> tuple[Tensor | None, ...]:
    *fields, saved = ctx.saved_tensors
    d_output, needed = None if ctx.options.form == "cell" else d_output, ctx.needs_input_grad
    by_field: Any = from_arguments(needed)[0]
    found = differentiate(Layer._make(fields), ctx.options, saved, d_output, d_h_n, by_field)
    return to_arguments(only(by_field, found), [None] * len(Options._fields))[: len(needed)]


library = torch.library.Library("tritongru", "FRAGMENT")
register_autograd(library, forward_op, forward_kernel, operator_backward, setup_context)


class Differentiable:
    """A prepared forward pass that autograd can go back through. Only tensors that need a gradient are its inputs."""

    def __init__(self, forward: "launch.passes.Forward", layer: Layer, switches: Switches) -> None:
        self.forward, self.options, self.switches = forward.__call__, forward.options, switches
        # Autograd gets only the tensors that are present, and then the saved values. A None after them fills the gaps.
        present = [index for index, info in enumerate(layer) if info is not None]
        self.present = itemgetter(*present)
        self.fields = itemgetter(*[-1 if info is None else present.index(index) for index, info in enumerate(layer)])
        self.needed = [info is not None and info.requires_grad for info in layer[:DIFFERENTIABLE]]
        self.wanted, self.places = Wanted.of(self.needed), weight_places(layer)
        # A guard for the latest backward's tensors, and its call, by whether the output and h_n lacked a gradient.
        self.latest: dict[tuple[bool, bool], tuple[Callable[..., bool], BackwardCall]] = {}

    def __call__(self, layer: Layer) -> tuple[Tensor | None, Tensor]:
        return apply_eagerly((self, layer), *compress(layer, self.needed))  # type: ignore[no-any-return]

    def backward_call(self, layer: Layer, saved: Tensor, d_output: Any, d_h_n: Any, hooks: bool) -> BackwardCall | None:
        """None if the kernels cannot be launched directly."""
        tensors, missing = (*layer, saved, d_output, d_h_n), (d_output is None, d_h_n is None)
        if all(missing) or is_grad_enabled() or transformed() or not is_eager(tensors):
            return None
        try:
            call = prepare(BackwardCall, (self.options, self.wanted), self.switches, tensors)
        except NoPlainMemory:  # such as a batch of gradients
            return None
        if not hooks and aligned(present := [tensor for tensor in tensors if tensor is not None]):
            self.latest[missing] = guard_for(present), call
        return call


class EagerLayer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Differentiable, Layer], *inputs: Tensor) -> tuple[Tensor | None, Tensor]:
        prepared, layer = call
        output, h_n, saved = prepared.forward(layer)
        ctx.save_for_backward(*prepared.present(layer), saved)
        ctx.set_materialize_grads(False)
        ctx.call = prepared, saved_tensor_hooks(True) is not None
        return output, h_n

    @staticmethod
    def backward(ctx: Any, d_output: Any, d_h_n: Any) -> tuple[Tensor | None, ...]:
        (prepared, hooks), tensors, call = ctx.call, ctx.saved_tensors, None
        layer, saved = record(Layer, prepared.fields((*tensors, None))), tensors[-1]
        # An assignment to `.data` may have changed a saved tensor, so the guard sees them all. It also declines under
        # a tracer, a dispatch mode or torch.func. What a hook returns might be nested, so it never meets the guard.
        if not (hooks or is_dynamo_compiling() or is_grad_enabled() or forward_mode()):
            guard, call = prepared.latest.get((d_output is None, d_h_n is None), (None, None))
            tensors += (d_h_n,) if d_output is None else (d_output,) if d_h_n is None else (d_output, d_h_n)
            if call is not None and not (guard(*tensors) and aligned(tensors)):
                call = None
        call = call or prepared.backward_call(layer, saved, d_output, d_h_n, hooks)
        if call is None:
            gradients = differentiate(layer, prepared.options, saved, d_output, d_h_n, prepared.needed)
        else:
            gradients = call.gradients(layer, saved, d_output, d_h_n).by_field(layer, prepared.places)
        return None, *compress(gradients, prepared.needed)


apply_eagerly = direct_apply(EagerLayer)


class BesideCudnn(torch.autograd.Function):
    """Keeps two things that cuDNN lacks: the output may be edited in place, and there are second derivatives."""

    @staticmethod
    def forward(ctx: Any, options: Options, output: Tensor, h_n: Tensor, *layer: Any) -> tuple[Tensor, Tensor]:
        ctx.options = options
        ctx.save_for_backward(*layer)
        ctx.set_materialize_grads(False)
        return output.clone(), h_n.clone()

    @staticmethod
    def backward(ctx: Any, d_output: Tensor | None, d_h_n: Tensor | None) -> tuple[Tensor | None, ...]:
        (_, _, _, *needed), layer = ctx.needs_input_grad, Layer._make(ctx.saved_tensors)
        if (d_output is None and d_h_n is None) or not needs_reference(d_output, d_h_n):
            return None, d_output, d_h_n, *only(needed, [])
        return None, None, None, *only(needed, reference.backward(layer, ctx.options, d_output, d_h_n, needed))


def on_torchs_operator(layer: Layer, options: Options, batch_sizes: Tensor | None) -> tuple[Tensor | None, Tensor]:
    """A layer that goes to cuDNN only for its speed, so that no user should notice anything else."""
    output, h_n = layers.on_operator(layer, options, batch_sizes)
    if output is None or not options.training:
        return output, h_n
    return BesideCudnn.apply(options, output, h_n, *layer)  # type: ignore[no-any-return]
