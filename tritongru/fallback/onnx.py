"""Translates a recorded `tritongru::forward` into one standard GRU node, for either of `torch.onnx.export`'s exporters.

The translation comes last, so the program that an exporter records still computes the layer when it is run.
"""

from collections.abc import Sequence
from typing import Any

import torch

from ..core.features import CallSettings
from ..core.internals import absent_input, onnx_constant, onnx_type_of
from ..core.layer import Options, from_arguments

OLDEST_OPSET = 9  # lengths take opset 11, which has Range
INEXPRESSIBLE = {
    "restored": "reset_state, or resets",
    "resets": "resets",
    "decay": "state_decay",
    "scale": "update_scale or zoneout",
    "offsets": "a PackedSequence with reset_after=False or state_dtype; pass the padded input and lengths",
    "groups": "groups",
    "mask": "state_mask, or recurrent_dropout in training mode",
    "gain_hh": "layer_norm",
}
INT32 = 6  # of onnx.TensorProto


def inexpressible(field: str) -> NotImplementedError:
    return NotImplementedError(f"ONNX's GRU operator cannot express {INEXPRESSIBLE[field]}")


def inexpressible_when_packed(settings: CallSettings, masked: bool) -> NotImplementedError:
    """Names the packing only if a padded input would do."""
    used = {"groups": settings.groups > 1, "gain_hh": settings.layer_norm, "mask": masked, "scale": settings.zoneout}
    return inexpressible(next((field for field, value in used.items() if value), "offsets"))


class DynamoGraph:
    """What `translate` needs of an exporter. The values are onnxscript's, and a dtype is ONNX's number for it."""

    def op(self, name: str, *inputs: Any, outputs: int = 1, **attributes: Any) -> Any:
        from onnxscript import opset18

        return getattr(opset18, name)(*inputs, **attributes)

    def integers(self, values: Any) -> Any:
        return self.op("Constant", **{"value_ints" if isinstance(values, list) else "value_int": values})

    def shape(self, value: Any) -> Sequence[int]:
        return value.shape  # type: ignore[no-any-return]

    def dtype(self, value: Any) -> int:
        return int(value.dtype)


class TorchScriptGraph(DynamoGraph):
    def __init__(self, graph: Any) -> None:
        self.graph = graph

    def op(self, name: str, *inputs: Any, outputs: int = 1, **attributes: Any) -> Any:
        typed = {f"{key}_{'s' if isinstance(value, str) else 'i'}": value for key, value in attributes.items()}
        present = [absent_input(self.graph) if value is None else value for value in inputs]
        return self.graph.op(name, *present, outputs=outputs, **typed)

    def integers(self, values: Any) -> Any:
        return self.graph.op("Constant", value_t=torch.tensor(values))

    def shape(self, value: Any) -> Sequence[int]:
        return value.type().varyingSizes()  # type: ignore[no-any-return]

    def dtype(self, value: Any) -> int:
        return onnx_type_of(value)


def translate(graph: DynamoGraph, layer: Any, options: Any) -> tuple[Any, Any, Any]:
    """The operator's three results. A node has one dtype, so a 16-bit layer with an fp32 state is computed in fp32."""
    for field in INEXPRESSIBLE:
        if field in layer._fields and getattr(layer, field) is not None:
            raise inexpressible(field)
    op, integers, directions = graph.op, graph.integers, layer.directions
    gates, hidden = map(int, graph.shape(layer.w_hh))
    if gates != 3 * hidden:
        raise inexpressible("groups")
    inputs = 3 * hidden if layer.w_ih is None else int(graph.shape(layer.w_ih)[1])
    output_dtype = int(options.dtype or graph.dtype(layer.w_hh))
    dtype = int(options.state_dtype or output_dtype)

    def reshape(value: Any, *shape: int) -> Any:
        return op("Reshape", value, integers(list(shape)))

    def cast(value: Any, to: int = dtype) -> Any:
        return op("Cast", value, to=to) if options.dtype or options.state_dtype else value

    def zeros(values: Any = 0) -> Any:
        return op("Cast", integers(values), to=dtype)

    def in_onnx_order(weight: Any, *columns: int) -> Any:
        """From torch's gates, r z n, to z r n, with a first axis for the direction."""
        gates = reshape(zeros([0] * 3 * hidden) if weight is None else cast(weight), 3, hidden, *columns)
        return reshape(op("Gather", gates, integers([1, 0, 2]), axis=0), 1, 3 * hidden, *columns)

    def stacked(weights: Sequence[Any], *columns: int) -> Any:
        return op("Concat", *(in_onnx_order(weight, *columns) for weight in weights), axis=0)

    if layer.w_ih is None:  # the node always projects its input, so it gets the identity
        identity = op("EyeLike", op("ConstantOfShape", integers([inputs, inputs])))
        layer = layer._replace(w_ih=op("Cast", identity, to=dtype))
    w_ih, w_hh, b_ih, b_hh = zip(*map(layer.weights_of, range(directions)), strict=True)
    biases = None if layer.b_ih is None and layer.b_hh is None else op("Concat", stacked(b_ih), stacked(b_hh), axis=1)
    x = cast(reshape(layer.x, 1, -1, inputs) if options.form == "cell" else layer.x)
    hx = None if layer.hx is None else cast(layer.hx if options.form == "stack" else reshape(layer.hx, 1, -1, hidden))
    output, h_n = op(
        "GRU",
        x,
        stacked(w_ih, inputs),
        stacked(w_hh, hidden),
        biases,
        None if layer.lengths is None else op("Cast", layer.lengths, to=INT32),
        hx,
        outputs=2,
        hidden_size=hidden,
        direction="bidirectional" if directions == 2 else "reverse" if options.reverse else "forward",
        linear_before_reset=int(options.reset_after),
    )
    output = reshape(op("Transpose", output, perm=[0, 2, 1, 3]), 0, 0, -1)
    if layer.lengths is not None:  # ONNX defines neither the output past a length nor the state of an empty row
        lengths, steps = reshape(layer.lengths, -1, 1), op("Gather", op("Shape", x), integers(0), axis=0)
        times = reshape(op("Range", integers(0), steps, integers(1)), -1, 1, 1)
        output = op("Where", op("Less", times, lengths), output, zeros())
        h_n = op("Where", op("Equal", lengths, integers(0)), zeros() if hx is None else hx, h_n)
    h_n = h_n if options.form == "stack" else reshape(h_n, -1, hidden)
    unused = op("Cast", op("ConstantOfShape", integers([0])), to=output_dtype)
    return unused if options.form == "cell" else cast(output, output_dtype), h_n, unused


def from_exported_program(*arguments: Any) -> tuple[Any, Any, Any]:
    layer, recorded = from_arguments(arguments)
    return translate(DynamoGraph(), layer, Options._make(recorded))


def from_torchscript(graph: Any, *arguments: Any) -> tuple[Any, Any, Any]:
    layer, recorded = from_arguments([None if value.node().mustBeNone() else value for value in arguments])
    kinds = Options.__annotations__.values()
    options = Options._make(onnx_constant(value, kind) for value, kind in zip(recorded, kinds, strict=True))
    return translate(TorchScriptGraph(graph), layer, options)
