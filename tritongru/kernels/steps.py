"""One step of the layer, around its recurrent products: what it reads, computes and records. Every engine runs this.

A step ends by handing the next product its operands, and the next step begins with that product. So forward applies
the next step's reset and decay at its end, and backward finishes the previous step at its beginning, with one extra
step after the last, in which no element is live.

With LayerNorm a step pauses once, for a sum over all units of each row. The engine takes each unit's shares from
`forward_shares` or `backward_shares`, adds them up in its own way, and passes the sums on.

`core.slots` lists what forward saves and what backward writes.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from . import cell, norm
from .dialect import Tile, Tiles, prefetch
from .records import Batch, Buffers, Weights
from .sequence import (
    Biases,
    StepMask,
    TileCoords,
    address,
    blank_padding,
    is_reverse,
    masked,
    of_direction,
    step_mask,
    widen,
    write,
)


class Entry(NamedTuple):
    """What happens to the state on its way into a step."""

    reset: Tile
    decay: Tile
    restored: Tile  # what a reset puts in the state's place


class ForwardInputs(NamedTuple):
    gates: Tiles  # the input projection for r, z and n; before `project`, a narrow input's own columns
    scale: Tile
    next: Entry


class BackwardInputs(NamedTuple):
    """With LayerNorm, the first four are valid only after `restore_gates`."""

    r_pre: Tile
    z_pre: Tile
    n_pre: Tile
    gated: Tile  # what the reset gate multiplied
    h: Tile
    d_output: Tile
    scale: Tile
    previous: Entry
    undecayed: Tile
    normalised: Tiles  # LayerNorm's triple, and then its 1 / std
    normalised_input: Tiles  # the separate form's other triple


@triton.jit
def no_entry() -> Entry:
    return Entry(tl.cast(0, tl.int32), tl.cast(1.0, tl.float32), tl.cast(0.0, tl.float32))


@triton.jit
def load_entry(batch: Batch, coords: TileCoords, now: StepMask, S: tl.constexpr) -> Entry:
    reset, decay, restored = no_entry()
    if batch.resets is not None:
        # A reset at t separates t - 1 from t, so the reverse direction meets it on its way into t - 1.
        t = now.t + tl.where(is_reverse(coords, S), 1, 0)
        mask = now.live & (t < tl.where(coords.length > batch.steps, 0, coords.length))
        reset = tl.load(address(batch.resets, coords, t.to(tl.int64), 1, S), mask, 0)
        if batch.restored is not None and not S.backward:  # at every step, since a mask would wait for `reset`
            restored = tl.load(address(batch.restored, coords, t.to(tl.int64), S.hidden, S), mask, 0.0)
    if batch.decay is not None:
        decay = tl.load(address(batch.decay, coords, now.origin, S.decay_width, S), now.live, 1.0)
    return Entry(reset, decay, restored)


@triton.jit
def load_scale(batch: Batch, coords: TileCoords, now: StepMask, S: tl.constexpr) -> Tile:
    if batch.scale is None:
        return tl.cast(1.0, tl.float32)
    else:
        return tl.load(address(batch.scale, coords, now.origin, S.scale_width, S), now.live, 0.0)


@triton.jit
def projection_at(buffers: Buffers, coords: TileCoords, now: StepMask, S: tl.constexpr) -> Tile:
    if S.norms == 2 and buffers.saved is not None:  # where `norm.normalise_input` has put it
        return address(buffers.saved, coords, now.origin, S.hidden, S) + S.slots.input_norm * S.hidden
    else:
        return address(buffers.gates, coords, now.origin, S.hidden, S)


@triton.jit
def load_inputs(batch: Batch, buffers: Buffers, coords: TileCoords, step: Tile, S: tl.constexpr) -> Tiles:
    """Only loads: nothing here waits for memory, so an engine can call it a step early."""
    H: tl.constexpr = S.hidden
    now = step_mask(batch, coords, step, S)
    gates = ()  # type: Tiles
    if S.inputs > 0:
        at = address(buffers.gates, coords, now.origin, S.inputs, S, False)
        for i in tl.static_range(tl.constexpr(S.inputs)):
            gates = gates + (tl.load(at + i, now.live, 0.0),)
    else:
        at = address(buffers.saved, coords, now.origin, H, S) if S.backward else projection_at(buffers, coords, now, S)
        for i in tl.static_range(3):
            gates = gates + (tl.load(at + i * H, now.live, 0.0),)
    scale = load_scale(batch, coords, now, S)
    if S.backward:
        h = tl.load(at + S.slots.state * H, now.live, 0.0)
        gated = tl.load(at + S.slots.candidate_term * H, now.live, 0.0) if S.reset_after else h
        d_output = tl.load(address(buffers.output, coords, now.origin, H, S), now.live & (buffers.has_output != 0), 0.0)
        before = step_mask(batch, coords, step - 1, S)
        undecayed = tl.cast(0.0, tl.float32)
        if batch.decay is not None:
            saved_before = address(buffers.saved, coords, before.origin, H, S)
            undecayed = tl.load(saved_before + S.slots.undecayed * H, before.live, 0.0)
        entry = load_entry(batch, coords, before, S)
        projection = ()  # type: Tiles
        for i in tl.static_range(3 if S.norms == 2 else 0):
            projection = projection + (tl.load(at + (S.slots.input_norm + i) * H, now.live, 0.0),)
        rest = (h, d_output, scale, entry, undecayed, gates + (gated,) if S.norms else (), projection)
        return BackwardInputs(gates[0], gates[1], gates[2], gated, *rest)
    else:
        return ForwardInputs(gates, scale, load_entry(batch, coords, step_mask(batch, coords, step + 1, S), S))


@triton.jit
def load_narrow_weights(weights: Weights, direction: Tile, unit: Tile, S: tl.constexpr) -> Tiles:
    """W_ih by gate and column, for an input so narrow that the time loop projects it."""
    columns = ()  # type: Tiles
    if S.inputs > 0:
        w_ih = of_direction(weights.w_ih, direction, S.inputs, S)
        for gate in tl.static_range(3):
            for i in tl.static_range(tl.constexpr(S.inputs)):
                at = w_ih + (gate * S.hidden + unit) * S.inputs + i
                columns = columns + (widen(tl.load(at, unit < S.hidden, 0.0)),)
    return columns


@triton.jit
def project(x: ForwardInputs, w_ih: Tiles, S: tl.constexpr) -> ForwardInputs:
    gates = ()  # type: Tiles
    for gate in tl.static_range(3):
        total = widen(x.gates[0]) * w_ih[gate * S.inputs]
        for i in tl.static_range(1, len(x.gates)):
            total += widen(x.gates[i]) * w_ih[gate * S.inputs + i]
        gates = gates + (total,)
    return ForwardInputs(gates, x.scale, x.next)


@triton.jit
def prefetch_inputs(batch: Batch, buffers: Buffers, sectors: Tiles, step: Tile, S: tl.constexpr) -> None:
    """Bring a later step's inputs into L2. `sectors` has the coordinates and the slot of each 32-byte sector."""
    sector_coords, slot = sectors
    H: tl.constexpr = S.hidden
    then = step_mask(batch, sector_coords, step, S)
    first = then.live & (slot == 0)
    if S.backward:
        prefetch(
            address(buffers.saved, sector_coords, then.origin, H, S) + slot * H,
            then.live & (slot < S.slots.saved_count),
        )
        prefetch(address(buffers.output, sector_coords, then.origin, H, S), first & (buffers.has_output != 0))
    elif S.inputs > 0:
        prefetch(address(buffers.gates, sector_coords, then.origin, S.inputs, S, False), first)
    else:
        prefetch(projection_at(buffers, sector_coords, then, S) + slot * H, then.live & (slot < 3))
    if batch.resets is not None:
        prefetch(address(batch.resets, sector_coords, then.origin, 1, S), first)
    if batch.restored is not None and not S.backward:
        prefetch(address(batch.restored, sector_coords, then.origin, H, S), first)
    if batch.decay is not None:
        prefetch(address(batch.decay, sector_coords, then.origin, S.decay_width, S), first)
    if batch.scale is not None:
        prefetch(address(batch.scale, sector_coords, then.origin, S.scale_width, S), first)


