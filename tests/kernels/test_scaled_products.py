"""Large TF32 products outside the time loop, which multiply scaled fp16 copies of their operands."""

import pytest
import torch

from tritongru.launch import projections, scaled
from tritongru.plan.problem import Plan, Tiling
from tritongru.plan.products import takes_scaled_copies

from ..variants import variant
from .harness import Case, compiled
from .test_products import large_plan, products  # noqa: F401

PRODUCTS = ("project", "weight_gradients")


@pytest.fixture
def run(products, monkeypatch):  # noqa: F811
    """A case's results, with scaled copies at any width."""
    monkeypatch.setattr("tritongru.plan.products.NARROWEST_SCALED", 8)

    def results(case):
        ours = case.ours("streamed", plan=large_plan(case))
        assert {spec.operand_format for (name, _), (_, spec) in products.items() if name in PRODUCTS} == {"fp16x1"}
        return ours

    return results


@pytest.mark.parametrize(
    ("inputs", "hidden", "rows", "steps", "settings"),
    [
        (136, 24, 5, 3, {"bidirectional": True, "features": ["state_decay", "state_mask"]}),
        *compiled(
            [
                (264, 200, 67, 7, {"bidirectional": True, "features": ["lengths"]}),
                (512, 256, 67, 7, {"features": ["packed"]}),
                (2056, 136, 67, 7, {"bias": False}),
            ]
        ),
    ],
)
@pytest.mark.parametrize("splits", [1, 2])
def test_scaled_products(inputs, hidden, rows, steps, settings, splits, run, monkeypatch):
    monkeypatch.setattr(projections, "best_splits", lambda *sizes: splits)
    case = Case("tf32", hidden, rows, steps, inputs, **settings)
    case.assert_accurate(run(case))


def test_a_wide_input_is_copied_in_parts(run, products, monkeypatch):  # noqa: F811
    init = scaled.ScaledProjection.__init__

    def with_two_sms(projection, runner, *arguments):
        monkeypatch.setattr(runner, "properties", runner.properties._replace(sms=2))
        init(projection, runner, *arguments)

    monkeypatch.setattr(scaled, "COPY_BYTES", 0)
    monkeypatch.setattr(scaled.ScaledProjection, "__init__", with_two_sms)
    case = Case("tf32", 8, rows=45, steps=3, inputs=32, training=False, bidirectional=True)
    case.assert_accurate(run(case))
    assert products["project", False][0] == (1, 1, 2)  # 135 positions are two tiles


@pytest.mark.parametrize("exponent", [-100, 100])
def test_the_input_and_its_weights_may_have_any_size(exponent, run):
    case = Case("tf32", 16, inputs=24)
    case.module.weight_ih_l0.data = case.module.weight_ih_l0.sign() * (1 + torch.rand_like(case.x[0, 0])).detach() / 8
    expected = run(case)
    case.x *= 2.0**exponent
    case.module.weight_ih_l0.data /= 2.0**exponent
    ours = run(case)
    assert torch.equal(ours["output"], expected["output"])
    assert torch.equal(ours["weight_hh_l0"], expected["weight_hh_l0"])
    torch.testing.assert_close(ours["x"] * 2.0**exponent, expected["x"], rtol=0, atol=1e-7)
    torch.testing.assert_close(ours["weight_ih_l0"] / 2.0**exponent, expected["weight_ih_l0"], rtol=0, atol=1e-6)


def test_a_small_row_or_column_keeps_its_accuracy_beside_large_ones(run):
    """Row 1 has a vanishing gradient. Input 0 is not zero only there, and input 1 has tiny weights."""
    case, tiny = Case("tf32", 16, inputs=24), 2.0**-60
    case.d_output[:, 1] *= tiny
    case.d_h_n[:, 1] *= tiny
    case.x[:, ::2, 0] = 0
    case.module.weight_ih_l0.data[:, 1] *= tiny
    ours, truth = run(case), case.truth()
    for name, part in [("x", (slice(None), 1)), ("x", (..., 1)), ("weight_ih_l0", (..., 0))]:
        exact = truth[name][part]
        assert 0 < exact.norm() < 100 * tiny
        assert (ours[name][part].cpu() - exact).norm() < 2e-3 * exact.norm()


def test_padding_may_hold_anything_and_a_nan_stays_in_its_row(run):
    case = Case("tf32", 16, inputs=24, features=["lengths"])
    assert case.controls["lengths"].tolist() == [4, 0, 2]
    expected = run(case)
    case.x[:, 1], case.x[2:, 2] = torch.nan, 3e38
    ours = run(case)
    assert [name for name in expected if not torch.equal(ours[name], expected[name])] == []
    case.x[0, 2, 0] = torch.nan
    ours = run(case)
    assert torch.equal(ours["x"][:, 0], expected["x"][:, 0])
    assert all(tensor.isnan().all() for tensor in (ours["output"][:2, 2], ours["weight_ih_l0"], ours["bias_hh_l0"]))


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, [True, True]),
        ({"reset_after": False}, [True, False]),
        *(({field: value}, [False, False]) for field, value in [("inputs", 256), ("hidden", 516), ("groups", 2)]),
    ],
)
def test_which_passes_take_scaled_copies(changes, expected):
    kind, plan = variant("tf32", 512, 512)._replace(**changes), Plan("sharded", Tiling(8, 16, 16, 4), None, False, True)
    assert [takes_scaled_copies(kind, plan, backward) for backward in (False, True)] == expected


def test_the_backward_pass_of_a_norm_keeps_tf32(products, monkeypatch):  # noqa: F811
    monkeypatch.setattr("tritongru.plan.products.NARROWEST_SCALED", 8)
    case = Case("tf32", 16, inputs=24, layer_norm="separate")
    case.check("streamed", plan=large_plan(case))
    assert [products["project", backward][1].operand_format for backward in (False, True)] == ["fp16x1", "tf32"]
