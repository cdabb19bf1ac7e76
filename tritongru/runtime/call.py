"""A public call from its arguments to its layers: the same path for `GRU`, `GRUCell` and `gru`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn.utils.rnn import PackedSequence

from .. import launch
from ..core import checks
from ..core.features import CONTROLS, NO_CONTROLS, CallSettings, Controls, Packing
from ..core.internals import is_eager, transformed, under_vmap
from ..core.layer import FIELDS, Layer, Options, empty_results, pack_indices, record, result_shapes
from ..fallback import layers, native, onnx, reference
from . import autograd, eligibility, ops, vmapped
from .eligibility import PINNED_OFF, SWITCHED_OFF, Switches, dry_run, read_switches, switches_while_compiling
from .prepared import NoPlainMemory, PreparedCall, prepare

States = tuple[Tensor | None, Tensor]  # the output, which a cell lacks, and h_n


class PublicCall(PreparedCall):
    """The checked arguments' dtypes, and which code runs them. `tensors` are the input, hx and the weights."""

    controlled = False

    def __init__(self, settings: CallSettings, switches: Switches, tensors: Sequence[Any], eager: bool = True) -> None:
        super().__init__(switches)
        x, hx, *weights = tensors
        self.settings, controls = settings, None
        if self.controlled:
            weights, controls = weights[: -len(CONTROLS)], Controls(*weights[-len(CONTROLS) :])
        self.dtype = checks.check_call(settings, switches.autocast, x, hx, controls, weights)
        self.state_dtype = checks.state_dtype_for(self.dtype, settings.state_dtype)
        self.batched = bool(settings.packed) or len(x.shape) == (2 if settings.form == "cell" else 3)
        self.drops_state = settings.training and settings.recurrent_dropout > 0
        self.tracer, self.foreign = ("", "") if eager else (eligibility.tracer(), eligibility.foreign_tensors(tensors))
        self.mapped = switches.transformed and not self.tracer and under_vmap()
        below_vmap = switches._replace(transformed=False) if self.mapped else switches
        self.fallback_reason = eligibility.fallback_reason(x, weights[1], below_vmap, self.foreign)
        self.direct = eager and not self.fallback_reason  # the kernels are launched with no operator in between
        # Whether torch's operator can serve. It lacks groups and vmap, and cuDNN forward mode and tensor subclasses.
        extended = settings.zoneout or settings.layer_norm or self.drops_state or self.controlled
        same_equations = settings.reset_after and not (extended or weights[0] is None)
        unsupported = settings.groups > 1 or switches.transformed or (self.foreign and x.device.type == "cuda")
        self.plain = same_equations and self.state_dtype == self.dtype and not unsupported
        self.hands_over = self.plain and switches.trusts_cudnn
        # Most short calls are one plain layer, whose `Layer` is its tensors and then the `absent` ones.
        one_layer, self.absent = settings.layers == 1 and settings.bias and not settings.packed, None
        if one_layer and self.direct and self.plain and self.batched:
            self.absent = (None,) * (FIELDS - 4 - len(weights))
            x = x.transpose() if settings.batch_first else x
            self.layer = record(Layer, (x, hx, None, None, *weights, *self.absent))
        if self.tracer == "onnx":  # ours becomes one node, but only torch's is known to the exporters for packed input
            self.native = bool(settings.packed)
            if self.native and not self.plain:
                raise onnx.inexpressible_when_packed(settings, self.controlled or self.drops_state)
        else:
            self.native = self.plain and bool(self.fallback_reason) and (eager or dry_run.note is None)

    def options_for(self, layer: Layer) -> Options:
        x, settings = layer.x, self.settings
        # An exported program mostly infers, so it saves nothing, and a backward through it repeats its forward.
        training = self.switches.gradients and self.tracer not in ("export", "onnx") and autograd.needs_gradient(layer)
        batch_major = len(x.shape) == 3 and is_batch_major(x)
        fixed = (self.dtype, self.state_dtype, settings.form, settings.reverse, settings.reset_after)
        return record(Options, (*fixed, batch_major, self.switches.engine, training, settings.norm_eps))

    def make_pass(self, runner: "launch.Runner", layer: Layer, options: Options) -> Any:
        forward = launch.passes.Forward(runner, layer, options)
        return autograd.Differentiable(forward, layer, self.switches) if options.training else forward

    def run_indirectly(self, layer: Layer) -> States:
        """A layer that goes through our operator, or that PyTorch computes."""
        options = self.options_for(layer)
        if dry_run.note is not None:
            dry_run.note(layer, options, self)
            if layer.x.is_meta:  # there are no values to compute
                return empty_results(result_shapes(layer, options), options, layer.x)[:2]
        elif self.mapped and not self.fallback_reason:
            return vmapped.run(options, *layer)
        elif not self.direct and (not self.fallback_reason or self.tracer == "onnx" or self.records_a_loop()):
            return ops.call_operator(layer, options, self.switches.autocast is not None)
        return reference.forward(layer, options) if self.foreign or self.tracer else layers.forward(layer, options)

    def records_a_loop(self) -> bool:
        """A traced loop would grow with T and be right for one T only, so our operator stands for it if it may."""
        declined = self.fallback_reason in (SWITCHED_OFF, PINNED_OFF) or self.switches.transformed or self.foreign
        return bool(self.tracer) and self.settings.form != "cell" and not declined