@triton.jit
def enter(h: Tile, entry: Entry) -> Tiles:
    """The state that a step starts from, and that state before its decay."""
    undecayed = tl.where(entry.reset != 0, widen(entry.restored), h)
    return undecayed * widen(entry.decay), undecayed


@triton.jit
def begin(h: Tile, batch: Batch, buffers: Buffers, coords: TileCoords, S: tl.constexpr) -> Tile:
    """Take the state into the first forward step of a launch. A row with a bad length gets NaN, and no reset."""
    now = step_mask(batch, coords, coords.start, S)
    if S.padded:
        h = tl.where(coords.length > batch.steps, float("nan"), h)
    h, undecayed = enter(h, load_entry(batch, coords, now, S))
    if batch.decay is not None and buffers.saved is not None:
        write(buffers.saved, S.slots.undecayed, (undecayed,), coords, now, S)
    return h


@triton.jit
def gated_state(h: Tile, r_product: Tile, x: ForwardInputs, bias: Biases, now: StepMask) -> Tile:
    """The operand of the second product when the reset comes before it."""
    return tl.where(now.live, cell.reset(h, widen(x.gates[0]) + r_product, bias.r), 0.0)


@triton.jit
def norm_input(products: Tiles, x: ForwardInputs, S: tl.constexpr) -> Tiles:
    if S.norms == 1:
        return products[0] + widen(x.gates[0]), products[1] + widen(x.gates[1]), products[2] + widen(x.gates[2])
    else:
        return products


