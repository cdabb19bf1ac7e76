"""Bad input raises what torch raises, names the expected and the actual value, and launches nothing."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence

import tritongru
from tritongru.launch.kernel import Kernel

from ..support import DEVICE
from .support import INPUTS, B, Functional, H, T, all_controls, make, pair, randn, sequence


@pytest.fixture(autouse=True, params=["kernels", "off"])
def nothing_launches(request, monkeypatch):
    monkeypatch.setattr(Kernel, "launch", lambda *args: pytest.fail("a kernel was launched"))
    if request.param == "off":
        monkeypatch.setenv("TRITONGRU_ENGINE", "torch")


def assert_raises(error, words, call, *args, **kwargs):
    with pytest.raises(error) as caught:
        call(*args, **kwargs)
    assert caught.type is error
    for word in words:
        assert word in str(caught.value)


def error_of(call, *args, **kwargs):
    with pytest.raises(Exception) as caught:
        call(*args, **kwargs)
    return caught.type


def packed(rows, sizes, width=INPUTS, **options):
    return PackedSequence(randn(rows, width, **options), torch.tensor(sizes, dtype=torch.int64))


GRU_CASES = {
    "1D": (lambda: [randn(3)], "2D or 3D", "1D"),
    "4D": (lambda: [randn(1, 5, 2, 3)], "2D or 3D", "4D"),
    "array": (lambda: [np.zeros((5, 2, 3))], "tensor", "ndarray"),
    "width": (lambda: [randn(5, 2, 7)], "3", "7"),
    "no steps": (lambda: [randn(0, 2, 3)], "larger than 0", "got 0"),
    "no steps, unbatched": (lambda: [randn(0, 3)], "larger than 0", "got 0"),
    "dtype": (lambda: [randn(5, 2, 3).double()], "float32", "float64"),
    "integers": (lambda: [randn(5, 2, 3).long()], "float32", "int64"),
    "hx rows": (lambda: [randn(5, 2, 3), randn(1, 3, 4)], "(1, 2, 4)", "(1, 3, 4)"),
    "hx layers": (lambda: [randn(5, 2, 3), randn(2, 2, 4)], "(1, 2, 4)", "(2, 2, 4)"),
    "hx width": (lambda: [randn(5, 2, 3), randn(1, 2, 1)], "(1, 2, 4)", "(1, 2, 1)"),
    "hx 2D": (lambda: [randn(5, 2, 3), randn(2, 4)], "(1, 2, 4)", "(2, 4)"),
    "hx 3D, unbatched": (lambda: [randn(5, 3), randn(1, 1, 4)], "(1, 4)", "(1, 1, 4)"),
    "hx dtype": (lambda: [randn(5, 2, 3), randn(1, 2, 4).double()], "float32", "float64"),
    "hx of an LSTM": (lambda: [randn(5, 2, 3), (randn(1, 2, 4),) * 2], "tensor", "tuple"),
    "hx device": (lambda: [randn(5, 2, 3), randn(1, 2, 4, device=OTHER)], DEVICE, "{other}"),
    "input device": (lambda: [randn(5, 2, 3, device=OTHER)], DEVICE, "{other}"),
    "packed overrun": (lambda: [packed(3, [2, 2])], "3", "4"),
    "packed growing": (lambda: [packed(3, [1, 2])], "never grow", "[1, 2]"),
    "packed empty": (lambda: [packed(0, [])], "at least one step", "empty"),
    "packed width": (lambda: [packed(3, [2, 1], 7)], "3", "7"),
    "packed dtype": (lambda: [packed(3, [2, 1], dtype=torch.float64)], "float32", "float64"),
    "packed 3D": (lambda: [PackedSequence(randn(3, 1, 3), torch.tensor([2, 1]))], "2 dimensions", "3"),
    "packed int32": (lambda: [PackedSequence(randn(3, 3), torch.tensor([2, 1]).int())], "int64", "int32"),
    "packed hx": (lambda: [packed(3, [2, 1]), randn(1, 3, 4)], "(1, 2, 4)", "(1, 3, 4)"),
}
CELL_CASES = {
    "3D": (lambda: [randn(5, 2, 3)], "1D or 2D", "3D"),
    "width": (lambda: [randn(2, 7)], "3", "7"),
    "dtype": (lambda: [randn(2, 3).double()], "float32", "float64"),
    "hx 3D": (lambda: [randn(2, 3), randn(1, 2, 4)], "1D or 2D", "3D"),
    "hx 1D": (lambda: [randn(2, 3), randn(4)], "(2, 4)", "(4,)"),
    "hx 2D, unbatched": (lambda: [randn(3), randn(1, 4)], "(4,)", "(1, 4)"),
    "hx rows": (lambda: [randn(2, 3), randn(1, 4)], "(2, 4)", "(1, 4)"),
    "hx width": (lambda: [randn(2, 3), randn(2, 5)], "(2, 4)", "(2, 5)"),
    "hx dtype": (lambda: [randn(2, 3), randn(2, 4).double()], "float32", "float64"),
    "hx of an LSTM": (lambda: [randn(2, 3), (randn(2, 4),) * 2], "tensor", "tuple"),
    "hx device": (lambda: [randn(2, 3), randn(2, 4, device=OTHER)], DEVICE, "{other}"),
}
OTHER = "cpu" if DEVICE == "cuda" else "meta"


@pytest.mark.parametrize(
    ("kind", "case"), [*(("GRU", case) for case in GRU_CASES), *(("GRUCell", case) for case in CELL_CASES)]
)
def test_bad_input_raises_torchs_error(kind, case):
    arguments, *words = (GRU_CASES if kind == "GRU" else CELL_CASES)[case]
    ours, theirs = pair(kind)
    if DEVICE == "cuda" and "device" not in case:  # cuDNN itself reads out of bounds on some of these
        expected = error_of(theirs.cpu(), *(a.to("cpu") if hasattr(a, "to") else a for a in arguments()))
    else:
        expected = error_of(theirs, *arguments())
    assert_raises(expected, [word.format(other=OTHER) for word in words], ours, *arguments())


@pytest.mark.parametrize(
    "settings",
    [{"hidden_size": 0}, {"hidden_size": 2.0}, {"num_layers": 0}, {"dropout": 2}, {"proj_size": 2}, {"tanh": True}],
    ids=str,
)
def test_bad_constructor_arguments_raise_torchs_error(settings):
    settings = {"input_size": 3, "hidden_size": 4} | settings
    assert error_of(tritongru.GRU, **settings) is error_of(nn.GRU, **settings)


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("reset_after", "no", TypeError),
        ("state_dtype", torch.float16, ValueError),
        ("zoneout", 1.5, ValueError),
        ("zoneout", True, ValueError),
        ("zoneout", float("nan"), ValueError),
    ],
)
def test_a_bad_setting_is_named(name, value, error):
    assert_raises(error, [name], make, **{name: value})


@pytest.mark.parametrize(
    ("replacement", "words"),
    [
        (lambda weight: weight[:, :2], ["(12, 4)", "(12, 2)"]),
        (torch.Tensor.double, ["float32", "float64"]),
        (lambda weight: weight.to(OTHER), [DEVICE, OTHER]),
    ],
)
def test_a_bad_weight_in_the_last_layer_stops_the_first(replacement, words):
    module = make(num_layers=2)
    module.weight_hh_l1 = nn.Parameter(replacement(module.weight_hh_l1))
    assert_raises(RuntimeError, ["weight_hh", *words], module, sequence())


@pytest.mark.parametrize(("kind", "name"), [("GRU", "weight_hh_l0"), ("GRUCell", "weight_hh")])
def test_a_missing_weight_raises_torchs_error(kind, name):
    ours, theirs = pair(kind)
    for module in (ours, theirs):
        setattr(module, name, None)
    assert_raises(error_of(theirs, randn(2, 3)), ["weight_hh", "None"], ours, randn(2, 3))


@pytest.mark.parametrize(
    ("packed_input", "words"),
    [
        (lambda: packed(4, [2, 1]), ["4", "3"]),
        (lambda: packed(2, [2, 0]), ["positive", "[2, 0]"]),
        (lambda: packed(3, [2, 1])._replace(sorted_indices=torch.arange(3, device=DEVICE)), ["(2,)", "(3,)"]),
    ],
)
def test_packed_input_that_torch_lets_through_is_refused(packed_input, words):
    assert_raises(RuntimeError, words, make(), packed_input())


CONTROL_CASES = [
    ("lengths", lambda: torch.tensor([3]), RuntimeError, "(2,)", "(1,)"),
    ("lengths", lambda: torch.tensor([3.0, 2.0]), RuntimeError, "int64", "float32"),
    ("lengths", lambda: torch.tensor([True, True]), RuntimeError, "int64", "bool"),
    ("lengths", lambda: torch.tensor([3, 2], device="meta"), RuntimeError, DEVICE, "meta"),
    ("lengths", lambda: torch.tensor([4, 2]), ValueError, "3 steps", "got 4"),
    ("lengths", lambda: [3, -1], ValueError, "between 0", "got -1"),
    ("lengths", lambda: "all", TypeError, "integers", "all"),
    ("resets", lambda: randn(B, T) > 0, RuntimeError, "(3, 2)", "(2, 3)"),
    ("resets", lambda: randn(T, B), RuntimeError, "bool", "float32"),
    ("resets", lambda: randn(T, B, 1), RuntimeError, "(mask != 0) if your mask is 1 where the state is reset", "== 0"),
    ("resets", lambda: randn(T, B, 2) > 0, RuntimeError, "(3, 2) or (3, 2, 1)", "(3, 2, 2)"),
    ("resets", lambda: randn(T, B, device=OTHER) > 0, RuntimeError, DEVICE, OTHER),
    ("resets", lambda: [[True] * B] * T, TypeError, "tensor", "list"),
    *(
        (name, *case)
        for name in ("update_scale", "state_decay")
        for case in [
            (lambda: randn(T, B), RuntimeError, "(3, 2, 1) or (3, 2, 4)", "got (3, 2)"),
            (lambda: randn(T, B, 2), RuntimeError, "(3, 2, 1) or (3, 2, 4)", "(3, 2, 2)"),
            (lambda: randn(T, B, 1).double(), RuntimeError, "float32", "float64"),
            (lambda: randn(T, B, 1, device=OTHER), RuntimeError, DEVICE, OTHER),
            (lambda: 0.5, TypeError, "tensor", "float"),
        ]
    ),
]


@pytest.mark.parametrize(("name", "value", "error", "expected", "actual"), CONTROL_CASES)
def test_a_bad_control_is_named(name, value, error, expected, actual):
    for call in (make(), Functional(make())):
        assert_raises(error, [name, expected, actual], call, sequence(), **{name: value()})


def test_a_bad_state_mask_or_gain_is_named():
    module, x = make(layer_norm="separate"), sequence()
    assert_raises(RuntimeError, ["state_mask", "(1, 2, 4)", "got (2, 4)"], module, x, state_mask=randn(B, H))
    assert_raises(RuntimeError, ["state_mask", "float32", "bool"], module, x, state_mask=randn(1, B, H) > 0)
    assert_raises(ValueError, ["norm_eps", "1e+39"], make, norm_eps=1e39)
    module.gain_hh_l0 = torch.nn.Parameter(randn(4))
    assert_raises(RuntimeError, ["gain_hh", "(12,)", "(4,)"], module, x)


@pytest.mark.parametrize("name", ["lengths", "resets", "update_scale", "state_decay"])
def test_a_control_does_not_combine_with_packed_input(name):
    x = pack_padded_sequence(sequence(), [3, 2])
    assert_raises(ValueError, [name, "PackedSequence"], make(), x, **{name: all_controls()[name]})


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        (lambda: {"input": packed(3, [2, 1])}, AttributeError, ["input", "PackedSequence"]),
        (lambda: {"input": randn(0, B, INPUTS)}, RuntimeError, ["larger than 0"]),
        (lambda: {"weight_ih": randn(12)}, ValueError, ["weight_ih", "2D", "1D"]),
        (lambda: {"weight_ih": randn(9, 3)}, RuntimeError, ["weight_ih", "(12, 3)", "(9, 3)"]),
        (lambda: {"weight_hh": randn(4, 12)}, RuntimeError, ["weight_hh", "(4, 12)"]),
        (lambda: {"weight_hh": randn(0, 0), "weight_ih": randn(0, 3)}, ValueError, ["greater than zero"]),
        (lambda: {"bias_hh": randn(4)}, RuntimeError, ["bias_hh", "(12,)", "(4,)"]),
        (lambda: {"bias_ih": False}, TypeError, ["bias_ih", "tensor", "bool"]),
        (lambda: {"hx": randn(1, B, H)}, RuntimeError, ["(2, 4)", "(1, 2, 4)"]),
        (lambda: {"input": sequence().long(), "weight_ih": randn(12, 3).long()}, RuntimeError, ["floating", "int64"]),
    ],
)
def test_the_function_checks_its_arguments(change, error, words):
    arguments = {"input": sequence(), "weight_ih": randn(12, 3), "weight_hh": randn(12, 4)}
    assert_raises(error, words, tritongru.gru, **arguments | change())
