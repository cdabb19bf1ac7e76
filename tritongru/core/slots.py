"""The layout of the two buffers that training keeps for each position: saved values, and their gradients.

A position's values lie side by side in slots that are H wide, so slot i is columns [i * H, (i + 1) * H).
"""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass


@dataclass(frozen=True)
class Slots:
    """The number of each slot, or None for one that the layer does not have."""

    # Both buffers begin with the gates' pre-activations, in the order of the weights' rows. Saved r and z lack biases.
    # With LayerNorm, forward saves the normalised recurrent product there instead, before its gain.
    r: int
    z: int
    n: int

    # What forward saves after them.
    candidate_term: int  # W_hn h + b_hn, or r * h when the reset comes before the product. With LayerNorm, 1 / std.
    state: int  # the state that entered the step
    input_norm: int | None  # the first of four for separate norms: the normalised input projection, and its 1 / std
    undecayed: int | None  # the state before its decay
    operand: int  # what W_hh multiplied: the state, or a slot of its own for the masked state
    saved_count: int

    # What backward writes after them. With LayerNorm, `kernels.norm` then turns the gradients of the pre-activations
    # into those of the products, in place.
    d_recurrent_rz: int  # the first of two: the gradients of the products of W_hr and W_hz
    d_recurrent_n: int  # the gradient of W_hn's product
    d_decay: int | None
    d_scale: int | None
    d_restored: int | None  # of the state that a reset restored on the way into this step
    gradient_count: int


@functools.cache
def slots_for(
    reset_after: bool, has_decay: bool, has_scale: bool, restores: bool, masked: bool = False, norm: str = ""
) -> Slots:
    def take(free: Iterator[int], wanted: bool) -> int | None:
        return next(free) if wanted else None

    separate = norm == "separate"
    d_recurrent_n = 5 if separate else 3 if reset_after and not norm else 2
    saved, gradients = itertools.count(9 if separate else 5), itertools.count(d_recurrent_n + 1)
    return Slots(
        r=0,
        z=1,
        n=2,
        candidate_term=3,
        state=4,
        input_norm=5 if separate else None,
        undecayed=take(saved, has_decay),
        operand=take(saved, masked) or 4,
        saved_count=next(saved),
        d_recurrent_rz=3 if separate else 0,
        d_recurrent_n=d_recurrent_n,
        d_decay=take(gradients, has_decay),
        d_scale=take(gradients, has_scale),
        d_restored=take(gradients, restores),
        gradient_count=next(gradients),
    )
