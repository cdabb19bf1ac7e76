"""The bare exchange of a 16-bit state between programs, by the two protocols that the engines use.

A program owns 32 units of 8 rows, and at each step reads all units of those rows. Either a value is its own ready
flag, as in `sharded`, or the programs meet at a counter before they read, as in `streamed`. In place of a product and
gates there is a checksum, which a stale or missing value would change. The grid is (row tiles, programs of a tile).
"""

import torch
import triton.language as tl

from tritongru.core.layer import Layer
from tritongru.kernels.dialect import barrier, gl, jit, poll, store_relaxed
from tritongru.kernels.fragments import indices
from tritongru.kernels.sharded import pack_words
from tritongru.kernels.streamed import grid_barrier
from tritongru.launch.kernel import Kernel
from tritongru.launch.specs import make_spec
from tritongru.plan.problem import Tiling, Variant

UNITS = 32
WARPS = 8
MODULUS = tl.constexpr(251)


@jit
def exchange_steps(slots, counters, steps, S: tl.constexpr):
    """`slots` is (step, row tile, program, row, unit). With a counter, two steps' slots alternate."""
    BLOCK: tl.constexpr = 8 * S.block_h
    CHUNKS: tl.constexpr = S.hidden // (S.warps * S.block_h)
    LAYOUT: tl.constexpr = gl.BlockedLayout([1, S.block_h // 4, 1], [1, 4, 8], [S.warps, 1, 1], [1, 2, 0])
    warp, unit, row = indices(S.warps, S.block_h, 8, LAYOUT)
    read = warp * BLOCK + row * S.block_h + unit
    OWN: tl.constexpr = gl.BlockedLayout([1, 1, 1], [1, 4, 8], [S.warps, 1, 1], [1, 2, 0])
    own_warp, own_unit, own_row = indices(S.warps, 4, 8, OWN)
    written = gl.program_id(1) * BLOCK + own_row * S.block_h + own_warp * 4 + own_unit
    PAIRS: tl.constexpr = gl.BlockedLayout([1, 1, 1], [2, 2, 8], [S.warps, 1, 1], [1, 0, 2])
    pair, _, pair_row = indices(2 * S.warps, 2, 8, PAIRS)
    words = gl.program_id(1) * BLOCK + pair_row * S.block_h + 2 * pair
    slots += gl.program_id(0) * (8 * S.hidden)
    pitch = gl.num_programs(0) * (8 * S.hidden)
    value = (written + gl.program_id(0)) % MODULUS
    for index in range(steps):
        step = gl.cast(index, gl.int32)
        slot = slots + (step % 2 if S.split else step) * pitch
        pairs = gl.convert_layout(gl.reshape(value.to(gl.float16), [2 * S.warps, 2, 8]), PAIRS, assert_trivial=True)
        store_relaxed(slot + words, pack_words(pairs, PAIRS))
        if S.split:
            grid_barrier(counters, step + 1, S)
            tiles = ()
            for chunk in gl.static_range(CHUNKS):
                tiles = tiles + (gl.load(gl.multiple_of(slot, 16) + read + chunk * S.warps * BLOCK),)  # noqa: RUF005
        else:
            tiles = poll(slot + read, CHUNKS, S.warps * BLOCK, read.shape[1] // 4)
        total = tiles[0].to(gl.float32)
        for chunk in gl.static_range(1, CHUNKS):
            total += tiles[chunk].to(gl.float32)
        checksum = gl.convert_layout(gl.sum(total, 1), gl.SliceLayout(1, OWN), assert_trivial=True)
        value = (checksum.to(gl.int32)[:, None, :] + written) % MODULUS
        barrier()  # a real step needs every warp's share before it can send
    gl.store(slots + (2 if S.split else steps) * pitch + written, value.to(gl.float16))


class Exchange:
    """Calling it runs all steps, with the fill that its protocol needs, and returns the last state."""

    def __init__(self, hidden, tiles, steps, by_counter, properties, device):
        variant = Variant("fp16", hidden, hidden, (None,) * len(Layer._fields), torch.float16)
        tiling = Tiling(8, UNITS, UNITS, WARPS, split=by_counter)
        self.kernel = Kernel(exchange_steps, make_spec(variant, "sharded", tiling, False, properties.arch), True)
        self.grid, self.steps, self.by_counter = (tiles, hidden // UNITS, 1), steps, by_counter
        shape = (3 if by_counter else steps + 1, *self.grid[:2], 8, UNITS)
        self.slots = torch.empty(shape, dtype=torch.float16, device=device)
        self.words, self.last = self.slots.view(torch.int32), self.slots[-1]
        self.counters = torch.empty(tiles, dtype=torch.int64, device=device)

    def __call__(self):
        if self.by_counter:
            self.counters.zero_()
        else:
            self.words.fill_(-1)
        self.kernel.launch(self.grid, self.slots, self.counters, self.steps)
        return self.last

    def expected(self):
        tiles, programs, _ = self.grid
        written = torch.arange(programs * 8 * UNITS).view(programs, 8, UNITS)
        value = (written + torch.arange(tiles).view(-1, 1, 1, 1)) % MODULUS.value
        for _ in range(self.steps):
            checksums = value.view(tiles, -1, WARPS, 8, UNITS).sum((1, 4))  # (row tile, warp, row)
            value = (checksums.mT.repeat_interleave(UNITS // WARPS, 2)[:, None] + written) % MODULUS.value
        return value.half()
