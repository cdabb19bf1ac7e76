"""One layer's call, as it travels from the public functions to an engine, and the shapes of what comes back."""

import math
from collections.abc import Sequence
from itertools import accumulate
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .internals import reinterpret
from .slots import slots_for

# `record(Layer, fields)` is `Layer(*fields)` at a third of the cost, for the code that runs at every call.
record = tuple.__new__
NORM_EPS = 1e-5  # the default


class Layer(NamedTuple):
    """The tensors of a call. Those before `lengths` are differentiable.

    I and H are those of one group. With G groups, each last axis below that is I or H wide holds G of them side by
    side, and each weight is the G groups' weights, one below the other.
    """

    x: Tensor  # (T, B, I); packed (N, I); a cell's (B, I)
    hx: Tensor | None  # (D, B, H) in a stack, else (B, H)
    decay: Tensor | None  # (T, B, 1 or H)
    scale: Tensor | None  # (1 or D, *x.shape[:-1], 1 or H)
    w_ih: Tensor | None  # None: x is already projected, (T, B, 3H), and there is one direction
    w_hh: Tensor
    b_ih: Tensor | None = None
    b_hh: Tensor | None = None
    w_ih_reverse: Tensor | None = None
    w_hh_reverse: Tensor | None = None
    b_ih_reverse: Tensor | None = None
    b_hh_reverse: Tensor | None = None
    restored: Tensor | None = None  # (D, T, B, H): what resets restore, in place of zeros
    mask: Tensor | None = None  # shaped like hx: multiplies the state where it enters the recurrent product
    gain_ih: Tensor | None = None  # LayerNorm's gains, each laid out like a bias. The joint form has only gain_hh.
    gain_hh: Tensor | None = None
    gain_ih_reverse: Tensor | None = None
    gain_hh_reverse: Tensor | None = None
    lengths: Tensor | None = None  # (B,) int64
    offsets: Tensor | None = None  # (T,) int64: where each time starts in a packed x
    resets: Tensor | None = None  # (T, B) bool

    @property
    def directions(self) -> int:
        return 1 if self.w_hh_reverse is None else 2

    @property
    def groups(self) -> int:
        """The shape of w_hh, (G * 3H, H), shows it."""
        gates, hidden = self.w_hh.shape
        return int(gates // (3 * hidden)) if 0 < 3 * hidden < gates else 1

    @property
    def hidden(self) -> int:
        return self.w_hh.shape[-1]

    @property
    def inputs(self) -> int:
        """I, or 0 if x is already projected."""
        return 0 if self.w_ih is None else self.w_ih.shape[-1]

    @property
    def weights(self) -> Sequence[Tensor | None]:
        """Four for each direction."""
        return [weight for direction in range(self.directions) for weight in self.weights_of(direction)]

    def weights_of(self, direction: int) -> Sequence[Tensor | None]:
        if direction == 0:
            return self.w_ih, self.w_hh, self.b_ih, self.b_hh
        return self.w_ih_reverse, self.w_hh_reverse, self.b_ih_reverse, self.b_hh_reverse

    @property
    def norm(self) -> str:
        """The form of LayerNorm, or ""."""
        return "separate" if self.gain_ih is not None else "joint" if self.gain_hh is not None else ""

    def gains_of(self, direction: int) -> Sequence[Tensor | None]:
        return (self.gain_ih, self.gain_hh) if direction == 0 else (self.gain_ih_reverse, self.gain_hh_reverse)

    def extent(self) -> tuple[int, int]:
        """T and B."""
        if self.offsets is not None and self.lengths is not None:
            return self.offsets.shape[0], self.lengths.shape[0]
        shape = self.x.shape
        return (shape[0], shape[1]) if len(shape) == 3 else (1, shape[0])


FIELDS = len(Layer._fields)
DIFFERENTIABLE = Layer._fields.index("lengths")  # how many of the fields are


class Options(NamedTuple):
    dtype: torch.dtype  # of the products and the output; under autocast the tensors may have others
    state_dtype: torch.dtype  # of h_n
    form: str  # "stack" (a layer of GRU), "single" (gru) or "cell" (GRUCell, which has no output)
    reverse: bool
    reset_after: bool
    batch_major: bool  # x lies in memory as (B, T, I), and so do the buffers that are multiplied with it
    engine: str  # a pinned engine, or ""
    training: bool  # backward will follow
    norm_eps: float = NORM_EPS


# The operators take the fields of `Layer` and then those of `Options` that release 0.1.0 had. The newer ones follow.
FIRST_NEWER, FIRST_NEWER_OPTION = Layer._fields.index("restored"), Options._fields.index("norm_eps")


def to_arguments(fields: Sequence[Any], options: Sequence[Any]) -> tuple[Any, ...]:
    older = (*fields[:FIRST_NEWER], *fields[DIFFERENTIABLE:], *options[:FIRST_NEWER_OPTION])
    return (*older, *fields[FIRST_NEWER:DIFFERENTIABLE], *options[FIRST_NEWER_OPTION:])


ARGUMENTS = to_arguments(Layer._fields, Options._fields)
DEFAULTS = tuple(map((Layer._field_defaults | Options._field_defaults).get, ARGUMENTS))
layer_fields, option_fields = (itemgetter(*map(ARGUMENTS.index, kind._fields)) for kind in (Layer, Options))


def from_arguments(arguments: Sequence[Any]) -> tuple[Layer, tuple[Any, ...]]:
    """The layer and the options as recorded. The dispatcher leaves out the last arguments that have their defaults."""
    complete = (*arguments, *DEFAULTS[len(arguments) :])
    return record(Layer, layer_fields(complete)), option_fields(complete)


class Shapes(NamedTuple):
    """Of a forward pass's results, which are the same on every engine. None where there is no such result."""

    output: tuple[int, ...] | None
    h_n: tuple[int, ...]
    saved: tuple[int, ...] | None  # (D * G, N, slots * H): the values that backward reads


Results = tuple[Tensor | None, Tensor, Tensor | None]  # in the order of `Shapes`


def result_shapes(layer: Layer, options: Options) -> Shapes:
    *positions, _ = layer.x.shape
    hidden, directions, rows = layer.hidden, layer.directions, layer.extent()[1]
    groups, saved = layer.groups, None
    if options.training:
        present = (tensor is not None for tensor in (layer.decay, layer.scale, layer.restored, layer.mask))
        slots = slots_for(options.reset_after, *present, layer.norm)
        saved = (directions * groups, math.prod(positions), slots.saved_count * hidden)
    output = None if options.form == "cell" else (*positions, directions * groups * hidden)
    h_n = (directions, rows, groups * hidden) if options.form == "stack" else (rows, groups * hidden)
    return record(Shapes, (output, h_n, saved))


def empty_results(shapes: Shapes, options: Options, like: Tensor) -> Results:
    # torch parses sizes faster as separate arguments than as a tuple.
    output, h_n, saved = shapes
    return (
        None if output is None else like.new_empty(*output, dtype=options.dtype),
        like.new_empty(*h_n, dtype=options.state_dtype),
        None if saved is None else like.new_empty(*saved, dtype=options.dtype),
    )


class Wanted(NamedTuple):
    """Which gradients a backward pass must return."""

    x: bool
    hx: bool
    decay: bool
    scale: bool
    weights: bool
    restored: bool = False
    mask: bool = False
    gains: bool = False

    @classmethod
    def of(cls, needed: Sequence[bool]) -> "Wanted":
        """From a flag for each of `Layer`'s differentiable fields."""
        x, hx, decay, scale, *weights = needed[:FIRST_NEWER]
        restored, mask, *gains = needed[FIRST_NEWER:DIFFERENTIABLE]
        return cls(x, hx, decay, scale, any(weights), restored, mask, any(gains))


class Gradients(NamedTuple):
    """None where a gradient is not wanted."""

    x: Tensor | None
    hx: Tensor | None
    decay: Tensor | None
    scale: Tensor | None
    weights: Tensor | None  # (D * G * 3H * (I + H + 2),): w_ih, w_hh, b_ih and b_hh of each direction in turn
    restored: Tensor | None = None
    mask: Tensor | None = None
    gains: Tensor | None = None  # (D, 2 or 1, G * 3H): gain_ih, if the layer has one, and then gain_hh

    def by_field(self, layer: Layer, places: Sequence[Any] = ()) -> list[Tensor | None]:
        """In the order of the layer's fields, up to the last gradient.

        An eager caller may give the layer's `weight_places`, for a quicker way that tracers cannot follow.
        """
        x, hx, decay, scale, flat, restored, mask, gains = self
        gradients = [x, hx, decay, scale]
        if flat is not None and places:
            for shape, strides, offset in places:
                gradients.append(reinterpret(flat, shape, strides, offset))
        elif flat is not None:
            # Unlike `split`, this gives each part a version counter of its own.
            parts = flat.unsafe_split_with_sizes(weight_sizes(layer))
            gradients += [part.view(shape) for part, shape in zip(parts, weight_shapes(layer), strict=True)]
        if restored is not None or mask is not None or gains is not None:
            gradients += [None] * (FIRST_NEWER - len(gradients)) + [restored, mask]
        if gains is not None:
            directions, count, gates = gains.shape
            for part in gains.flatten().unsafe_split_with_sizes([gates] * (directions * count)):
                gradients += [part] if count == 2 else [None, part]
        return gradients


def weight_shapes(layer: Layer) -> list[tuple[int, ...]]:
    """Of the parts of `Gradients.weights`."""
    gates, hidden = layer.w_hh.shape
    return [(gates, layer.inputs), (gates, hidden), (gates,), (gates,)] * layer.directions


def weight_sizes(layer: Layer) -> list[int]:
    return [math.prod(shape) for shape in weight_shapes(layer)]


def weight_places(layer: Layer) -> list[Any]:
    """The shape, strides and offset of each part."""
    offsets = accumulate(weight_sizes(layer), initial=0)
    return [(shape, (*shape[1:], 1), offset) for shape, offset in zip(weight_shapes(layer), offsets, strict=False)]


def gains_shape(layer: Layer) -> tuple[int, int, int]:
    return layer.directions, 1 if layer.gain_ih is None else 2, layer.w_hh.shape[0]


def empty_input_gradient(x: Tensor, options: Options) -> Tensor:
    """Laid out like the buffers that it is computed from."""
    if options.batch_major:
        return torch.empty_permuted(x.shape, (1, 0, 2), dtype=options.dtype, device=x.device)
    return x.new_empty(*x.shape, dtype=options.dtype)


def empty_gradients(layer: Layer, options: Options, wanted: Wanted) -> Gradients:
    """Shaped and typed as every engine returns them."""

    def like(tensor: Tensor | None, want: bool, dtype: torch.dtype | None = None) -> Tensor | None:
        return tensor.new_empty(tensor.shape, dtype=dtype) if want and tensor is not None else None

    return Gradients(
        empty_input_gradient(layer.x, options) if wanted.x else None,
        like(layer.hx, wanted.hx, options.state_dtype),
        like(layer.decay, wanted.decay),
        like(layer.scale, wanted.scale),
        layer.w_hh.new_empty(sum(weight_sizes(layer))) if wanted.weights else None,
        like(layer.restored, wanted.restored),
        like(layer.mask, wanted.mask),
        layer.gain_hh.new_empty(gains_shape(layer)) if wanted.gains and layer.gain_hh is not None else None,
    )


def pack_indices(batch_sizes: Tensor) -> tuple[Tensor, Tensor]:
    """The `lengths` and `offsets` of a packed batch."""
    times_by_size = torch.bincount(batch_sizes)[1:]
    return times_by_size.flip(0).cumsum(0).flip(0), batch_sizes.cumsum(0) - batch_sizes
