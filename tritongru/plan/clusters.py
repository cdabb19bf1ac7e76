"""The tilings of `sharded` whose programs exchange within a thread-block cluster, and how many clusters to launch."""

import itertools
from collections.abc import Iterator

from .devices import DeviceProperties
from .problem import Problem, Tiling, Variant
from .tilings import cdiv, fit_weights, operand_count, operand_format, padded_hidden

# Up to 128 one SM holds the weights in 16 bits. Above 512 they outgrow the registers of the largest cluster.
HIDDEN = range(129, 513)


def mailbox_bytes(variant: Variant, tiling: Tiling, backward: bool) -> int:
    """The shared memory that `kernels.cluster` needs: a header, and two stages of operands and LayerNorm's shares.

    Scaled fp16 operands and their scales fit in the room of fp32 ones.
    """
    if not tiling.cluster:
        return 0
    elements = operand_count(variant, backward) * padded_hidden("sharded", variant.hidden, tiling) * tiling.block_b
    return 128 + 2 * (elements * variant.itemsize + 4 * bool(variant.norm) * tiling.block_b * tiling.cluster)


def cluster_count(variant: Variant, batch: int, tiling: Tiling, device: DeviceProperties) -> int:
    """For each direction. Fewer rows a cluster shorten its exchange, so they spread over all that run at once."""
    spread = max(1, device.clusters_at_once(tiling.cluster) // variant.scans)
    return cdiv(batch, min(tiling.block_b, cdiv(batch, spread)))


def cluster_tilings(problem: Problem, backward: bool, device: DeviceProperties) -> Iterator[Tiling]:
    variant = problem.variant
    if variant.precision == "fp64" or variant.hidden not in HIDDEN:
        return
    # In these shapes no two warps hold the same element, and no thread holds two rows.
    shapes = [(16, 4, 4), (32, 8, 8), (32, 8, 4), (64, 8, 8), (64, 8, 4), (64, 8, 2)]
    halves = variant.itemsize == 2 or operand_format("sharded", variant, backward) == "tf32"
    for (block_h, warps, k_warps), block_k in itertools.product(shapes, (32, 16) if halves else (16,)):
        tiling = Tiling(8, block_h, block_k, warps, k_warps, prefetch_depth=4)
        size, ragged = divmod(padded_hidden("sharded", variant.hidden, tiling), block_h)
        if not ragged and device.clusters_at_once(size):
            tiling = tiling._replace(cluster=size)
            rest = device._replace(shared_memory=device.shared_memory - mailbox_bytes(variant, tiling, backward))
            yield from fit_weights("sharded", variant, tiling, backward, rest)
