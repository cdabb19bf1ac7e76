"""Ways to compute a case's output. Each takes a module for its weights, an input and the forward keywords."""

import torch
from torch import nn
from torch.nn.functional import layer_norm, linear

import tritongru

CUDNN_STEPS = 65535  # cuDNN refuses longer sequences


def module(layer, x, **controls):
    return layer(x, **controls)[0]


def stepped(cell, x, resets=None):
    """torch's cell takes no `resets`, so its state is masked by hand."""
    h, outputs = None, []
    for t, x_t in enumerate(x.unbind()):
        if resets is None or h is None:
            h = cell(x_t, h)
        elif isinstance(cell, tritongru.GRUCell):
            h = cell(x_t, h, resets[t])
        else:
            h = cell(x_t, h.masked_fill(resets[t, :, None], 0))
        outputs.append(h)
    return torch.stack(outputs)


def dreamer(cell, x):
    """Dreamer's operators at each step: one linear map of the joined input and state, a LayerNorm and the gates."""
    weight, bias = torch.cat((cell.weight_ih, cell.weight_hh), 1), cell.bias_ih + cell.bias_hh
    h, outputs = x.new_zeros(x.shape[1], cell.hidden_size), []
    for x_t in x.unbind():
        r, z, c = layer_norm(linear(torch.cat((x_t, h), 1), weight), bias.shape, cell.gain, bias).chunk(3, 1)
        h = torch.lerp((r.sigmoid() * c).tanh(), h, z.sigmoid())
        outputs.append(h)
    return torch.stack(outputs)


def separate(layers, x):
    """Independent one-directional GRUs, one after the other."""
    return torch.cat([layer(part)[0] for layer, part in zip(layers, x.chunk(len(layers), -1), strict=True)], -1)


def ensemble(layer, x):
    """`vmap` over stacked weights and each member's own input. For one layer in one direction."""
    stacked = [w.unflatten(0, (layer.groups, -1)) for w in layer.all_weights[0]]
    members = torch.vmap(lambda part, weights: tritongru.gru(part, *weights)[0], in_dims=(2, 0), out_dims=2)
    return members(x.unflatten(2, (layer.groups, -1)), stacked).flatten(2)


def loop_by_group(layer, x):
    """For one layer in one direction."""
    by_group = zip(x.chunk(layer.groups, -1), *(w.chunk(layer.groups) for w in layer.all_weights[0]), strict=True)
    return torch.cat([scan(part, weights, False, True) for part, *weights in by_group], -1)


def chained(layer, x, hx=None):
    """`nn.GRU` or `nn.LSTM`, in as few calls as cuDNN allows."""
    state, outputs = (hx, hx) if hx is not None and isinstance(layer, nn.LSTM) else hx, []
    if isinstance(x, nn.utils.rnn.PackedSequence) or len(x) <= CUDNN_STEPS:
        return layer(x, state)[0]
    for part in x.split(CUDNN_STEPS):
        output, state = layer(part, state)
        outputs.append(output)
    return torch.cat(outputs)


def split(layer, x, resets, reset_state=None):
    """What reinforcement learning does with `nn.GRU`: a call for each stretch of steps in which no row is reset."""
    starts, outputs = [0, *(resets[1:].any(1).nonzero()[:, 0] + 1).tolist()], []
    h = x.new_zeros(layer.num_layers, x.shape[1], layer.hidden_size)
    stored = [0] * len(x) if reset_state is None else reset_state.unbind()
    for start, part in zip(starts, x.tensor_split(starts[1:]), strict=True):
        output, h = layer(part, torch.where(resets[start, :, None], stored[start], h))
        outputs.append(output)
    return torch.cat(outputs)


def normalised(recurrence):
    """A model that normalises its input projection, and gives it to `recurrence` with the other weights."""

    def model(layer, x):
        w_ih, *others = layer.all_weights[0]
        return recurrence(layer_norm(linear(x, w_ih), (len(w_ih),)), others)

    return model


def projected(x, weights):
    return tritongru.gru(x, None, *weights)[0]


