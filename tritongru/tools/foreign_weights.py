"""Layers from Keras's and ONNX's. Values are only moved, so the conversion is exact.

Both order the gates z, r, n where torch has r, z, n. An option that changes the equations is honoured or refused.
"""

import numbers
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..checkpoints import MARKER
from ..core.checks import WEIGHT_NAMES
from ..modules import GRU

# The only value that our layer can express, for each option of a Keras GRU. These are Keras's defaults too.
KERAS_FIXED = {"activation": "tanh", "recurrent_activation": "sigmoid", "stateful": False}
KERAS_TRAINING_ONLY = ("dropout", "_regularizer", "_constraint")  # how these options' names end
OUR_DROPOUT = (
    ". You may set the layer's recurrent_dropout, whose gates share one mask where Keras's each have their own"
)
ONNX_DIRECTIONS = {1: "forward", 2: "bidirectional"}
# Sigmoid and Tanh read no alpha or beta, and `output_sequence`, of the first opsets, only makes an output optional.
ONNX_INERT = ("activation_alpha", "activation_beta", "output_sequence")
REVERSED = "import the weights alone, and flip the input in time"


def own_copy(array: Any) -> Tensor:
    if isinstance(array, np.ndarray):
        if array.dtype.name == "bfloat16":  # from ml_dtypes, which torch cannot read
            return torch.from_numpy(array.astype(np.float32)).bfloat16()
        return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C"))
    return torch.asarray(array, copy=True, requires_grad=False)


def require(name: str, value: Any, supported: Any, advice: str = "") -> None:
    if value != supported:
        raise ValueError(f"tritongru.GRU cannot express {name}={value!r}, only {supported!r}{advice and ': '}{advice}")


def expect(name: str, tensor: Tensor, *shapes: tuple[int, ...]) -> None:
    if tensor.shape not in shapes:
        raise ValueError(f"Expected {name} of shape {' or '.join(map(str, shapes))}, got {tuple(tensor.shape)}")


def sizes(name: str, tensor: Tensor, dimensions: int) -> torch.Size:
    if tensor.dim() != dimensions:
        raise ValueError(f"Expected {name} to be {dimensions}D, got shape {tuple(tensor.shape)}")
    return tensor.shape


def build(directions: list[list[Tensor]], reset_after: bool, batch_first: bool) -> GRU:
    """Each direction has torch's two or four weights, in the gate order z, r, n. No random numbers are drawn."""
    w_ih, w_hh, *biases = directions[0]
    state = {} if reset_after else {MARKER: w_ih.new_ones(())}
    for suffix, weights in zip(("_l0", "_l0_reverse"), directions, strict=False):
        for name, weight in zip(WEIGHT_NAMES, weights, strict=False):
            if weight.dtype != w_ih.dtype or not weight.is_floating_point():
                raise ValueError(f"Expected weights of one floating-point dtype, got {w_ih.dtype} and {weight.dtype}")
            z, r, n = weight.chunk(3)
            state[name + suffix] = torch.cat((r, z, n)).contiguous()
    module = GRU(
        w_ih.shape[1],
        w_hh.shape[1],
        bias=bool(biases),
        batch_first=batch_first,
        bidirectional=len(directions) == 2,
        reset_after=reset_after,
        device="meta",
    )
    module.load_state_dict(state, assign=True)
    return module


def keras_directions(config: dict[str, Any]) -> list[dict[str, Any]]:
    """The options of each direction of a `GRU`, an `RNN` around a `GRUCell`, or a `Bidirectional` of those."""
    if "layer" in config and "merge_mode" in config:
        require("merge_mode", config["merge_mode"], "concat", "pass get_weights(), and merge the halves")
        (forward,) = keras_directions(config["layer"]["config"])
        if backward := config.get("backward_layer"):
            return [forward, *keras_directions(backward["config"])]
        return [forward, forward | {"go_backwards": True}]
    return [config | config["cell"]["config"] if "cell" in config else config]


def from_keras(weights: Any, *, reset_after: bool | None = None) -> GRU:
    """The batch-first layer for a Keras `GRU`, or a `Bidirectional` one. Raises for an option that it cannot express.

    A list from `get_weights()` is taken to have had Keras's default options, and its bias's shape shows the reset
    placement. If it has no bias, pass the Keras layer's `reset_after`.
    """
    if not hasattr(weights, "get_config"):
        return from_keras_arrays(weights, reset_after, batch_first=True)
    config = weights.get_config()
    directions = keras_directions(config)
    first = directions[0]
    if not first.keys() & {"reset_after", "recurrent_activation"}:  # an LSTM is told by its shapes
        raise TypeError(f"Expected a Keras GRU layer, or a Bidirectional one, got {type(weights).__name__}")
    reset_after = first.get("reset_after") if reset_after is None else reset_after
    for backward, options in enumerate(directions):
        require("go_backwards", bool(options.get("go_backwards")), bool(backward), REVERSED)
        for name, supported in KERAS_FIXED.items():
            require(name, options.get(name, supported), supported)
        for name, same in (("reset_after", reset_after), ("use_bias", first.get("use_bias"))):
            if options.get(name, same) != same:
                raise ValueError(f"Expected {name}={same} in each direction, but the Keras layer has {options[name]}")
    if not (arrays := weights.get_weights()):
        raise ValueError("the Keras layer has no weights yet: build or call it first")
    module = from_keras_arrays(arrays, reset_after, batch_first=not first.get("time_major"))
    if lost := sorted({k for each in directions for k, v in each.items() if v and k.endswith(KERAS_TRAINING_ONLY)}):
        message = f"tritongru.from_keras leaves out what acts only in training: {', '.join(lost)}"
        warnings.warn(message + OUR_DROPOUT * ("recurrent_dropout" in lost), stacklevel=2)
    return module.requires_grad_(config.get("trainable", True))


