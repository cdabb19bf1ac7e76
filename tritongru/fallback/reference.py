"""The layer's equations in plain torch: any device, any order of derivative, one step at a time."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..core.layer import DIFFERENTIABLE, Layer, Options


def by_gate(weight: Tensor, groups: int) -> Tensor:
    """With its rows ordered by gate and then by group, as those of one wide layer would be."""
    return weight if groups == 1 else weight.unflatten(0, (groups, 3, -1)).transpose(0, 1).flatten(0, 2)


def product(x: Tensor, weight: Tensor, bias: Tensor | None, groups: int, hidden: int) -> Tensor:
    """`linear` for some gates of a weight from `by_gate`. Each group's rows read only its own share of x."""
    if groups == 1:
        return torch.nn.functional.linear(x, weight, bias)
    blocks = weight.unflatten(0, (-1, groups, hidden))
    result = torch.einsum("...gi,nghi->...ngh", x.unflatten(-1, (groups, -1)), blocks).flatten(-3)
    return plus(result, bias)


def centred(weight: Tensor, groups: int) -> Tensor:
    """Less the mean row of each group. A norm gives the same result, and no large mean takes the products' digits."""
    blocks = weight.unflatten(0, (groups, -1))
    return (blocks - blocks.mean(1, keepdim=True)).flatten(0, 1)


def normalised(products: Tensor, groups: int, eps: float) -> Tensor:
    """LayerNorm over each group's 3H values. torch's own operator has wrong derivatives beyond the second."""
    values = products.unflatten(-1, (3, groups, -1))
    values = values - values.mean((-3, -1), keepdim=True)
    return (values / (values.square().mean((-3, -1), keepdim=True) + eps).sqrt()).flatten(-3)


def plus(values: Tensor, bias: Tensor | None) -> Tensor:
    return values if bias is None else values + bias


class Gates:
    """One direction's weights in `dtype`, and what a step computes from them."""

    def __init__(self, layer: Layer, direction: int, options: Options, dtype: torch.dtype) -> None:
        self.groups, self.hidden, self.norm, self.options = layer.groups, layer.hidden, layer.norm, options

        def prepared(weight: Tensor | None) -> Any:
            if weight is None:
                return None
            weight = weight.to(dtype)
            return by_gate(centred(weight, self.groups) if self.norm and weight.dim() == 2 else weight, self.groups)

        self.w_ih, self.w_hh, self.b_ih, self.b_hh = [prepared(weight) for weight in layer.weights_of(direction)]
        self.gain_ih, self.gain_hh = [prepared(gain) for gain in layer.gains_of(direction)]
        self.width = self.groups * self.hidden
        self.rz_and_n = (2 * self.width, self.width)
        self.w_rz, self.w_n = self.w_hh.split(self.rz_and_n)
        biases: Any = (None, None) if self.b_hh is None else self.b_hh.split(self.rz_and_n)
        self.b_rz, self.b_n = biases

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return product(x, weight, bias, self.groups, self.hidden)

    def layer_norm(self, products: Tensor, gain: Tensor, bias: Tensor | None) -> Tensor:
        return plus(normalised(products, self.groups, self.options.norm_eps) * gain, bias)

    def project(self, x: Tensor) -> Tensor:
        """All that does not depend on the state, for every step at once."""
        if self.norm:
            products = self.linear(x, self.w_ih)
            return products if self.norm == "joint" else self.layer_norm(products, self.gain_ih, self.b_ih)
        return plus(x, self.b_ih) if self.w_ih is None else self.linear(x, self.w_ih, self.b_ih)

    def step(self, projected: Tensor, h: Tensor) -> tuple[Tensor, Tensor]:
        """The pre-activations of the update gate and of the candidate."""
        if self.norm == "joint":
            joined = self.layer_norm(projected + self.linear(h, self.w_hh), self.gain_hh, self.b_ih)
            r_pre, z_pre, c = plus(joined, self.b_hh).chunk(3, -1)
            return z_pre, r_pre.sigmoid() * c
        x_rz, x_n = projected.split(self.rz_and_n, -1)
        if self.norm:
            h_rz, h_n = self.layer_norm(self.linear(h, self.w_hh), self.gain_hh, self.b_hh).split(self.rz_and_n, -1)
        else:
            h_rz, h_n = self.linear(h, self.w_rz, self.b_rz), None
        r_pre, z_pre = (x_rz + h_rz).chunk(2, -1)
        if not self.options.reset_after:
            return z_pre, x_n + self.linear(r_pre.sigmoid() * h, self.w_n, self.b_n)
        return z_pre, x_n + r_pre.sigmoid() * (self.linear(h, self.w_n, self.b_n) if h_n is None else h_n)


