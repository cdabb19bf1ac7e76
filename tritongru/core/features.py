"""What a public call may ask for: its settings, and the controls that act on each step.

`CONTROLS` is the one list of the controls. The argument checks, the made-up calls, the tuning keys and the command
line all read it. docs/design.md shows how to add one.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .layer import NORM_EPS

ABSENT = (None,) * 8
GAINS = {None: 0, "joint": 1, "separate": 2}  # how many each direction of a layer has, by the form of LayerNorm


class Packing(NamedTuple):
    """What the shape of a PackedSequence's data does not show."""

    rows: int
    steps: int
    unsorted: bool  # hx is gathered into the batch's order


class CallSettings(NamedTuple):
    """All that a public call depends on, apart from its tensors and the process's switches."""

    form: str  # "stack" for GRU, "single" for gru, "cell" for GRUCell
    reset_after: bool = True
    state_dtype: torch.dtype | None = None
    reverse: bool = False
    groups: int = 1
    layer_norm: str | None = None  # a key of GAINS
    norm_eps: float = NORM_EPS
    # The rest describe a stack.
    sizes: tuple[int, int] | None = None  # the I and H that the module declares, which are totals over the groups
    layers: int = 1
    bidirectional: bool = False
    bias: bool = True  # False: the list of weights has no entries for the biases
    batch_first: bool = False
    training: bool = False
    dropout: float = 0.0
    zoneout: float = 0.0
    recurrent_dropout: float = 0.0
    packed: Packing | None = None  # if the input is the data of a PackedSequence

    def weights_of(self, layer: int, weights: Sequence[Any]) -> Sequence[Any]:
        """A layer's eight weights in the order of `Layer`'s fields, from a flat list like `nn.GRU`'s."""
        count = (1 + self.bidirectional) * (4 if self.bias else 2)
        own = weights[layer * count : (layer + 1) * count]
        if not self.bias:
            own = (own[0], own[1], None, None, *own[2:])
        return (*own, *ABSENT[len(own) :])

    def gains_of(self, layer: int, weights: Sequence[Any]) -> Sequence[Any]:
        """A layer's four gains in the order of `Layer`'s fields. In the flat list, all gains follow all weights."""
        if self.layer_norm is None:
            return ABSENT[:4]
        count = (1 + self.bidirectional) * GAINS[self.layer_norm]
        own = weights[(layer - self.layers) * count :][:count]
        if self.layer_norm == "joint":
            own = (None, own[0], None, *own[1:])
        return (*own, *ABSENT[len(own) : 4])


NO_STACK = CallSettings("")[CallSettings._fields.index("sizes") :]  # the last fields, for a cell


class Controls(NamedTuple):
    """The keyword arguments that act on every layer and direction."""

    lengths: Tensor | None = None
    resets: Tensor | None = None
    state_decay: Tensor | None = None
    update_scale: Tensor | None = None
    reset_state: Tensor | None = None
    state_mask: Tensor | None = None


NO_CONTROLS = Controls()


class Control(NamedTuple):
    name: str  # the keyword argument, and the field of `Controls`
    field: str  # of `Layer`
    meaning: str
    # The shape is (B,) for "lengths", (T, B) for "mask" and (T, B, 1 or H) for "factor". A "state" is shaped like hx,
    # with or without a first axis of T, and is (D, T, B, H) in `Layer`. A "constant" is shaped like hx, and is the
    # one kind that a packed batch can have. Factors, states and constants are differentiable.
    kind: str
    per_direction: bool = False  # in `Layer` it has a first axis of size 1 or D
    per_unit: bool = False  # a factor that is usually H wide, and so is on the command line
    needs: str = ""  # the control without which this one would do nothing


CONTROLS = (
    Control("lengths", "lengths", "end each padded row at its own length", "lengths"),
    Control("resets", "resets", "zero the state before some steps", "mask"),
    Control("state_decay", "decay", "multiply the state before each step", "factor", per_unit=True),
    Control("update_scale", "scale", "scale each step's update", "factor", per_direction=True),
    Control("reset_state", "restored", "resets restore a given state", "state", per_direction=True, needs="resets"),
    Control("state_mask", "mask", "multiply the state where it enters the recurrent product", "constant"),
)
