"""One layer in PyTorch: on torch's own operator where that has its equations, and otherwise in the reference loop."""

import torch
from torch import Tensor

from ..core.features import CallSettings
from ..core.internals import isolated, transformed
from ..core.layer import (
    DIFFERENTIABLE,
    Gradients,
    Layer,
    Options,
    Results,
    Wanted,
    empty_gradients,
    empty_results,
    result_shapes,
)
from ..plan import cudnn
from . import native, reference


def has_operator(layer: Layer, options: Options) -> bool:
    extras = (layer.lengths, layer.resets, layer.decay, layer.scale, layer.mask, layer.gain_hh)
    controlled = any(tensor is not None for tensor in extras)
    same_equations = options.reset_after and layer.w_ih is not None and layer.groups == 1 and not controlled
    if not same_equations or options.state_dtype != options.dtype or transformed():
        return False
    # Off a GPU the operator is a loop too, and in 16 bits one that rounds the state.
    return layer.extent()[0] <= cudnn.LONGEST if layer.x.is_cuda else options.dtype.itemsize > 2


def forward(layer: Layer, options: Options) -> tuple[Tensor | None, Tensor]:
    """The output and h_n, which autograd can differentiate."""
    return (on_operator if has_operator(layer, options) else reference.forward)(layer, options)


def on_operator(layer: Layer, options: Options, batch_sizes: Tensor | None = None) -> tuple[Tensor | None, Tensor]:
    x, hx, *weights = (t if t is None else t.to(options.dtype) for t in (layer.x, layer.hx, *layer.weights))
    settings = CallSettings(options.form, reverse=options.reverse, bidirectional=layer.directions == 2)
    with torch.autocast("cpu" if layer.x.is_meta else layer.x.device.type, enabled=False):
        return native.run(settings, x, hx, weights, batch_sizes)  # type: ignore[arg-type]


def results(layer: Layer, options: Options) -> Results:
    """In the forward operator's shapes and strides. Nothing is saved, which the backward operator knows."""
    output, h_n, saved = empty_results(result_shapes(layer, options), options, layer.x)
    with torch.no_grad():
        values, state = forward(layer, options)
    if output is not None and values is not None:
        output.copy_(values)
    return output, h_n.copy_(state), None if saved is None else saved.fill_(torch.nan)


def gradients(
    layer: Layer, options: Options, d_output: Tensor | None, d_h_n: Tensor | None, wanted: Wanted
) -> Gradients:
    """In the backward operator's shapes and strides, by repeating the forward pass."""
    with isolated(layer.x.device):
        found = reference.backward(layer, options, d_output, d_h_n, [True] * DIFFERENTIABLE, forward)
    targets = empty_gradients(layer, options, wanted)
    if targets.weights is not None:
        targets.weights.zero_()  # a layer without biases has room for their gradients too
    for target, value in zip(targets.by_field(layer), found, strict=False):
        if target is not None and value is not None:
            target.copy_(value)
    return targets
