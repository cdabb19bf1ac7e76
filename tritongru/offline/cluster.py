"""The interpreted meaning of the inline assembly with which a cluster's programs exchange values.

The programs of one `interleave.Scheduler` are a cluster. A store lands at once, and any program may go next.
"""

from collections import Counter
from typing import Any

import numpy as np
import triton.language as tl

from . import interleave, patches


class Mailbox:
    """A program's shared memory, whose addresses start at 0. What was never written reads as NaN."""

    def __init__(self, size: int) -> None:
        self.words = np.full(size // 4, 2**32 - 1, np.uint32)
        self.landed: Counter[int] = Counter()  # for each mbarrier, the bytes of its current phase
        self.phases: Counter[int] = Counter()  # for each mbarrier, those that are over
        self.arrivals = 0  # at the cluster's barrier


def me() -> interleave.Program:
    program = interleave.current()
    assert program is not None, "the launch has no clusters"
    return program


def number(value: Any) -> int:
    return value if isinstance(value, int) else int(patches.values_of(value).item())


def open_mailbox(size: int, mbarriers: int) -> Any:
    me().mailbox = Mailbox(size)
    return tl.cast(0, tl.int32)


def cluster_arrive() -> None:
    me().mailbox.arrivals += 1
    interleave.stored()


def cluster_wait() -> None:
    while any(
        peer.mailbox is None or peer.mailbox.arrivals < me().mailbox.arrivals for peer in me().scheduler.programs
    ):
        interleave.wait()


def store_to_cluster(addresses: Any, mask: Any, tiles: Any, mbarriers: Any, stride: int, programs: int) -> None:
    wanted = patches.values_of(mask).astype(bool)
    for i, (tile, mbarrier) in enumerate(zip(tiles, mbarriers, strict=True)):
        at, words = patches.values_of(addresses)[wanted] + i * stride, patches.values_of(tile)[wanted]
        for peer in me().scheduler.programs[:programs]:
            peer.mailbox.words[at // 4] = words
            peer.mailbox.landed[number(mbarrier)] += words.nbytes
            interleave.stored()


def store_to_peers(addresses: Any, mask: Any, words: Any, mbarrier: Any, ranks: Any) -> None:
    at, wanted, values, rank = np.broadcast_arrays(*map(patches.values_of, (addresses, mask, words, ranks)))
    for index, peer in enumerate(me().scheduler.programs):
        own = wanted.astype(bool) & (rank == index)
        peer.mailbox.words[at[own] // 4] = values[own]
        peer.mailbox.landed[number(mbarrier)] += values[own].nbytes
        interleave.stored()


def wait_for_bytes(mbarrier: Any, parity: Any, count: Any) -> None:
    mailbox, at = me().mailbox, number(mbarrier)
    if mailbox.phases[at] % 2 != number(parity):
        raise RuntimeError("a wait names the parity of a phase that is over")
    while mailbox.landed[at] != number(count):
        interleave.wait()
    mailbox.landed[at] = 0
    mailbox.phases[at] += 1


def load_mailbox(
    addresses: Any, count: int, stride: int, dtype: Any, vector: int, repeated: bool = False
) -> tuple[Any, ...]:
    blank = tl.full(addresses.shape, 0, dtype)
    elements = me().mailbox.words.view(patches.values_of(blank).dtype)
    first = patches.values_of(addresses) // elements.itemsize
    return tuple(patches.with_values(blank, elements[first + i * int(stride)]) for i in range(count))
