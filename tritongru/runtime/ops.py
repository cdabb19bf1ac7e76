"""The operators that tracers record: `tritongru::forward` and `tritongru::backward`.

Saved programs hold their schemas. So a schema may only gain arguments at its end, with defaults, or have one made
optional. It may not gain a result, so backward has an overload that returns the newer gradients too.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import launch
from ..core import checks
from ..core.internals import forward_mode
from ..core.layer import (
    FIELDS,
    NORM_EPS,
    Gradients,
    Layer,
    Options,
    Results,
    Wanted,
    empty_gradients,
    empty_results,
    from_arguments,
    result_shapes,
    to_arguments,
)
from ..core.state import state
from ..fallback import layers
from .eligibility import Switches, autocast_dtype, fallback_reason, read_switches
from .prepared import PreparedCall, prepare

# In the order of `to_arguments`.
CALL = (
    "Tensor x, Tensor? hx, Tensor? decay, Tensor? scale, Tensor? w_ih, Tensor w_hh, Tensor? b_ih, Tensor? b_hh, "
    "Tensor? w_ih_reverse, Tensor? w_hh_reverse, Tensor? b_ih_reverse, Tensor? b_hh_reverse, "
    "Tensor? lengths, Tensor? offsets, Tensor? resets, "
    "ScalarType? dtype, ScalarType? state_dtype, str form, bool reverse, bool reset_after, bool batch_major, "
    "str engine, bool training, Tensor? restored=None, Tensor? mask=None, "
    "Tensor? gain_ih=None, Tensor? gain_hh=None, Tensor? gain_ih_reverse=None, Tensor? gain_hh_reverse=None, "
    f"float norm_eps={NORM_EPS}"
)
FORWARD_SCHEMA = f"({CALL}) -> (Tensor, Tensor, Tensor)"
RELEASED_GRADIENTS = Gradients._fields.index("restored")  # how many the default overload of backward returns


def backward_schema(results: int) -> str:
    """The results are the first fields of `Gradients`, and `wanted` has a flag for each."""
    return (
        f"(Tensor saved, Tensor? d_output, Tensor? d_h_n, bool[] wanted, {CALL}) -> ({', '.join(['Tensor'] * results)})"
    )


def resolve(layer: Layer, recorded: Sequence[Any], autocast: torch.dtype | None) -> Options:
    """A recorded dtype of None follows the tensors, so that a program may be cast, or run under autocast."""
    dtype, state_dtype, *rest = recorded
    weight = layer.w_hh if layer.w_ih is None else layer.w_ih
    dtype = dtype or (layer.x.dtype != weight.dtype and autocast) or layer.x.dtype
    return Options(dtype, checks.state_dtype_for(dtype, state_dtype), *rest)


def unflatten(arguments: Sequence[Any]) -> tuple[Layer, Options]:
    layer, recorded = from_arguments(arguments)
    return layer, resolve(layer, recorded, autocast_dtype(layer.x))


class OperatorCall(PreparedCall):
    """One layer. A recorded graph may be given any tensors, on any device, so they are checked here again."""

    def __init__(self, layer: Layer, options: Options, switches: Switches, autocast: bool) -> None:
        super().__init__(switches)
        self.layer = layer
        checks.check_layer(layer, options, autocast)
        self.options, self.identity = options, (layer.x.device, layer.inputs, layer.hidden)
        if options.training:  # the user's switches could change between the two passes, so neither follows them
            switches = switches._replace(engine="", environment=None, transformed=False)
        self.on_kernels = not fallback_reason(layer.x, layer.w_hh, switches)

    def options_for(self, layer: Layer) -> Options:
        return self.options


class ForwardCall(OperatorCall):
    def __init__(self, recorded: Sequence[Any], switches: Switches, tensors: Sequence[Any]) -> None:
        layer = Layer._make(tensors)
        autocast = recorded[0] is not None or switches.autocast is not None  # when it was recorded, or now
        super().__init__(layer, resolve(layer, recorded, switches.autocast), switches, autocast)
        # cuDNN saves nothing that the backward operator could read, and wants a packed batch's sizes on the host.
        self.hands_over = switches.trusts_cudnn and not (self.options.training or self.options.engine or layer.offsets)

    def make_pass(self, runner: "launch.Runner", layer: Layer, options: Options) -> Any:
        return launch.passes.Forward(runner, layer, options)

    def results(self, layer: Layer) -> Results:
        results = self.run(0, layer) if self.on_kernels else None
        if results is None:
            if self.options.training:
                state.unsaved.add(self.identity)
            return layers.results(layer, self.options)
        return results  # type: ignore[no-any-return]


class BackwardCall(OperatorCall):
    def __init__(self, settings: tuple[Options, Sequence[bool]], switches: Switches, tensors: Sequence[Any]) -> None:
        layer, self.others = Layer._make(tensors[:FIELDS]), tensors[FIELDS:]  # the saved values and the two gradients
        options, self.wanted = settings[0], Wanted(*settings[1])
        super().__init__(layer, options, switches, autocast=True)
        checks.check_backward(layer, options, *self.others)

    def make_pass(self, runner: "launch.Runner", layer: Layer, options: Options) -> Any:
        return launch.passes.Backward(runner, layer, options, *self.others, self.wanted)  # type: ignore[call-arg,arg-type]

    def gradients(self, layer: Layer, saved: Tensor, d_output: Tensor | None, d_h_n: Tensor | None) -> Gradients:
        gradients = self.run(0, layer, saved, d_output, d_h_n) if self.on_kernels else None
        return gradients or layers.gradients(layer, self.options, d_output, d_h_n, self.wanted)


def without_none(results: Sequence[Tensor | None], like: Tensor) -> tuple[Tensor, ...]:
    return tuple([like.new_empty(0) if result is None else result for result in results])


def forward_kernel(*arguments: Any) -> tuple[Tensor, ...]:
    if forward_mode():  # the dispatcher would drop the tangents in silence
        raise NotImplementedError(
            "a traced or exported tritongru layer has no forward-mode derivative; call the module"
        )
    layer, recorded = from_arguments(arguments)
    call = prepare(ForwardCall, recorded, read_switches(layer.x), layer)
    return without_none(call.results(layer), layer.x)


def forward_fake(*arguments: Any) -> tuple[Tensor, ...]:
    layer, options = unflatten(arguments)
    return without_none(empty_results(result_shapes(layer, options), options, layer.x), layer.x)


def backward_kernel(
    saved: Tensor, d_output: Any, d_h_n: Any, wanted: list[bool], *arguments: Any
) -> tuple[Tensor, ...]:
    layer, options = unflatten(arguments)
    switches = read_switches(saved)
    # Forward saved nothing if it was exported or traced without gradients. PyTorch's code saves nothing either, and
    # nothing in `saved` can say so without a wait for the GPU: once it has served such a layer, forward is repeated.
    if not options.training or (state.unsaved and (saved.device, layer.inputs, layer.hidden) in state.unsaved):
        wants_kernels = options.training or not fallback_reason(layer.x, layer.w_hh, switches)
        options = options._replace(training=True)
        forward = prepare(ForwardCall, options, switches, layer)
        results = forward.run(0, layer) if wants_kernels and forward.on_kernels else None
        if results is None:
            gradients = layers.gradients(layer, options, d_output, d_h_n, Wanted(*wanted))
            return without_none(gradients[: len(wanted)], saved)
        saved = results[-1]
    call = prepare(BackwardCall, (options, tuple(wanted)), switches, (*layer, saved, d_output, d_h_n))
    return without_none(call.gradients(layer, saved, d_output, d_h_n)[: len(wanted)], saved)


def backward_fake(saved: Tensor, d_output: Any, d_h_n: Any, wanted: list[bool], *arguments: Any) -> tuple[Tensor, ...]:
    return without_none(empty_gradients(*unflatten(arguments), Wanted(*wanted))[: len(wanted)], saved)


def define(name: str, schema: str, kernel: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """What `torch.library.custom_op` does, without the wrappers that it runs at each call."""
    torch.library.define(f"tritongru::{name}", schema, tags=(torch.Tag.pt2_compliant_tag,))
    torch.library.impl(f"tritongru::{name}", "default", kernel)
    torch.library.register_fake(f"tritongru::{name}", fake)
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.tritongru, packet), overload or "default")


forward_op = define("forward", FORWARD_SCHEMA, forward_kernel, forward_fake)
backward_op = define("backward", backward_schema(RELEASED_GRADIENTS), backward_kernel, backward_fake)
full_backward_op = define("backward.full", backward_schema(len(Gradients._fields)), backward_kernel, backward_fake)


def call_operator(layer: Layer, options: Options, autocast: bool) -> tuple[Tensor | None, Tensor]:
    """The output and h_n, through the dispatcher. Only a dtype that the tensors do not show is written down."""
    state_dtype = None if options.state_dtype == options.dtype else options.state_dtype
    output, h_n, _ = forward_op(*to_arguments(layer, (options.dtype if autocast else None, state_dtype, *options[2:])))
    return None if options.form == "cell" else output, h_n
