"""Saving, loading and copying, and the form of the equations that a checkpoint carries."""

import copy
import io
import itertools
import pickle

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.testing import assert_close

import tritongru

from ..support import DEVICE

pytestmark = pytest.mark.usefixtures("no_tf32")
KINDS = [tritongru.GRU, tritongru.GRUCell]


@pytest.fixture
def x():
    """Two steps for a layer, and two rows for a cell."""
    return torch.randn(2, 3, device=DEVICE)


@pytest.mark.parametrize(
    ("ours", "theirs", "settings"),
    [
        (tritongru.GRU, nn.GRU, {"num_layers": 2, "bidirectional": True}),
        (tritongru.GRU, nn.GRU, {"bias": False}),
        (tritongru.GRUCell, nn.GRUCell, {}),
    ],
)
def test_checkpoints_go_both_ways(ours, theirs, settings, x, launches):
    first, middle, last = (kind(3, 4, device=DEVICE, **settings) for kind in (theirs, ours, theirs))
    middle.load_state_dict(first.state_dict())
    last.load_state_dict(middle.state_dict())
    assert list(middle.state_dict()) == list(first.state_dict())
    assert_close(last.state_dict(), first.state_dict(), rtol=0, atol=0)
    assert_close(middle(x), first(x))
    assert launches


