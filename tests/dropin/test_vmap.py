"""`torch.vmap` runs on the kernels. Each result is held to a Python loop over the members, in PyTorch."""

import pytest
import torch
from torch.func import functional_call, grad, jvp, vjp, vmap
from torch.nn.utils.rnn import PackedSequence
from torch.testing import assert_close

import tritongru
from tritongru.core.state import state

from ..support import DEVICE

MEMBERS, T, B = 3, 2, 2


def randn(*shape):
    return torch.randn(*shape, device=DEVICE)


def looped(function, dims):
    """What `vmap(function, dims)` means, for a function of dicts that returns a dict."""

    def call(*arguments):
        def own(i):
            return [{k: v if d[k] is None else v.select(d[k], i) for k, v in a.items()} for a, d in pairs]

        pairs = list(zip(arguments, dims, strict=True))
        with tritongru.use_engine("torch"):
            results = [function(*own(i)) for i in range(MEMBERS)]
        return {name: torch.stack([result[name] for result in results]) for name in results[0]}

    return call


class Model:
    """A layer with every control, as a function of its differentiable tensors and of the others."""

    def __init__(self, batched, groups=1, **settings):
        self.module = tritongru.GRU(
            3 * groups, 4 * groups, bidirectional=True, groups=groups, device=DEVICE, **settings
        )
        hidden, self.weights = 4 * groups, dict(self.module.named_parameters())
        shapes = {name: weight.shape for name, weight in self.weights.items()} | {
            "input": (T, B, 3 * groups),
            "hx": (2, B, hidden),
            "state_decay": (T, B, hidden),
            "update_scale": (T, B, 1),
            "reset_state": (2, B, hidden),
            "state_mask": (2, B, hidden),
        }
        values = {name: randn(*shape, MEMBERS) / 2 for name, shape in shapes.items()}
        others = {"resets": randn(T, B, MEMBERS) > 0, "lengths": torch.tensor([[2, 1, 0], [1, 2, 2]])}
        self.dims = tuple({k: -1 if k.startswith(batched) else None for k in part} for part in (values, others))
        self.arguments = [
            {k: v if k.startswith(batched) else v[..., 0] for k, v in p.items()} for p in (values, others)
        ]

    def __call__(self, values, others):
        weights = {name: values[name] for name in self.weights}
        keywords = {name: value for name, value in values.items() if name not in weights} | others
        return dict(zip(("output", "h_n"), functional_call(self.module, weights, (), keywords), strict=True))


def loss(results):
    return sum(result.sin().sum() for result in results.values())


# What differs between the members, and the groups of each forward launch.
BATCHES = {
    "inputs": (("input",), [1]),
    "all but weights": (("input", "hx", "state", "update", "reset", "lengths"), [1]),
    "weights": (("weight", "bias"), [MEMBERS]),
    "one bias, and controls": (("bias_hh_l0_reverse", "hx", "state", "update", "reset_state"), [MEMBERS]),
    "weights and resets": (("weight", "resets"), [1] * MEMBERS),
}


@pytest.mark.parametrize("batch", BATCHES)
def test_results_and_their_backward(batch, launches):
    (batched, groups), found = BATCHES[batch], []
    model = Model(batched)
    leaves = [value.requires_grad_() for value in model.arguments[0].values()]
    for mapping in (vmap, looped):
        results = mapping(model, model.dims)(*model.arguments)
        found.append((results, torch.autograd.grad(loss(results), leaves)))
    assert_close(*found)
    assert [spec.groups for spec in launches] == groups * 2


@pytest.mark.parametrize(("batch", "groups"), [("inputs", 2), ("all but weights", 1), ("weights", 1)])
def test_each_members_own_gradients(batch, groups, launches):
    model = Model(BATCHES[batch][0], groups)
    gradients = grad(lambda *arguments: loss(model(*arguments)))
    assert_close(vmap(gradients, model.dims)(*model.arguments), looped(gradients, model.dims)(*model.arguments))
    expected = [1] * MEMBERS if batch == "all but weights" else [groups * MEMBERS]
    assert [spec.groups for spec in launches if spec.backward] == expected


@pytest.mark.parametrize(("norm", "batched"), [("separate", "gain_hh"), ("joint", "state_mask")])
def test_each_members_gradients_through_a_norm(norm, batched, launches):
    model = Model((batched,), layer_norm=norm)
    gradients = grad(lambda *arguments: loss(model(*arguments)))
    found = [mapping(gradients, model.dims)(*model.arguments) for mapping in (vmap, looped)]
    assert_close(*found, rtol=1e-4, atol=1e-4)
    assert [spec.groups for spec in launches if spec.backward] == [MEMBERS]


