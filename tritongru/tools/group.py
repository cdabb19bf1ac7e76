"""Joining independent GRUs into one grouped module."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from ..modules import GRU, GRUCell
from ..settings import defaults_of, settings_of, suffix_of

ARGUMENTS: dict[Any, tuple[str, ...]] = {
    GRU: ("input_size", "hidden_size", "num_layers", "bias", "batch_first", "dropout", "bidirectional"),
    GRUCell: ("input_size", "hidden_size", "bias"),
}
TOTALS = ("input_size", "hidden_size", "groups")
KINDS = {nn.GRU.forward: GRU, GRU.forward: GRU, nn.GRUCell.forward: GRUCell, GRUCell.forward: GRUCell}


def require_same(name: str, values: list[Any]) -> Any:
    for index, value in enumerate(values):
        if value != values[0]:
            raise ValueError(f"modules must agree in {name}: modules[0] has {values[0]}, modules[{index}] has {value}")
    return values[0]


def group(modules: Iterable[nn.Module]) -> GRU | GRUCell:
    """One grouped layer or cell, with copies of the weights of these `nn.GRU`s or `nn.GRUCell`s, or ours.

    They must agree in their sizes and settings. Hooks are not copied, and no random numbers are drawn.
    """
    if not isinstance(modules, Iterable):
        raise TypeError(f"modules must be a list of GRUs or of GRUCells, got {type(modules).__name__}")
    members: list[Any] = list(modules)
    if not members:
        raise ValueError("modules is empty")
    for index, module in enumerate(members):
        if getattr(type(module), "forward", None) not in KINDS or "forward" in vars(module):
            raise TypeError(
                f"modules[{index}] must be a GRU or GRUCell with no forward of its own, got {type(module).__name__}"
            )
    kind: Any = require_same("kind", [KINDS[type(module).forward] for module in members])
    arguments = {name: require_same(name, [getattr(module, name) for module in members]) for name in ARGUMENTS[kind]}
    settings = [settings_of(module) if isinstance(module, kind) else defaults_of(module) for module in members]
    arguments |= {name: require_same(name, [own[name] for own in settings]) for name in settings[0]}
    grouped: GRU | GRUCell = kind(**arguments | {n: len(members) * arguments[n] for n in TOTALS}, device="meta")
    for listed, _ in list(grouped.named_parameters()):
        name = listed.removesuffix(suffix_of(grouped))
        with torch.enable_grad():  # so that a parametrized weight shows whether it is trained
            weights = [getattr(module, name) for module in members]
        for attribute in ("shape", "dtype", "device", "requires_grad"):
            require_same(f"{name}.{attribute}", [getattr(weight, attribute) for weight in weights])
        setattr(grouped, name, nn.Parameter(torch.cat(weights).detach(), weights[0].requires_grad))
    return grouped.train(require_same("training", [module.training for module in members]))
