"""The equations written apart from the package, in float64 or with the rounding that the numerics rules allow."""

import re

import torch

UNIT_ROUNDOFF = {"fp16": 2**-11, "bf16": 2**-8, "tf32": 2**-11, "fp32": 2**-24, "fp64": 2**-53}
WEIGHTS = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")


def rounded(x, precision):
    if precision == "tf32":
        return ((x.contiguous().view(torch.int32) + 0x1000) & -0x2000).view(torch.float32)
    return x.to({"fp16": torch.float16, "bf16": torch.bfloat16}.get(precision, x.dtype)).to(x.dtype)


class Round(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, value_precision, gradient_precision):
        ctx.precision = gradient_precision
        return rounded(x, value_precision).clone()

    @staticmethod
    def backward(ctx, gradient):
        return rounded(gradient, ctx.precision), None, None


def product(x, w, precision):
    """Both operands are rounded, and so is the gradient, which is an operand of the backward products."""
    return Round.apply(Round.apply(x, precision, None) @ Round.apply(w, precision, None).T, None, precision)


def recurrent_product(h, w, precision):
    """Up to H=192, TF32 is allowed only in the backward products."""
    result = product(h, w, precision)
    if precision == "tf32" and h.shape[-1] <= 192:
        return (h @ w.T).detach() + (result - result.detach())
    return result


def stored(x, precision):
    """A 16-bit layer keeps this tensor and its gradient in 16 bits."""
    return x if precision == "tf32" else Round.apply(x, precision, precision)


def term(x, precision):
    """Backward stores the gradient of each of these elements in the layer's dtype, before any sum over them."""
    return x if precision == "tf32" else Round.apply(x, None, precision)


def scaled(h, factor, precision):
    """h * factor, for a decay or a mask. The factor's gradient is computed from the state as it was saved."""
    factor = term(factor.expand_as(h), precision)
    return h * factor.detach() + stored(h, precision).detach() * (factor - factor.detach())


def layer_norm(values, gain, eps):
    return torch.nn.functional.layer_norm(values, gain.shape, gain, eps=eps)


def cell(module, weights, x, precision):
    """The function from a time, and the state that enters the recurrent product, to z and n."""
    w_ih, w_hh, b_ih, b_hh = (weights[name] for name in WEIGHTS)
    form, eps = getattr(module, "layer_norm", None), getattr(module, "norm_eps", 1e-5)
    products = stored(product(x, w_ih, precision), precision)
    if form == "separate":
        products = stored(layer_norm(products, weights["gain_ih"], eps), precision)
    projected = term(products + b_ih, precision)

    def plain(t, h):
        def recurrent(gate, operand):
            return term(recurrent_product(operand, w_hh.chunk(3)[gate], precision) + b_hh.chunk(3)[gate], precision)

        x_r, x_z, x_n = projected[t].chunk(3, -1)
        r, z = (x_r + recurrent(0, h)).sigmoid(), (x_z + recurrent(1, h)).sigmoid()
        return z, (x_n + (r * recurrent(2, h) if getattr(module, "reset_after", True) else recurrent(2, r * h))).tanh()

    def separate(t, h):
        recurrent = term(layer_norm(recurrent_product(h, w_hh, precision), weights["gain_hh"], eps) + b_hh, precision)
        (x_r, x_z, x_n), (h_r, h_z, h_n) = projected[t].chunk(3, -1), recurrent.chunk(3, -1)
        return (x_z + h_z).sigmoid(), (x_n + (x_r + h_r).sigmoid() * h_n).tanh()

    def joint(t, h):
        both = layer_norm(products[t] + recurrent_product(h, w_hh, precision), weights["gain"], eps)
        r, z, c = term(both + b_ih + b_hh, precision).chunk(3, -1)
        return z.sigmoid(), (r.sigmoid() * c).tanh()

    return {None: plain, "separate": separate, "joint": joint}[form]


def direction(gates, h, mask, restored, precision, reverse, resets=None, update_scale=None, state_decay=None):
    """Full-length rows. The state is never rounded."""
    outputs, steps = {}, len(restored)
    for t in reversed(range(steps)) if reverse else range(steps):
        if resets is not None and not reverse:
            h = term(restored[t], precision).where(resets[t, :, None], h)
        if state_decay is not None:
            h = scaled(h, state_decay[t], precision)
        z, n = gates(t, h if mask is None else scaled(h, mask, precision))
        scale = 1 if update_scale is None else term(update_scale[t].expand_as(h), precision)
        h = outputs[t] = h + scale * (1 - z) * (n - h)
        if resets is not None and reverse and t > 0:
            h = term(restored[t], precision).where(resets[t, :, None], h)
    return torch.stack([outputs[t] for t in range(steps)]) if outputs else h.new_zeros(0, *h.shape), h


def stack(module, parameters, x, hx, precision, lengths=None, reset_state=None, state_mask=None, **controls):
    """`module`'s layers on a time-major x. With lengths, each row runs alone on its real steps."""
    reset_state = (torch.zeros_like(hx) if reset_state is None else reset_state).expand(len(x), *hx.shape)
    if lengths is not None:
        rows = []
        for b, n in enumerate(lengths.tolist()):
            own = {k: v[:n, [b]] for k, v in controls.items()} | {"reset_state": reset_state[:n, :, [b]]}
            own["state_mask"] = None if state_mask is None else state_mask[:, [b]]
            rows.append(stack(module, parameters, x[:n, [b]], hx[:, [b]], precision, **own))
        outputs = [torch.nn.functional.pad(output, (0, 0, 0, 0, 0, len(x) - len(output))) for output, _ in rows]
        return torch.cat(outputs, 1), torch.cat([h_n for _, h_n in rows], 1)
    finals = []
    parameters = {re.sub("_reset_before|_separate_norm|_joint_norm", "", k): v for k, v in parameters.items()}
    for layer in range(module.num_layers):
        outputs = []
        for suffix in ["", "_reverse"][: 1 + module.bidirectional]:
            names, absent = (*WEIGHTS, "gain", "gain_ih", "gain_hh"), x.new_zeros(3 * module.hidden_size)
            weights = {name: parameters.get(f"{name}_l{layer}{suffix}", absent) for name in names}
            gates, index = cell(module, weights, x, precision), len(finals)
            mask = None if state_mask is None else state_mask[index]
            output, h_n = direction(gates, hx[index], mask, reset_state[:, index], precision, bool(suffix), **controls)
            outputs.append(stored(output, precision))
            finals.append(h_n)
        x = torch.cat(outputs, -1)
    return x, stored(torch.stack(finals), precision)
