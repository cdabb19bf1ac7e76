"""The modules that users build models from."""

import math
import warnings
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn.utils.rnn import PackedSequence

from . import checkpoints
from .core import checks
from .core.features import NO_CONTROLS, NO_STACK, CallSettings, Controls
from .core.internals import (
    attributes,
    dynamo_allows_rnn,
    frame_callback,
    own_buffers,
    script_from,
    weight_names,
    without_dynamo,
)
from .core.layer import NORM_EPS, record
from .runtime.call import run
from .runtime.eligibility import device_fallback_reason, off_switch
from .settings import DEFAULTS, FIXED, PRIVATE, changed_settings, defaults_of, inexpressible_settings, suffix_of

NAMES = ("GRU", "GRUCell")


class Settings(nn.Module):
    """What `GRU` and `GRUCell` add to torch's modules. A converted module has only the class's defaults."""

    reset_after: bool = True
    state_dtype: torch.dtype | None = None
    _setting_groups: int = 1
    _setting_layer_norm: str | None = None
    _setting_norm_eps: float = NORM_EPS
    _gain_names: tuple[str, ...] = ()
    input_size: int
    hidden_size: int

    def _repeat(self, groups: int) -> None:
        """Turn a new module that has the sizes of one group into that many groups."""
        self._setting_groups = groups
        self.input_size, self.hidden_size = groups * self.input_size, groups * self.hidden_size
        for name, one in list(self.named_parameters()):
            setattr(self, name, nn.Parameter(one.new_empty(groups * len(one), *one.shape[1:])))
        self.reset_parameters()

    def _add_norm(self, layer_norm: str) -> None:
        """Give each layer and direction of a new module its gains, which follow all of torch's parameters."""
        checks.check_settings(layer_norm=layer_norm)
        gains = {
            gain + name.removeprefix("weight_ih"): nn.Parameter(weight.new_ones(len(weight)))
            for name, weight in self.named_parameters()
            for gain in checkpoints.GAINS[layer_norm] * name.startswith("weight_ih")
        }
        self._setting_layer_norm, self._gain_names = str(layer_norm), tuple(gains)
        checkpoints.name_parameters(self, suffix_of(self))
        for name, gain in gains.items():
            setattr(self, name, gain)

    def reset_parameters(self) -> None:
        """Each group starts as torch's module of its size would. The gains start at 1, and take no random numbers."""
        bound = 1.0 / math.sqrt(self.hidden_size // self._setting_groups) if self.hidden_size > 0 else 0
        for name, weight in self.named_parameters():
            if name.removeprefix(checkpoints.PARAMETRIZED).startswith(self._gain_names):
                nn.init.ones_(weight)
            else:
                nn.init.uniform_(weight, -bound, bound)

    def _assign_setting(self, name: str, value: Any) -> None:
        if name not in defaults_of(self):
            raise ValueError(f"GRUCell has no {name}: use GRU")
        if name in FIXED:
            if isinstance(value, Tensor) or value != getattr(self, PRIVATE[name]):
                raise ValueError(f"{name} decides {FIXED[name]}, so it cannot be changed: build a new module")
            return
        checks.check_settings(**{name: value}, layer_norm=self._setting_layer_norm)
        if name == "reset_after" and not (value and self.reset_after):
            checkpoints.name_parameters(self, checkpoints.suffix_for(value, None))
        value = float(value) if isinstance(DEFAULTS[name], float) else value
        super().__setattr__(PRIVATE.get(name, name), value)

    def _take_arguments(self, **given: Any) -> None:
        """A private setting that is not in use is checked but not stored, which leaves its name to a subclass."""
        for name, value in given.items():
            self._assign_setting(name, value)
            if name in PRIVATE and value == DEFAULTS[name] and not (name == "norm_eps" and self._setting_layer_norm):
                delattr(self, PRIVATE[name])

    def _leaves_to_subclass(self, name: str) -> bool:
        """A subclass's `forward` may give the name its own meaning, unless the module was built with the setting."""
        return type(self).forward not in (GRU.forward, GRUCell.forward) and PRIVATE[name] not in vars(self)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in PRIVATE and self._leaves_to_subclass(name):
            if name == "recurrent_dropout" and checks.is_number(value) and not hasattr(self, name):
                message = f"recurrent_dropout is {type(self).__name__}'s own attribute, which tritongru does not apply"
                warnings.warn(f"{message}. To have it applied, pass it to the constructor of GRU.", stacklevel=2)
        elif name in PRIVATE and (isinstance(value, nn.Module) or name in dir(self)):
            pass  # the user's own attribute
        elif name in (DEFAULTS if type(self) is GRUCell else defaults_of(self)):
            return self._assign_setting(name, value)
        elif (shown := checkpoints.suffix_in(name)) and shown != (own := suffix_of(self)):
            theirs, ours = checkpoints.setting_of(shown, own), checkpoints.setting_of(own, shown)
            raise ValueError(f"{name} is a weight for {theirs}, but the module has {ours}")
        if isinstance(value, Tensor):
            nn.Module.__setattr__(self, name, value)  # `nn.GRU`'s would read every weight, to update its list of them
        else:
            super().__setattr__(name, value)
        if name == "parametrizations" and (suffix := suffix_of(self)):
            checkpoints.name_parameters(self, suffix)

    def __getattr__(self, name: str) -> Any:
        """Finds the private settings, and by torch's name a weight that was pruned, parametrized or replicated."""
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name in PRIVATE and name in defaults_of(self) and not self._leaves_to_subclass(name):
                return getattr(self, PRIVATE[name])
            if (listed := checkpoints.listed_name(name, suffix_of(self))) == name:
                raise
        return getattr(self, listed)

    def __getstate__(self) -> dict[str, Any]:
        """With a plain dict of parameters, which `torch.load(weights_only=True)` can read."""
        state = super().__getstate__()
        return state | {"_parameters": dict(state["_parameters"].items())}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        vars(self).pop("_flat_weights", None)
        checks.check_settings(layer_norm=self._setting_layer_norm)
        if not self.reset_after:
            own_buffers(self).pop(checkpoints.MARKER, None)
        if suffix := suffix_of(self):
            checkpoints.name_parameters(self, suffix)

    def __prepare_scriptable__(self) -> "Settings":
        """TorchScript gets torch's operator. Returning torch's module would swap it into the user's own model."""
        if settings := inexpressible_settings(self):
            raise RuntimeError(
                f"torch.jit.script cannot compile {self._get_name()} with {', '.join(settings)} set, which torch's "
                "own operator lacks. Use torch.jit.trace or torch.export."
            )
        if isinstance(self, GRU):
            script_from(GRU.forward, GRU._scripted_forward, nn.GRU)
            vars(self)["_flat_weights"] = [torch.empty(0)]  # TorchScript takes the type from here, not the value
            self._setting_recurrent_dropout = self._setting_recurrent_dropout  # it reads no attributes of the class
        else:
            script_from(GRUCell.forward, GRUCell._scripted_forward, nn.GRUCell)
        return self

    def _get_name(self) -> str:
        """What `print(model)` shows. Without the package's name, a converted layer would look like torch's."""
        name = super()._get_name()
        return f"tritongru.{name}" if name.removeprefix("Parametrized").removeprefix("FSDP") in NAMES else name

    def extra_repr(self) -> str:
        return super().extra_repr() + "".join(f", {name}={value!r}" for name, value in changed_settings(self).items())

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:  # type: ignore[override]
        if problem := checkpoints.match_form(self, suffix_of(self), state_dict, prefix):
            rest[-1].append(problem)  # torch raises for these messages even with strict=False
        else:
            super()._load_from_state_dict(state_dict, prefix, *rest)


def sizes_of_a_group(input_size: int, hidden_size: int, groups: int) -> tuple[int, int]:
    checks.check_groups(groups, input_size=input_size, hidden_size=hidden_size)
    return (input_size, hidden_size) if groups == 1 else (input_size // int(groups), hidden_size // int(groups))


class GRU(Settings, nn.GRU):
    """`nn.GRU` on fused kernels: the same arguments, parameters, initialisation and results.

    Further arguments:
        reset_after: False applies the reset gate before the recurrent product, as the textbook equations do.
        zoneout: the probability that a unit keeps its state at a step, in training.
        state_dtype: torch.float32 takes `hx` and returns `h_n` unrounded in a 16-bit model.
        groups: the number of independent GRUs side by side. As in a convolution, the sizes are their totals.
        recurrent_dropout: in training, the probability that a unit stays out of the recurrent product for a call.
        layer_norm: "separate" normalises the input's and the state's products apart, and "joint" their sum.
        norm_eps: what LayerNorm adds to the variance.
    """

    __jit_unused_properties__ = ["all_weights", "_flat_weights"]  # noqa: RUF012
    zoneout: float = 0.0
    _setting_recurrent_dropout: float = 0.0

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        *,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        reset_after: bool = True,
        zoneout: float = 0.0,
        state_dtype: torch.dtype | None = None,
        groups: int = 1,
        recurrent_dropout: float = 0.0,
        layer_norm: str | None = None,
        norm_eps: float = NORM_EPS,
        **kwargs: Any,
    ) -> None:
        sizes = (*sizes_of_a_group(input_size, hidden_size, groups), num_layers)
        super().__init__(*sizes, bias, batch_first, dropout, bidirectional, device=device, dtype=dtype, **kwargs)
        if groups > 1:
            self._repeat(int(groups))
        if layer_norm is not None:
            self._add_norm(layer_norm)
        self.reset_after, self.zoneout, self.state_dtype = reset_after, zoneout, state_dtype
        self._take_arguments(recurrent_dropout=recurrent_dropout, norm_eps=norm_eps)

    # torch keeps a list of the weights, which its own forward refreshes. Here the list is made when it is read, so
    # that it is never stale and keeps no replaced weight alive.
    @property
    def _flat_weights(self) -> list[Any]:  # type: ignore[override]
        return [getattr(self, name, None) for name in weight_names(self)]

    @_flat_weights.setter
    def _flat_weights(self, weights: list[Any]) -> None:
        pass

    def _init_flat_weights(self) -> None:
        self.flatten_parameters()

    def _update_flat_weights(self) -> None:
        pass

    def _scripted_forward(self, input: Tensor, hx: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """`forward` in TorchScript, which compiles it once for a tensor and once for a `PackedSequence`."""
        if self.training and self._setting_recurrent_dropout > 0:
            raise RuntimeError("a scripted GRU has no recurrent_dropout, so it runs only in eval mode")
        count, weights = self.num_layers * (2 if self.bidirectional else 1), self._flat_weights
        settings = (self.bias, self.num_layers, self.dropout, self.training, self.bidirectional)
        if isinstance(input, PackedSequence):
            data, sizes, order, inverse = input
            h = data.new_zeros(count, int(sizes[0]), self.hidden_size) if hx is None else self.permute_hidden(hx, order)
            self.check_forward_args(data, h, sizes)
            output, h = torch.gru(data, sizes, h, weights, *settings)
            return PackedSequence(output, sizes, order, inverse), self.permute_hidden(h, inverse)
        batched, rows = input.dim() == 3, 0 if self.batch_first else 1
        x = input if batched else input.unsqueeze(rows)
        h = x.new_zeros(count, x.size(rows), self.hidden_size) if hx is None else hx if batched else hx.unsqueeze(1)
        self.check_forward_args(x, h, None)
        output, h = torch.gru(x, h, weights, *settings, self.batch_first)
        return (output, h) if batched else (output.squeeze(rows), h.squeeze(1))

    def flatten_parameters(self) -> None:
        """Only cuDNN needs the weights in one buffer. Otherwise each parameter keeps its own storage."""
        # Reading a weight would run its parametrization. A replica has its weights as plain attributes.
        first = next(self.parameters(), vars(self).get("weight_ih_l0"))
        plain = self._setting_groups == 1 and self._setting_layer_norm is None
        if plain and first is not None and first.is_cuda and device_fallback_reason(first.device, off_switch()):
            super().flatten_parameters()

    def forward(  # type: ignore[override]
        self,
        input: Tensor | PackedSequence,
        hx: Tensor | None = None,
        # Not keyword-only, since the TorchScript ONNX exporter passes every default by position.
        lengths: Tensor | None = None,
        resets: Tensor | None = None,
        update_scale: Tensor | None = None,
        state_decay: Tensor | None = None,
        reset_state: Tensor | None = None,
        state_mask: Tensor | None = None,
    ) -> tuple[Any, Tensor]:
        """As `nn.GRU.forward`. The keyword arguments follow `batch_first`, and act on every layer and direction.

        Args:
            lengths: (B,) integers. Past its length a row outputs zeros, and `h_n` is its last real state.
            resets: (T, B) or (T, B, 1) bool. The state is zeroed before step t, and no gradient crosses.
            update_scale: (T, B, 1 or H). h' = h + scale * (1 - z) * (n - h).
            state_decay: (T, B, 1 or H). Multiplies the state before the step.
            reset_state: what a reset restores in place of zeros. Shaped like `hx`, or (T, *hx.shape) to give each
                step its own, whatever `batch_first` is.
            state_mask: shaped like `hx`. Multiplies the state where it enters the recurrent product, at every step.
        """
        # Where Dynamo has refused this module it would still compile each function below, one by one.
        # A packed batch's sizes are data, so it ends the graph here.
        packed = isinstance(input, PackedSequence)
        if (packed or not dynamo_allows_rnn()) if is_dynamo_compiling() else frame_callback() is not None:
            given = (lengths, resets, update_scale, state_decay, reset_state, state_mask)
            return without_dynamo(GRU.forward, self, input, hx, *given)  # type: ignore[no-any-return]
        fields = (
            "stack",
            self.reset_after,
            self.state_dtype,
            False,
            self._setting_groups,
            self._setting_layer_norm,
            self._setting_norm_eps,
            (self.input_size, self.hidden_size),
            self.num_layers,
            self.bidirectional,
            self.bias,
            self.batch_first,
            self.training,
            self.dropout,
            self.zoneout,
            self._setting_recurrent_dropout,
            None,  # `run` describes a packed input
        )
        settings = record(CallSettings, fields)
        weights = attributes(self, weight_names(self))
        if self._setting_layer_norm:
            weights += attributes(self, self._gain_names)
        controls = (lengths, resets, state_decay, update_scale, reset_state, state_mask)
        if not packed:
            return run(settings, input, hx, weights, controls)  # type: ignore[arg-type]
        output, h_n = run(settings, input.data, hx, weights, controls, input)  # type: ignore[arg-type]
        return PackedSequence(output, *input[1:]), h_n  # type: ignore[arg-type]


class GRUCell(Settings, nn.GRUCell):
    """`nn.GRUCell` as one fused kernel. Its further arguments are as for `GRU`."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        reset_after: bool = True,
        state_dtype: torch.dtype | None = None,
        groups: int = 1,
        layer_norm: str | None = None,
        norm_eps: float = NORM_EPS,
    ) -> None:
        super().__init__(*sizes_of_a_group(input_size, hidden_size, groups), bias, device=device, dtype=dtype)
        if groups > 1:
            self._repeat(int(groups))
        if layer_norm is not None:
            self._add_norm(layer_norm)
        self.reset_after, self.state_dtype = reset_after, state_dtype
        self._take_arguments(norm_eps=norm_eps)

    def forward(self, input: Tensor, hx: Tensor | None = None, resets: Tensor | None = None) -> Tensor:
        """As `nn.GRUCell.forward`. The rows where `resets`, (B,) or (B, 1) bool, is true start from zeros."""
        groups, norm, eps = self._setting_groups, self._setting_layer_norm, self._setting_norm_eps
        fields = ("cell", self.reset_after, self.state_dtype, False, groups, norm, eps)
        settings = record(CallSettings, fields + NO_STACK)
        controls = NO_CONTROLS if resets is None else Controls(resets=resets)
        return run(settings, input, hx, attributes(self, checks.WEIGHT_NAMES + self._gain_names), controls)[1]

    def _scripted_forward(self, input: Tensor, hx: Tensor | None = None) -> Tensor:
        """`forward` in TorchScript."""
        batched = input.dim() == 2
        x = input if batched else input.unsqueeze(0)
        h = x.new_zeros(x.size(0), self.hidden_size) if hx is None else hx if batched else hx.unsqueeze(0)
        h = torch.gru_cell(x, h, self.weight_ih, self.weight_hh, self.bias_ih, self.bias_hh)
        return h if batched else h.squeeze(0)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:  # type: ignore[override]
        checkpoints.rename_tutorial_keys(state_dict, prefix, prefix, "")
        super()._load_from_state_dict(state_dict, prefix, *rest)


class GRUModel(nn.Module):
    """`layer_dim` layers from a zero state, and a linear head on the last step: (B, T, I) to (B, output_dim)."""

    def __init__(self, input_dim: int, hidden_dim: int, layer_dim: int, output_dim: int, bias: bool = True) -> None:
        super().__init__()
        self.gru = GRU(input_dim, hidden_dim, layer_dim, bias=bias, batch_first=True)
        self.fc = nn.Linear(hidden_dim, output_dim)

    def forward(self, x: Tensor) -> Tensor:
        # The last layer's h_n is the last step's output, and its gradient is not a sequence of zeros.
        return self.fc(self.gru(x)[1][-1])  # type: ignore[no-any-return]

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:  # type: ignore[override]
        checkpoints.rename_tutorial_keys(state_dict, f"{prefix}gru_cell.", f"{prefix}gru.", "_l0")
        super()._load_from_state_dict(state_dict, prefix, *rest)
