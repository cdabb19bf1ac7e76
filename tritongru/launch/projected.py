"""What takes the place of the products outside the time loop when the input is already projected, (T, B, 3H)."""

from typing import Any

import torch
from torch import Tensor

from ..core.layer import Layer, Options, empty_input_gradient
from ..kernels.records import Batch, Strided
from .arguments import SequenceArgument, dense_copy
from .projections import WeightGradients
from .runner import Runner


class ProjectedInput(SequenceArgument):
    """The time loop reads it where it lies, as it would our own projection."""

    def __init__(self, info: Any, options: Options) -> None:
        self.dtype = options.dtype
        super().__init__(info, 1, info.shape[-1] // 3, copy=info.dtype != self.dtype)

    def bind(self, tensor: Tensor) -> Strided:
        return Strided(dense_copy(tensor, self.dtype) if self.copied else tensor, *self.strides)


class ProjectedGradient:
    """The input's gradient is that of the gates, whose first three slots it copies."""

    def __init__(self, runner: Runner, layer: Layer, options: Options) -> None:
        self.options = options

    def __call__(self, d_gates: Tensor, x: Tensor, w_ih: Any) -> Tensor:
        d_x = empty_input_gradient(x, self.options)
        positions, gates = d_gates.shape[1], x.shape[-1]
        d_x.as_strided((positions, gates), (gates, 1)).copy_(d_gates[0, :, :gates])
        return d_x


class RecurrentGradients(WeightGradients):
    """`Gradients.weights` as for an input of no columns."""

    def __init__(self, runner: Runner, layer: Any, options: Options, checking: bool) -> None:
        super().__init__(runner, layer._replace(x=layer.x._replace(shape=(*layer.x.shape[:-1], 0))), options, checking)

    def __call__(self, d_gates: Tensor, saved: Tensor, layer: Layer, batch: Batch) -> Tensor:
        flat, gates = super().__call__(d_gates, saved, layer._replace(x=layer.x[..., :0]), batch), 3 * layer.hidden
        # The kernel sums b_ih's gradient along with W_ih's, and so has left it out.
        d_b_ih = flat[-2 * gates : -gates]
        if layer.b_ih is None:
            d_b_ih.zero_()
        else:
            torch.sum(d_gates[0, :, :gates], 0, dtype=flat.dtype, out=d_b_ih)
        return flat
