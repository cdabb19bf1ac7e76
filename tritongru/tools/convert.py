"""Swapping a model's GRUs for ours and back. Only each module's class changes, so all that refers to it stays valid."""

import functools
import warnings
from itertools import pairwise
from types import MethodType
from typing import Any, TypeVar

import torch
from torch import nn

from ..core.internals import note_weights, storage_holders
from ..modules import GRU, GRUCell, Settings
from ..runtime.eligibility import device_fallback_reason, off_switch
from ..settings import PRIVATE, changed_settings, inexpressible_settings

Model = TypeVar("Model", bound=nn.Module)
Swaps = dict[type, type]

OURS: Swaps = {nn.GRU: GRU, nn.GRUCell: GRUCell}
TORCHS: Swaps = {ours: theirs for theirs, ours in OURS.items()}
# Parametrizations and FSDP2 give a module a class made at run time, which derives from its own.
CLASS_MAKERS = ("torch.nn.utils.parametrize", "torch.distributed.")
SETTINGS = {
    "reset_after": "its equations apply the reset gate after the recurrent product",
    "zoneout": "it has no zoneout",
    "state_dtype": "it keeps the state in the weights' dtype",
    "groups": "it is a single GRU",
    "recurrent_dropout": "it has no recurrent dropout, so only a layer in eval mode can be reverted",
    "layer_norm": "it has no LayerNorm",
    "norm_eps": "it has no LayerNorm",
}


def swapped(cls: type, swaps: Swaps) -> type:
    """The class that takes this one's place, which is itself if there is none."""
    if not cls.__module__.startswith(CLASS_MAKERS):
        return swaps.get(cls, cls)
    bases = tuple(swapped(base, swaps) for base in cls.__bases__)
    # A new class, since copies of a module share the old one.
    return cls if bases == cls.__bases__ else type(cls.__name__, bases, dict(vars(cls)))


def is_own_forward(value: Any, module: nn.Module) -> bool:
    return isinstance(value, MethodType) and value.__self__ is module and value.__func__ is type(module).forward


def hides_its_forward(module: nn.Module) -> bool:
    """Whether `forward` was replaced on this module by code that may go on calling the old class's."""
    forward: Any = module.forward
    if isinstance(forward, functools.partial) and forward.args == (module,):
        forward = vars(module).get("_old_forward")  # Accelerate's hooks call whatever is stored here
    return not is_own_forward(forward, module)


def is_candidate(module: nn.Module, swaps: Swaps) -> bool:
    if isinstance(module, torch.jit.ScriptModule):
        return swaps is OURS and getattr(module, "original_name", "") in ("GRU", "GRUCell")
    return isinstance(module, tuple(swaps)) and isinstance(module, Settings) == (swaps is TORCHS)


def why_left(module: nn.Module, swaps: Swaps) -> str:
    """Why a candidate's class cannot be swapped, or ""."""
    if isinstance(module, torch.jit.ScriptModule):
        return "it is compiled by TorchScript"
    if swapped(type(module), swaps) is type(module):
        return f"the subclass {type(module).__name__}"
    if hides_its_forward(module):
        return "its forward was replaced by a wrapper, which may call the old class's"
    if swaps is OURS and (taken := [name for name in SETTINGS if name not in PRIVATE and hasattr(module, name)]):
        return f"its own attribute {taken[0]} would become a setting"
    return ""


def find(model: nn.Module, swaps: Swaps, action: str) -> dict[str, Any]:
    """Each module to swap, once, by name. Warns of those whose code may differ."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"{action} takes an nn.Module, got {type(model).__name__}")
    found = {name or "the model": module for name, module in model.named_modules() if is_candidate(module, swaps)}
    if left := {name: why for name, module in found.items() if (why := why_left(module, swaps))}:
        named = ", ".join(f"{name} ({why})" for name, why in left.items())
        warnings.warn(f"tritongru.{action} leaves these as they are: {named}", stacklevel=3)
    return {name: module for name, module in found.items() if name not in left}


def swap_class(module: nn.Module, swaps: Swaps, model: nn.Module) -> None:
    """Attributes that hold the module's bound `forward`, anywhere in the model, follow it to the new class."""
    held = [(vars(m), name) for m in model.modules() for name, v in vars(m).items() if is_own_forward(v, module)]
    module.__class__ = swapped(type(module), swaps)
    for attributes, name in held:
        attributes[name] = MethodType(type(module).forward, module)


def may_move(module: nn.Module) -> bool:
    """Whether nothing but the module's own parameters uses their memory, and no two of them overlap."""
    sharers: dict[torch.UntypedStorage, list[nn.Parameter]] = {}
    for parameter in module.parameters():
        if type(parameter) is not nn.Parameter or parameter.layout != torch.strided or not parameter.is_contiguous():
            return False
        sharers.setdefault(parameter.untyped_storage(), []).append(parameter)
    spans = sorted((p.data_ptr(), p.data_ptr() + p.nbytes) for p in module.parameters())
    overlap = any(start < end for (_, end), (start, _) in pairwise(spans))
    return not overlap and all(storage_holders(storage) == len(own) for storage, own in sharers.items())


def separate_storages(module: nn.Module) -> None:
    """Undo cuDNN's flattening: safetensors refuses views of one buffer, and the kernels copy a misaligned one."""
    for parameter in module.parameters():
        stays_on_cudnn = parameter.is_cuda and device_fallback_reason(parameter.device, off_switch())
        if parameter.untyped_storage().nbytes() > parameter.nbytes and not stays_on_cudnn:
            with torch.inference_mode(parameter.is_inference()):
                parameter.data = parameter.data.clone()


def convert(model: Model) -> Model:
    """Turn every `nn.GRU` and `nn.GRUCell` in a model into ours, in place, and return the model.

    Modules and Parameters stay the same objects, so optimisers, hooks, parametrizations and ties keep working, and
    memory that is shared stays shared. Modules that may run other code are left alone, and named in one warning.
    """
    for module in find(model, OURS, "convert").values():
        swap_class(module, OURS, model)
        vars(module).pop("_flat_weights", None)
        if isinstance(module, GRU) and may_move(module):
            separate_storages(module)
    return model


def revert(model: Model) -> Model:
    """Turn our layers and cells back into torch's, in place, and return the model.

    Raises ValueError, having changed nothing, if one has a setting that torch's lacks. Recurrent dropout is off in eval
    mode, and there it is left out with a warning.
    """
    found = find(model, TORCHS, "revert")
    refusals = [
        f"{name} has {setting}={value!r}, and torch's module cannot: {SETTINGS[setting]}"
        for name, module in found.items()
        for setting, value in inexpressible_settings(module).items()
    ]
    if refusals:
        raise ValueError("nothing was reverted: " + "; ".join(refusals))
    if dropping := [name for name, module in found.items() if "recurrent_dropout" in changed_settings(module)]:
        warnings.warn(f"tritongru.revert leaves out the recurrent_dropout of {', '.join(dropping)}", stacklevel=2)
    for module in found.values():
        swap_class(module, TORCHS, model)
        for setting in SETTINGS:
            vars(module).pop(PRIVATE.get(setting, setting), None)
        if isinstance(module, nn.GRU):
            note_weights(module)
            if may_move(module):
                module.flatten_parameters()
    return model
