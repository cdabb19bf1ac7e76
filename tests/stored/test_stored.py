"""What users stored with a release opens whole, and gives the values that it gave then. `write.py` made the files."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from torch.export.passes import move_to_device_pass

import tritongru
from tritongru.plan.devices import KNOWN
from tritongru.tuning import cache, choices

from ..dropin.support import our_nodes, tensors
from ..oracle import UNIT_ROUNDOFF
from ..support import DEVICE
from ..tools.problems import problem_of, ranked_plan
from .own_attributes import OWNERS
from .write import MODULES, PICKLED, PROGRAMS, STORED

pytestmark = pytest.mark.usefixtures("no_tf32")
HERE = Path(__file__).parent
SAVED = [(release, name) for release, names in STORED.items() for name in names]


def load(release, name, **options):
    return torch.load(HERE / release / name, map_location=DEVICE, **options)


def assert_gives_the_stored_values(module, release, name, launches, calls=None):
    """By the test rule: twice the error of plain torch, plus four roundings."""
    call = (calls or load(release, "calls.pt"))[name]
    results = module(*call["args"], **call["kwargs"])
    for ours, plain, exact in zip(*map(tensors, (results, call["plain"], call["exact"])), strict=True):
        assert (ours.shape, ours.dtype) == (plain.shape, plain.dtype)
        allowed = 2 * (plain - exact).abs().max() + 4 * UNIT_ROUNDOFF["fp32"] * exact.abs().max()
        assert (ours - exact).abs().max() <= allowed
    assert {spec.reset_after for spec in launches} == {"textbook" not in name}


@pytest.mark.parametrize(("release", "name"), SAVED)
def test_a_state_dict(release, name, launches):
    module = MODULES[name]().to(DEVICE).eval()
    module.load_state_dict(load(release, "state_dicts.pt")[name])
    assert_gives_the_stored_values(module, release, name, launches)


@pytest.mark.parametrize(("saved", "built"), [("layer", "layer-textbook"), ("cell", "cell-textbook")])
def test_a_state_dict_keeps_its_placement(saved, built):
    for source, target in ((saved, built), (built, saved)):
        with pytest.raises(RuntimeError, match=f"saved with reset_after={source == saved}"):
            MODULES[target]().load_state_dict(load("0.1.0", "state_dicts.pt")[source], strict=False)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("release", "name"), [pair for pair in SAVED if pair[1] in PICKLED])
def test_a_pickled_module(release, name, launches):
    module, fresh = load(release, "modules.pt", weights_only=False)[name], MODULES[name]()
    assert (type(module), repr(module)) == (type(fresh), repr(fresh))
    assert list(module.state_dict()) == list(fresh.state_dict())
    assert_gives_the_stored_values(module, release, name, launches)


@pytest.mark.filterwarnings("ignore:recurrent_dropout is Flagged's own attribute")
@pytest.mark.parametrize("name", OWNERS)
def test_a_module_whose_own_attributes_have_the_names_of_later_settings(name, launches):
    stored, built = load("0.1.0", "own_attributes.pt", weights_only=False), OWNERS[name]().to(DEVICE)
    built.load_state_dict(stored["state_dicts"][name])
    for module in (stored["modules"][name], built):
        assert_gives_the_stored_values(module, "0.1.0", name, launches, stored["calls"])
        if name == "layer-annotated":
            assert type(module.layer_norm) is torch.nn.LayerNorm
            assert (module.norm_eps, module.groups, module.recurrent_dropout) == (None, ["a"], 0.5)


@pytest.mark.parametrize(("release", "name"), [pair for pair in SAVED if pair[1] in PROGRAMS[pair[0]]])
def test_an_exported_program(release, name, launches):
    program = move_to_device_pass(torch.export.load(HERE / release / f"{name}.pt2"), DEVICE)
    assert our_nodes(program.graph)
    assert_gives_the_stored_values(program.module(), release, f"{name}.pt2", launches)


@pytest.mark.filterwarnings("error")
def test_the_tuning_file_keeps_its_entries_which_apply_only_to_their_release(monkeypatch):
    path, problem = Path(shutil.copy(HERE / "0.1.0" / "tuning.json", cache.location())), problem_of(steps=3)
    entries = json.loads(path.read_text())["choices"]
    monkeypatch.setattr(cache, "versions", lambda: (entries[0]["key"]["triton"], "99.0"))
    tritongru.load_tuning(path)
    key = choices.key_for(problem, KNOWN[90])
    assert choices.choices()[key._replace(tritongru="0.1.0")].engine == "streamed"
    assert choices.stored_plan(problem, KNOWN[90]) is None

    cache.add(path, {key: ranked_plan("resident", problem)})
    tritongru.save_tuning(path)
    assert json.loads(path.read_text())["choices"][:-1] == entries
    assert len(entries) == 2
