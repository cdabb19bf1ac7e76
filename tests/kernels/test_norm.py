"""Both forms of LayerNorm on every engine."""

import pytest
import torch

from tritongru.fallback import reference
from tritongru.launch import recurrence
from tritongru.tuning import selfcheck

from .harness import ENGINES, FEATURES, PRECISIONS, SIZES, Case, compiled, same_bits
from .test_groups import Grouped
from .test_waiting import WAITING

FORMS = ("separate", "joint")
EVERYTHING = {"features": [*FEATURES, "reset_state", "state_mask"], "bidirectional": True}


@pytest.mark.parametrize(
    ("engine", "precision", "form", "hidden", "rows"),
    [
        *((e, p, FORMS[i % 2], 13, 3) for e in ENGINES for i, p in enumerate(PRECISIONS[e])),
        *compiled(((e, p, f, SIZES[e], 11) for e in ENGINES for p in PRECISIONS[e] for f in FORMS), every=3),
    ],
)
def test_values_and_gradients(engine, precision, form, hidden, rows):
    Case(precision, hidden, rows, 3, layer_norm=form).check(engine)


@pytest.mark.parametrize(("engine", "form"), [("resident", "joint"), ("sharded", "separate"), ("streamed", "separate")])
def test_with_groups_and_every_control(engine, form):
    Grouped("fp32", 7, 3, 3, groups=2, layer_norm=form, **EVERYTHING).check(engine)


@pytest.mark.parametrize("form", FORMS)
def test_a_packed_stack_without_biases(form):
    settings = {"num_layers": 2, "bias": False, "norm_eps": 1e-2}
    Case("fp32", 16, inputs=4, features=["packed"], layer_norm=form, **settings).check("resident")


@pytest.mark.parametrize(
    ("precision", "form", "hidden", "rows"),
    [
        pytest.param("fp16", "separate", 37, 5, marks=pytest.mark.smoke),
        ("tf32", "joint", 20, 3),
        *compiled([("bf16", "joint", 1100, 3), ("fp32", "separate", 256, 300), ("fp64", "joint", 70, 20)]),
    ],
)
def test_one_step(precision, form, hidden, rows, launches):
    Case(precision, hidden, rows, 1, 24, layer_norm=form).check("streamed")
    assert [spec.inputs for spec in launches if not spec.backward][-2:] == [24, 0]  # the products, and then the gates


def test_one_step_with_groups_and_controls():
    features = ["lengths", "resets", "reset_state", "update_scale", "state_mask"]
    case = Grouped("fp32", 7, 3, 1, groups=2, layer_norm="separate", features=features, bidirectional=True)
    case.check("streamed")


@pytest.mark.parametrize("form", FORMS)
def test_one_step_with_a_large_mean(form):
    """A variance taken as the mean square less the squared mean would have no correct digit here."""
    case = Case("fp32", 13, 3, 1, layer_norm=form)
    case.module.weight_ih_l0.data += 1000
    case.check("streamed")


@pytest.mark.parametrize("rows", [2, 4, 8])
def test_each_tile_of_resident(rows):
    Case("fp16", 40, rows + 1, 2, layer_norm="separate").check("resident", block_b=rows)


@pytest.mark.smoke
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("engine", WAITING)
def test_programs_exchange_their_sums(engine, form, monkeypatch):
    """Three programs share a row, and a fourth may hold only padding. `sharded` takes two launches."""
    monkeypatch.setattr(recurrence, "EXCHANGE_BYTES", 0)
    monkeypatch.setattr(recurrence, "MINIMUM_CHUNK", 2)
    Case("fp16", 70, 2, 3, layer_norm=form).check(engine, **WAITING[engine])


@pytest.mark.parametrize(
    ("engine", "hidden", "rows"),
    compiled([("sharded", 400, 40), ("sharded", 300, 600), ("streamed", 300, 140), ("resident", 128, 1100)]),
)
def test_large_layers(engine, hidden, rows):
    Case("bf16", hidden, rows, 3, inputs=70, layer_norm="separate", features=["lengths"]).check(engine)


