"""The settings that `GRU` and `GRUCell` add to torch's modules, and where a module keeps them.

Users' modules often have attributes of their own with names such as `layer_norm`. So the settings in `PRIVATE` are kept
under other names, which all our code reads. The public name stands for the setting unless the user has taken it.
"""

from typing import Any

from torch import nn

from . import checkpoints
from .core.layer import NORM_EPS

CELL_DEFAULTS = {"reset_after": True, "state_dtype": None, "groups": 1, "layer_norm": None, "norm_eps": NORM_EPS}
DEFAULTS: dict[str, Any] = {"reset_after": True, "zoneout": 0.0, "recurrent_dropout": 0.0} | CELL_DEFAULTS
FIXED = {"groups": "the weights' shapes", "layer_norm": "which parameters there are"}
PRIVATE = {name: f"_setting_{name}" for name in ("groups", "layer_norm", "norm_eps", "recurrent_dropout")}


def defaults_of(module: nn.Module) -> dict[str, Any]:
    return DEFAULTS if isinstance(module, nn.GRU) else CELL_DEFAULTS


def settings_of(module: nn.Module) -> dict[str, Any]:
    return {name: getattr(module, PRIVATE.get(name, name)) for name in defaults_of(module)}


def changed_settings(module: nn.Module) -> dict[str, Any]:
    return {name: value for name, value in settings_of(module).items() if value != DEFAULTS[name]}


def inexpressible_settings(module: nn.Module) -> dict[str, Any]:
    """The settings that give other results than torch's module would, in the mode that the module is in."""
    inert = ("norm_eps",) if module.training else ("norm_eps", "recurrent_dropout")
    return {name: value for name, value in changed_settings(module).items() if name not in inert}


def suffix_of(module: Any) -> str:
    """What the names of its recurrent weights end with."""
    return checkpoints.suffix_for(module.reset_after, module._setting_layer_norm)
