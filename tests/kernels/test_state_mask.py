"""`state_mask` on every engine."""

from functools import partial

import pytest
import torch

from .harness import ENGINES, FEATURES, SIZES, Case, compiled
from .test_groups import Grouped


@pytest.mark.parametrize(
    ("engine", "precision", "hidden", "reset_after"),
    [
        *((e, p, 7, p == "fp16") for e in ENGINES for p in ("fp16", "fp32")),
        *compiled((e, p, SIZES[e], p == "tf32") for e in ENGINES for p in ("tf32", "bf16")),
    ],
)
def test_values_and_gradients(engine, precision, hidden, reset_after):
    features = ["state_mask", *[*FEATURES, "reset_state"] * (not reset_after)]
    Case(precision, hidden, 3, 3, features=features, reset_after=reset_after, bidirectional=True).check(engine)


@pytest.mark.parametrize("precision", ["fp16", "tf32"])
def test_one_step(precision):
    Case(precision, 20, 3, 1, features=["state_mask", "resets"]).check("streamed")


def test_a_packed_stack_of_groups():
    Grouped("fp32", 4, groups=2, features=["packed", "state_mask"], num_layers=2, reset_after=False).check("resident")


def test_a_large_mask_overflows_no_fp16_term():
    case = Case("tf32", 8, 2, 3, features=["state_mask"])
    case.controls["state_mask"] *= 1000
    case.module.weight_hh_l0.data /= 1000
    case.check("resident")


def test_its_gradient_ignores_the_matmul_switch(monkeypatch, request):
    """cuDNN's switch makes this an fp32 layer, and under the other one torch would multiply its fp32 in TF32."""
    dtypes, baddbmm = [], torch.Tensor.baddbmm_
    monkeypatch.setattr(
        torch.Tensor, "baddbmm_", lambda total, *rest: dtypes.append(total.dtype) or baddbmm(total, *rest)
    )
    matmul = torch.backends.cuda.matmul
    request.addfinalizer(partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    matmul.fp32_precision = "tf32"
    Case("fp32", 8, 2, 2, features=["state_mask"]).check("resident")
    assert set(dtypes) == {torch.float64}
