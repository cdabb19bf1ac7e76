"""`explain` and `autotune` leave a model as it was, and `explain` says each thing once."""

import collections
import contextlib
import dataclasses
import queue
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import tritongru

from ..dropin.support import INPUTS, B, H, assert_identical, make, randn, sequence
from ..support import DEVICE, ROOT


@dataclasses.dataclass(slots=True)
class Slotted:
    h: torch.Tensor | None = None


class Restless(nn.Module):
    """Each call changes every kind of state, and each kind shows in the next call's result."""

    def __init__(self):
        super().__init__()
        self.gru, self.norm, self.scale = make(), nn.BatchNorm1d(B, device=DEVICE), nn.Parameter(randn(1))
        self.register_buffer("total", torch.zeros(1, B, H, device=DEVICE))
        self.memory = SimpleNamespace(inner=[Slotted()], recent=collections.deque([0], 2), array=np.zeros(2))
        self.generators = random.Random(0), np.random.default_rng(0), np.random.RandomState(0), torch.Generator()

    def forward(self, x, cache, fail=False):
        memory, (python, numpy, legacy, generator) = self.memory, self.generators
        output, h = self.gru(x.mul_(0.9), memory.inner[0].h)
        memory.inner[0].h = h.detach()
        memory.recent.append(memory.recent[-1] + 1)
        memory.array += 1
        cache.setdefault("calls", []).append(1)
        self.total += h.detach()
        self.scale.data /= h.detach().abs().max()
        self.norm.weight.data = self.norm.weight.data * 2
        if not hasattr(self, "head"):
            self.head = nn.Linear(H, H, device=DEVICE)
        noise = random.random() + np.random.rand() + python.random() + numpy.random() + legacy.rand()
        noise += float(torch.rand(1, generator=generator)) + sum(memory.recent) + memory.array[0] + len(cache["calls"])
        if fail:
            raise KeyError("the model's own")
        return self.head(self.norm(output) * self.scale + self.total + self.norm.running_mean[0]) + noise


@pytest.mark.parametrize("tool", [tritongru.explain, tritongru.autotune])
@pytest.mark.parametrize("earlier_calls", [0, 1])
@pytest.mark.parametrize("fail", [False, True])
def test_the_next_call_is_what_it_would_have_been(tool, earlier_calls, fail, stopwatch):
    results = []
    for examined in (False, True):
        torch.manual_seed(0), random.seed(0), np.random.seed(0)
        model, x, cache = Restless(), sequence(requires_grad=False), {}
        with tritongru.use_engine("torch"):
            for _ in range(earlier_calls):
                model(x, cache)
        held = [*model.modules(), *model.parameters(), *model.buffers(), model.memory.inner[0].h]
        if examined:
            with pytest.raises(KeyError, match="the model's own") if fail else contextlib.nullcontext():
                tool(model, x, cache, fail=fail)
        now = [*model.modules(), *model.parameters(), *model.buffers(), model.memory.inner[0].h]
        assert list(map(id, now)) == list(map(id, held))
        with tritongru.use_engine("torch"):
            results.append((model(x, cache), model.state_dict()))
    assert_identical(*results)


class Editing(nn.Module):
    def __init__(self, edit):
        super().__init__()
        self.gru, self.edit = make(), edit

    def forward(self, x):
        self.edit(self, self.gru(x)[1])