class ControlledCall(PublicCall):
    """Its `tensors` end with the `Controls`, which other calls save the time of looking through."""

    controlled = True


def is_batch_major(x: Any) -> bool:
    (steps, rows, _), (time, row, _) = x.shape, x.stride()
    return bool(time < row) and bool(steps != 1) and bool(rows != 1)


def for_packed(settings: CallSettings, packed: PackedSequence) -> CallSettings:
    rows, steps, unsorted = checks.check_packed(packed), len(packed.batch_sizes), packed.sorted_indices is not None
    return settings._replace(batch_first=False, packed=Packing(rows, steps, unsorted))


def run(
    settings: CallSettings,
    input: Tensor,
    hx: Tensor | None,
    weights: Sequence[Tensor | None],
    controls: Any = NO_CONTROLS,
    packed: PackedSequence | None = None,
) -> States:
    """The output and h_n, in the caller's layout.

    `controls` are the fields of `Controls`. If `packed` is given, `input` is its data.
    """
    kind, tensors, call = PublicCall, (input, hx, *weights), None
    for value in controls:
        if value is not None:
            controls = checks.as_controls(controls)
            kind, tensors = ControlledCall, (*tensors, *controls)
            break
    if packed is not None:
        settings = for_packed(settings, packed)
    switches = switches_while_compiling(input) if is_dynamo_compiling() else read_switches(input)
    if is_eager(tensors) and dry_run.note is None and not switches.transformed:
        try:  # noqa: SIM105
            call = prepare(kind, settings, switches, tensors)
        except NoPlainMemory:
            pass
    call = call or kind(settings, switches, tensors, eager=False)

    x = input
    if not call.batched:
        x, hx = input.unsqueeze(-2), None if hx is None else hx.unsqueeze(-2)
    elif settings.batch_first:
        x = input.transpose(0, 1)
    elif packed is not None and hx is not None and packed.sorted_indices is not None:
        hx = hx.index_select(1, packed.sorted_indices)

    results = None
    if call.absent is not None:
        results = call.run(0, record(Layer, (x, hx, None, None, *weights, *call.absent)))
    if results is None and (call.handed_over or (call.absent is None and not call.native)):
        results = run_layers(call, x, hx, weights, controls, packed)
    results = results or native.run(settings, x, hx, weights, None if packed is None else packed.batch_sizes)
    output, h_n = results[0], results[1]

    if not call.batched:
        return None if output is None else output.squeeze(-2), h_n.squeeze(-2).clone()  # users edit h_n in place
    if settings.batch_first and output is not None:
        return output.transpose(0, 1), h_n
    if packed is not None and packed.unsorted_indices is not None:
        return output, h_n.index_select(1, packed.unsorted_indices)
    return output, h_n


def run_layers(
    call: PublicCall,
    x: Tensor,
    hx: Tensor | None,
    weights: Sequence[Tensor | None],
    controls: Controls,
    packed: PackedSequence | None,
) -> States | None:
    """Each layer in turn, on a time-major x. None says that torch's own operator should run the whole stack."""
    settings, offsets = call.settings, None
    if call.controlled:
        controls = time_major_controls(call, controls, x)
    lengths, resets, decay, scale, reset_state, mask = controls
    if call.drops_state:
        mask = with_recurrent_dropout(call, x, mask)
    if packed is not None:
        lengths, offsets = upload_pack_indices(packed.batch_sizes, x.device)
        if mask is not None and packed.sorted_indices is not None:
            mask = mask.index_select(1, packed.sorted_indices)
    count, finals = settings.layers, []
    initial, restored, masks = by_layer(hx, count), by_layer(reset_state, count), by_layer(mask, count)
    for index in range(count):
        if index and settings.training and settings.dropout:
            x = nn.functional.dropout(x, settings.dropout)
        if index and settings.groups > 1 and settings.bidirectional:  # each group reads its own two directions
            x = x.unflatten(-1, (2, settings.groups, -1)).transpose(-3, -2).flatten(-3)
        own_scale = with_zoneout(call, x, scale) if settings.zoneout else scale
        own = (*settings.weights_of(index, weights), restored[index], masks[index], *settings.gains_of(index, weights))
        layer = Layer._make((x, initial[index], decay, own_scale, *own, lengths, offsets, resets))
        results = on_kernels = call.run(index, layer) if call.direct else None
        if results is None and call.handed_over:
            batch_sizes = None if packed is None else packed.batch_sizes
            results = autograd.on_torchs_operator(layer, call.options_for(layer), batch_sizes)
        elif results is None:
            if call.direct and call.plain and index == 0:
                return None
            results = call.run_indirectly(layer)
        x = results[0]  # type: ignore[assignment]
        if on_kernels is None and call.direct and count > 1:
            x = x.contiguous()  # the next layer is prepared for what the kernels would have given it
        finals.append(results[1])
    return x, finals[0] if count == 1 else torch.cat(finals)