class ThroughIdentity:
    """The only way to give cuDNN a projected input is an identity matrix for W_ih."""

    def __init__(self, layer):
        w_hh = layer.weight_hh_l0
        self.identity = torch.eye(len(w_hh), dtype=w_hh.dtype, device=w_hh.device)

    def __call__(self, x, weights):
        hx = x.new_zeros(1, x.shape[1], x.shape[2] // 3)
        return torch.gru(x, hx, [self.identity, *weights], True, 1, 0.0, torch.is_grad_enabled(), False, False)[0]


def scan(x, weights, reverse, reset_after, hx=None, lengths=None, resets=None, mask=None, **controls):
    """One direction. `resets` are those of the forward direction."""
    w_ih, w_hh, b_ih, b_hh = (*weights, None, None)[:4]
    hidden = w_hh.shape[1]
    if not reset_after:
        (w_rz, w_n), (b_rz, b_n) = w_hh.split(2 * hidden), b_hh.split(2 * hidden)
    live = None if lengths is None else torch.arange(len(x), device=x.device)[:, None, None] < lengths[:, None]
    names = ("update_scale", "state_decay", "reset_state")
    scales, decays, stored = (controls[name].unbind() if name in controls else None for name in names)
    gates, outputs = (x + b_ih if w_ih is None else linear(x, w_ih, b_ih)).unbind(), [None] * len(x)
    h = x.new_zeros(x.shape[1], hidden) if hx is None else hx[0]
    for t in reversed(range(len(x))) if reverse else range(len(x)):
        if resets is not None:
            h = torch.where(resets[t, :, None], stored[t][0] if stored else 0, h)
        if decays:
            h = h * decays[t]
        x_rz, x_n = gates[t].split(2 * hidden, -1)
        read = h if mask is None else h * mask
        h_rz, h_n = linear(read, w_hh, b_hh).split(2 * hidden, -1) if reset_after else (linear(read, w_rz, b_rz), None)
        r, z = (x_rz + h_rz).sigmoid().chunk(2, -1)
        n = (x_n + (r * h_n if reset_after else linear(r * read, w_n, b_n))).tanh()
        new = torch.lerp(h, n, scales[t] * (1 - z)) if scales else torch.lerp(n, h, z)
        outputs[t] = h = new if live is None else new.where(live[t], h)
    return torch.stack(outputs) if live is None else torch.stack(outputs) * live


def normalised_scan(layer, x):
    """Either form of LayerNorm, for one layer in one direction."""
    w_ih, w_hh, b_ih, b_hh, *gains = layer.parameters()
    h, shape, outputs = x.new_zeros(x.shape[1], layer.hidden_size), b_ih.shape, []
    joint, bias = layer.layer_norm == "joint", b_ih + b_hh
    for gates in (linear(x, w_ih) if joint else layer_norm(linear(x, w_ih), shape, gains[0], b_ih)).unbind():
        if joint:
            rz, c = layer_norm(torch.addmm(gates, h, w_hh.T), shape, gains[0], bias).split(2 * layer.hidden_size, -1)
            r, z = rz.sigmoid().chunk(2, -1)
            n = r * c
        else:
            x_rz, x_n = gates.split(2 * layer.hidden_size, -1)
            h_rz, h_n = layer_norm(linear(h, w_hh), shape, gains[1], b_hh).split(2 * layer.hidden_size, -1)
            r, z = (x_rz + h_rz).sigmoid().chunk(2, -1)
            n = x_n + r * h_n
        h = torch.lerp(n.tanh(), h, z)
        outputs.append(h)
    return torch.stack(outputs)


def loop(layer, x, mask_dtype, **controls):
    """The eager loop that people write for what cuDNN lacks, with the input projection taken out of it."""
    if layer.layer_norm:
        return normalised_scan(layer, x)
    if layer.zoneout:  # drawn as the layer draws it, so that one seed gives both the same mask
        mask = x.new_empty((*x.shape[:2], layer.hidden_size), dtype=mask_dtype).bernoulli_(1 - layer.zoneout)
        controls["update_scale"] = mask.to(x.dtype)
    if keep := layer.recurrent_dropout and 1 - layer.recurrent_dropout:
        mask = x.new_empty((x.shape[1], layer.hidden_size), dtype=torch.float32).bernoulli_(keep)
        controls["mask"] = (mask / keep).to(x.dtype)
    weights = iter(layer.all_weights)
    for _ in range(layer.num_layers):
        both = [scan(x, next(weights), d == 1, layer.reset_after, **controls) for d in range(1 + layer.bidirectional)]
        x = torch.cat(both, -1) if layer.bidirectional else both[0]
    return x


def torchrl(layer, x, resets, hidden, compute_dtype):
    """TorchRL 0.15's kernel: batch-major and fp32 in memory. `hidden` (B, T, H) holds the state after each reset."""
    from torchrl.modules.tensordict_module._rnn_triton import gru_triton

    output, _ = gru_triton(
        x.transpose(0, 1), hidden, *layer.all_weights[0], resets.t(), compute_dtype, input_precision="tf32"
    )
    return output.transpose(0, 1)
