"""Argument errors, raised before any kernel starts. Where `nn.GRU` has the same error, they have its type.

A check that needs no values takes a `TensorInfo` as well as a tensor.
"""

import numbers
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from .features import CONTROLS, GAINS, CallSettings, Control, Controls
from .internals import assert_in_graph, is_eager
from .layer import NORM_EPS, Layer, Options, result_shapes
from .signature import TensorInfo

AUTOCAST_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
WEIGHT_NAMES = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
OWNERS = {"stack": "GRU", "single": "gru", "cell": "GRUCell"}
SMALLEST_EPS, LARGEST_EPS = 1e-30, 1e30  # the statistics are in fp32, which holds little more


def is_number(value: object) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def check_settings(
    reset_after: bool = True,
    state_dtype: torch.dtype | None = None,
    zoneout: float = 0.0,
    recurrent_dropout: float = 0.0,
    layer_norm: str | None = None,
    norm_eps: float = NORM_EPS,
) -> None:
    if not isinstance(reset_after, bool):
        raise TypeError(f"reset_after should be of type bool, got {type(reset_after).__name__}")
    if state_dtype not in (None, torch.float32):
        raise ValueError(f"state_dtype must be None or torch.float32, got {state_dtype}")
    for name, probability in (("zoneout", zoneout), ("recurrent_dropout", recurrent_dropout)):
        if not (is_number(probability) and 0 <= probability <= 1):
            raise ValueError(f"{name} should be a number in range [0, 1], got {probability!r}")
    if layer_norm not in tuple(GAINS):
        raise ValueError(f'layer_norm must be None, "separate" or "joint", got {layer_norm!r}')
    if not (is_number(norm_eps) and SMALLEST_EPS <= norm_eps <= LARGEST_EPS):
        raise ValueError(f"norm_eps should be a number in range [{SMALLEST_EPS}, {LARGEST_EPS}], got {norm_eps!r}")
    if layer_norm and not reset_after:
        raise ValueError(
            "layer_norm cannot be combined with reset_after=False: the norm spans all three gates, "
            "but then the candidate's product needs the reset gate first"
        )


def check_groups(groups: int, **sizes: int) -> None:
    if isinstance(groups, bool) or not isinstance(groups, numbers.Integral):
        raise TypeError(f"groups should be of type int, got {type(groups).__name__}")
    if groups < 1:
        raise ValueError(f"groups must be greater than zero, got {groups}")
    for name, size in sizes.items():
        if groups > 1 and size % groups:
            raise ValueError(f"{name} is the total of all groups, so groups={groups} must divide it, got {size}")


def state_dtype_for(dtype: torch.dtype, setting: torch.dtype | None) -> torch.dtype:
    return dtype if setting is None or dtype not in AUTOCAST_DTYPES else setting


def check_dimensions(owner: str, name: str, tensor: Tensor, allowed: tuple[int, ...]) -> None:
    check_is_tensor(name, tensor, AttributeError)
    if len(tensor.shape) not in allowed:
        expected = " or ".join(f"{count}D" for count in allowed)
        raise ValueError(f"{owner}: Expected {name} to be {expected}, got {len(tensor.shape)}D instead")


def check_input(
    x: Tensor, w_ih: Tensor | None, w_hh: Tensor, groups: int, autocast: bool, dtype_error: type[Exception] = ValueError
) -> None:
    dtype, expected = x.dtype, (w_hh if w_ih is None else w_ih).dtype
    if dtype != expected and not (autocast and dtype in AUTOCAST_DTYPES and expected in AUTOCAST_DTYPES):
        error = RuntimeError if autocast else dtype_error
        raise error(f"input must have the weights' dtype. Expected {expected}, got {dtype}")
    if not (dtype.is_floating_point or dtype.is_complex):
        raise RuntimeError(f"Expected a floating-point input, got {dtype}")
    if w_ih is None:
        if x.shape[-1] != (gates := 3 * min(w_hh.shape)):
            raise RuntimeError(
                f"with weight_ih=None the input is already projected, so input.size(-1) must be 3 * hidden_size. "
                f"Expected {gates}, got {x.shape[-1]}"
            )
    elif x.shape[-1] != (inputs := groups * w_ih.shape[-1]):
        raise RuntimeError(
            f"input.size(-1) must be equal to input_size. Expected {inputs}, got {x.shape[-1]} "
            f"(weight_ih is (3 * hidden_size, input_size{' / groups' * (groups > 1)}), here {tuple(w_ih.shape)})"
        )


