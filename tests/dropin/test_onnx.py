"""Both exporters write standard GRU nodes, which onnxruntime runs to our values."""

import io

import onnx
import onnxruntime
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.testing import assert_close

import tritongru

from ..support import DEVICE
from .support import FORWARD, INPUTS, B, Functional, H, T, all_controls, make, randn, sequence, state, tensors

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::UserWarning")
both_exporters = pytest.mark.parametrize("dynamo", [True, False], ids=["dynamo", "torchscript"])


class Calling(nn.Module):
    def __init__(self, module, call):
        super().__init__()
        self.module, self.call = module, call

    def forward(self, *inputs):
        return self.call(self.module, *inputs)


def to_onnx(model, inputs, axes, dynamo):
    """`axes` names each input's dynamic dimensions."""
    names = [f"input_{i}" for i in range(len(inputs))]
    if dynamo:
        sizes = tuple(dict.fromkeys(own, torch.export.Dim.DYNAMIC) for own in axes)
        return torch.onnx.export(model.eval(), inputs, dynamic_shapes=(sizes,), verbose=False).model_proto
    buffer, dynamic = io.BytesIO(), dict(zip(names, axes, strict=True))
    torch.onnx.export(model.eval(), inputs, buffer, dynamo=False, input_names=names, dynamic_axes=dynamic)
    return onnx.load_from_string(buffer.getvalue())


def run(proto, inputs):
    session = onnxruntime.InferenceSession(proto.SerializeToString(), providers=["CPUExecutionProvider"])
    feed = {spec.name: value.detach().cpu().numpy() for spec, value in zip(session.get_inputs(), inputs, strict=True)}
    return [torch.from_numpy(value).to(DEVICE) for value in session.run(None, feed)]


def assert_exports(module, call, example, axes, inputs, dynamo, nodes=1):
    model = Calling(module, call)
    proto = to_onnx(model, example, axes, dynamo)
    onnx.checker.check_model(proto, full_check=True)
    assert [node.op_type for node in proto.graph.node].count("GRU") == nodes
    assert {node.domain for node in proto.graph.node} == {""}
    assert_close(run(proto, inputs), tensors(model(*inputs)))


def randomised(module):
    for parameter in module.parameters():
        nn.init.normal_(parameter)
    return module


@both_exporters
@pytest.mark.parametrize("reset_after", [True, False])
def test_one_node_a_layer_at_any_size(reset_after, dynamo, launches):
    module = randomised(make(num_layers=2, bidirectional=reset_after, batch_first=True, reset_after=reset_after))
    count, axes = 4 if reset_after else 2, [{0: "B", 1: "T"}, {1: "B"}]
    example, inputs = (sequence(5, 6), state(count, 5)), (sequence(B, T), state(count))
    assert_exports(module, lambda m, x, hx: m(x, hx), example, axes, inputs, dynamo, nodes=2)
    assert launches.passes == [FORWARD] * (2 if dynamo else 4)  # TorchScript traces by running


@both_exporters
@pytest.mark.parametrize("with_hx", [True, False])
def test_lengths_with_an_empty_row_and_nan_in_the_padding(with_hx, dynamo, no_interpreter):
    module, x = make(bidirectional=True, bias=with_hx), sequence(4, 3, requires_grad=False)
    x[2:, 0] = x[:, 1] = torch.nan
    example = (sequence(5, 2), torch.tensor([5, 3]), state(2))[: 2 + with_hx]
    inputs = (x, torch.tensor([2, 0, 3]), state(2, 3))[: 2 + with_hx]
    axes = [{0: "T", 1: "B"}, {0: "B"}, {1: "B"}][: 2 + with_hx]
    assert_exports(module, lambda m, x, lengths, hx=None: m(x, hx, lengths=lengths), example, axes, inputs, dynamo)


@both_exporters
def test_the_cell_and_the_reversed_unbatched_function(dynamo, no_interpreter):
    def call(cell, x):
        output, h_n = tritongru.gru(x, cell.weight_ih, cell.weight_hh, None, cell.bias_hh, reverse=True)
        return cell(x, output), h_n

    cell = make("GRUCell", reset_after=False)
    assert_exports(cell, call, (randn(5, INPUTS),), [{0: "T"}], (randn(2, INPUTS),), dynamo, nodes=2)


