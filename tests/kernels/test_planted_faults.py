"""The checks can fail: each plants one fault in a kernel's source, and sees it caught."""

import inspect

import pytest
import torch

from tritongru.kernels import cell, cluster, persistent, sequence, sharded, steps, streamed
from tritongru.launch import recurrence
from tritongru.offline import interpreter

from .harness import Case
from .test_cluster import cluster_plan
from .test_waiting import TWO_SHARDS, WAITING

pytestmark = pytest.mark.interpreter


@pytest.fixture
def plant(monkeypatch, tmp_path):
    def planted(function, right, wrong):
        source = inspect.getsource(function.fn)
        assert source.count(right) == 1
        path = tmp_path / "planted.py"
        path.write_text(source.replace(right, wrong))
        scope = dict(function.fn.__globals__)
        exec(compile(path.read_text(), path, "exec"), scope)
        monkeypatch.setattr(function, "rewrite", scope[function.fn.__name__].rewrite)

    return planted


def test_a_wrong_gate(plant):
    plant(cell.update, "z_bias, -1)", "z_bias, 1)")
    with pytest.raises(AssertionError, match="output: error"):
        Case("bf16", 8, rows=2).check("resident")


def test_a_wrong_derivative(plant):
    plant(cell.reset_backward, "value - value * r", "value")
    with pytest.raises(AssertionError, match="error"):
        Case("fp16", 8, rows=2).check("resident")


def test_a_rounded_state(plant):
    plant(steps.enter, ", h)", ", h.to(tl.bfloat16).to(tl.float32))")
    with pytest.raises(AssertionError, match="output: error"):
        Case("bf16", 32, rows=2, steps=120).check("resident")


def test_a_missing_mask(plant):
    plant(sequence.step_mask, "inside & (coords.row < batch.rows)", "inside & (coords.row >= 0)")
    with pytest.raises(Exception, match="out of bounds"):
        Case("fp16", 8, rows=3).check("resident")


def test_a_missing_store(plant):
    plant(steps.record_forward, "values[1]", "values[1][:4]")
    with pytest.raises(AssertionError, match="error nan"):
        Case("fp16", 8, rows=2).check("resident")


def test_a_missing_poll(monkeypatch):
    monkeypatch.setattr(interpreter, "unwritten", lambda values: False)
    with pytest.raises(AssertionError, match="error nan"):
        Case("fp16", 60, steps=2).check("sharded", **TWO_SHARDS)


def test_a_missing_wait_at_the_counter(plant):
    plant(streamed.grid_barrier, "< epoch.to(tl.int64) * tl.num_programs(1)", "< 0")
    with pytest.raises(AssertionError, match="error"):
        Case("fp16", 60, steps=3).check("streamed", **WAITING["streamed"])


def test_a_reused_slot(plant):
    plant(persistent.sharded_step, "exchange, index + 1, tile", "exchange, index, tile")
    with pytest.raises(Exception, match="wait for ever"):
        Case("fp16", 60, steps=2).check("sharded", **TWO_SHARDS)


def test_a_share_of_the_norm_that_is_counted_twice(plant):
    plant(sharded.row_sums, "program < shards(S), received", "program >= 0, received")
    with pytest.raises(AssertionError, match="output: error"):
        Case("fp16", 190, 1, 1, layer_norm="joint", training=False).check("sharded", **TWO_SHARDS)


def test_a_cluster_that_waits_for_a_row_too_many(plant):
    plant(cluster.wait, "box.rows * ROW_BYTES", "(box.rows + 1) * ROW_BYTES")
    case = Case("fp16", 130, rows=1, steps=2)
    with pytest.raises(Exception, match="wait for ever"):
        case.check("sharded", plan=cluster_plan(case, cluster=3))


def test_a_cluster_that_reads_the_wrong_stage(plant):
    plant(cluster.send, "box.data + FIRST", "box.data % stage_bytes(S) + FIRST")
    case = Case("fp16", 130, rows=1, steps=2)
    with pytest.raises(AssertionError, match="error nan"):
        case.check("sharded", plan=cluster_plan(case, cluster=3))


def test_a_buffer_that_is_not_refilled(monkeypatch):
    fill, filled = torch.Tensor.fill_, set()

    def once(tensor, value):
        if value == -1 and tensor.data_ptr() in filled:
            return tensor
        filled.add(tensor.data_ptr() if value == -1 else None)
        return fill(tensor, value)

    monkeypatch.setattr(torch.Tensor, "fill_", once)
    monkeypatch.setattr(recurrence, "EXCHANGE_BYTES", 0)
    monkeypatch.setattr(recurrence, "MINIMUM_CHUNK", 2)
    with pytest.raises(AssertionError, match="error"):
        Case("fp16", 60, steps=4).check("sharded", **TWO_SHARDS)


def test_a_value_that_looks_unwritten(plant):
    plant(sharded.publish, "gl.minimum(words, ceiling)", "words")
    case = Case("fp32", 30, rows=2, steps=2)
    case.hx.view(torch.int32)[0, 0, 0] = -1
    with pytest.raises(Exception, match="wait for ever"):
        case.ours("sharded", **TWO_SHARDS)