@triton.jit
def forward_shares(products: Tiles, x: ForwardInputs, S: tl.constexpr) -> Tile:
    triple = norm_input(products, x, S)
    return norm.inner(triple, triple)


@triton.jit
def input_terms(normalised: Tiles, bias: Biases, S: tl.constexpr) -> Tiles:
    """What takes the input projection's place. In the joint form it has gone through the norm with the product."""
    zero = tl.cast(0.0, tl.float32)
    return (zero, zero, zero) if S.norms == 1 else norm.times(normalised, bias.gain_ih)


@triton.jit
def pre_activations(h: Tile, products: Tiles, projection: Tiles, bias: Biases, S: tl.constexpr) -> Tiles:
    """Those of r, z and n, then the candidate's recurrent term, and the reset gate's result."""
    r_pre, z_pre, h_n = widen(projection[0]) + products[0], widen(projection[1]) + products[1], products[2] + bias.h_n
    gated = cell.reset(h_n if S.reset_after else h, r_pre, bias.r)
    return r_pre, z_pre, widen(projection[2]) + bias.x_n + (gated if S.reset_after else h_n), h_n, gated


@triton.jit
def blank_all(values: Tiles, now: StepMask, S: tl.constexpr) -> Tiles:
    blanked = ()  # type: Tiles
    for i in tl.static_range(len(values)):
        blanked = blanked + (blank_padding(values[i], now, S),)
    return blanked


@triton.jit
def forward(
    h: Tile,
    products: Tiles,
    x: ForwardInputs,
    bias: Biases,
    batch: Batch,
    coords: TileCoords,
    now: StepMask,
    S: tl.constexpr,
    row_sums: Tile = None,
) -> Tiles:
    """Returns the state that enters the next step, and the values for `record_forward`."""
    projection = x.gates
    if S.norms:
        triple, inverse = norm_input(products, x, S), norm.inverse_std(row_sums, batch.norm_eps, S)
        # The gains come first, since they need not wait for the sums.
        products = norm.times(norm.times(triple, bias.gain_hh), (inverse, inverse, inverse))
        projection = input_terms(projection, bias, S)
    r_pre, z_pre, n_pre, h_n, gated = pre_activations(h, products, projection, bias, S)
    output = cell.update(h, z_pre, bias.z, n_pre, widen(x.scale), S)
    output = tl.where(now.live, output, h)
    entering, undecayed = enter(output, x.next)
    if S.norms:
        saved = blank_all(norm.times(triple, (inverse, inverse, inverse)) + (inverse, h), now, S)
    else:
        candidate_term = h_n if S.reset_after else blank_padding(masked(gated, batch, coords), now, S)
        saved = (r_pre, z_pre, n_pre, candidate_term, blank_padding(h, now, S))
    operand = blank_padding(masked(h, batch, coords), now, S)
    return entering, (blank_padding(output, now, S), saved, undecayed, operand)


@triton.jit
def record_forward(
    values: Tiles, batch: Batch, buffers: Buffers, coords: TileCoords, step: Tile, S: tl.constexpr
) -> None:
    now = step_mask(batch, coords, step, S)
    wanted = StepMask(now.t, now.origin, now.live, now.stored & (buffers.has_output != 0))
    write(buffers.output, 0, (values[0],), coords, wanted, S)
    if buffers.saved is not None:
        write(buffers.saved, S.slots.r, values[1], coords, now, S)
        if batch.decay is not None:
            write(buffers.saved, S.slots.undecayed, (values[2],), coords, step_mask(batch, coords, step + 1, S), S)
        if batch.mask is not None:
            write(buffers.saved, S.slots.operand, (values[3],), coords, now, S)