def check_tensor(
    name: str,
    tensor: Any,
    shape: Sequence[int],
    dtypes: tuple[torch.dtype, ...],
    device: torch.device,
    type_error: type[Exception] = TypeError,
) -> None:
    if type(tensor) is not TensorInfo:
        check_is_tensor(name, tensor, type_error)
    if tensor.shape != shape:
        raise RuntimeError(f"Expected {name} size {tuple(shape)}, got {tuple(tensor.shape)}")
    if tensor.dtype not in dtypes:
        expected = " or ".join(str(dtype) for dtype in dict.fromkeys(dtypes))
        raise RuntimeError(f"Expected {name} dtype {expected}, got {tensor.dtype}")
    if tensor.device != device:
        raise RuntimeError(f"Expected {name} on the input's device, {device}, got {tensor.device}")


def check_weights(
    weights: Sequence[Tensor | None],
    inputs: int | None,
    hidden: int,
    groups: int,
    dtypes: tuple[torch.dtype, ...],
    device: torch.device,
) -> None:
    """Four for each direction, of which the biases may be None. So is weight_ih, if `inputs` is. Sizes are totals."""
    gates = 3 * hidden
    for first in range(0, len(weights), 4):
        w_ih, w_hh, b_ih, b_hh = weights[first : first + 4]
        if inputs is not None:
            check_tensor("weight_ih", w_ih, (gates, inputs // groups), dtypes, device)
        check_tensor("weight_hh", w_hh, (gates, hidden // groups), dtypes, device)
        if b_ih is not None:
            check_tensor("bias_ih", b_ih, (gates,), dtypes, device)
        if b_hh is not None:
            check_tensor("bias_hh", b_hh, (gates,), dtypes, device)


def check_norm(
    form: str, gains: Sequence[Any], projected: bool, hidden: int, dtypes: tuple[torch.dtype, ...], device: torch.device
) -> None:
    """`gains` has gain_ih and gain_hh for each direction. The joint form lacks the first."""
    if projected:
        raise ValueError("layer_norm cannot be combined with an input that is already projected (weight_ih=None)")
    for gain_ih, gain_hh in zip(gains[::2], gains[1::2], strict=True):
        if form == "separate":
            check_tensor("gain_ih", gain_ih, (3 * hidden,), dtypes, device)
        check_tensor("gain_hh" if form == "separate" else "gain", gain_hh, (3 * hidden,), dtypes, device)


def check_steps(steps: int) -> None:
    if steps == 0:
        raise RuntimeError("Expected sequence length to be larger than 0, got 0")


def check_packed(packed: PackedSequence) -> int:
    """Returns the batch size."""
    data, sizes = packed.data, packed.batch_sizes
    if data.dim() != 2:
        raise RuntimeError(f"a PackedSequence's data must have 2 dimensions, got {data.dim()}")
    if sizes.dim() != 1 or sizes.dtype != torch.int64:
        raise RuntimeError(f"Expected batch_sizes to be 1D torch.int64, got {sizes.dim()}D {sizes.dtype}")
    if sizes.numel() == 0:
        raise IndexError("Expected a PackedSequence of at least one step, got empty batch_sizes")
    values = sizes.tolist()
    if values != sorted(values, reverse=True) or values[-1] < 1:
        raise RuntimeError(f"Expected batch_sizes that are positive and never grow, got {sizes}")
    if sum(values) != data.shape[0]:
        raise RuntimeError(f"Expected batch_sizes to add up to the data's {data.shape[0]} rows, got {sum(values)}")
    for name, indices in (("sorted_indices", packed.sorted_indices), ("unsorted_indices", packed.unsorted_indices)):
        if indices is not None and indices.shape != (values[0],):
            raise RuntimeError(f"Expected {name} size {(values[0],)}, got {tuple(indices.shape)}")
    return int(values[0])


def check_is_tensor(name: str, value: object, error: type[Exception] = TypeError) -> None:
    if not isinstance(value, (TensorInfo, Tensor)):
        advice = "; torch.fx needs torch's own layers, from tritongru.revert" * isinstance(value, torch.fx.Proxy)
        raise error(f"{name} must be a tensor, got {type(value).__name__}{advice}")


def as_controls(values: Sequence[Any]) -> Controls:
    """Like `pack_padded_sequence`, this takes lists and arrays as lengths too."""
    controls = Controls(*values)
    if controls.lengths is None or isinstance(controls.lengths, Tensor):
        return controls
    return controls._replace(lengths=as_lengths(controls.lengths))


def as_lengths(lengths: Any) -> Tensor:
    try:
        values = lengths.tolist() if hasattr(lengths, "tolist") else lengths  # torch refuses a reversed array
        return torch.tensor(values, device="cpu", dtype=torch.int64 if values == [] else None)
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"lengths must be a tensor or a sequence of integers, got {lengths!r}") from error


def check_length_range(lengths: Tensor, steps: int) -> None:
    """For lengths on the CPU. On a GPU this would wait for it, so there a row that is out of range comes out NaN."""
    if not is_eager((lengths,)):
        in_range = (lengths >= 0) & (lengths.long() <= steps)
        assert_in_graph(in_range.all(), "lengths must be between 0 and the input's steps")
    elif lengths.numel():
        low, high = map(int, torch.func.debug_unwrap(lengths).aminmax())  # under vmap, those of every sample
        if low < 0 or high > steps:
            raise ValueError(f"lengths must be between 0 and the input's {steps} steps, got {low if low < 0 else high}")


def check_control(
    control: Control,
    value: Any,
    shapes: Sequence[tuple[int, ...]],
    dtypes: tuple[torch.dtype, ...],
    device: torch.device,
) -> None:
    """The value may have any of the `shapes`, and the weights any of the `dtypes`."""
    name = control.name
    check_is_tensor(name, value)
    if control.kind == "lengths":
        check_tensor(name, value, shapes[0], INTEGERS, value.device if value.device.type == "cpu" else device)
    elif not any(value.shape == shape for shape in shapes if len(shape) == len(value.shape)):
        raise RuntimeError(
            f"Expected {name} size {' or '.join(str(shape) for shape in shapes)}, got {tuple(value.shape)}"
        )
    elif control.kind == "mask":
        if value.dtype != torch.bool:  # projects disagree on what 1 means
            raise RuntimeError(
                f"Expected {name} dtype torch.bool, got {value.dtype}. Pass {name}=(mask != 0) if your mask is 1 where "
                f"the state is reset, or {name}=(mask == 0) if it is 1 where the state is kept"
            )
        check_tensor(name, value, value.shape, (torch.bool,), device)
    else:
        check_tensor(name, value, value.shape, (*dtypes, torch.promote_types(dtypes[0], torch.float32)), device)


def declared_sizes(settings: CallSettings, weights: Sequence[Any]) -> tuple[int | None, int]:
    """I, or None for a projected input, and H. Like torch's cell, ours goes by its weights alone."""
    if settings.sizes is not None:
        return settings.sizes
    projected = settings.form == "single" and weights[0] is None
    for name, weight in list(zip(WEIGHT_NAMES, weights[:2], strict=False))[projected:]:
        check_is_tensor(name, weight, TypeError if settings.form == "cell" else AttributeError)
        check_dimensions(OWNERS[settings.form], name, weight, (2,))
    inputs = None if projected else settings.groups * weights[0].shape[1]
    hidden = settings.groups * min(weights[1].shape)  # so that a transposed weight_hh gets the blame
    if settings.form == "single" and (inputs == 0 or hidden == 0):
        raise ValueError(f"input and hidden sizes must be greater than zero, got {inputs} and {hidden}")
    return inputs, hidden


def check_call(
    settings: CallSettings,
    autocast: torch.dtype | None,
    x: Any,
    hx: Any,
    controls: Controls | None,
    weights: Sequence[Any],
) -> torch.dtype:
    """Check a public call's arguments as the user gave them. Returns the dtype of its products and output."""
    owner, is_cell = OWNERS[settings.form], settings.form == "cell"
    check_dimensions(owner, "input", x, (1, 2) if is_cell else (2, 3))
    (inputs, hidden), directions = declared_sizes(settings, weights), 1 + settings.bidirectional
    if inputs is not None:
        check_is_tensor("weight_ih", weights[0], AttributeError)
    dtype_error = RuntimeError if is_cell else ValueError
    check_input(x, weights[0], weights[1], settings.groups, autocast is not None, dtype_error)
    dtype, dtypes = (autocast, AUTOCAST_DTYPES) if autocast and x.dtype in AUTOCAST_DTYPES else (x.dtype, (x.dtype,))
    (*positions, _), device = x.shape, x.device
    if is_cell:
        steps, rows = 1, positions
    elif settings.packed:
        steps, rows = 0, [settings.packed.rows]
    else:
        steps, *rows = positions[::-1] if settings.batch_first else positions
        check_steps(steps)
    expected = settings.layers * directions * ((4 if settings.bias else 2) + GAINS[settings.layer_norm])
    if len(weights) != expected:
        raise RuntimeError(f"Expected {expected} weights for {settings.layers} layer(s), got {len(weights)}")
    for index in range(settings.layers):
        own = settings.weights_of(index, weights)[: 4 * directions]
        check_weights(own, directions * hidden if index else inputs, hidden, settings.groups, dtypes, device)
        if form := settings.layer_norm:
            check_settings(settings.reset_after, layer_norm=form, norm_eps=settings.norm_eps)
            gains = settings.gains_of(index, weights)[: 2 * directions]
            check_norm(form, gains, inputs is None, hidden, dtypes, device)
    shape = (settings.layers * directions, *rows, hidden) if settings.form == "stack" else (*rows, hidden)
    if hx is not None:
        if is_cell:
            check_dimensions(owner, "hidden", hx, (1, 2))
        allowed = (*dtypes, state_dtype_for(dtype, settings.state_dtype))
        check_tensor("hidden", hx, shape, allowed, device, AttributeError)
    for control, value in zip(CONTROLS, controls, strict=True) if controls else ():
        if value is not None:
            if settings.packed and control.kind != "constant":
                raise ValueError(
                    f"{control.name} cannot be combined with a PackedSequence: pass the padded input and lengths"
                )
            if control.needs and getattr(controls, control.needs) is None:
                raise ValueError(f"{control.name} does nothing without {control.needs}")
            shapes = {
                "lengths": [tuple(rows)],
                "mask": [tuple(positions), (*positions, 1)],
                "factor": [(*positions, 1), (*positions, hidden)],
                "state": [shape, (steps, *shape)],
                "constant": [shape],
            }
            check_control(control, value, shapes[control.kind], dtypes, device)
    return dtype


def check_layer(layer: Layer, options: Options, autocast: bool) -> None:
    """For the op in a recorded graph, which gets any tensors and has none of the checks that ran when it was traced."""
    x, packed = layer.x, layer.offsets is not None
    check_dimensions("GRU", "input", x, (2 if packed or options.form == "cell" else 3,))
    dtypes = AUTOCAST_DTYPES if autocast and options.dtype in AUTOCAST_DTYPES else (options.dtype,)
    check_dimensions("GRU", "weight_hh", layer.w_hh, (2,))
    groups = 1 if layer.w_ih is None else layer.groups
    check_input(x, layer.w_ih, layer.w_hh, groups, autocast)
    hidden = groups * layer.hidden
    (steps, rows), positions, device = layer.extent(), x.shape[:-1], x.device
    check_steps(steps)
    projected = layer.w_ih is None and layer.directions == 1 and options.form == "single"
    check_weights(layer.weights, None if projected else x.shape[-1], hidden, groups, dtypes, device)
    if layer.norm:
        check_settings(options.reset_after, layer_norm=layer.norm, norm_eps=options.norm_eps)
        gains = [gain for direction in range(layer.directions) for gain in layer.gains_of(direction)]
        check_norm(layer.norm, gains, projected, hidden, dtypes, device)
    state_shape = result_shapes(layer, options).h_n
    if layer.hx is not None:
        check_tensor("hidden", layer.hx, state_shape, (*dtypes, options.state_dtype), device)
    if packed:
        check_tensor("batch_sizes", layer.offsets, (steps,), (torch.int64,), device)
    for control in CONTROLS:
        if (value := getattr(layer, control.field)) is None:
            continue
        if control.kind == "lengths":
            check_tensor(control.name, value, (rows,), (torch.int64,), device)
        else:
            copies = (1 if value.shape[:1] == (1,) else layer.directions,) * control.per_direction
            shapes = {
                "mask": [tuple(positions)],
                "factor": [(*copies, *positions, 1), (*copies, *positions, hidden)],
                "state": [(layer.directions, steps, rows, hidden)],
                "constant": [state_shape],
            }
            check_control(control, value, shapes[control.kind], dtypes, device)


def check_backward(layer: Layer, options: Options, saved: Any, d_output: Any, d_h_n: Any) -> None:
    shapes, device = result_shapes(layer, options), layer.x.device
    for name, tensor, shape, dtype in (
        ("the saved values", saved, shapes.saved, options.dtype),
        ("the output's gradient", d_output, shapes.output, options.dtype),
        ("h_n's gradient", d_h_n, shapes.h_n, options.state_dtype),
    ):
        if tensor is not None:
            check_tensor(name, tensor, shape or (), (dtype,), device)