def by_layer(states: Tensor | None, count: int) -> Sequence[Tensor | None]:
    return (states,) * count if states is None or count == 1 else states.chunk(count)


def time_major_controls(call: PublicCall, controls: Controls, x: Tensor) -> Controls:
    """The controls in the shapes that `Layer` has."""
    values = []
    for control, value in zip(CONTROLS, controls, strict=True):
        if value is not None and control.kind == "lengths":
            if value.is_cpu and call.tracer != "onnx":
                checks.check_length_range(value, x.shape[0])
            value = upload(value if call.batched else value.reshape(1), x.device)
        elif value is not None and control.kind == "constant":
            value = value if call.batched else value.unsqueeze(-2)
        elif value is not None and control.kind == "state":
            value = value if call.batched else value.unsqueeze(-2)
            value = value if call.settings.form == "stack" else value.unsqueeze(-3)
            value = value.expand(x.shape[0], *value.shape[-3:]).transpose(0, 1)  # all layers' (D, T, B, H), in turn
        elif value is not None:
            if control.kind == "mask" and value.dim() == x.dim() - (not call.batched):
                value = value.squeeze(-1)
            if not call.batched:
                value = value.unsqueeze(x.dim() - 2)
            elif call.settings.batch_first:
                value = value.transpose(0, 1)
            if control.per_direction:
                value = value.unsqueeze(0)
        values.append(value)
    return Controls(*values)


def random_mask(shape: Sequence[int], probability: float, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Ones with this probability, and else zeros. It is not drawn in place, so under vmap members may differ."""
    return torch.empty((), dtype=dtype, device=device).expand(shape).bernoulli(probability)


def with_recurrent_dropout(call: PublicCall, x: Tensor, mask: Tensor | None) -> Tensor:
    """The state mask with one draw for all layers and directions. In 16 bits, rounding would bias its scale."""
    settings, keep = call.settings, 1 - call.settings.recurrent_dropout
    assert settings.sizes is not None
    shape = (
        settings.layers * (1 + settings.bidirectional),
        settings.packed.rows if settings.packed else x.shape[1],
        settings.sizes[1],
    )
    kept = random_mask(shape, keep, torch.promote_types(call.dtype, torch.float32), x.device).div_(keep or 1)
    return kept if mask is None else kept * mask


def with_zoneout(call: PublicCall, x: Tensor, scale: Tensor | None) -> Tensor:
    """The update scale with zoneout: a fresh mask for each direction in training, else the mask's expectation."""
    settings = call.settings
    assert settings.sizes is not None
    if settings.training:
        shape = (1 + settings.bidirectional, *x.shape[:-1], settings.sizes[1])
        kept = random_mask(shape, 1 - settings.zoneout, call.dtype, x.device)
    else:
        wide = torch.promote_types(call.dtype, torch.float32)
        kept = x.new_full((), 1 - settings.zoneout, dtype=wide).expand(1, *x.shape[:-1], 1)
    return kept if scale is None else kept * scale


def upload(indices: Tensor, device: torch.device) -> Tensor:
    """A copy from pinned memory neither waits for the GPU nor breaks a graph capture."""
    if indices.is_cpu and device.type == "cuda" and is_eager((indices,)) and not transformed():
        indices = indices.new_empty(indices.shape, dtype=torch.int64, pin_memory=True).copy_(indices)
        return indices.to(device, non_blocking=True)
    return indices.to(device, torch.int64)


def upload_pack_indices(batch_sizes: Tensor, device: torch.device) -> tuple[Tensor, Tensor]:
    """One upload for both. An even count of lengths keeps the offsets aligned."""
    lengths, offsets = pack_indices(batch_sizes)
    both = upload(torch.cat((lengths, lengths[: lengths.shape[0] % 2], offsets)), device)
    return both[: lengths.shape[0]], both[-offsets.shape[0] :]
