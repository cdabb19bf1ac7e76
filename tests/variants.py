"""Builds the planner's description of a call without making the call."""

import torch

from tritongru.core.layer import Layer
from tritongru.plan.problem import DTYPES, Variant


def variant(precision, hidden, inputs=8, directions=1, features=(), bias=True, stored=None, **fields):
    """`stored` is the dtype of the input and weights under autocast. A form of LayerNorm counts as a feature."""
    dtype = DTYPES[precision]
    names, suffixes = ["w_ih", "w_hh", *["b_ih", "b_hh"] * bias], ["", "_reverse"][:directions]
    dtypes = dict.fromkeys(["x", *[name + suffix for name in names for suffix in suffixes]], stored or dtype)
    added = {
        "lengths": {"lengths": torch.int64},
        "packed": {"lengths": torch.int64, "offsets": torch.int64},
        "resets": {"resets": torch.bool},
        "state_decay": {"decay": dtype},
        "update_scale": {"scale": dtype},
        "reset_state": {"resets": torch.bool, "restored": dtype},
        "state_mask": {"mask": dtype},
        "separate": dict.fromkeys(
            [f"gain_{name}{suffix}" for name in ("ih", "hh") for suffix in suffixes], stored or dtype
        ),
        "joint": dict.fromkeys([f"gain_hh{suffix}" for suffix in suffixes], stored or dtype),
    }
    for feature in features:
        dtypes |= added[feature]
    defaults = {
        "state_dtype": dtype,
        "decay_width": hidden * ("decay" in dtypes),
        "scale_width": int("scale" in dtypes),
        "library_products": precision != "tf32",
        "training": True,
    }
    fields = defaults | fields
    dtypes["hx"] = fields["state_dtype"]
    return Variant(precision, inputs, hidden, tuple(map(dtypes.get, Layer._fields)), directions=directions, **fields)
