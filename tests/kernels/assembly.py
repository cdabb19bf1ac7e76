"""Small kernels around each piece of inline assembly. They run interpreted too, which holds the two halves alike."""

import triton
import triton.language as tl

from tritongru.kernels import dialect
from tritongru.kernels.dialect import gl, jit
from tritongru.kernels.fragments import arrival_layout, indices


@triton.jit
def elementwise(source, target, NAME: tl.constexpr):
    at = tl.arange(0, 1024)
    x = tl.load(source + at)
    if NAME == "exp2":
        x = dialect.exp2(x)
    elif NAME == "reciprocal":
        x = dialect.reciprocal(x)
    elif NAME == "round_tf32":
        x = dialect.round_tf32(x)
    elif NAME == "prefetch":
        dialect.prefetch(source + tl.where(at % 2 == 0, at.to(tl.int64), 2**40), at % 2 == 0)
    tl.store(target + at, x)


@jit
def relay(source, exchange, target, S: tl.constexpr):
    """Program 1 sends three tiles, and program 0 polls them and copies them out."""
    SIZE: tl.constexpr = S.k_warps * S.block_k * 8
    part, k, row = indices(S.k_warps, S.block_k, 8, gl.SliceLayout(3, arrival_layout(S)))
    at = (part * 8 + row) * S.block_k + k
    if gl.program_id(0) == 1:
        PER_WORD: tl.constexpr = 32 // source.dtype.element_ty.primitive_bitwidth
        word = gl.arange(0, SIZE // PER_WORD, gl.BlockedLayout([1], [32], [S.warps], [0])) * PER_WORD
        for i in gl.static_range(3):
            words = gl.load((source + i * SIZE + word).to(gl.pointer_type(gl.uint32)))
            dialect.store_relaxed(exchange + i * SIZE + word, words)
    else:
        tiles = dialect.poll(exchange + at, 3, SIZE, at.shape[1] // 4)
        for i in gl.static_range(3):
            gl.store(target + i * SIZE + at, tiles[i])


@triton.jit
def count(target, start):
    tl.store(target, dialect.keep_waiting(tl.load(start)))


@jit
def wait_in_vain(target, S: tl.constexpr):
    """No program sends the bytes that they wait for."""
    mbarrier = dialect.open_mailbox(S.mailbox_bytes, 1)
    dialect.cluster_arrive()
    dialect.cluster_wait()
    dialect.wait_for_bytes(mbarrier, gl.to_tensor(0), gl.to_tensor(16))
    numbers = gl.arange(0, 256, gl.BlockedLayout([1], [32], [S.warps], [0])).to(gl.float32)
    gl.store(target, gl.sum(numbers, 0).to(gl.int32, bitcast=True))  # so that there is shared memory


@jit
def poll_strided(exchange, S: tl.constexpr):
    """Must not compile: a thread's elements are not side by side."""
    part, k, row = indices(8, 32, 8, gl.BlockedLayout([1, 1, 1], [1, 4, 8], [8, 1, 1], [1, 2, 0]))
    dialect.poll(exchange + (part * 8 + row) * 32 + k, 1, 0, 8)
