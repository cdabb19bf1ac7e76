"""Runs the code in docs/recipes.md, and holds each recipe to what it claims."""

import re
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from ..dropin.support import loss
from ..support import ROOT

pytestmark = pytest.mark.usefixtures("no_tf32")
SECTIONS = {
    section.partition("\n")[0]: "\n".join(re.findall(r"```python\n(.*?)```", section, re.DOTALL))
    for section in re.split(r"^#+ ", (ROOT / "docs" / "recipes.md").read_text(), flags=re.MULTILINE)[1:]
}


@pytest.fixture
def recipe(launches):
    def run(title, engine="resident"):
        names = {}
        exec(SECTIONS["Recipes"] + SECTIONS[title], names)
        assert launches.engines == {engine}
        return SimpleNamespace(**names)

    return run


def torch_twin(gru, **replaced):
    twin = nn.GRU(gru.input_size, gru.hidden_size, device=gru.weight_ih_l0.device)
    twin.load_state_dict(
        {name: replaced[name] if name in replaced else getattr(gru, name) for name in twin.state_dict()}
    )
    return twin


def test_every_recipe_has_a_test():
    tested = {f"test_{re.sub('[^a-z]', '_', title.lower())}" for title in SECTIONS if title != "Recipes"}
    assert len(tested) == 9 and tested <= globals().keys()


def test_episode_resets(recipe):
    r = recipe("Episode resets")
    twin = torch_twin(r.gru)
    assert_close(r.output[:2, 0], twin(r.x[:2, 0], r.hx[:, 0])[0])
    assert_close(r.output[2:, 0], twin(r.x[2:, 0])[0])
    assert_close(r.output[:, 1], twin(r.x[:, 1], r.hx[:, 1])[0])
    assert torch.equal(r.next_hx[0, 0], r.output[-1, 0]) and not r.next_hx[0, 1].any()
    r.h_n.sum().backward()
    assert r.x.grad.ne(0).all(-1).T.tolist() == [[False, False, True, True], [True] * 4]
    assert not r.x.grad[:2, 0].any()


def test_rollouts_split_at_episode_ends(recipe):
    r = recipe("Rollouts split at episode ends")
    assert len(r.pieces) == 4
    assert_close(r.after, r.before)
    assert_close(
        torch.autograd.grad(loss(r.after), [r.x, *r.gru.parameters()]),
        torch.autograd.grad(loss(r.before), [r.x, *r.old.parameters()]),
    )


def test_stored_or_learned_reset_states(recipe):
    r = recipe("Stored or learned reset states")
    twin, episodes = torch_twin(r.gru), [(0, 4, 0), (0, 2, 1), (2, 4, 1)]
    total = 0
    for start, stop, row in episodes:
        assert_close(r.replayed[start:stop, row], twin(r.x[start:stop, row], r.stored[start, :, row])[0])
        total += twin(r.x[start:stop, row], r.initial[0])[0].sum()
    assert_close(torch.autograd.grad(r.output.sum(), r.initial), torch.autograd.grad(total, r.initial))


def test_streaming_with_carried_state(recipe):
    r = recipe("Streaming with carried state")
    with torch.inference_mode():
        output, state = r.gru(r.x.bfloat16())
    assert len(r.outputs) == 2 and not torch.equal(state, state.bfloat16().float())
    assert_close((torch.cat(r.outputs), r.state), (output, state))


def test_gru_d(recipe):
    r = recipe("GRU-D")
    model, h = r.model, torch.zeros_like(r.h_n[0])
    w_ih, w_hh, b_ih, b_hh = model.gru.parameters()
    for last, observed, gap in zip(r.x, r.observed.float(), r.gap, strict=True):
        decayed = (-(model.input_rate * gap + model.input_offset).clamp(min=0)).exp() * last
        h = (-model.state_rate(gap).clamp(min=0)).exp() * h
        step = torch.cat((observed * last + (1 - observed) * decayed, observed), 1)
        (x_r, x_z, x_n), (w_r, w_z, w_n) = (step @ w_ih.T + b_ih + b_hh).chunk(3, 1), w_hh.chunk(3)
        reset, z = (x_r + h @ w_r.T).sigmoid(), (x_z + h @ w_z.T).sigmoid()
        h = z * h + (1 - z) * (x_n + (reset * h) @ w_n.T).tanh()
    assert_close(r.h_n[0], h)
    gradients, expected = (torch.autograd.grad(result.sum(), list(model.parameters())) for result in (r.h_n, h))
    assert_close(gradients, expected)
    assert all(gradient.any() for gradient in gradients)


def test_attention_gru(recipe):
    r = recipe("Attention GRU")
    (w_ih, w_hh, b_ih, b_hh), h = r.cell.parameters(), torch.zeros_like(r.interest[0])
    for step, weight in zip(r.x, r.attention, strict=True):  # the equations of RecBole's and DeepCTR's AUGRUCell
        (x_r, x_u, x_n), (h_r, h_u, h_n) = (step @ w_ih.T + b_ih).chunk(3, 1), (h @ w_hh.T + b_hh).chunk(3, 1)
        u, n = weight[:, None] * (x_u + h_u).sigmoid(), (x_n + (x_r + h_r).sigmoid() * h_n).tanh()
        h = (1 - u) * h + u * n
    assert_close(r.interest[0], h)
    assert torch.equal(r.output[2, 0], r.output[1, 0])
    ours, expected = (torch.autograd.grad(result.sum(), r.query, retain_graph=True)[0] for result in (r.interest, h))
    assert_close(ours, expected)
    assert ours.all()


@pytest.mark.parametrize("state_first", [False, True])
def test_dreamer_s_cell(recipe, state_first):
    r = recipe("Dreamer's cell", "streamed")
    for parameter in r.norm.parameters():
        nn.init.uniform_(parameter, 0.5, 1.5)
    cell, ours, theirs = r.from_dreamer(r.linear, r.norm, state_first), r.h.detach(), r.h.detach()
    for step in r.x:
        joined = torch.cat((theirs, step) if state_first else (step, theirs), 1)
        reset, candidate, update = r.norm(r.linear(joined)).chunk(3, 1)
        theirs = torch.lerp(theirs, (reset.sigmoid() * candidate).tanh(), (update - 1).sigmoid())
        ours = cell(step, ours)
    assert_close(ours, theirs)
    assert_close(torch.autograd.grad(loss(ours), r.x), torch.autograd.grad(loss(theirs), r.x))
    with pytest.raises(ValueError, match="a bias before the norm"):
        r.from_dreamer(nn.Linear(7, 12), r.norm)


def test_an_input_that_is_already_projected(recipe):
    r = recipe("An input that is already projected")
    expected, leaves = r.gru(r.embedding(r.tokens))[0], [r.embedding.weight, *r.gru.parameters()]
    assert_close(r.output, expected)
    assert_close(torch.autograd.grad(loss(r.output), leaves), torch.autograd.grad(loss(expected), leaves))


def test_weight_dropout(recipe):
    r = recipe("Weight dropout")
    whole = r.gru.parametrizations.weight_hh_l0.original
    r.output.sum().backward()
    kept = whole.grad != 0
    assert 0.2 < kept.float().mean() < 0.8
    assert_close(r.output, torch_twin(r.gru, weight_hh_l0=2 * kept * whole)(r.x)[0])
    assert not torch.equal(r.gru(r.x)[0], r.output)

    assert_close(r.gru.eval()(r.x), torch_twin(r.gru, weight_hh_l0=whole)(r.x))
