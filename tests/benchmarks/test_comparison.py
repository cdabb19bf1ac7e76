"""What the benchmarks compare is the same function, and a wrong or substituted result is never timed."""

import functools

import pytest
import torch

import tritongru
from benchmarks import cases, comparison, floors, measuring, models, timing
from benchmarks.exchange import Exchange
from benchmarks.workloads import Workload
from tritongru.plan.devices import facts

from ..support import DEVICE


def tiny(suite, name):
    case = next(case for case in suite() if case.name.startswith(name))._replace(training=True)
    return comparison.Comparison(case.shrunk(), DEVICE)


@pytest.mark.parametrize("feature", cases.FEATURES + cases.IN_THE_PRODUCT)
def test_each_feature_agrees_with_the_loop_that_it_replaces(feature):
    prepared = tiny(cases.features, feature)
    assert measuring.checked(prepared)[1]["engine"] == "resident"
    runs, peers, left_out = measuring.ready_peers(prepared)
    assert not left_out and peers["loop"]["error"] < 0.01
    assert comparison.relative_error(runs["plain"]()[0], prepared.truth[0]) > 0.02  # the feature does something


@pytest.mark.parametrize("name", ["sound-events", "recommend", "rollout"])
def test_the_peers_of_a_workload_agree_with_float64(name):
    _, peers, left_out = measuring.ready_peers(tiny(cases.workloads, name))
    assert not left_out and peers["loop"]["error"] < 0.01 and peers["nn.GRU"]["error"] < 0.01


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("peer", ["nn.GRU", "nn.LSTM"])
def test_a_peer_is_in_training_mode_only_in_a_training_row(peer, training):
    case, modes = next(cases.workloads()).shrunk()._replace(training=training), []
    with torch.nn.modules.module.register_module_forward_pre_hook(lambda module, _: modes.append(module.training)):
        comparison.Comparison(case, DEVICE).peer(peer).run()
    assert modes == [training]


def test_one_step_of_a_stack_starts_from_a_state_for_each_layer_and_direction():
    prepared = comparison.Comparison(cases.Case("", "", Workload(3, 4, 2, True, 2, 1), "fp16", True, ()), DEVICE)
    assert measuring.checked(prepared)[1]["error"] < 0.01
    assert prepared.truth[2].shape == (4, 2, 4) and prepared.truth[2].all()  # the state's gradient


def test_a_sequence_too_long_for_cudnn_is_chained(monkeypatch):
    monkeypatch.setattr(models, "CUDNN_STEPS", 2)
    layer, x = torch.nn.LSTM(3, 4), torch.randn(5, 2, 3)
    torch.testing.assert_close(models.chained(layer, x), layer(x)[0])


@pytest.mark.parametrize("factor", [1.05, torch.nan])
def test_a_wrong_result_is_refused(monkeypatch, factor):
    monkeypatch.setattr(models, "module", lambda layer, x: layer(x)[0] * factor)
    with pytest.raises(AssertionError, match="errors of the output"):
        measuring.checked(tiny(cases.workloads, "forecast"))


def test_a_wrong_peer_is_left_out(monkeypatch):
    monkeypatch.setattr(models, "loop", lambda layer, x, mask_dtype: -torch.nn.GRU.forward(layer, x)[0])
    runs, _, left_out = measuring.ready_peers(tiny(cases.workloads, "forecast"))
    assert "loop" not in runs and "errors of the output" in left_out["loop"]


def test_a_fallback_to_pytorch_is_refused():
    with tritongru.use_engine("torch"), pytest.raises(AssertionError, match="in place of the kernels"):
        measuring.checked(tiny(cases.workloads, "forecast"))


def test_contenders_take_turns(benchmark, monkeypatch):
    monkeypatch.setattr(benchmark, "disabled", False)
    monkeypatch.setattr(benchmark, "_add_stats", lambda stats: None)  # keeps a table out of the tests' output
    monkeypatch.setattr(timing, "SAMPLE_SECONDS", 0)
    monkeypatch.setattr(timing, "ROUNDS", (3, 3))
    order = []
    ours, a, b = (functools.partial(order.append, name) for name in "oab")
    samples = timing.interleave(benchmark, ours, {"a": a, "b": b})
    assert "".join(order) == "oab" * 4 and len(samples["a"]) == len(samples["b"]) == 3


def test_the_floor_counts_the_work_of_a_stack():
    weights = 2 * (3 * 4 * (5 + 4) + 3 * 4 * (8 + 4))
    expected = (3 * 2 * weights * 21, 2 * 2 * (weights + 21 * (5 + 8)), 2 * 2 * 7)
    assert floors.work(Workload(5, 4, 2, True, 3, 7), True, 2) == expected


@pytest.mark.parametrize("by_counter", [False, True])
def test_the_bare_exchange_delivers_every_value(by_counter):
    exchange = Exchange(512, 1, 3, by_counter, facts(torch.device(DEVICE)), DEVICE)
    assert torch.equal(exchange().cpu(), exchange.expected())


@pytest.mark.parametrize(("name", "peer"), [("groups", "separate"), ("cell-resets", "nn.GRU"), ("dreamer", "Dreamer")])
def test_groups_and_cells_agree_with_the_code_that_they_replace(name, peer):
    prepared = tiny(cases.features, name)
    assert measuring.checked(prepared)[1]["error"] < 0.01
    assert comparison.relative_error(prepared.peer(peer).run()[0], prepared.truth[0]) < 0.01
    assert not measuring.ready_peers(prepared)[2]
