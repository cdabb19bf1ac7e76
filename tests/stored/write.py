"""Writes what users store, with the installed release, into a folder named after that release.

    git archive --prefix=release/ COMMIT tritongru | tar -x -C ..
    PYTHONPATH=../release:. TRITON_INTERPRET=1 python -P -m tests.stored.write

The folder 0.1.0 comes from commit b8f8ac0, with torch 2.13 and Triton 3.7.1. A later folder holds only what its release
added or stores differently. A release's folder is never rewritten.
"""

import copy
import os
import sys
from pathlib import Path
from unittest import mock

import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

import tritongru

from .own_attributes import OWNERS


def pruned(module):
    return prune.l1_unstructured(module, "weight_hh_l0", 0.5)


def with_gains(module):
    for name, gain in module.named_parameters():
        if name.startswith("gain"):
            nn.init.uniform_(gain, 0.5, 1.5)
    return module


MODULES = {
    "layer": lambda: tritongru.GRU(3, 4, 2, bidirectional=True),
    "layer-textbook": lambda: tritongru.GRU(3, 4, 2, bidirectional=True, reset_after=False),
    "layer-settings": lambda: tritongru.GRU(
        3, 4, bias=False, batch_first=True, zoneout=0.25, state_dtype=torch.float32
    ),
    "layer-converted": lambda: tritongru.convert(nn.GRU(3, 4)),
    "layer-textbook-pruned": lambda: pruned(tritongru.GRU(3, 4, reset_after=False)),
    "layer-textbook-normed": lambda: parametrizations.weight_norm(
        tritongru.GRU(3, 4, reset_after=False), "weight_hh_l0"
    ),
    "cell": lambda: tritongru.GRUCell(3, 4),
    "cell-textbook": lambda: tritongru.GRUCell(3, 4, reset_after=False, state_dtype=torch.float32),
    "cell-converted": lambda: tritongru.convert(nn.GRUCell(3, 4)),
    "model": lambda: tritongru.GRUModel(3, 4, 2, 2),
    "layer-separate": lambda: with_gains(tritongru.GRU(3, 4, bidirectional=True, layer_norm="separate", norm_eps=0.1)),
    "layer-grouped": lambda: tritongru.GRU(3, 6, groups=3, recurrent_dropout=0.5),
    "cell-joint": lambda: with_gains(tritongru.GRUCell(3, 4, layer_norm="joint", norm_eps=1e-3)),
}
# The modules in each release's folder.
STORED = {"0.1.0": list(MODULES)[:10], "0.2.0": ["layer-textbook", "layer-separate", "layer-grouped", "cell-joint"]}
PICKLED = [name for name in MODULES if name != "layer-textbook-normed"]  # torch pickles no parametrized module
# Each program's module, and whether it takes the controls.
PROGRAMS = {"0.1.0": {"layer": False, "layer-textbook": True, "cell": False}, "0.2.0": {"layer-separate": True}}


def arguments(name, controlled=False):
    x = torch.randn(3, 2, 3)
    if name.startswith("cell"):
        return (x[0].clone(), torch.randn(2, 4)), {}
    controls = {
        "lengths": torch.tensor([2, 3]),
        "resets": torch.tensor([[False, False], [False, True], [False, False]]),
        "update_scale": torch.rand(3, 2, 1),
        "state_decay": torch.rand(3, 2, 4),
    }
    if name == "layer-separate":
        controls |= {"reset_state": torch.randn(2, 2, 4), "state_mask": torch.rand(2, 2, 4)}
    return (x,), controls if controlled else {}


def doubled(tensor):
    return tensor.double() if tensor.is_floating_point() else tensor


@torch.no_grad()
def record(module, args, kwargs):
    """The call, and its results from plain torch in float32 and float64."""
    with tritongru.use_engine("torch"):
        plain = module(*args, **kwargs)
        exact = copy.deepcopy(module).double()(*map(doubled, args), **{k: doubled(v) for k, v in kwargs.items()})
    return {"args": args, "kwargs": kwargs, "plain": plain, "exact": exact}


def write_tuning(folder):
    """A real search, under a clock that favours one engine, so that the choices are not the planner's."""
    search = next(module for name, module in sys.modules.items() if name.startswith("tritongru.") and "search" in name)

    def clock(problem, plan):
        return [1e-3 if plan.engine == "streamed" else 9e-3] * (1 + problem.variant.training)

    os.environ["TRITONGRU_CACHE"] = str(folder / "tuning.json")
    module, x = tritongru.GRU(3, 4, dtype=torch.float16), torch.randn(3, 2, 3, dtype=torch.float16)
    for training in (False, True):
        with mock.patch.object(search, "gpu_timer", lambda *_: clock), torch.set_grad_enabled(training):
            tritongru.autotune(module, x)
    (folder / "tuning.json.lock").unlink(missing_ok=True)


def write_owners(folder):
    """They are in training mode, where a `recurrent_dropout` that became the setting would show."""
    modules = {name: build() for name, build in OWNERS.items()}
    calls = {name: record(module, *arguments(name)) for name, module in modules.items()}
    states = {name: module.state_dict() for name, module in modules.items()}
    torch.save({"modules": modules, "calls": calls, "state_dicts": states}, folder / "own_attributes.pt")


def main():
    folder = Path(__file__).parent / tritongru.__version__
    folder.mkdir()
    torch.manual_seed(0)
    modules, calls = {name: MODULES[name]().eval() for name in STORED[folder.name]}, {}
    for name, module in modules.items():
        calls[name] = record(module, *arguments(name))
    torch.save({name: module.state_dict() for name, module in modules.items()}, folder / "state_dicts.pt")
    torch.save({name: module for name, module in modules.items() if name in PICKLED}, folder / "modules.pt")
    for name, controlled in PROGRAMS[folder.name].items():
        args, kwargs = arguments(name, controlled)
        calls[f"{name}.pt2"] = record(modules[name], args, kwargs)
        program = torch.export.export(modules[name], args, kwargs)
        for node in program.graph.nodes:
            node.meta.pop("stack_trace", None)  # it holds the writer's paths
        torch.export.save(program, folder / f"{name}.pt2")
    torch.save(calls, folder / "calls.pt")
    if folder.name == "0.1.0":
        write_tuning(folder)  # its format has not changed since
        write_owners(folder)


if __name__ == "__main__":
    main()
