"""The layer as a function of its weights."""

import torch
from torch import Tensor

from .core import checks
from .core.features import CallSettings
from .runtime.call import run


def gru(
    input: Tensor,
    weight_ih: Tensor | None,
    weight_hh: Tensor,
    bias_ih: Tensor | None = None,
    bias_hh: Tensor | None = None,
    hx: Tensor | None = None,
    *,
    reverse: bool = False,
    reset_after: bool = True,
    state_dtype: torch.dtype | None = None,
    lengths: Tensor | None = None,
    resets: Tensor | None = None,
    update_scale: Tensor | None = None,
    state_decay: Tensor | None = None,
    reset_state: Tensor | None = None,
    state_mask: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """One GRU layer over a time-major input (T, B, I), from the state `hx` (B, H) or zeros.

    Returns the output (T, B, H) and the last state (B, H). An unbatched input (T, I) drops B everywhere.
    The weights are laid out as in `nn.GRU`, and the keyword arguments are those of `tritongru.GRU`.

    With `weight_ih=None` the input is already projected: (T, B, 3H), in place of `input @ weight_ih.T`.
    """
    if reset_after is not True or state_dtype is not None:
        checks.check_settings(reset_after, state_dtype)
    settings = CallSettings("single", reset_after, state_dtype, bool(reverse))
    controls = (lengths, resets, state_decay, update_scale, reset_state, state_mask)
    return run(settings, input, hx, (weight_ih, weight_hh, bias_ih, bias_hh), controls)  # type: ignore[return-value]