def test_the_check_on_first_use_runs_under_grad(first_use_check):
    module, x = tritongru.GRU(3, 4, device=DEVICE), randn(MEMBERS, T, B, 3)
    gradient = grad(lambda x: module(x)[0].sum())
    assert_close(vmap(gradient)(x), torch.stack([gradient(own) for own in x]))
    assert {runner.checked for runner in state.runners.values()} == {True} and not state.disabled


@pytest.mark.parametrize("randomness", ["same", "different"])
def test_recurrent_dropout_follows_vmaps_randomness(randomness, launches):
    module = tritongru.GRU(3, 16, recurrent_dropout=0.5, device=DEVICE)
    first, second = vmap(lambda x: module(x)[0], randomness=randomness)(randn(T, B, 3).expand(2, T, B, 3))
    assert torch.allclose(first, second) == (randomness == "same") and len(launches) == 1


@pytest.mark.parametrize("batch", ["inputs", "weights"])
def test_grad_around_vmap(batch, launches):
    model = Model(BATCHES[batch][0], reset_after=False, bias=False)
    ours, theirs = (grad(lambda *a, m=m: loss(m(model, model.dims)(*a)))(*model.arguments) for m in (vmap, looped))
    assert_close(ours, theirs)
    assert sum(spec.backward for spec in launches) == 1


def test_nested_vmaps_make_rows_and_groups_of_a_cell(launches):
    cell, xs = tritongru.GRUCell(3, 4, device=DEVICE), randn(5, 3)
    weights = {name: randn(MEMBERS, *weight.shape) for name, weight in cell.named_parameters()}
    call = vmap(lambda own: vmap(lambda x: functional_call(cell, own, x))(xs))
    with tritongru.use_engine("torch"):
        expected = call(weights)
    assert_close(call(weights), expected)
    assert [spec.groups for spec in launches] == [MEMBERS]


def stack():
    return tritongru.GRU(3, 4, 2, batch_first=True, bidirectional=True, device=DEVICE)


def packed(module, data):
    return module(PackedSequence(data.flatten(0, 1)[:3], torch.tensor([2, 1])))[1]


def under_autocast(module, xs):
    with torch.autocast(DEVICE, torch.float16):
        return vmap(grad(lambda x: module(x)[0].float().sin().sum()))(xs)


def penalty(module):
    return lambda x: grad(lambda x: module(x)[0].sin().sum())(x).square().sum()


# Each with whether it reaches the kernels.
USES = {
    "input gradients": (lambda m, xs: vmap(grad(lambda x: m(x)[1].sin().sum()))(xs), True),
    "second derivatives": (lambda m, xs: vmap(grad(penalty(m)))(xs), True),
    "backward through gradients": (lambda m, xs: torch.autograd.grad(vmap(penalty(m))(xs).sum(), m.weight_hh_l0), True),
    "jacobians": (lambda m, xs: vmap(torch.func.jacrev(lambda x: m(x)[1][-1, 0]))(xs), True),
    "packed": (lambda m, xs: vmap(lambda x: packed(m, x))(xs), True),
    "autocast": (under_autocast, True),
    "jvp of a pullback": (lambda m, xs: jvp(vjp(vmap(lambda x: m(x)[0][..., :3]), xs)[1], (xs,), (xs,)), True),
    "jvp": (lambda m, xs: jvp(vmap(m), (xs,), (xs,)), False),
    "no members": (lambda m, xs: vmap(lambda x: x + m(xs[0])[0][..., :3])(xs[:0]), False),
    "compiled": (
        lambda m, xs: torch.compile(vmap(lambda x: tritongru.gru(x, *m.all_weights[0])), backend="eager")(xs),
        False,
    ),
}


@pytest.mark.parametrize("use", USES)
def test_other_uses_equal_the_reference_loop(use, launches):
    (call, on_kernels), module, xs = USES[use], stack(), randn(MEMBERS, B, T, 3)
    with tritongru.use_engine("torch"):
        expected = call(module, xs)
    assert_close(call(module, xs), expected, **{"atol": 2e-3, "rtol": 0} if use == "autocast" else {})
    assert bool(launches) == on_kernels


def test_stacked_weights_for_a_projected_input(launches):
    x, weights = randn(T, B, 12), randn(MEMBERS, 12, 4)
    outputs, _ = vmap(lambda w_hh: tritongru.gru(x, None, w_hh))(weights)
    assert len(launches) == MEMBERS
    assert_close(outputs, torch.stack([tritongru.gru(x, None, w_hh)[0] for w_hh in weights]))
