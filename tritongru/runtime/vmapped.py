"""A layer under `torch.vmap`: the members of the batch become more rows of one call, or more groups.

Two `autograd.Function`s carry a layer and its gradients down through torch.func's transforms. Each `vmap` on the way
folds its axis into the call, and under the last transform the operators run as usual.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..core.internals import only_vmap_and_grad, transformed
from ..core.layer import DIFFERENTIABLE, FIELDS, Layer, Options, Wanted
from ..fallback import reference
from .autograd import by_operator, needs_gradient, only
from .ops import call_operator

RESULTS = ("output", "h_n")
# Where each tensor has its rows. A field that is not listed is a weight, or `offsets`.
ROW_AXES = dict.fromkeys(("x", "hx", "decay", "scale", "restored", "mask", *RESULTS), -2)
ROW_AXES |= {"resets": -1, "lengths": -1}
# Where each tensor has its groups. They share the fields that are not listed.
GROUP_AXES = {name: -2 if name.startswith("w_") else -1 for name in (*Layer._fields[:DIFFERENTIABLE], *RESULTS)}


class Folding(NamedTuple):
    """How the `size` members of a batch share one call. Tensors go by the names of `Layer`'s fields and `RESULTS`."""

    size: int
    as_groups: bool
    directions: int

    def axis(self, name: str) -> int | None:
        """Along which the members lie in turn, counted from the end. None if they share the tensor."""
        if not self.as_groups:
            return ROW_AXES.get(name)
        return GROUP_AXES.get(name)

    def fold(self, name: str, tensor: Tensor | None, dim: int | None, width: int) -> Tensor | None:
        """`dim` is the batch's axis, or None for a tensor that is the same for all. `width` is that of a state."""
        if tensor is None or (axis := self.axis(name)) is None:
            return tensor
        tensor = tensor.expand(self.size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)
        if self.as_groups and name in ("decay", "scale"):  # groups would share a last axis of 1
            tensor = tensor.expand(*tensor.shape[:-1], width)
        if self.as_groups and name == "output":
            return tensor.unflatten(-1, (self.directions, -1)).movedim(0, -2).flatten(-3)
        return tensor.movedim(0, axis - 1).flatten(axis - 1, axis)

    def unfold(self, name: str, tensor: Tensor | None) -> Tensor | None:
        """With the members along the first axis."""
        if tensor is None or (axis := self.axis(name)) is None:
            return None
        if self.as_groups and name == "output":
            return tensor.unflatten(-1, (self.directions, self.size, -1)).movedim(-2, 0).flatten(-2)
        return tensor.unflatten(axis, (self.size, -1)).movedim(axis - 1, 0)


def member(tensors: Sequence[Any], dims: Sequence[int | None], index: int) -> list[Any]:
    return [tensor if dim is None else tensor.select(dim, index) for tensor, dim in zip(tensors, dims, strict=True)]


def for_all_members(
    function: Callable[..., Sequence[Any]],
    tensors: Sequence[Any],
    dims: Sequence[int | None],
    size: int,
    results: Sequence[str],
    own_weights: bool = False,
) -> tuple[tuple[Any, ...], int]:
    """A vmap rule for `function(*tensors)`, which takes a layer's fields and then any gradients of its results.

    `results` names what it returns. With `own_weights` the members are groups even if their weights are the same.
    """
    names, first = (*Layer._fields, *RESULTS), Layer._make(member(tensors, dims, 0)[:FIELDS])
    batched = [name for name, dim in zip(names, dims, strict=False) if dim is not None]
    own_weights = own_weights or any(name.startswith(("w_", "b_", "gain_")) for name in batched)
    folding = Folding(size, own_weights, first.directions)
    # Groups share their lengths and resets and have their own W_ih, and the rows of a packed batch have no axis.
    possible = first.w_ih is not None if folding.as_groups else first.offsets is None
    if not possible or any(folding.axis(name) is None for name in batched):
        each = zip(*(function(*member(tensors, dims, index)) for index in range(size)), strict=True)
        return tuple(None if values[0] is None else torch.stack(values) for values in each), 0
    width = first.groups * first.hidden
    found = function(*(folding.fold(*given, width) for given in zip(names, tensors, dims, strict=False)))
    unfolded = {name: folding.unfold(name, value) for name, value in zip(results, found, strict=True)}
    for name in ("decay", "scale"):  # a gradient of one that was widened
        if (gradient := unfolded.get(name)) is not None:
            unfolded[name] = gradient.sum_to_size(*gradient.shape[:-1], getattr(first, name).shape[-1])
    return tuple(unfolded.values()), 0


