"""What the host passes to a kernel. `None` turns a feature off at compile time."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from ..core.slots import Slots

# A torch.Tensor or an int on the host; a pointer or a scalar inside a kernel.
Pointer = Any
Scalar = Any


@dataclass(frozen=True)
class Spec:
    """Everything that is fixed at compile time. The tile fields are those of `plan.problem.Tiling`."""

    inputs: int  # I, or 0 for a kernel that does not read the input
    hidden: int
    padded_hidden: int  # H, rounded up to whole tiles of the recurrent product's inputs
    operands: int  # H-wide operands that a step hands to the recurrent products
    directions: int
    groups: int  # I and H are those of one group
    reverse: bool
    reset_after: bool
    norms: int  # 1 for the joint form of LayerNorm, 2 for the separate one, else 0
    precision: str  # "fp16", "bf16", "tf32", "fp32" or "fp64"
    operand_format: str  # of this kernel's products: see `operands`
    backward: bool
    padded: bool  # rows have lengths, and the positions past them exist in memory
    decay_width: int  # 0 (none), 1 or H
    scale_width: int
    slots: Slots
    arch: int
    engine: str
    block_b: int
    block_h: int
    block_k: int
    warps: int
    k_warps: int
    smem_tiles: int
    prefetch_depth: int
    multi_tile: bool
    split: bool
    cluster: int
    mailbox_bytes: int  # shared memory that a cluster's program needs beyond what Triton allocates
    strips: bool = False  # streamed: the gates take a tile one strip at a time


class Strided(NamedTuple):
    """A (D, T, B, width) sequence whose last stride is 1.

    Strides count vectors of gcd(width, 8) elements, from which the compiler knows their alignment.
    """

    data: Pointer
    direction: Scalar  # with groups, a pair: the strides of a direction and of a group
    time: Scalar
    row: Scalar


class Positions(NamedTuple):
    """The N rows of the products outside the time loop."""

    size: Scalar
    batch_major: Scalar


class Epsilon(NamedTuple):
    """LayerNorm's, as the bits of an fp32, or of an fp64 for an fp64 layer. Triton would round a float argument."""

    bits: Scalar


class Batch(NamedTuple):
    steps: Scalar
    rows: Scalar
    lengths: Pointer  # (B,) int64
    offsets: Pointer  # (T,) int64: where each time starts in a packed batch
    resets: Any  # Strided, as are the next three
    decay: Any
    scale: Any
    restored: Any = None
    mask: Pointer = None  # (D, B, H): multiplies the operands of the recurrent products
    norm_eps: Any = None  # Epsilon


class Buffers(NamedTuple):
    """The forward pass's data. In backward, each field but `saved` holds the gradient that it reads or writes."""

    gates: Strided  # forward reads the input projection, or the input if Spec.inputs is set; backward writes
    saved: Any  # Strided
    output: Strided
    initial: Pointer  # (D, B, H)
    final: Pointer
    has_output: Scalar  # run-time flags, so that an absent tensor needs no kernel of its own
    has_initial: Scalar


class Weights(NamedTuple):
    """Each field has one pointer per direction, to the weights of its groups in turn."""

    w_ih: Any
    w_hh: Any
    b_ih: Any
    b_hh: Any
    gain_ih: Any = None
    gain_hh: Any = None  # also the one gain of the joint form


class Scratch(NamedTuple):
    exchange: Pointer  # operands on their way between programs
    carry: Pointer  # (D, B, H): the unrounded state while no register holds it
    counters: Pointer
    weight_peaks: Any  # fp16x1, for each direction: (3H,), the largest magnitude in each row of W_hh
    direction: Scalar  # the first of this launch, if it does not take all of them
    unnormalised: Pointer = None  # `streamed_norm`'s buffer
