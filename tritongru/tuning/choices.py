"""Tuned choices: which calls share one, how it becomes a plan for a call, and tuning on first use."""

import os
import warnings
from pathlib import Path

import torch

from ..core.errors import CannotServe
from ..core.features import CONTROLS
from ..core.state import state
from ..plan.devices import DeviceProperties
from ..plan.planner import assemble, passes, ranked_tilings
from ..plan.problem import ON_TORCH, Plan, Problem, Tiling
from ..plan.tilings import is_one_step, next_power_of_2
from . import cache, search
from .cache import Choices, Key


def choices() -> Choices:
    """The file is read once."""
    path = cache.location()
    if path not in state.choices:
        state.choices[path] = cache.read(path)
    return state.choices[path]  # type: ignore[no-any-return]


def adopt(new: Choices) -> None:
    choices().update(new)
    state.replan()


def key_for(problem: Problem, properties: DeviceProperties) -> Key:
    """I is in the key only where the recurrent kernel reads the input, so that a stack's layers share a choice."""
    variant = problem.variant
    features = {
        "training": variant.training,
        "bidirectional": variant.directions == 2,
        "reverse": variant.reverse,
        "reset_before": not variant.reset_after,
        f"layer_norm={variant.norm}": bool(variant.norm),
        f"groups={variant.groups}": variant.groups > 1,
    }
    for control in CONTROLS:
        name = "packed" if control.kind == "lengths" and variant.stored("offsets") else control.name
        width = f"={getattr(variant, f'{control.field}_width')}" if control.kind == "factor" else ""
        features[name + width] = bool(variant.stored(control.field))
    features[f"input={variant.inputs}"] = is_one_step(problem)
    return Key(
        properties.name,
        properties.sms,
        *cache.versions(),
        variant.precision,
        variant.hidden,
        " ".join(name for name, used in features.items() if used),
        next_power_of_2(problem.batch),
        min(next_power_of_2(problem.steps), search.LONGEST),
    )


def adapt(engine: str, stored: Tiling | None, problem: Problem, backward: bool, properties: DeviceProperties) -> Tiling:
    """The planner's own tiling that a stored one stands for. Nothing from the file reaches a kernel unmatched.

    Within a bucket, the exact B decides whether rows take turns and whether SMs are left to split units over.
    """
    if stored is not None:
        offered = ranked_tilings(engine, problem, backward, properties)
        for wanted in (stored, stored._replace(split=False)):
            for tiling in offered:
                same = wanted._replace(prefetch_depth=tiling.prefetch_depth, multi_tile=tiling.multi_tile) == tiling
                if same and stored.prefetch_depth in search.depths(engine, tiling):
                    return tiling._replace(prefetch_depth=stored.prefetch_depth)
    raise CannotServe(f"{engine} has no {'backward' if backward else 'forward'} tiling {stored}")


def stored_plan(problem: Problem, properties: DeviceProperties) -> Plan | None:
    stored = choices().get(key_for(problem, properties))
    if stored is None or stored == ON_TORCH:
        return stored
    engine, tilings = stored.engine, (stored.forward, stored.backward)
    try:
        return assemble(
            engine, problem, *(adapt(engine, tilings[b], problem, b, properties) for b in passes(problem.variant))
        )
    except CannotServe as refusal:
        fault = f"has an entry for H={problem.variant.hidden} that does not fit, so the planner chooses: {refusal}"
        cache.warn_once(cache.location(), fault)
        return None


def keep(finished: search.Search) -> None:
    """Use a search's winner from now on, and in later processes if the cache can be written."""
    if winner := finished.winner:
        new, path = {key_for(finished.problem, finished.properties): winner.plan}, cache.location()
        adopt(new)
        try:
            cache.add(path, new)
        except (OSError, ValueError) as error:
            cache.warn_once(path, f"cannot be written, so choices last only for this process: {error}")


def tune(problem: Problem, properties: DeviceProperties, device: torch.device) -> bool:
    """Tuning on first use, once a process for each key that has no choice yet. Returns whether it was tried now."""
    key = key_for(problem, properties)
    if key in state.tuned or stored_plan(problem, properties):
        return False
    state.tuned.add(key)
    running = search.Search(problem, properties, device, search.gpu_timer(properties, device))
    if failures := [f"{trial.plan}: {trial.failure}" for trial in running if trial.failure]:
        warnings.warn("tritongru: tuning skipped " + "; ".join(failures), RuntimeWarning, stacklevel=2)
    keep(running)
    return True


def save_tuning(path: str | os.PathLike[str]) -> None:
    """Add the tuned choices that this process knows to a file, to ship with a model."""
    try:
        cache.add(Path(path), choices())
    except ValueError as error:
        raise ValueError(f"{path} is not a tuning file, and is left as it is: {error}") from error


def load_tuning(path: str | os.PathLike[str]) -> None:
    """Use a shipped file's choices in this process. Those made for other GPUs or versions have no effect."""
    adopt(cache.read(Path(path).expanduser().resolve(strict=True)))