@dataclass
class Outline:
    """A call without its tensors. torch.func is slow over each argument, None or not, and would look into a tuple."""

    options: Options
    present: list[bool]  # for each of `Layer`'s fields

    def spread(self, values: Sequence[Any]) -> list[Any]:
        """By field, from a value for each field that is present."""
        remaining = iter(values)
        return [next(remaining) if present else None for present in self.present]


def run(options: Options, *fields: Any) -> tuple[Tensor | None, Tensor]:
    """The output and h_n. Under `vmap` alone the operator saves its values, and `torch.func.grad` repeats forward."""
    if transformed():
        call = Outline(options._replace(training=False, batch_major=False), [field is not None for field in fields])
        return MappedLayer.apply(call, *compress(fields, call.present))  # type: ignore[no-any-return]
    layer = Layer(*fields)
    return call_operator(layer, options._replace(training=torch.is_grad_enabled() and needs_gradient(layer)), True)


def pull_back(function: Callable[..., Any], tensors: Sequence[Any], needed: Sequence[bool], seeds: Any) -> list[Any]:
    """The gradients of the `needed` tensors through `function(*tensors)`, in a way that any transform can follow."""
    chosen = {index: tensors[index] for index, need in enumerate(needed) if need}

    def seeded(own: dict[int, Tensor]) -> list[Tensor]:
        results = function(*(own.get(index, tensor) for index, tensor in enumerate(tensors)))
        return [result for result, seed in zip(results, seeds, strict=True) if seed is not None]

    (gradients,) = torch.func.vjp(seeded, chosen)[1]([seed for seed in seeds if seed is not None])
    return [gradients.get(index) for index in range(len(needed))]


def reference_gradients(options: Options, needed: Sequence[bool], *tensors: Any) -> list[Any]:
    def forward(*fields: Any) -> Any:
        return reference.forward(Layer(*fields), options)

    return pull_back(forward, tensors[:FIELDS], needed, tensors[FIELDS:])


class MappedLayer(torch.autograd.Function):
    @staticmethod
    def forward(call: Outline, *tensors: Tensor) -> tuple[Tensor | None, Tensor]:
        return run(call.options, *call.spread(tensors))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.call, *tensors = inputs
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, d_output: Tensor | None, d_h_n: Tensor | None) -> tuple[Any, ...]:
        call, found = ctx.call, list[Any]()
        needed = tuple(map(bool, call.spread(ctx.needs_input_grad[1:])))
        if d_output is not None or d_h_n is not None:
            function = MappedGradients.apply if only_vmap_and_grad() else reference_gradients
            found = function(call.options, needed[:DIFFERENTIABLE], *call.spread(ctx.saved_tensors), d_output, d_h_n)
        return None, *compress(only(needed, found), call.present)

    @staticmethod
    def vmap(info: Any, dims: Sequence[Any], call: Outline, *tensors: Tensor) -> Any:
        function = partial(run, call.options)
        return for_all_members(function, call.spread(tensors), call.spread(dims[1:]), info.batch_size, RESULTS)


class MappedGradients(torch.autograd.Function):
    """From a layer's fields and the gradients of its results, to the gradients of the `needed` fields."""

    @staticmethod
    def forward(options: Options, needed: Sequence[bool], *tensors: Any) -> tuple[Any, ...]:
        layer, (d_output, d_h_n) = Layer(*tensors[:FIELDS]), tensors[FIELDS:]
        gradients = only(needed, by_operator(layer, options, layer.x.new_empty(0), d_output, d_h_n, needed))
        return tuple(g if g is None else g.to(t.dtype) for g, t in zip(gradients, tensors, strict=False))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.options, ctx.needed, *tensors = inputs
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *seeds: Tensor | None) -> tuple[Any, ...]:
        """Second derivatives take the reference loop."""
        needed, found = ctx.needs_input_grad[2:], []
        if any(seed is not None for seed in seeds):
            found = pull_back(partial(reference_gradients, ctx.options, ctx.needed), ctx.saved_tensors, needed, seeds)
        return None, None, *only(needed, found)

    @staticmethod
    def vmap(info: Any, dims: Sequence[Any], options: Options, needed: Sequence[bool], *tensors: Any) -> Any:
        function, results = partial(MappedGradients.apply, options, needed), Layer._fields[:DIFFERENTIABLE]
        wanted = Wanted.of(needed)
        return for_all_members(function, tensors, dims[2:], info.batch_size, results, wanted.weights or wanted.gains)
