"""The names that weights are stored under: the form of the equations that they show, and the tutorial cell's names.

The textbook reset placement and both norms have weights of the same shapes as torch's. So that no loader takes one
form for another, such a module lists each `weight_hh*` parameter with a suffix. It still answers to torch's name.
"""

import re
from typing import Any

from torch import nn

from .core.internals import own_buffers, rebuild_registries

RECURRENT, TEXTBOOK = "weight_hh", "_reset_before"
NORMS = {"separate": "_separate_norm", "joint": "_joint_norm"}
# The settings that each suffix stands for. torch's own form has no suffix.
SETTINGS = {TEXTBOOK: "reset_after=False"} | {suffix: f"layer_norm={norm!r}" for norm, suffix in NORMS.items()}
GAINS = {"separate": ("gain_ih", "gain_hh"), "joint": ("gain",)}
PARAMETRIZED = "parametrizations."  # starts the keys of a weight that `torch.nn.utils.parametrize` derives
MARKER = "reset_before"  # a key that declares the placement of weights under torch's names, as 0.1.0 wrote them
TUTORIAL_NAMES = {"x2h.weight": "weight_ih", "h2h.weight": "weight_hh", "x2h.bias": "bias_ih", "h2h.bias": "bias_hh"}


def suffix_for(reset_after: bool, layer_norm: str | None) -> str:
    return NORMS[layer_norm] if layer_norm else "" if reset_after else TEXTBOOK


def suffix_in(name: str) -> str:
    """The suffix that the name of a recurrent weight shows, or ""."""
    for suffix in SETTINGS if name.startswith(RECURRENT) else ():
        if suffix in name:
            return suffix
    return ""


def listed_name(name: str, suffix: str) -> str:
    return name + suffix if name.startswith(RECURRENT) and suffix not in name else name


class ListedNames(dict[str, Any]):
    """A module's parameters or parametrizations, listed by `listed_name` and found by either name.

    Pruning, `weight_norm` and `functional_call` edit this dict directly, so they work under torch's names, and what
    they add to it shows the form too.
    """

    suffix = ""

    def __contains__(self, name: Any) -> bool:
        return super().__contains__(listed_name(name, self.suffix))

    def __getitem__(self, name: str) -> Any:
        return super().__getitem__(listed_name(name, self.suffix))

    def __setitem__(self, name: str, value: Any) -> None:
        super().__setitem__(listed_name(name, self.suffix), value)

    def __delitem__(self, name: str) -> None:
        super().__delitem__(listed_name(name, self.suffix))

    def get(self, name: str, default: Any = None) -> Any:
        return super().get(listed_name(name, self.suffix), default)

    def pop(self, name: str, *default: Any) -> Any:
        return super().pop(listed_name(name, self.suffix), *default)


def name_parameters(module: nn.Module, suffix: str) -> None:
    """List the module's parameters, in the same order, under the names of this form."""

    def with_suffix(old: dict[str, Any]) -> ListedNames:
        new = ListedNames({listed_name(name, suffix): value for name, value in old.items()})
        new.suffix = suffix
        return new

    if suffix:
        rebuild_registries(module, with_suffix)
        return
    if derived := [name for name in (*vars(module), *vars(type(module))) if TEXTBOOK in name]:
        raise ValueError(f"reset_after cannot become True while {derived[0]} is pruned or parametrized by that name")
    rebuild_registries(module, lambda old: {name.removesuffix(TEXTBOOK): value for name, value in old.items()})


def recurrent_keys(module: nn.Module, state_dict: dict[str, Any], prefix: str) -> dict[str, tuple[str, str, str]]:
    """The keys of the module's recurrent weights, or of what they derive from, each split around the weight's name."""
    found = {}
    for key in state_dict:
        start = prefix + PARAMETRIZED if key.startswith(prefix + PARAMETRIZED) else prefix
        name, dot, rest = key.removeprefix(start).partition(".")
        in_a_child = dot and start == prefix
        if key.startswith(start + RECURRENT) and not in_a_child and name not in own_buffers(module):
            found[key] = start, name, dot + rest
    return found


def forms_of_gains(module: nn.Module, suffix: str, state_dict: dict[str, Any], prefix: str) -> set[str]:
    """The suffixes of the norms whose gains the state dict has. Without a norm, a subclass may have its own `gain`."""
    names = [key.removeprefix(prefix) for key in state_dict if key.startswith(prefix + "gain")]
    names = [name for name in names if suffix in NORMS.values() or not hasattr(module, name)]
    kinds = {re.sub(r"_l\d+(_reverse)?$", "", name) for name in names}
    return {NORMS[norm] for norm, gains in GAINS.items() if kinds.intersection(gains)}


def match_form(module: nn.Module, suffix: str, state_dict: dict[str, Any], prefix: str) -> str:
    """Returns why the weights must not load into a module with this suffix, or "".

    Weights under torch's names have the form that the marker or the gains beside them declare, and get its names.
    """
    keys, marked = recurrent_keys(module, state_dict, prefix), prefix + MARKER in state_dict
    shown = {suffix_in(name) for _, name, _ in keys.values()}
    declared = forms_of_gains(module, suffix, state_dict, prefix) | ({TEXTBOOK} if marked else set())
    # Gains beside weights of both names are those of a model whose state dict was updated with a plain checkpoint.
    if marked or (declared and shown == {""}):
        shown.discard("")
    if others := (shown | declared) - {suffix}:
        saved = min(others)
        theirs, ours = setting_of(saved, suffix), setting_of(suffix, saved)
        return (
            f"the weights of {prefix.rstrip('.') or 'the module'} were saved with {theirs}, but it has {ours}. "
            f"The equations differ: build it with {theirs}."
        )
    state_dict.pop(prefix + MARKER, None)
    for key, (start, name, rest) in keys.items():
        if (listed := start + listed_name(name, suffix) + rest) != key:
            state_dict[listed] = state_dict.pop(key)
    return ""


def setting_of(suffix: str, other: str) -> str:
    """The setting that tells this form from the other."""
    return SETTINGS.get(suffix, "reset_after=True" if other == TEXTBOOK else "layer_norm=None")


def rename_tutorial_keys(state_dict: dict[str, Any], source: str, target: str, layer: str) -> None:
    """Rename in place the keys of a cell under `source`, be it two `nn.Linear`s, an `nn.GRUCell` or ours."""
    names = {old: ours + layer for tutorial, ours in TUTORIAL_NAMES.items() for old in (tutorial, ours)}
    names |= {RECURRENT + suffix: RECURRENT + layer + suffix for suffix in SETTINGS} | {MARKER: MARKER}
    for old, new in names.items():
        if source + old in state_dict and target + new not in state_dict:
            state_dict[target + new] = state_dict.pop(source + old)
