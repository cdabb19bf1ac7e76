"""What may be known of a tensor without its values. Calls whose tensors agree in all of it run the same way."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .internals import tensor_guard
from .layer import record

ALIGNMENT = 16  # bytes, of every pointer that a kernel gets


class TensorInfo(NamedTuple):
    """Takes a tensor's place while a call is checked and prepared, so that neither can depend on anything else."""

    shape: torch.Size
    strides: tuple[int, ...]
    contiguous: bool
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool
    addressable: bool  # a kernel may be given its own pointer: it is aligned, and torch has not negated it lazily

    def stride(self) -> tuple[int, ...]:
        return self.strides

    def transpose(self) -> "TensorInfo":
        """With the first two of its three axes swapped."""
        (first, second, last), strides = self.shape, (self.strides[1], self.strides[0], self.strides[2])
        shape = torch.Size((second, first, last))
        axes = zip(shape, strides, contiguous_strides(shape), strict=True)
        return TensorInfo(shape, strides, all(size == 1 or own == dense for size, own, dense in axes), *self[3:])


def contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    """For one to four axes."""
    a, b, c = (1, 1, *shape)[-3:]
    return (a * b * c, b * c, c, 1)[-len(shape) :]


def describe(tensors: Iterable[Tensor | None]) -> list[Any]:
    """Each tensor's `TensorInfo`. They are typed loosely so that they fit records of tensors."""
    infos: list[Any] = []
    for t in tensors:
        if t is None:
            infos.append(None)
        else:
            addressable = not t.is_neg() and ((t.data_ptr() or 1) % ALIGNMENT == 0 or t.is_meta)
            fields = t.shape, t.stride(), t.is_contiguous(), t.dtype, t.device, t.requires_grad, addressable
            infos.append(record(TensorInfo, fields))
    return infos


def aligned(tensors: Iterable[Tensor]) -> bool:
    """A tensor with no memory, such as the zeros that autograd gives as `sgn`'s gradient, counts as misaligned."""
    for tensor in tensors:  # noqa: SIM110  # a generator is slower
        if (tensor.data_ptr() or 1) % ALIGNMENT:
            return False
    return True


def guard_for(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """A quick test that other tensors, which must not be nested, are described as these are, apart from alignment."""
    if len({*map(id, tensors)}) == len(tensors):
        return tensor_guard(tensors)
    guards = [tensor_guard([tensor]) for tensor in tensors]  # one guard would decline a tensor that comes twice
    return lambda *others: all(guard(other) for guard, other in zip(guards, others, strict=True))