def through_torch_save(module, build):
    file = io.BytesIO()
    torch.save(module, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def through_safetensors(module, build):
    fresh = build(DEVICE)
    fresh.load_state_dict(safetensors.torch.load(safetensors.torch.save(module.state_dict())))
    return fresh


def assigned_on_meta(module, build):
    fresh = build("meta")
    fresh.load_state_dict(copy.deepcopy(module.state_dict()), assign=True)
    return fresh


ROUND_TRIPS = {
    "deepcopy": lambda module, build: copy.deepcopy(module),
    "pickle": lambda module, build: pickle.loads(pickle.dumps(module)),
    "torch.save": through_torch_save,
    "safetensors": through_safetensors,
    "assign": assigned_on_meta,
}


@pytest.mark.parametrize("trip", ROUND_TRIPS)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("reset_after", [True, False])
def test_a_copy_gives_the_same_bits_from_its_own_weights(trip, kind, reset_after, x, launches):
    def build(device):
        return kind(3, 4, device=device, reset_after=reset_after)

    module = build(DEVICE)
    expected = module(x)  # a module that has run must still pickle
    twin = ROUND_TRIPS[trip](module, build)
    module.reset_parameters()
    assert_close(twin(x), expected, rtol=0, atol=0)
    assert [spec.reset_after for spec in launches] == [reset_after] * 2


def test_a_converted_module_pickles(x, launches):
    module = nn.GRU(3, 4, device=DEVICE)
    expected = module(x)
    assert_close(pickle.loads(pickle.dumps(tritongru.convert(module)))(x), expected)
    assert launches.engines == {"resident"}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("reset_after", [True, False])
def test_meta_initialisation_draws_the_same_weights(kind, reset_after, x, launches):
    with torch.device("meta"):
        late = kind(3, 4, reset_after=reset_after)
    torch.manual_seed(1)
    late.to_empty(device=DEVICE).reset_parameters()
    torch.manual_seed(1)
    early = kind(3, 4, reset_after=reset_after, device=DEVICE)
    assert_close(late(x), early(x), rtol=0, atol=0)
    assert len(launches) == 2
    assert list(late.state_dict()) == list(early.state_dict())


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("saved", [True, False])
@pytest.mark.parametrize("strict", [True, False])
def test_the_other_reset_placement_never_loads(kind, saved, strict):
    source, target = (nn.ModuleDict({"rnn": kind(3, 4, reset_after=after)}) for after in (saved, not saved))
    before = copy.deepcopy(target.state_dict())
    with pytest.raises(RuntimeError, match=f"rnn were saved with reset_after={saved}"):
        target.load_state_dict(source.state_dict(), strict=strict)
    assert_close(target.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("form", [{"reset_after": False}, {"layer_norm": "separate"}, {"layer_norm": "joint"}])
def test_torch_s_layer_never_takes_the_recurrent_weights_of_another_form(form):
    saved = tritongru.GRU(3, 4, **form).state_dict()
    with pytest.raises(RuntimeError, match=r"Missing key.*weight_hh_l0"):
        nn.GRU(3, 4).load_state_dict(saved)
    assert nn.GRU(3, 4).load_state_dict(saved, strict=False).missing_keys == ["weight_hh_l0"]


def test_placements_mix_in_a_model_and_a_partial_checkpoint_loads():
    def build():
        return nn.ModuleDict({"rnn": tritongru.GRU(3, 4, reset_after=False), "rnn2": tritongru.GRU(3, 4)})

    source, target = build(), build()
    part = {key: value for key, value in source.state_dict().items() if key.startswith("rnn2.")}
    assert "rnn.weight_hh_l0_reset_before" in target.load_state_dict(part, strict=False).missing_keys
    target.load_state_dict(source.state_dict())
    assert_close(target.state_dict(), source.state_dict(), rtol=0, atol=0)


class TutorialCell(nn.Module):
    def __init__(self, inputs, hidden, bias):
        super().__init__()
        self.x2h, self.h2h = nn.Linear(inputs, 3 * hidden, bias), nn.Linear(hidden, 3 * hidden, bias)

    def forward(self, x, h):
        (x_r, x_z, x_n), (h_r, h_z, h_n) = self.x2h(x).chunk(3, 1), self.h2h(h).chunk(3, 1)
        n = torch.tanh(x_n + torch.sigmoid(x_r + h_r) * h_n)
        return n + torch.sigmoid(x_z + h_z) * (h - n)


@pytest.mark.parametrize("bias", [True, False])
def test_the_tutorial_cell_s_state_dict_loads(bias, x, launches):
    tutorial, cell = TutorialCell(3, 4, bias).to(DEVICE), tritongru.GRUCell(3, 4, bias, device=DEVICE)
    state, h = tutorial.state_dict(), torch.randn(2, 4, device=DEVICE)
    cell.load_state_dict(state)
    assert_close(cell(x, h), tutorial(x, h))
    assert launches and list(state) == list(tutorial.state_dict())
    with pytest.raises(RuntimeError, match="saved with reset_after=True"):
        tritongru.GRUCell(3, 4, bias, reset_after=False).load_state_dict(state)


@pytest.mark.parametrize("cell", [TutorialCell, nn.GRUCell])
def test_a_tutorial_model_s_checkpoint_loads(cell, launches):
    tutorial = nn.ModuleDict({"gru_cell": cell(3, 4, True), "fc": nn.Linear(4, 2)}).to(DEVICE)
    model = tritongru.GRUModel(3, 4, 1, 2).to(DEVICE)
    nn.Sequential(model).load_state_dict(nn.Sequential(tutorial).state_dict())
    x, h = torch.randn(2, 3, 3, device=DEVICE), torch.zeros(2, 4, device=DEVICE)
    for step in x.unbind(1):
        h = tutorial["gru_cell"](step, h)
    assert_close(model(x), tutorial["fc"](h))
    assert launches.engines == {"resident"}
    with pytest.raises(RuntimeError, match=r"Missing key.*weight_ih_l1"):
        tritongru.GRUModel(3, 4, 2, 2).load_state_dict(tutorial.state_dict())


def test_renamed_keys_keep_their_placement():
    source = nn.ModuleDict({"gru_cell": tritongru.GRUCell(3, 4, reset_after=False)})
    with pytest.raises(RuntimeError, match="saved with reset_after=False"):
        tritongru.GRUModel(3, 4, 1, 2).load_state_dict(source.state_dict(), strict=False)


@pytest.mark.parametrize("kind", [tritongru.GRU, tritongru.GRUCell])
def test_changing_the_placement_of_a_built_module_changes_its_checkpoint(kind):
    module = kind(3, 4)
    module.reset_after = False
    with pytest.raises(RuntimeError, match="saved with reset_after=False"):
        kind(3, 4).load_state_dict(module.state_dict(), strict=False)
    module.reset_after = True
    assert module.state_dict().keys() == kind(3, 4).state_dict().keys()


def through_dcp(source, target, folder):
    """It reads only the keys that the target has."""
    dcp.save(source.state_dict(), checkpoint_id=folder)
    dcp.load(state := target.state_dict(), checkpoint_id=folder)
    target.load_state_dict(state)


def through_load_model(source, target, folder):
    safetensors.torch.save_model(source, folder / "model.safetensors")
    safetensors.torch.load_model(target, folder / "model.safetensors")


def by_parameter_name(source, target, folder):
    target.load_state_dict(dict(source.named_parameters()), strict=False)


def by_copying(source, target, folder):
    saved = dict(source.named_parameters())
    for name, parameter in target.named_parameters():
        parameter.data.copy_(saved[name])


DERIVED = {
    "plain": lambda module, name: module,
    "pruned": lambda module, name: prune.identity(module, name),
    "normed": parametrizations.weight_norm,
}
FORMS = [{}, {"reset_after": False}, {"layer_norm": "separate"}, {"layer_norm": "joint"}]


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled", "ignore:Detected an existing checkpoint")
@pytest.mark.parametrize("loader", [through_dcp, through_load_model, by_parameter_name, by_copying])
@pytest.mark.parametrize("derive", DERIVED)
@pytest.mark.parametrize(("kind", "name"), [(tritongru.GRU, "weight_hh_l0"), (tritongru.GRUCell, "weight_hh")])
def test_every_loader_takes_the_same_form_and_refuses_the_others(loader, derive, kind, name, tmp_path):
    for saved, built in itertools.product(FORMS, repeat=2):
        source, target = (
            nn.Sequential(DERIVED[derive](kind(3, 4, bias=False, **form), name)) for form in (saved, built)
        )
        if saved == built:
            loader(source, target, tmp_path)
            assert_close(target.state_dict(), source.state_dict(), rtol=0, atol=0)
        else:
            with pytest.raises(
                (RuntimeError, KeyError, dcp.CheckpointException), match=r"weight_hh|gain|were saved with"
            ):
                loader(source, target, tmp_path)


@pytest.mark.parametrize("norm", ["separate", "joint"])
def test_gains_declare_the_form_of_weights_under_torch_s_names(norm):
    theirs, ours = nn.GRU(3, 4), tritongru.GRU(3, 4, layer_norm=norm)
    gains = {name: torch.rand(12) for name in ours.state_dict() if name.startswith("gain")}
    ours.load_state_dict(theirs.state_dict() | gains)
    assert_close(list(ours.parameters()), [*theirs.parameters(), *gains.values()], rtol=0, atol=0)
    with pytest.raises(RuntimeError, match=f"saved with layer_norm='{norm}', but it has layer_norm=None"):
        tritongru.GRU(3, 4).load_state_dict(theirs.state_dict() | gains, strict=False)
    with pytest.raises(RuntimeError, match="saved with layer_norm=None"):
        ours.load_state_dict(ours.state_dict() | theirs.state_dict(), strict=False)


def test_a_subclass_without_a_norm_may_have_its_own_gain():
    cell = tritongru.GRUCell(3, 4)
    cell.gain = nn.Parameter(torch.ones(1))
    cell.load_state_dict(cell.state_dict() | {"gain": torch.zeros(1)})
    assert not cell.gain


@pytest.mark.parametrize("derive", DERIVED)
def test_a_placement_that_is_assigned_later_keeps_the_parameters_and_their_order(derive, x, launches):
    late, early = (
        DERIVED[derive](tritongru.GRU(3, 4, 2, device=DEVICE, reset_after=after), "weight_hh_l0")
        for after in (True, False)
    )
    before = dict(late.named_parameters())
    late.reset_after = False
    assert list(map(id, late.parameters())) == list(map(id, before.values()))
    early.load_state_dict(late.state_dict())
    assert_close(late(x), early(x), rtol=0, atol=0)
    assert [spec.reset_after for spec in launches] == [False] * 4
    late.reset_after = True
    assert list(dict(late.named_parameters())) == list(before)


def test_a_weight_that_is_derived_under_its_textbook_name_keeps_the_placement():
    module = parametrizations.weight_norm(tritongru.GRUCell(3, 4, reset_after=False), "weight_hh_reset_before")
    with pytest.raises(ValueError, match="weight_hh_reset_before is pruned or parametrized"):
        module.reset_after = True
    assert not module.reset_after


def test_a_marker_declares_weights_under_torch_s_names_to_be_textbook():
    theirs, ours = nn.GRU(3, 4), tritongru.GRU(3, 4, reset_after=False)
    ours.load_state_dict(theirs.state_dict() | {"reset_before": torch.ones(())})
    assert_close(list(ours.parameters()), list(theirs.parameters()), rtol=0, atol=0)


def test_a_textbook_module_loads_with_weights_only():
    torch.save(module := tritongru.GRU(3, 4, reset_after=False), file := io.BytesIO())
    with torch.serialization.safe_globals([tritongru.GRU]):
        loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert_close(loaded.state_dict(), module.state_dict(), rtol=0, atol=0)