@pytest.mark.interpreter
@pytest.mark.parametrize("engine", WAITING)
def test_the_sums_have_the_same_bits_in_any_interleaving(engine, monkeypatch):
    from tritongru.offline import interpreter

    case = Case("fp32", 70, 1, 2, layer_norm="joint", training=False)
    first = case.ours(engine, **WAITING[engine])
    monkeypatch.setattr(interpreter, "seed", 1)
    assert same_bits(first, case.ours(engine, **WAITING[engine]))


@pytest.mark.parametrize(
    ("engine", "precision", "form", "mean"),
    [("resident", "tf32", "separate", 4096), ("sharded", "fp32", "joint", 4096), ("streamed", "fp16", "joint", 16)],
)
def test_a_large_mean_costs_no_accuracy(engine, precision, form, mean):
    """The same row is added to every row of the weights, exactly. That changes no result, and must add no error."""
    case, step = Case(precision, 13, 3, 3, layer_norm=form), mean * torch.finfo(torch.float16).eps
    step = step if precision == "fp16" else step / 2**13
    weights = [weight.data for name, weight in case.module.named_parameters() if name.startswith("weight")]
    for weight in weights:
        weight.div_(step).round_().mul_(step).add_(mean)
    ours = case.ours(engine)
    for weight in weights:
        weight.sub_(mean)
    case.assert_accurate(ours)


@pytest.mark.parametrize("engine", ENGINES)
def test_a_zero_state_and_a_row_of_nan(engine):
    """A zero state has no variance. A NaN with all bits set must not look like a share that has not arrived."""
    case = Case("fp32", 9, 3, 2, layer_norm="separate")
    case.hx[0, 0] = 0
    clean = case.ours(engine)
    case.assert_accurate(clean)
    case.x.view(torch.int32)[0, 2] = -1
    ours = case.ours(engine)
    for name in ("output", "h_n", "x", "hx"):
        assert ours[name][:, 2].isnan().all() and torch.equal(ours[name][:, :2], clean[name][:, :2])


@pytest.mark.parametrize(("engine", "steps"), [("resident", 2), ("streamed", 1)])
def test_a_zero_state_overflows_no_weight_gradient_in_fp16(engine, steps):
    """Its 1 / std is 316, and these gradients have a loss scale."""
    case = Case("fp16", 13, 3, steps, layer_norm="separate")
    case.hx[0, 0] = 0
    case.check(engine)
    case.d_output *= 2048
    ours, truth = case.ours(engine)["weight_hh_l0_separate_norm"], case.truth()["weight_hh_l0_separate_norm"]
    assert (ours.cpu() - truth).norm() < 2**-8 * truth.norm()


def test_a_tiny_state_under_a_tiny_epsilon():
    """The norm magnifies the state's low bits, which `resident` keeps only if it scales each step by its own peak."""
    case = Case("tf32", 13, 2, 1, layer_norm="separate", norm_eps=1e-30, training=False)
    case.hx *= 1e-13
    case.check("resident")


@pytest.mark.parametrize("form", FORMS)
def test_the_check_on_first_use_passes(first_use_check, form):
    """Even where the norm of so few values is nearly a step function."""
    Case("bf16", 1, 2, 2, inputs=1, layer_norm=form, features=["resets", "state_mask"]).ours("resident")


@pytest.mark.parametrize(("hidden", "narrow"), [(15, 3), (13, 13)])
def test_the_check_gives_each_unit_as_many_copies(first_use_check, hidden, narrow, monkeypatch):
    widths, scan = set(), reference.scan
    monkeypatch.setattr(selfcheck, "NARROW", 8)
    monkeypatch.setattr(reference, "scan", lambda layer, *rest: widths.add(layer.hidden) or scan(layer, *rest))
    Case("fp32", hidden, 1, 1, inputs=11, layer_norm="separate", features=["state_mask"]).ours("streamed")
    assert widths == {narrow}