@pytest.mark.parametrize(
    "edit",
    [
        lambda model, h: model.carried.detach_(),
        lambda model, h: model.carried.mul_(h),
        lambda model, h: model.carried[0].copy_(h[0]),
        lambda model, h: model.plain.copy_(h),
        lambda model, h: model.row.copy_(h[0]),
        lambda model, h: model.gru.weight_hh_l0.detach().clamp_(0, 0.1),
        lambda model, h: h.sum().backward(),
        lambda model, h: model.requires_grad_(False),
    ],
)
def test_a_pending_backward_pass_is_not_disturbed(edit):
    model = Editing(edit)
    weight = model.gru.weight_hh_l0
    model.carried, model.plain, model.row = weight[:B].tanh()[None].clone(), randn(1, B, H), randn(1, B, H)[0]
    pending = model.carried.square().sum() + weight.square().sum()
    expected = torch.autograd.grad(pending + model.carried.sum(), weight, retain_graph=True)
    tritongru.explain(model, sequence())
    assert not model.plain.requires_grad and not model.row.requires_grad and weight.grad is None
    assert_identical(torch.autograd.grad(pending + model.carried.sum(), weight), expected)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_tensors_of_every_kind_come_back(mode):
    def edit(model, h):
        for tensor in model.tensors:
            tensor.mul_(2)
        model.grown.resize_(100)

    model = Editing(edit)
    with mode():
        model.tensors = [randn(2, 2).to_sparse(), torch.tensor([torch.nan, 1]), randn(3)[::2], torch.tensor(3)]
        model.others, model.grown = [model.tensors[1][1:].expand(5), torch.ones(2, device="meta")], randn(2)
        before = [tensor.clone() for tensor in (*model.tensors, model.grown)]
        tritongru.explain(model, sequence())
    assert_close([*model.tensors, model.grown], before, rtol=0, atol=0, equal_nan=True)


def test_what_other_threads_use_is_not_rolled_back():
    model = Editing(lambda model, h: model.results.put("done"))
    model.results = queue.Queue()
    tritongru.explain(model, sequence())
    assert model.results.get_nowait() == "done"


def test_each_thing_is_said_once():
    lines = str(tritongru.explain(make(num_layers=14), sequence())).splitlines()
    assert [line.partition(":")[0].strip() for line in lines[2:4]] == ["layer 0", "layers 1-13"]
    assert len(lines) == 5


def test_the_grus_that_stayed_on_torch_are_listed_with_their_reasons():
    class Mine(nn.GRU): ...

    model = Editing(lambda model, h: None)
    model.first, model.second, model.mine = nn.GRU(INPUTS, H), nn.GRUCell(INPUTS, H), Mine(INPUTS, H)
    explanation = tritongru.explain(model, sequence())
    assert list(explanation.on_torch) == ["first", "second", "mine"]
    assert "on the model\n  first, second\nleft on torch: the subclass Mine\n  mine" in str(explanation)


@pytest.mark.parametrize("tool", [tritongru.explain, tritongru.autotune])
@pytest.mark.parametrize("kind", ["GRU", "GRUCell"])
def test_the_model_sees_real_values(tool, kind, stopwatch, no_tf32):
    module, x, seen = make(kind), randn(2, INPUTS), []
    module.register_forward_hook(lambda module, args, result: seen.append(result))
    tool(module, x)
    module(x)
    assert_close(*seen)


class Split(nn.Module):
    def __init__(self, kind, steps):
        super().__init__()
        self.gru, self.steps = make(kind), steps

    def forward(self, x):
        return [self.gru(piece) for piece in (x.split(self.steps) if self.steps else x)]


@pytest.mark.parametrize(
    ("kind", "total", "steps", "points"),
    [("GRU", 7, 2, True), ("GRU", 6, 2, False), ("GRU", 68, 17, False), ("GRUCell", 6, 0, False)],
)
def test_many_short_calls_of_a_layer_point_to_the_recipe(kind, total, steps, points):
    text, title = str(tritongru.explain(Split(kind, steps), sequence(total))), "Rollouts split at episode ends"
    assert (f'"{title}" in docs/recipes.md\n  gru layer 0 (4 calls)' in text, "resets=" in text) == (points, points)
    assert f"## {title}\n" in (ROOT / "docs" / "recipes.md").read_text()


def test_explain_names_the_norm_and_the_mask_and_draws_no_random_numbers():
    module, x = make(layer_norm="joint", recurrent_dropout=0.5), sequence()
    before = torch.get_rng_state()
    assert "T=3 with joint LayerNorm and a state mask in" in str(tritongru.explain(module, x))
    assert torch.equal(torch.get_rng_state(), before)
    assert "T=3 with joint LayerNorm in" in str(tritongru.explain(module.eval(), x))
