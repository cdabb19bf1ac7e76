"""Turns a layer's tensors into the kernels' records.

Each class here is built once from `TensorInfo`s, where it works out strides and what must be copied, and is then
given the tensors themselves.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from types import NoneType
from typing import Any

import torch
from torch import Tensor

from ..core.internals import empty_on_cpu, empty_on_current_gpu
from ..core.layer import Layer, Options, record
from ..core.signature import contiguous_strides
from ..kernels.records import Batch, Epsilon, Strided, Weights

META = torch.device("meta")


def dense_copy(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Contiguous and aligned, with any lazy negation carried out."""
    return tensor.to(dtype or tensor.dtype, memory_format=torch.contiguous_format, copy=True)


def is_dense(info: Any, batch_major: bool = False) -> bool:
    """Whether a kernel may read this tensor as a contiguous one, with its first two axes swapped if `batch_major`."""
    return info.addressable and (info.transpose() if batch_major else info).contiguous  # type: ignore[no-any-return]


def vector(width: int) -> int:
    """The elements that a stride of `Strided` counts as one."""
    return math.gcd(width, 8)


def allocator(shape: tuple[int, ...] | None, dtype: torch.dtype, device: torch.device) -> Callable[[], Any]:
    """Each call of the result makes a new contiguous tensor, or None for no shape. A GPU must be the current one."""
    if shape is None:
        return NoneType
    if device == META:
        return partial(torch.empty, shape, dtype=dtype, device=device)
    empty = empty_on_cpu if device.index is None else empty_on_current_gpu
    return partial(empty, shape, contiguous_strides(shape), dtype)


def scan_strides(direction: int, group: int, groups: int) -> Any:
    """`Strided.direction`."""
    return direction if groups == 1 else (direction, group)


def sequence_strides(strides: Sequence[int], groups: int, width: int, direction: int | None = None) -> tuple[Any, ...]:
    """`Strided`'s, from a sequence's own. A group is `width` wide, and by default the directions follow each other."""
    unit, direction = vector(width or 1), groups * width if direction is None else direction
    return scan_strides(direction // unit, width // unit, groups), strides[0] // unit, strides[-2] // unit


class SequenceArgument:
    """A ([D,] T, B, ...) or packed ([D,] N, ...) sequence, copied only if the kernels cannot read it in place.

    A mask has no last axis. The output holds its directions side by side in the last axis, each `width` wide
    for each group. The groups share a last axis of size 1.
    """

    def __init__(
        self,
        info: Any,
        groups: int,
        width: int | None = None,
        per_direction: bool = False,
        mask: bool = False,
        copy: bool = False,
    ) -> None:
        shape, strides = ((*info.shape, 1), (*info.strides, 1)) if mask else (info.shape, info.strides)
        group = width or shape[-1] // groups
        in_vectors = (strides[-1] == 1 or shape[-1] == 1) and math.gcd(*strides[:-1]) % vector(group or 1) == 0
        self.copied = copy or not (in_vectors and info.addressable)
        if self.copied:
            strides = contiguous_strides(shape)
        direction = None if width else strides[0] if per_direction and shape[0] > 1 else 0
        self.strides = sequence_strides(strides[per_direction:], groups, group, direction)

    def bind(self, tensor: Tensor) -> Strided:
        return record(Strided, (dense_copy(tensor) if self.copied else tensor, *self.strides))


def buffer_strides(columns: int, layer: Layer, batch_major: bool) -> tuple[Any, int, int]:
    """The strides of one of our own (D * G, N, columns) buffers, whose columns are H-wide slots."""
    position, (steps, rows) = columns // vector(layer.hidden), layer.extent()
    group = position * math.prod(layer.x.shape[:-1])
    direction = scan_strides(layer.groups * group, group, layer.groups)
    if batch_major:
        return direction, position, steps * position
    return direction, position * (rows if layer.offsets is None else 1), position


class LayerArguments:
    """The `Batch` and `Weights` of a layer."""

    def __init__(self, layer: Layer, norm_eps: Epsilon | None) -> None:
        self.extent, self.bidirectional, self.norm_eps = layer.extent(), layer.directions == 2, norm_eps
        self.copied = [Layer._fields[index] for index in DENSE_FIELDS if layer[index] and not is_dense(layer[index])]
        self.resets = layer.resets and SequenceArgument(layer.resets, layer.groups, mask=True)
        self.decay = layer.decay and SequenceArgument(layer.decay, layer.groups)
        self.scale = layer.scale and SequenceArgument(layer.scale, layer.groups, per_direction=True)
        self.restored = layer.restored and SequenceArgument(layer.restored, layer.groups, per_direction=True)
        controlled = layer.lengths or layer.resets or layer.decay or layer.scale or layer.mask
        self.batch = None if controlled else Batch(*self.extent, None, None, None, None, None, None, None, norm_eps)

    def bind(self, layer: Any) -> tuple[Batch, Weights]:
        if self.copied:
            layer = layer._replace(**{name: dense_copy(getattr(layer, name)) for name in self.copied})
        batch = self.batch or Batch(
            *self.extent,
            layer.lengths,
            layer.offsets,
            self.resets and self.resets.bind(layer.resets),
            self.decay and self.decay.bind(layer.decay),
            self.scale and self.scale.bind(layer.scale),
            self.restored and self.restored.bind(layer.restored),
            layer.mask,
            self.norm_eps,
        )
        if self.bidirectional or self.norm_eps:
            directions = [(*layer.weights_of(d), *layer.gains_of(d)) for d in range(1 + self.bidirectional)]
            return batch, Weights(*[None if own[0] is None else own for own in zip(*directions, strict=True)])
        b_ih, b_hh = None if layer.b_ih is None else (layer.b_ih,), None if layer.b_hh is None else (layer.b_hh,)
        return batch, record(Weights, ((layer.w_ih,), (layer.w_hh,), b_ih, b_hh, None, None))


# The fields of `Layer` that the kernels take without strides.
DENSE_FIELDS = [
    index
    for index, name in enumerate(Layer._fields)
    if name.removesuffix("_reverse") in ("lengths", "offsets", "mask", *Weights._fields)
]


class InputMatrix:
    """x as the products want it: contiguous, with its positions in the order of the gate buffers."""

    def __init__(self, info: Any, options: Options, cast: bool) -> None:
        self.shape = (math.prod(info.shape[:-1]), info.shape[-1])
        self.batch_major, self.dtype = options.batch_major, options.dtype if cast else info.dtype
        self.copied = self.dtype != info.dtype or not is_dense(info, self.batch_major)

    def memory(self, x: Tensor) -> Tensor:
        """Enough for a kernel, which takes only the pointer."""
        return dense_copy(x.transpose(0, 1) if self.batch_major else x, self.dtype) if self.copied else x

    def __call__(self, x: Tensor) -> Tensor:
        """(N, G * I)."""
        return self.memory(x).as_strided(self.shape, (self.shape[1], 1))