@triton.jit
def restore_gates(x: BackwardInputs, bias: Biases, S: tl.constexpr) -> BackwardInputs:
    """With LayerNorm, forward saves the normalised values in place of the pre-activations."""
    if S.norms:
        products, projection = norm.times(x.normalised, bias.gain_hh), input_terms(x.normalised_input, bias, S)
        r_pre, z_pre, n_pre, h_n, _ = pre_activations(x.h, products, projection, bias, S)
        rest = (x.h, x.d_output, x.scale, x.previous, x.undecayed, x.normalised, x.normalised_input)
        return BackwardInputs(r_pre, z_pre, n_pre, h_n, *rest)
    else:
        return x


@triton.jit
def backward(d_entering: Tile, x: BackwardInputs, bias: Biases, now: StepMask, S: tl.constexpr) -> Tiles:
    """From the gradient of the state that entered the later step, go back through this step's update.

    Returns the state's gradient without the recurrent products' share, those of z_pre and n_pre, and the values
    for `record_controls`. Elements that are not live load zeros, so their gate gradients are zero.
    """
    d_decay = d_entering * widen(x.undecayed)
    d_undecayed = d_entering * widen(x.previous.decay)
    d_h, d_restored = (
        tl.where(x.previous.reset != 0, 0.0, d_undecayed),
        tl.where(x.previous.reset != 0, d_undecayed, 0.0),
    )
    gradient = tl.where(now.live, d_h + widen(x.d_output), 0.0)
    direct, d_z, d_n, d_scale = cell.update_backward(
        gradient, widen(x.h), widen(x.z_pre), bias.z, widen(x.n_pre), widen(x.scale), S
    )
    return tl.where(now.live, direct, d_h), d_z, d_n, (d_decay, d_scale, d_restored)


@triton.jit
def reset_backward(gradient: Tile, x: BackwardInputs, bias: Biases, now: StepMask, S: tl.constexpr) -> Tiles:
    """Gradients of what the reset gate multiplies and of r_pre, given that of their product."""
    if not S.reset_after:
        gradient = tl.where(now.live, gradient, 0.0)
    return cell.reset_backward(gradient, widen(x.gated), widen(x.r_pre), bias.r)


@triton.jit
def backward_shares(d_products: Tiles, x: BackwardInputs, bias: Biases) -> Tile:
    return norm.inner(d_products, norm.times(x.normalised, bias.gain_hh))


@triton.jit
def norm_backward(d_products: Tiles, row_sums: Tile, x: BackwardInputs, bias: Biases, S: tl.constexpr) -> Tiles:
    """From the gradients of the recurrent products after their norm and gain, to those before."""
    gradients, saved, results = norm.times(d_products, bias.gain_hh), x.normalised, ()  # type: Tiles, Tiles, Tiles
    for i in tl.static_range(3):
        results = results + (norm.normalise_backward(gradients[i], saved[i], saved[3], row_sums, S),)
    return results


@triton.jit
def record_gates(
    d_products: Tiles, d_n: Tile, buffers: Buffers, coords: TileCoords, now: StepMask, S: tl.constexpr
) -> None:
    """Where the reset comes after the product. Each norm gets a triple of its own."""
    d_r, d_z, d_h_n = d_products
    if S.norms == 1:
        write(buffers.gates, S.slots.r, d_products, coords, now, S)
    elif S.norms == 2:
        write(buffers.gates, S.slots.r, (d_r, d_z, d_n, d_r, d_z, d_h_n), coords, now, S)
    else:
        write(buffers.gates, S.slots.r, (d_r, d_z, d_n, d_h_n), coords, now, S)


@triton.jit
def record_controls(
    values: Tiles, batch: Batch, buffers: Buffers, coords: TileCoords, step: Tile, S: tl.constexpr
) -> None:
    if batch.decay is not None:
        before = step_mask(batch, coords, step - 1, S)
        write(buffers.gates, S.slots.d_decay, (blank_padding(values[0], before, S),), coords, before, S)
    if batch.scale is not None:
        write(buffers.gates, S.slots.d_scale, (values[1],), coords, step_mask(batch, coords, step, S), S)
    if batch.restored is not None:
        write(buffers.gates, S.slots.d_restored, (values[2],), coords, step_mask(batch, coords, step - 1, S), S)