def scan(layer: Layer, direction: int, options: Options, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """One direction over a padded (T, B, I) layer, computed in `dtype`."""
    gates = Gates(layer, direction, options, dtype)
    x, (steps, rows), hidden = layer.x.to(dtype), layer.extent(), gates.width
    reverse = options.reverse or direction == 1
    h = x.new_zeros(rows, hidden) if layer.hx is None else layer.hx.reshape(layer.directions, rows, hidden)[direction]
    h = h.to(dtype)
    mask = None if layer.mask is None else layer.mask.reshape(layer.directions, rows, hidden)[direction].to(dtype)
    decay = None if layer.decay is None else layer.decay.to(dtype)
    scale = None if layer.scale is None else layer.scale[direction % layer.scale.shape[0]].to(dtype)
    resets = None if layer.resets is None else layer.resets[..., None]
    initial, live, invalid = h, None, None
    if layer.lengths is not None:
        invalid = ((layer.lengths < 0) | (layer.lengths > steps))[:, None]
        live = (torch.arange(steps, device=x.device)[:, None] < layer.lengths)[..., None] | invalid
        # Padding and empty rows may hold NaN, and a masked-out NaN would still reach the gradients.
        x, h = x.where(live, 0), h.where(live[0], 0)
        mask = None if mask is None else mask.where(live[0], 0)
        decay = None if decay is None else decay.where(live, 1)
        scale = None if scale is None else scale.where(live, 0)
        resets = None if resets is None else resets & live
    if resets is not None and reverse:
        resets = torch.cat((resets[1:], torch.zeros_like(resets[:1])))
    restored = None if layer.restored is None else layer.restored[direction].to(dtype).unbind()

    projected, outputs = gates.project(x).unbind(), []
    for t in reversed(range(steps)) if reverse else range(steps):
        if resets is not None:
            h = torch.where(resets[t], 0 if restored is None else restored[(t + reverse) % steps], h)
        if decay is not None:
            h = h * decay[t]
        z_pre, n_pre = gates.step(projected[t], h if mask is None else h * mask)
        share, n = (-z_pre).sigmoid(), n_pre.tanh()
        if scale is not None:
            share = share * scale[t]
        output = h - share * h + share * n
        if live is None or invalid is None:
            h = output
        else:
            h = output.masked_fill(invalid, torch.nan).where(live[t], h)
            output = h.where(live[t], 0)
        outputs.append(output)
    return torch.stack(outputs[::-1] if reverse else outputs), h if live is None else h.where(live[0], initial)


def forward(layer: Layer, options: Options) -> tuple[Tensor | None, Tensor]:
    """The output and h_n. A 16-bit layer is computed in fp32."""
    x, rows = layer.x, layer.extent()[1]
    sources = None
    if layer.offsets is not None:
        # Pad a packed batch by gathering. What lands in the padding does not matter.
        tokens = torch.arange(x.shape[0], device=x.device)
        padded = (layer.offsets[:, None] + torch.arange(rows, device=x.device)).clamp(max=x.shape[0] - 1)
        times = torch.searchsorted(layer.offsets, tokens, right=True) - 1
        sources = times * rows + tokens - layer.offsets[times]
        layer = layer._replace(x=x[padded], scale=None if layer.scale is None else layer.scale[:, padded], offsets=None)
    elif options.form == "cell":
        layer = layer._replace(x=x[None], resets=None if layer.resets is None else layer.resets[None])
    dtype = torch.promote_types(options.dtype, torch.float32)
    with torch.autocast("cpu" if x.is_meta else x.device.type, enabled=False):
        results = [scan(layer, direction, options, dtype) for direction in range(layer.directions)]
        output = torch.cat([result[0] for result in results], -1).to(options.dtype)
        h_n = torch.stack([result[1] for result in results]) if options.form == "stack" else results[0][1]
    if sources is not None:
        output = output.flatten(0, 1)[sources]
    return None if options.form == "cell" else output, h_n.to(options.state_dtype)


def backward(
    layer: Layer,
    options: Options,
    d_output: Tensor | None,
    d_h_n: Tensor | None,
    wanted: Sequence[bool],
    function: Callable[[Layer, Options], tuple[Tensor | None, Tensor]] = forward,
) -> list[Tensor | None]:
    """The gradients of the layer's `wanted` fields, through `function`. With gradients on, they are differentiable."""
    chosen = {name: t for name, t, want in zip(Layer._fields, layer, wanted, strict=False) if want and t is not None}
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Aliases keep apart the fields that are one tensor, or that depend on each other.
        aliases = {name: t.view_as(t) if t.requires_grad else t.detach().requires_grad_() for name, t in chosen.items()}
        results = zip(function(layer._replace(**aliases), options), (d_output, d_h_n), strict=True)
        outputs, seeds = zip(*(pair for pair in results if pair[1] is not None), strict=True)
        gradients = torch.autograd.grad(outputs, list(aliases.values()), seeds, create_graph=create_graph)
    by_name = dict(zip(aliases, gradients, strict=True))
    return [by_name.get(name) for name in Layer._fields[:DIFFERENTIABLE]]
