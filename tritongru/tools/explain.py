"""Which plan a call would get, and why, without running a kernel."""

import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

import torch
from torch import nn

from ..core.errors import CannotServe
from ..core.layer import Layer, Options
from ..core.state import state
from ..plan.devices import facts
from ..plan.problem import Plan, Problem
from ..runtime import dispatch
from ..runtime.call import PublicCall
from ..runtime.eligibility import dry_run
from .convert import OURS, is_candidate, why_left
from .enable import enabled_devices
from .snapshot import restored

SECOND_DERIVATIVES = "second derivatives would take the slow reference loop"
# A call's fixed cost is that of dozens of steps, so it rules a layer that is called this often on so few of them.
MANY_CALLS, FEW_STEPS = 4, 16
SPLIT_ROLLOUT = (
    "many calls of a few steps each. If they split a rollout where episodes end, one call with resets= does the same: "
    'see "Rollouts split at episode ends" in docs/recipes.md'
)


class Planned(NamedTuple):
    """One layer's call."""

    engine: str  # "torch" where no kernel runs
    reason: str
    plan: Plan | None = None
    problem: Problem | None = None
    device: torch.device | None = None
    name: str = ""  # of the module that made the call, and which of its layers this is
    steps: int = 0  # T, or 0 for a cell


def grouped(items: Iterable[Any], key: Callable[[Any], Hashable]) -> dict[Any, list[Any]]:
    groups: dict[Any, list[Any]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def sizes_and_cause(layer: Planned) -> tuple[str, str]:
    """The two parts of a reason. A call that runs no kernel has no sizes."""
    if layer.plan is None:
        return "", layer.reason
    sizes, _, cause = layer.reason.removesuffix(f"; {SECOND_DERIVATIVES}").partition("; ")
    return sizes, cause


def names(layers: list[Planned]) -> str:
    """Such as "encoder layers 1-13, decoder layer 0 (20 calls)"."""
    runs: list[list[Any]] = []  # the module, its calls, and the first and last of some consecutive layers
    for name, calls in Counter(layer.name for layer in layers).items():
        owner, _, index = name.rpartition(" ")
        if runs and runs[-1][:2] == [owner, calls] and runs[-1][3] + 1 == int(index):
            runs[-1][3] += 1
        else:
            runs.append([owner, calls, int(index), int(index)])
    return ", ".join(
        (f"{owner} {first}" if first == last else f"{owner}s {first}-{last}") + f" ({calls} calls)" * (calls > 1)
        for owner, calls, first, last in runs
    )


class Explanation(NamedTuple):
    layers: list[Planned]
    on_torch: dict[str, str]  # the model's GRUs that are not ours, by name, each with the reason

    @property
    def engine(self) -> str:
        """The engine of each of our layers, or all that are used, joined by "+"."""
        return "+".join(dict.fromkeys(layer.engine for layer in self.layers))

    def __repr__(self) -> str:
        lines = []
        for cause, alike in grouped(self.layers, lambda layer: sizes_and_cause(layer)[1]).items():
            lines.append(cause)
            for plan, planned in grouped(alike, lambda layer: layer.plan or layer.engine).items():
                lines.append(f"  {plan}")
                for sizes, layers in grouped(planned, lambda layer: sizes_and_cause(layer)[0]).items():
                    lines.append(f"    {names(layers)}{sizes and ': '}{sizes}")
        for why, modules in grouped(self.on_torch, self.on_torch.get).items():
            lines += [f"left on torch: {why}", f"  {', '.join(modules)}"]
        calls = grouped((layer for layer in self.layers if 0 < layer.steps <= FEW_STEPS), lambda layer: layer.name)
        if split := [layer for short in calls.values() if len(short) >= MANY_CALLS for layer in short]:
            lines += [SPLIT_ROLLOUT, f"  {names(split)}"]
        if any(layer.reason.endswith(SECOND_DERIVATIVES) for layer in self.layers):
            lines.append(SECOND_DERIVATIVES)
        return "\n".join(lines)


WHY = {
    "resident": "the weights fit in one SM's registers",
    "sharded": "the weights fit in the registers of several SMs, which is estimated to beat rereading them",
    "streamed": "the weights do not fit on chip, or the call is too short or wide to gain from keeping them there",
}


def plan_layer(layer: Layer, options: Options, call: PublicCall) -> Planned:
    device = layer.x.device
    properties = facts(device)
    code = "torch's own operator" if call.plain else "the slow reference loop"
    if call.fallback_reason or isinstance(properties, str):
        return Planned("torch", f"{code} runs: {call.fallback_reason}")
    problem = dispatch.describe(layer, options, call.switches)
    try:
        chosen, source, _ = dispatch.choose(problem, device, options.engine, call.hands_over)
    except CannotServe as refusal:
        if options.engine:
            raise
        tunable = isinstance(refusal, dispatch.TorchIsFaster)
        return Planned("torch", f"{code} runs: {refusal}", None, problem if tunable else None, device)
    variant, (steps, rows) = problem.variant, layer.extent()
    why = (
        "it is pinned" if options.engine else WHY[chosen.engine] if source == "the planner" else "it was timed fastest"
    )
    inputs = f"I={variant.inputs}" if variant.inputs else "projected input,"
    inputs = f"{variant.groups} groups of {inputs}" if variant.groups > 1 else inputs
    extras = [f"{layer.norm} LayerNorm"] * bool(layer.norm) + ["a state mask"] * (layer.mask is not None)
    features = f" with {' and '.join(extras)}" if extras else ""
    reasons = [
        f"{inputs} H={variant.hidden} B={rows} T={steps}{features} in {variant.precision} on {properties.name}",
        f"chosen by {source}: {why}",
        *state.disabled.get((device, variant), {}).values(),
        *[SECOND_DERIVATIVES] * variant.training,
    ]
    return Planned(chosen.engine, "; ".join(reasons), chosen, problem, device)


def layer_name(weight: str) -> str:
    """ "encoder.gru layer 1" for "encoder.gru.weight_hh_l1"."""
    owner, _, own = weight.rpartition(".")
    index = re.search(r"_l(\d+)", own)
    return f"{owner} layer {index[1] if index else 0}".lstrip()


def why_on_torch(module: nn.Module) -> str:
    """Why one of torch's own modules does not reach our code, or ""."""
    if not (devices := enabled_devices()):
        return why_left(module, OURS) or "not converted; call tritongru.enable(), or tritongru.convert() on the model"
    elsewhere = (weight.device for weight in module.parameters() if weight.device.type not in devices)
    return next((f"its weights are on {device}" for device in elsewhere), "")


def left_on_torch(model: nn.Module) -> dict[str, str]:
    candidates = {name or "the model": module for name, module in model.named_modules() if is_candidate(module, OURS)}
    return {name: why for name, module in candidates.items() if (why := why_on_torch(module))}


def explain(module: nn.Module, input: Any, *args: Any, **kwargs: Any) -> Explanation:
    """The plan of each GRU layer that `module(input, *args, **kwargs)` would run, and why. Print it.

    The module may be a whole model. It is called once, with PyTorch in place of the kernels. Then the model, the
    arguments and the random states are restored, even if the call raises.
    """
    if isinstance(module, nn.DataParallel):  # its replicas would run in other threads
        module = module.module
    for name, tensor in (*module.named_parameters(), *module.named_buffers()):
        if nn.parameter.is_lazy(tensor):
            raise ValueError(f"{name} is not initialised yet: call the model once first")
    layers: list[Planned] = []
    owners = {id(weight): name for name, weight in module.named_parameters()}

    def note(layer: Layer, options: Options, call: PublicCall) -> None:
        name = layer_name(next((owners[id(weight)] for weight in layer.weights if id(weight) in owners), ""))
        steps = 0 if options.form == "cell" else layer.extent()[0]
        layers.append(plan_layer(layer, options, call)._replace(name=name, steps=steps))

    with (
        restored(module, input, args, kwargs),
        torch.compiler.set_stance("force_eager"),
        dry_run.noting(note),
    ):
        module(input, *args, **kwargs)
    explanation = Explanation(layers, left_on_torch(module))
    if not layers:
        raise ValueError(f"{type(module).__name__} ran no tritongru layer\n{explanation}".strip())
    return explanation
