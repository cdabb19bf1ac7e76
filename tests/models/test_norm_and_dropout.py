"""LayerNorm, `state_mask` and `recurrent_dropout` as users meet them. tests/kernels holds each engine to them."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import tritongru
from tritongru.runtime.eligibility import dry_run

from ..dropin.support import (
    BACKWARD,
    FORWARD,
    INPUTS,
    H,
    Sandwich,
    all_controls,
    assert_follows_oracle,
    assert_identical,
    from_oracle,
    loss,
    make,
    outcome,
    randn,
    sequence,
    state,
)
from ..support import DEVICE

pytestmark = pytest.mark.usefixtures("no_tf32")
NORMS = pytest.mark.parametrize("norm", ["separate", "joint"])
KINDS = pytest.mark.parametrize("kind", ["GRU", "GRUCell"])
DOUBLE = {"dtype": torch.float64}


@pytest.fixture
def reference_loop():
    with tritongru.use_engine("torch"):
        yield


def gains(module):
    return {name: gain for name, gain in module.named_parameters() if "gain" in name}


def trained(kind="GRU", **settings):
    """With gains that differ from each other, so that one in the wrong place shows."""
    module = make(kind, **settings)
    for gain in gains(module).values():
        nn.init.uniform_(gain, 0.5, 1.5)
    return module


@pytest.mark.parametrize("settings", [{"layer_norm": "separate"}, {"layer_norm": "joint"}, {"reset_after": False}, {}])
@pytest.mark.parametrize("controlled", [False, True])
def test_the_reference_loop_follows_the_equations(settings, controlled, reference_loop):
    module = trained(num_layers=2, bidirectional=True, bias=controlled, norm_eps=0.01, **settings, **DOUBLE)
    controls = all_controls() | {"reset_state": state(4, **DOUBLE)} if controlled else {}
    controls = {k: v.detach().double().requires_grad_() if v.requires_grad else v for k, v in controls.items()}
    assert_follows_oracle(module, sequence(**DOUBLE), state(4, **DOUBLE), state_mask=state(4, **DOUBLE), **controls)


@NORMS
def test_the_reference_loop_is_accurate_when_the_products_have_a_large_mean(norm, reference_loop):
    module, x, hx = trained(layer_norm=norm), sequence(), state()
    for weight in (module.weight_ih_l0, module.weight_hh_l0):
        weight.data += 1e4
    exact = from_oracle(copy.deepcopy(module).double(), x.double(), hx.double())
    assert_close(module(x, hx), exact, check_dtype=False, rtol=0, atol=1e-5)


@NORMS
def test_a_zero_state_has_finite_gradients_with_the_smallest_eps(norm, reference_loop):
    module, x = make(layer_norm=norm, norm_eps=1e-30), torch.zeros_like(sequence()).requires_grad_()
    assert all(result.isfinite().all() for result in outcome(module, x[:1]))


@NORMS
@KINDS
def test_each_group_has_a_norm_of_its_own(norm, kind, reference_loop):
    members, x = [trained(kind, layer_norm=norm, norm_eps=0.1) for _ in range(3)], randn(2, 3 * INPUTS)
    grouped, last = tritongru.group(members), lambda results: results if kind == "GRUCell" else results[0]
    alone = [last(member(part)) for member, part in zip(members, x.chunk(3, -1), strict=True)]
    assert_close(last(grouped(x)), torch.cat(alone, -1))
    with pytest.raises(ValueError, match="agree in layer_norm"):
        tritongru.group([members[0], make(kind)])


@NORMS
def test_the_cell_is_one_step_of_the_layer(norm, reference_loop):
    layer, cell = trained(layer_norm=norm, norm_eps=0.1), make("GRUCell", layer_norm=norm, norm_eps=0.1)
    cell.load_state_dict({name.replace("_l0", ""): weight for name, weight in layer.state_dict().items()})
    x, hx = sequence(1), state()
    assert_close(
        outcome(cell, x, hx, call=lambda x, hx: cell(x[0], hx[0])),
        outcome(layer, x, hx, call=lambda x, hx: layer(x, hx)[1][0]),
    )


@pytest.mark.parametrize(
    ("kind", "settings", "names"),
    [
        ("GRU", {"layer_norm": "joint", "num_layers": 2}, ["gain_l0", "gain_l1"]),
        (
            "GRU",
            {"layer_norm": "separate", "bidirectional": True},
            ["gain_ih_l0", "gain_hh_l0", "gain_ih_l0_reverse", "gain_hh_l0_reverse"],
        ),
        ("GRUCell", {"layer_norm": "joint", "bias": False}, ["gain"]),
        ("GRUCell", {"layer_norm": "separate", "groups": 2}, ["gain_ih", "gain_hh"]),
    ],
)
def test_gains_start_at_one_and_take_no_random_numbers(kind, settings, names):
    def seeded(build):
        torch.manual_seed(1)
        return build(), torch.rand(())

    kind, others = getattr(tritongru, kind), {**settings, "layer_norm": None}
    (plain, after_plain), (ours, after) = (seeded(lambda s=s: kind(2, 4, **s)) for s in (others, settings))
    assert list(gains(ours)) == names and after == after_plain
    assert_identical(list(ours.parameters()), [*plain.parameters(), *[torch.ones(12)] * len(names)])
    late = kind(2, 4, device="meta", **settings).to_empty(device="cpu")
    prune.identity(late, names[0])
    seeded(late.reset_parameters), seeded(plain.reset_parameters)
    assert_identical(list(late.parameters()), [*plain.parameters(), *[torch.ones(12)] * len(names)])


@KINDS
def test_settings_that_have_no_meaning_are_refused_by_name(kind):
    for settings in ({"layer_norm": True}, {"layer_norm": ""}, {"layer_norm": "joint", "reset_after": False}):
        with pytest.raises(ValueError, match="layer_norm"):
            make(kind, **settings)
    module = make(kind, layer_norm="joint")
    before = repr(module), list(module.state_dict())
    changes = {"layer_norm": None, "reset_after": False, "norm_eps": 0, "recurrent_dropout": 2}
    for name, value in (changes | {"weight_hh_separate_norm": nn.Parameter(torch.ones(1))}).items():
        with pytest.raises(ValueError, match=name):
            setattr(module, name, value)
    assert (repr(module), list(module.state_dict())) == before and "layer_norm='joint'" in before[0]


def test_settings_that_are_assigned_later_take_effect(reference_loop):
    module, x, hx = make(layer_norm="joint"), sequence(), state()
    before = module(x, hx)[0]
    module.norm_eps = 1
    assert_close(module(x, hx), from_oracle(module, x, hx))
    module.norm_eps, module.recurrent_dropout = 1e-5, 1
    assert_close(module(x, hx), from_oracle(module, x, hx, state_mask=torch.zeros_like(hx)))
    assert_identical(module.eval()(x, hx)[0], before)


def through_weights_only(module):
    torch.save(module, file := io.BytesIO())
    with torch.serialization.safe_globals([type(module)]):
        return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def replicated(module):
    """As `DataParallel` does it, which needs GPUs."""
    replica = module._replicate_for_data_parallel()
    for name, parameter in module._parameters.items():
        setattr(replica, name, parameter.clone())
    return replica


@NORMS
@KINDS
@pytest.mark.parametrize(
    "trip", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), through_weights_only, replicated]
)
def test_a_copy_keeps_the_norm(norm, kind, trip, reference_loop):
    module, x = trained(kind, layer_norm=norm, norm_eps=0.1), randn(2, INPUTS)
    assert_identical(trip(module)(x), module(x))


@pytest.mark.parametrize("name", ["weight_hh_l0", "gain_hh_l0"])
def test_weights_and_gains_may_be_derived_or_replaced_under_their_plain_names(name, reference_loop):
    module, x = trained(layer_norm="separate"), sequence()
    pruned = prune.l1_unstructured(copy.deepcopy(module), name, 0.5)
    expected = torch.func.functional_call(module, {name: getattr(pruned, name)}, x)
    assert not torch.allclose(expected[0], module(x)[0])
    assert_identical(pruned(x), expected)
    normed = copy.deepcopy(parametrizations.weight_norm(prune.remove(pruned, name), name, dim=None))
    assert_close(normed(x), expected)


class Reshaped(nn.Module):
    def __init__(self, gru):
        super().__init__()
        self.gru = gru

    def forward(self, x, mask):
        return self.gru(x, state_mask=mask)[0].flatten()


@NORMS
def test_compiled_and_exported_programs_keep_the_norm_and_the_mask(norm, launches):
    model, x, mask = Reshaped(trained(layer_norm=norm, norm_eps=0.1, bidirectional=True)), sequence(2), state(2)
    expected = outcome(model, x, mask)
    with torch._dynamo.config.patch(allow_rnn=True):
        assert_close(outcome(model, x, mask, call=torch.compile(model, backend="aot_eager", fullgraph=True)), expected)
    torch.export.save(torch.export.export(model, (x, mask)), file := io.BytesIO())
    assert_close(torch.export.load(file).module()(x, mask), expected[0])
    assert launches.passes == [FORWARD, BACKWARD, FORWARD, BACKWARD, FORWARD]


def test_recurrent_dropout_is_one_scaled_mask_for_each_row_layer_and_direction(reference_loop):
    module = make(num_layers=2, bidirectional=True, recurrent_dropout=0.25)
    x, hx, own = sequence(), state(4), state(4)
    torch.manual_seed(1)
    drawn = torch.empty_like(hx).bernoulli_(0.75) / 0.75
    assert 0 < drawn.count_nonzero() < drawn.numel()
    torch.manual_seed(1)
    first = module(x, hx, state_mask=own)
    assert_close(first, from_oracle(module, x, hx, state_mask=drawn * own))
    assert not torch.equal(module(x, hx, state_mask=own)[0], first[0])
    before = torch.get_rng_state()
    assert_close(module.eval()(x, hx), from_oracle(module, x, hx))
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(("dropout", "values"), [(0.3, [0, 1 / 0.7]), (1.0, [0])])
def test_recurrent_dropouts_scale_is_not_rounded_to_16_bits(dropout, values):
    module, masks = tritongru.GRU(1, 64, recurrent_dropout=dropout, dtype=torch.bfloat16), []
    with dry_run.noting(lambda layer, options, call: masks.append(layer.mask)):
        module(torch.ones(1, 1, dtype=torch.bfloat16))
    assert_close(masks[0].unique(), torch.tensor(values, dtype=torch.float32))


def test_a_packed_batch_takes_its_mask_in_the_caller_s_order(reference_loop):
    module, lengths = trained(layer_norm="joint", bidirectional=True), torch.tensor([2, 3, 1])
    x, hx, mask = sequence(3, 3), state(2, 3), state(2, 3)
    output, h_n = module(pack_padded_sequence(x, lengths, enforce_sorted=False), hx, state_mask=mask)
    assert_close((pad_packed_sequence(output)[0], h_n), from_oracle(module, x, hx, lengths=lengths, state_mask=mask))


@pytest.mark.parametrize("engine", ["torch", "resident"])
def test_the_state_and_mask_of_an_empty_row_reach_no_gradient(engine):
    module, x, hx, mask = trained(layer_norm="separate"), sequence(2, 2), state(1, 2).detach(), state(1, 2).detach()

    def gradients():
        with tritongru.use_engine(engine):
            output, h_n = module(x, hx, lengths=[0, 2], state_mask=mask)
        torch.testing.assert_close(h_n[:, 0], hx[:, 0], rtol=0, atol=0, equal_nan=True)
        return torch.autograd.grad(output.sum(), [x, *module.parameters()])

    expected = gradients()
    hx[:, 0] = mask[:, 0] = torch.nan
    assert_identical(gradients(), expected)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_repeats_the_dropout_mask(reentrant, launches):
    module, x = make(recurrent_dropout=0.5), sequence()

    def gradients(call):
        torch.manual_seed(1)
        module.zero_grad()
        x.grad = None
        loss(call(x)).backward()
        return [x.grad, *(weight.grad for weight in module.parameters())]

    assert_identical(gradients(lambda x: checkpoint(module, x, use_reentrant=reentrant)), gradients(module))
    assert launches.passes == [FORWARD, FORWARD, BACKWARD, FORWARD, BACKWARD]


def to_onnx(module):
    torch.onnx.export(
        module, (sequence().detach(),), io.BytesIO(), dynamo=False, training=torch.onnx.TrainingMode.PRESERVE
    )


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
@pytest.mark.parametrize("export", [tritongru.revert, torch.jit.script, to_onnx])
@pytest.mark.parametrize("settings", [{"layer_norm": "joint"}, {"layer_norm": "separate"}, {"recurrent_dropout": 0.5}])
def test_what_torch_and_onnx_lack_is_refused_by_name(export, settings):
    with pytest.raises((ValueError, RuntimeError), match=next(iter(settings))):
        export(make(**settings))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_recurrent_dropout_is_expressible_in_eval_mode_only():
    module, x = Sandwich(make(recurrent_dropout=0.5, norm_eps=0.1)).eval(), sequence()
    expected, scripted = module(x), torch.jit.script(module)
    assert_close(scripted(x), expected)
    with pytest.raises(torch.jit.Error, match="recurrent_dropout"):
        scripted.train()(x)
    with pytest.warns(UserWarning, match="leaves out the recurrent_dropout of gru"):
        assert type(tritongru.revert(module).gru) is nn.GRU
    assert_close(module(x), expected)


def test_convert_group_and_revert_take_no_attribute_of_the_user_s_for_a_setting(reference_loop):
    module, x = nn.GRU(INPUTS, H, device=DEVICE), sequence()
    own = {"layer_norm": nn.LayerNorm(H), "groups": 2, "norm_eps": None, "recurrent_dropout": 0.5}
    expected = module(x)
    for _ in range(2):  # the second time they are assigned to our module
        for name, value in own.items():
            setattr(module, name, value)
        assert type(tritongru.convert(module)) is tritongru.GRU
    assert_close(module(x), expected)
    assert_close(tritongru.group([module])(x), expected)
    assert type(tritongru.revert(module)) is nn.GRU
    assert {name: getattr(module, name) for name in own} == own


def test_a_submodule_may_take_the_name_of_a_setting_which_stays_in_force(reference_loop):
    module, x = trained(layer_norm="joint"), sequence()
    expected, module.layer_norm = module(x), nn.Identity()
    assert type(module.layer_norm) is nn.Identity
    assert_identical(module(x), expected)


def test_a_subclass_with_its_own_forward_has_the_settings_that_it_was_built_with():
    class Mine(tritongru.GRU):
        def forward(self, x):
            return super().forward(x)[0]

    module = Mine(2, 4, layer_norm="joint", recurrent_dropout=0.5)
    module.recurrent_dropout = 0
    module.recurrent_dropout, module.norm_eps, module.groups = 0.25, 0.5, 2
    assert repr(module) == "Mine(2, 4, recurrent_dropout=0.25, layer_norm='joint', norm_eps=0.5)"
    assert (module.recurrent_dropout, module.layer_norm, module.groups) == (0.25, "joint", 2)
    with pytest.warns(UserWarning, match="Mine's own attribute, which tritongru does not apply"):
        Mine(2, 4).recurrent_dropout = 0.25
