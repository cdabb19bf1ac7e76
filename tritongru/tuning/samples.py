"""A made-up call of a given variant, for checking, timing or compiling a plan without the user's data."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from ..core.features import CONTROLS
from ..core.layer import DIFFERENTIABLE, Layer, Options, Wanted, pack_indices
from ..core.signature import describe
from ..fallback import layers
from ..plan.problem import Problem

if TYPE_CHECKING:
    from ..launch.runner import Runner


class Sample(NamedTuple):
    layer: Layer
    options: Options
    d_output: Tensor
    d_h_n: Tensor


def sample(problem: Problem, device: torch.device | str) -> Sample:
    """The user's random state is left alone."""
    variant, rows, steps = problem
    hidden, directions = variant.groups * variant.hidden, variant.directions
    dtypes = dict(zip(Layer._fields, variant.dtypes, strict=True))
    generator = torch.Generator("cpu" if str(device) == "meta" else device).manual_seed(0)

    def uniform(shape: tuple[int, ...], dtype: torch.dtype, low: float = -1.0, high: float = 1.0) -> Tensor:
        values = torch.empty(shape, dtype=dtype, device=device)
        return values if values.is_meta else values.uniform_(low, high, generator=generator)

    fields: dict[str, Tensor] = {}
    positions: tuple[int, ...] = (steps, rows)
    lengths = torch.linspace(steps, (steps + 1) // 2, rows, device="cpu").round().long()
    if dtypes["offsets"]:
        batch_sizes = (torch.arange(steps, device="cpu")[:, None] < lengths).sum(1)
        fields["offsets"], positions = pack_indices(batch_sizes)[1].to(device), (int(lengths.sum()),)
    for control in CONTROLS:
        if dtype := dtypes[control.field]:
            if control.kind == "lengths":
                fields[control.field] = lengths.to(device)
            elif control.kind == "mask":
                fields[control.field] = uniform(positions, torch.float32) > 0.6
            elif control.kind == "state":
                fields[control.field] = uniform((directions, *positions, hidden), dtype)
            elif control.kind == "constant":
                fields[control.field] = uniform((directions, rows, hidden), dtype, 0.5)
            else:
                width = hidden if getattr(variant, f"{control.field}_width") > 1 else 1
                shape = (*[directions] * control.per_direction, *positions, width)
                fields[control.field] = uniform(shape, dtype, 0.5)
    shapes = {
        "x": (*positions, variant.groups * variant.inputs or 3 * hidden),
        "hx": (directions, rows, hidden),
        "w_ih": (3 * hidden, variant.inputs),
        "w_hh": (3 * hidden, variant.hidden),
    }
    for name, dtype in dtypes.items():
        if dtype and name not in fields:
            shape = shapes.get(name.removesuffix("_reverse"), (3 * hidden,))  # else a bias or a gain
            bound = 2 * shape[1] ** -0.5 if name.startswith("w") else 1.0
            fields[name] = uniform(shape, dtype, -bound, bound)
    options = Options(
        variant.dtype, variant.state_dtype, "stack", variant.reverse, variant.reset_after, False, "", variant.training
    )
    # An epsilon near the variance keeps a norm of few values from magnifying the roundings.
    options = options._replace(norm_eps=0.25)
    d_output = uniform((*positions, directions * hidden), variant.dtype)
    return Sample(
        Layer._make(map(fields.get, Layer._fields)), options, d_output, uniform(shapes["hx"], options.state_dtype)
    )


def sample_calls(
    runner: "Runner", layer: Layer, options: Options, d_output: Tensor, d_h_n: Tensor, chunk: int | None = None
) -> list[Callable[[], Any]]:
    """Forward and, in training, a backward pass for every gradient. Forward has then run once, for its saved values."""
    from ..launch.passes import Backward, Forward

    info = Layer._make(describe(layer))
    forward = functools.partial(Forward(runner, info, options, chunk), layer)
    if not options.training:
        return [forward]
    _, _, saved = forward()
    assert saved is not None
    wanted = Wanted.of([tensor is not None for tensor in layer])
    saved_info, d_output_info, d_h_n_info = describe((saved, d_output, d_h_n))
    backward = Backward(runner, info, options, saved_info, d_output_info, d_h_n_info, wanted, chunk)
    return [forward, functools.partial(backward, layer, saved, d_output, d_h_n)]


def operator_calls(layer: Layer, options: Options, d_output: Tensor, d_h_n: Tensor) -> list[Callable[[], Any]]:
    """As `sample_calls`, on torch's own operator."""
    batch_sizes = None
    if layer.offsets is not None:
        batch_sizes = layer.offsets.cpu().diff(append=torch.tensor([len(layer.x)]))
    leaves = [tensor.requires_grad_(options.training) for tensor in layer[:DIFFERENTIABLE] if tensor is not None]
    forward = torch.enable_grad()(functools.partial(layers.on_operator, layer, options, batch_sizes))
    if not options.training:
        return [forward]
    return [forward, functools.partial(torch.autograd.grad, forward(), leaves, (d_output, d_h_n), retain_graph=True)]