def test_a_16_bit_layer_with_an_fp32_state(no_interpreter):
    module = make(dtype=torch.float16, state_dtype=torch.float32)
    inputs = (sequence(dtype=torch.float16), state())
    assert_exports(module, lambda m, x, hx: m(x, hx), inputs, [{}, {}], inputs, dynamo=False)


@both_exporters
def test_the_layer_as_the_whole_model(dynamo):
    module, x, buffer = make().eval(), sequence(), io.BytesIO()
    program = torch.onnx.export(module, (x,), None if dynamo else buffer, dynamo=dynamo, verbose=False)
    proto = program.model_proto if dynamo else onnx.load_from_string(buffer.getvalue())
    assert_close(run(proto, [x]), module(x))


def packed(module, x, lengths):
    output, h_n = module(pack_padded_sequence(x, lengths))
    return pad_packed_sequence(output)[0], h_n


def test_the_torchscript_exporter_takes_packed_input_as_it_does_for_torch(no_interpreter):
    example, inputs = (sequence(5, 2), torch.tensor([5, 3])), (sequence(4, 2), torch.tensor([4, 1]))
    assert_exports(make(), packed, example, [{0: "T"}, {}], inputs, dynamo=False)
    for name, value in {"reset_after": False, "layer_norm": "joint", "zoneout": 0.1}.items():
        with pytest.raises(NotImplementedError, match=name):
            to_onnx(Calling(make(**{name: value}), packed), example, [{}, {}], dynamo=False)


@pytest.mark.parametrize(
    ("name", "dynamo"),
    [("resets", True), ("resets", False), ("update_scale", False), ("state_decay", False), ("zoneout", False)],
)
def test_what_onnx_cannot_express_is_named(name, dynamo):
    controls = {key: value.detach() for key, value in all_controls().items() if key == name}
    model = Calling(Functional(make()) if controls else make(zoneout=0.1), lambda module, x: module(x, **controls))
    with pytest.raises(
        torch.onnx.OnnxExporterError if dynamo else NotImplementedError, match=f"cannot express .*{name}"
    ):
        to_onnx(model, (sequence(),), [{}], dynamo)


@pytest.mark.parametrize("kind", ["GRU", "GRUCell"])
def test_reset_state_and_a_cells_resets_are_refused_by_name(kind):
    x, controls = sequence(), {"resets": all_controls()["resets"], "reset_state": randn(1, B, H)}
    x, controls = (x, controls) if kind == "GRU" else (x[0], {"resets": controls["resets"][1]})
    with pytest.raises(NotImplementedError, match=f"cannot express {list(controls)[-1]}"):
        to_onnx(Calling(make(kind), lambda module, x: module(x, **controls)), (x,), [{}], dynamo=False)


@pytest.mark.parametrize("dynamo", [False, True])
def test_an_input_that_is_already_projected(dynamo):
    def projected(module, x):
        w_ih, *others = module.parameters()
        return tritongru.gru(x @ w_ih.T, None, *others)

    assert_exports(make(), projected, (sequence(),), [{0: "T", 1: "B"}], (sequence(5, 3),), dynamo=dynamo)


def test_the_program_inside_an_export_computes_the_layer(launches):
    module, x = make(reset_after=False).eval(), sequence()
    program = torch.onnx.export(module, (x,), verbose=False).exported_program
    assert_close(program.module()(x), module(x))
    assert launches.passes == [FORWARD] * 2


def test_an_exported_program_converts():
    module, sizes = make(num_layers=2, bidirectional=True).eval(), [dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC)]
    program = torch.export.export(module, (sequence(5, 6),), dynamic_shapes=sizes)
    proto, x = torch.onnx.export(program, verbose=False).model_proto, sequence()
    assert [node.op_type for node in proto.graph.node].count("GRU") == 2
    assert_close(run(proto, [x]), module(x))


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript")
@pytest.mark.parametrize("opset", [11, 17])
def test_a_saved_trace_converts(opset):
    model, saved, buffer = Calling(make(), lambda m, x, n: m(x, lengths=n)).eval(), io.BytesIO(), io.BytesIO()
    inputs = (sequence(), torch.tensor([3, 1]))
    torch.jit.save(torch.jit.trace(model, inputs), saved)
    torch.onnx.export(torch.jit.load(io.BytesIO(saved.getvalue())), inputs, buffer, dynamo=False, opset_version=opset)
    assert_close(run(onnx.load_from_string(buffer.getvalue()), inputs), model(*inputs))
