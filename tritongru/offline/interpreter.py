"""Runs the kernels' real source on the CPU, under TRITON_INTERPRET=1, with every access checked against its buffers.

It also holds the interpreted half of `kernels.dialect`: Gluon without its layouts, and the inline assembly's meaning.
"""

import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl

from . import interleave, patches

jit = triton.jit
seed = 0  # of the interleaving of a cooperative launch's programs
_one_at_a_time = threading.Lock()  # the interpreter's state is global


class CheckedMemory:
    """The interpreter's global memory. An access must lie within one of the launch's tensors."""

    def __init__(self, tensors: list[torch.Tensor]) -> None:
        self.extents = []
        for tensor in filter(torch.Tensor.numel, tensors):
            if tensor.data_ptr() % 16:
                raise ValueError("a kernel was given a misaligned pointer")
            last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
            self.extents.append((tensor.data_ptr(), tensor.data_ptr() + last * tensor.itemsize))

    def __getattr__(self, name: str) -> Any:
        return getattr(patches.raw_memory, name)

    def checked(self, pointers: np.ndarray, mask: np.ndarray) -> np.ndarray:
        """Returns the mask as bools: the interpreter leaves some masks as integers, which Triton 3.9 then refuses."""
        mask = mask.astype(bool)
        used = pointers[np.broadcast_to(mask, pointers.shape)]
        if used.size:
            low, high = int(used.min()), int(used.max())
            if not any(first <= low and high <= last for first, last in self.extents):
                raise IndexError(f"out of bounds: [{low:#x}, {high:#x}] is within none of the launch's tensors")
        return mask

    def load(self, pointers: np.ndarray, mask: np.ndarray, *rest: Any) -> Any:
        mask = self.checked(pointers, mask)
        return patches.raw_memory.load(pointers, mask, *rest)

    def store(self, pointers: np.ndarray, values: np.ndarray, mask: np.ndarray) -> None:
        mask = self.checked(pointers, mask)
        if program := interleave.current():  # other programs may see a part of a tile before the rest
            late = np.random.default_rng(program.scheduler.random.getrandbits(32)).random(pointers.shape) < 0.05
            patches.raw_memory.store(pointers, values, mask & ~late)
            interleave.stored()
            mask = mask & late
        patches.raw_memory.store(pointers, values, mask)
        interleave.stored()

    def atomic_rmw(self, op: Any, pointers: np.ndarray, values: np.ndarray, mask: np.ndarray, *rest: Any) -> Any:
        mask = self.checked(pointers, mask)
        old = patches.raw_memory.atomic_rmw(op, pointers, values, mask, *rest)
        if values.any():  # adding zero is a poll
            interleave.stored()
        return old


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, tuple):
        for item in value:
            yield from tensors_in(item)


def interpret(
    kernel: Any, grid: tuple[int, int, int], arguments: tuple[Any, ...], cooperative: bool, cluster: int = 0
) -> None:
    """With a `cluster` size, the grid's first size counts clusters, and they run one after the other."""

    def run(programs: list[tuple[Callable[[], None], Callable[[], None]]]) -> None:
        if together := len(programs) if cooperative else cluster:
            for first in range(0, len(programs), together):
                interleave.Scheduler(seed + first).run(programs[first : first + together])
            return
        for body, make_current in programs:
            make_current()
            body()

    with _one_at_a_time, patches.mended(CheckedMemory(list(tensors_in(arguments)))):
        patches.execute(kernel, (grid[0] * max(1, cluster), *grid[1:]), arguments, run)


class SharedBuffer:
    """Reading one before writing it raises."""

    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype

    def store(self, value: Any) -> None:
        self.value = value

    def load(self, layout: None) -> Any:
        return self.value

    def slice(self, start: int, length: int) -> "SharedBuffer":
        part = SharedBuffer(self.dtype)
        shape = [length, *self.value.shape[1:]]
        values = patches.values_of(self.value)[start : start + length]
        part.store(patches.with_values(tl.full(shape, 0, self.dtype), values))
        return part


class LayoutFree:
    """Stands in for `gluon.language`."""

    def arange(self, start: int, end: int, layout: None) -> Any:
        return tl.arange(start, end)

    def full(self, shape: list[int], value: float, dtype: Any, layout: None) -> Any:
        return tl.full(shape, value, dtype)

    def max(self, value: Any, axis: int) -> Any:
        """As on a GPU, a NaN is passed over. The sum only lends its shape."""
        largest = np.fmax.reduce(patches.values_of(value), axis)
        return patches.with_values(tl.sum(value, axis), np.atleast_1d(largest))

    def to_tensor(self, value: Any) -> Any:
        return tl.cast(value, tl.int32)

    def convert_layout(self, value: Any, layout: None, assert_trivial: bool) -> Any:
        return value

    def allocate_shared_memory(self, dtype: Any, shape: list[int], layout: None) -> SharedBuffer:
        return SharedBuffer(dtype)

    def __getattr__(self, name: str) -> Any:
        return (lambda *arguments: None) if name.endswith("Layout") else getattr(tl, name)


gl = LayoutFree()


def barrier() -> None:
    """An interpreted program is one thread."""


def mma(a: Any, b: Any, total: Any, precision: str) -> Any:
    return tl.dot(a, b, total, precision)


def exp2(x: Any) -> Any:
    return tl.exp2(x)


def reciprocal(x: Any) -> Any:
    return 1 / x


def inverse_sqrt(x: Any) -> Any:
    return 1 / tl.sqrt(x)


def opaque(x: Any) -> Any:
    return x


def round_tf32(x: Any) -> Any:
    values = np.ascontiguousarray(patches.values_of(x))
    rounded = ((values.view(np.uint32) + np.uint32(0x1000)) & np.uint32(0xFFFFE000)).view(np.float32)
    return patches.with_values(x, np.where(np.isfinite(values), rounded, values))


def prefetch(pointers: Any, mask: Any) -> None:
    tl.load(pointers, mask)  # for the bounds check


def store_relaxed(pointers: Any, words: Any) -> None:
    tl.store(pointers.to(tl.pointer_type(words.dtype)), words)


def unwritten(values: np.ndarray) -> bool:
    """Whether a word of a polled tile, whose axis 1 is contiguous in memory, has all bits set."""
    return bool((np.ascontiguousarray(np.moveaxis(values, 1, 2)).view(np.int32) == -1).any())


def poll(
    pointers: Any,
    count: int,
    stride: int,
    vector: int,
    scale_pointers: Any = None,
    scales: int = 0,
    scale_stride: int = 0,
) -> tuple[Any, ...]:
    size = pointers.dtype.element_ty.primitive_bitwidth // 8
    addresses = np.moveaxis(patches.values_of(pointers), 1, 2).reshape(-1, vector)
    vector_bytes = int(vector) * size  # a tile's shape holds constexprs
    if (addresses[:, 0] % vector_bytes).any() or stride * size % vector_bytes or (np.diff(addresses) != size).any():
        raise ValueError("poll needs contiguous, aligned vectors")
    tiles = []
    for at in [pointers + i * stride for i in range(count)] + [
        scale_pointers + i * scale_stride for i in range(scales)
    ]:
        while unwritten(patches.values_of(tile := tl.load(at))):
            interleave.wait()
        tiles.append(tile)
    return tuple(tiles)


def keep_waiting(tries: Any) -> Any:
    interleave.wait()
    return tries + 1
