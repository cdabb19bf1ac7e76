"""The plain-torch loop, against equations written apart from it."""

import itertools

import pytest
import torch
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.testing import assert_close

import tritongru

from ..support import give_long_memory
from .support import (
    B,
    T,
    all_controls,
    assert_follows_oracle,
    assert_identical,
    from_oracle,
    make,
    outcome,
    randn,
    sequence,
    state,
)

CONTROLS = ["lengths", "resets", "update_scale", "state_decay"]
DOUBLE = {"dtype": torch.float64}


@pytest.fixture(autouse=True)
def only_torch(launches):
    with tritongru.use_engine("torch"):
        yield
    assert not launches


def controls_for(names, steps, rows):
    controls = all_controls(steps, rows) | {"resets": randn(steps, rows) > 0.5}
    return {
        k: v.detach().double().requires_grad_() if v.requires_grad else v for k, v in controls.items() if k in names
    }


@pytest.mark.parametrize("reset_after", [True, False])
@pytest.mark.parametrize("names", [c for n in range(5) for c in itertools.combinations(CONTROLS, n)], ids="+".join)
def test_every_combination_of_features(names, reset_after):
    module = make(num_layers=2, bidirectional=True, bias=len(names) != 2, reset_after=reset_after, **DOUBLE)
    assert_follows_oracle(module, sequence(3, 4, **DOUBLE), state(4, 4, **DOUBLE), **controls_for(names, 3, 4))


def test_nan_in_the_padding_reaches_nothing():
    module, x, controls = make(bidirectional=True, **DOUBLE), sequence(**DOUBLE), controls_for(CONTROLS, T, B)
    expected = outcome(module, x, **controls)
    for tensor in (x, controls["update_scale"], controls["state_decay"]):
        tensor.data[-1, 0] = torch.nan
    assert_identical(outcome(module, x, **controls), expected)


def test_packed_input():
    module, lengths = make(num_layers=2, bidirectional=True, reset_after=False, **DOUBLE), torch.tensor([2, 4, 1])

    def packed(x, hx):
        output, h_n = module(pack_padded_sequence(x, lengths, enforce_sorted=False), hx)
        return pad_packed_sequence(output)[0], h_n

    x, hx = sequence(4, 3, **DOUBLE), state(4, 3, **DOUBLE)
    expected = outcome(module, x, hx, call=lambda x, hx: from_oracle(module, x, hx, lengths=lengths))
    assert_close(outcome(module, x, hx, call=packed), expected)


def test_a_16_bit_layer_carries_its_state_in_fp32():
    module = give_long_memory(make(dtype=torch.bfloat16, state_dtype=torch.float32))
    x, hx = sequence(300, dtype=torch.bfloat16), state()
    output, h_n = module(x, hx)
    exact_output, exact_h_n = from_oracle(module.double(), x.double(), hx.double())
    assert_close((output, h_n), (exact_output.bfloat16(), exact_h_n.float()))


@pytest.mark.parametrize("settings", [{"reset_after": False}, {"layer_norm": "separate"}, {"layer_norm": "joint"}])
def test_a_cell_of_no_units_gives_an_empty_state_as_torch_s_does(settings):
    assert tritongru.GRUCell(3, 0, **settings)(torch.zeros(2, 3)).shape == (2, 0)
