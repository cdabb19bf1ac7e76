"""The records of planning: a `Problem` describes a call, and a `Plan` the engine and tiles that serve it."""

from typing import NamedTuple

import torch

from ..core.layer import Layer

ENGINES = ("resident", "sharded", "streamed")
DTYPES = {
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "tf32": torch.float32,
    "fp32": torch.float32,
    "fp64": torch.float64,
}


class Variant(NamedTuple):
    """What decides a kernel's code, apart from its tiles. T and B are not in it."""

    precision: str  # of the products' operands: a key of DTYPES
    inputs: int  # 0 for an input that is already projected
    hidden: int
    dtypes: tuple[torch.dtype | None, ...]  # of each of `Layer`'s fields; None for an absent one
    state_dtype: torch.dtype
    directions: int = 1
    reverse: bool = False
    reset_after: bool = True
    decay_width: int = 0
    scale_width: int = 0
    library_products: bool = True  # torch.mm computes in this precision
    training: bool = False
    groups: int = 1  # `inputs`, `hidden` and the widths are those of one group

    @property
    def norm(self) -> str:
        """The form of LayerNorm, or ""."""
        return "separate" if self.stored("gain_ih") else "joint" if self.stored("gain_hh") else ""

    @property
    def scans(self) -> int:
        """The independent recurrences, one for each direction and group. They are the third axis of a grid."""
        return self.directions * self.groups

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.precision]

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    def stored(self, *fields: str) -> list[torch.dtype]:
        """The dtypes of those of `Layer`'s fields that are present."""
        return [dtype for name, dtype in zip(Layer._fields, self.dtypes, strict=True) if dtype and name in fields]


class Problem(NamedTuple):
    variant: Variant
    batch: int
    steps: int


class Tiling(NamedTuple):
    block_b: int  # rows of a tile
    block_h: int  # units of a tile
    block_k: int  # inputs of the recurrent product that a warp takes at a time
    warps: int
    k_warps: int = 1  # sharded: warps that divide the product's inputs between them
    smem_tiles: int = 0  # weight tiles that sit in shared memory and not in registers
    prefetch_depth: int = 8  # steps for resident and sharded, pipeline stages for streamed
    multi_tile: bool = False  # a program has several row tiles: sharded visits all at each step, streamed in turn
    split: bool = False  # streamed: several programs divide a row tile's units
    cluster: int = 0  # sharded: the programs of a thread-block cluster that exchange among themselves, or 0 for L2


class Plan(NamedTuple):
    engine: str
    forward: Tiling
    backward: Tiling | None = None
    one_step: bool = False  # streamed: forward is a single launch, input projection included
    large_products: bool = False  # the products outside the time loop take wide tiles, and weights rounded in advance

    def __str__(self) -> str:
        def describe(tiling: Tiling) -> str:
            defaults = Tiling._field_defaults
            return " ".join(f"{k}={v}" for k, v in tiling._asdict().items() if v != defaults.get(k))

        if self.engine == "torch":
            return "torch's own operator"
        backward = f"; backward {describe(self.backward)}" if self.backward else ""
        return f"{self.engine} ({'one-step ' if self.one_step else ''}forward {describe(self.forward)}{backward})"


ON_TORCH = Plan("torch", Tiling(0, 0, 0, 0))  # what the tuner keeps where cuDNN or cuBLAS was timed fastest