def from_keras_arrays(weights: Sequence[Any], reset_after: bool | None, batch_first: bool) -> GRU:
    if len(weights) not in (2, 3, 4, 6):
        raise ValueError(
            f"Expected kernel, recurrent_kernel and perhaps bias for one or two directions, got {len(weights)} arrays"
        )
    tensors, count = [own_copy(array) for array in weights], 2 if len(weights) % 3 else 3
    inputs, hidden = sizes("kernel", tensors[0], 2)[0], sizes("recurrent_kernel", tensors[1], 2)[0]
    if reset_after is None:
        if count == 2:
            raise ValueError("weights without a bias do not show their reset placement: pass the layer's reset_after")
        reset_after = tensors[2].dim() == 2
    directions = []
    for first in range(0, len(tensors), count):
        kernel, recurrent_kernel, *biases = tensors[first : first + count]
        expect("kernel", kernel, (inputs, 3 * hidden))
        expect("recurrent_kernel", recurrent_kernel, (hidden, 3 * hidden))
        if biases:
            bias = biases[0]
            expect(f"a bias for reset_after={reset_after}", bias, (2, 3 * hidden) if reset_after else (3 * hidden,))
            biases = list(bias) if reset_after else [bias, torch.zeros_like(bias)]
        directions.append([kernel.T, recurrent_kernel.T, *biases])
    return build(directions, reset_after, batch_first)


def onnx_value(value: Any) -> Any:
    """What an `AttributeProto` or a `TensorProto` holds, with text in place of bytes."""
    if hasattr(value, "DESCRIPTOR"):
        import onnx

        read = onnx.numpy_helper.to_array if isinstance(value, onnx.TensorProto) else onnx.helper.get_attribute_value
        value = read(value)
    if isinstance(value, list | tuple):
        return [onnx_value(item) for item in value]
    return value.decode() if isinstance(value, bytes) else value


def onnx_flag(given: dict[str, Any], name: str) -> bool:
    value = given.pop(name, 0)
    if not isinstance(value, numbers.Integral | np.bool_):
        raise TypeError(f"{name} must be 0 or 1, or the node's AttributeProto, got {value!r}")
    if value not in (0, 1):
        raise ValueError(f"{name} must be 0 or 1, got {value}")
    return bool(value)


def from_onnx(W: Any, R: Any, B: Any = None, **attributes: Any) -> GRU:
    """The layer for an ONNX `GRU` node, from its inputs W, R and B and every attribute that it has, by name.

    Raises for an attribute that the layer cannot express. As in ONNX, `linear_before_reset` is 0 unless it is given.
    """
    w, r = own_copy(onnx_value(W)), own_copy(onnx_value(R))
    (count, _, inputs), hidden = sizes("W", w, 3), sizes("R", r, 3)[2]
    expect("W", w, (1, 3 * hidden, inputs), (2, 3 * hidden, inputs))
    expect("R", r, (count, 3 * hidden, hidden))
    given = {name: onnx_value(value) for name, value in attributes.items() if name not in ONNX_INERT}
    reset_after, batch_first = onnx_flag(given, "linear_before_reset"), onnx_flag(given, "layout")
    if given.get("direction") == "reverse":
        require("direction", "reverse", "forward", REVERSED)
    for name, shown in (("direction", ONNX_DIRECTIONS[count]), ("hidden_size", hidden)):
        if (value := given.pop(name, shown)) != shown:
            raise ValueError(f"{name} is {value!r}, but R of shape {tuple(r.shape)} is for {shown!r}")
    activations = ["Sigmoid", "Tanh"] * count
    require("activations", [str(name).capitalize() for name in given.pop("activations", activations)], activations)
    require("clip", given.pop("clip", None), None)
    if given:
        raise TypeError(f"ONNX's GRU has no attribute {', '.join(given)}")
    parts = [w, r]
    if B is not None:
        b = own_copy(onnx_value(B))
        expect("B", b, (count, 6 * hidden))
        parts += b.chunk(2, 1)
    return build([[part[d] for part in parts] for d in range(count)], reset_after, batch_first)
