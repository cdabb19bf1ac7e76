"""The gradients of the controls, from the buffers of a backward pass. Few models want them, so torch computes them."""

import torch
from torch import Tensor

from ..core.layer import Layer, Options
from ..core.slots import Slots
from ..kernels.records import Weights
from ..plan.problem import Variant
from .arguments import dense_copy


def slot_of(buffer: Tensor, slot: int | None, layer: Layer, count: int = 1) -> Tensor:
    assert slot is not None
    return buffer.narrow(-1, slot * layer.hidden, count * layer.hidden)


def by_position(values: Tensor, dtype: torch.dtype, layer: Layer, options: Options) -> Tensor:
    """A copy of (D * G, N, H) values as (D, *x.shape[:-1], G * H)."""
    positions = layer.x.shape[:-1]
    values = dense_copy(values.unflatten(0, (layer.directions, -1)).transpose(1, 2), dtype).flatten(2)
    if options.batch_major:
        return values.unflatten(1, positions[::-1]).transpose(1, 2)
    return values.unflatten(1, positions)


def control_gradient(
    d_gates: Tensor, slot: int | None, control: Tensor | None, layer: Layer, options: Options
) -> Tensor:
    """A slot of the gate gradients, summed over the directions and units that share a value of the control."""
    assert control is not None
    values = by_position(slot_of(d_gates, slot, layer), control.dtype, layer, options)
    return values.sum_to_size(control.shape).to(control.dtype).contiguous()  # autocast widens a sum


def restored_gradient(d_gates: Tensor, slots: Slots, layer: Layer, options: Options) -> Tensor:
    gradient = control_gradient(d_gates, slots.d_restored, layer.restored, layer, options)
    if options.reverse or layer.directions == 2:  # the state of time t is restored on the way into t - 1
        gradient[-1] = gradient[-1].roll(1, 0)
    return gradient


def mask_gradient(
    d_gates: Tensor, saved: Tensor, weights: Weights, slots: Slots, layer: Layer, options: Options, variant: Variant
) -> Tensor:
    """The sum over time of the state times the gradient of the masked state. The time loop keeps neither product."""
    assert layer.mask is not None
    hidden, wide = layer.hidden, torch.promote_types(options.dtype, torch.float32)
    if variant.precision == "fp32" and not variant.library_products:  # torch would multiply fp32 in TF32
        wide = torch.float64
    w_rz, w_n = torch.cat(weights.w_hh).to(wide).view(len(saved), -1, hidden).split(2 * hidden, 1)
    with torch.autocast("cpu" if saved.is_meta else saved.device.type, enabled=False):
        d_masked = slot_of(d_gates, slots.d_recurrent_n, layer).to(wide) @ w_n
        if not options.reset_after:
            biases = [torch.cat(bias).view(len(saved), 1, -1) for bias in (weights.b_ih, weights.b_hh) if bias]
            r_pre = sum((slot_of(bias, slots.r, layer) for bias in biases), slot_of(saved, slots.r, layer).to(wide))
            d_masked = (d_masked * r_pre.sigmoid()).where(d_masked != 0, 0)  # r's padding may hold anything
        d_masked.baddbmm_(slot_of(d_gates, slots.d_recurrent_rz, layer, 2).to(wide), w_rz)
    values = by_position(d_masked.mul_(slot_of(saved, slots.state, layer)), wide, layer, options)
    if layer.offsets is not None and layer.lengths is not None:  # pad the packed rows by gathering
        times, rows = (torch.arange(size, device=values.device) for size in layer.extent())
        values = values[:, (layer.offsets[:, None] + rows).clamp(max=values.shape[1] - 1)]
        values = values.where((times[:, None] < layer.lengths)[..., None], 0)
    return dense_copy((values.sum(1) if values.dim() == 4 else values).view(layer.mask.shape), layer.mask.dtype)
