"""One compiled binary for each kernel variant, whatever the sizes and strides of a call.

Triton specialises a kernel on each integer that is 1 or a multiple of 16, and spends tens of microseconds a call on
finding out. So a kernel is compiled here once, on placeholder arguments, and then launched directly.
"""

import functools
import logging
import math
from time import monotonic
from typing import Any

import torch
from torch import Tensor
from triton.compiler import make_backend
from triton.runtime import driver

from ..core.errors import ClusterRefused, FewerClusters, NotCoResident, diagnose
from ..core.state import state
from ..kernels.dialect import INTERPRETED
from ..kernels.records import Epsilon, Positions, Spec, Strided
from ..plan.devices import CLUSTER_SIZES
from ..plan.tilings import cdiv

if INTERPRETED:
    from ..offline.interpreter import interpret

NO_HOOKS = (None, None, None)  # the hooks' metadata, and those before and after a launch
WIDE = (Strided, Positions, Epsilon)  # the records whose integers have 64 bits
NOTICEABLE_SECONDS = 0.5  # compiling a kernel takes a second or more, and reading it from Triton's cache far less
# The driver's words for CUDA_ERROR_INVALID_CLUSTER_SIZE, _INVALID_VALUE, _LAUNCH_OUT_OF_RESOURCES and _NOT_SUPPORTED.
# None is sticky, and the kernel has not started.
CLUSTER_REFUSALS = ("cluster misconfiguration", "invalid argument", "too many resources", "not supported")

log = logging.getLogger("tritongru")


def placeholder(argument: Any, integer: int = 3) -> Any:
    """An argument of the same type from which Triton can conclude nothing but alignment."""
    if isinstance(argument, tuple):
        fields = [placeholder(field, 2**40 + 1 if isinstance(argument, WIDE) else integer) for field in argument]
        return type(argument)(*fields) if hasattr(argument, "_fields") else tuple(fields)
    if isinstance(argument, Tensor):
        return torch.empty(0, dtype=argument.dtype, device="meta")
    return integer if isinstance(argument, int) else argument


def launch_in_clusters(binary: Any, spec: Spec) -> None:
    """Edit the metadata of a binary that is not loaded yet. Triton keeps its binaries, so it may come here again.

    Triton's own `num_ctas` spreads one program over a cluster, and does not compile these kernels. So each block is
    compiled as a program. Given `num_ctas`, the launcher multiplies the grid's first size by it and sets the cluster
    attribute. Given a larger `shared`, the loader opts in to more than 48 KB where that is needed.
    """
    metadata = binary.metadata
    if metadata.num_ctas == 1:
        metadata = metadata._replace(
            num_ctas=spec.cluster, shared=cdiv(metadata.shared, 128) * 128 + spec.mailbox_bytes
        )
    binary.metadata, binary.packed_metadata = metadata, make_backend(metadata.target).pack_metadata(metadata)


def clusters_at_once(binary: Any, size: int) -> int:
    """The driver's count for programs that take over half of an SM's shared memory, and so an SM each.

    Triton's query also allows the binary that much memory, and clusters of more than the portable 8 programs. Its
    launcher allows those only at exactly 16.
    """
    utils = driver.active.utils
    most = utils.get_device_properties(driver.active.get_current_device())["max_shared_mem"]
    shared = max(binary.metadata.shared, most * 3 // 4)
    try:
        return max(0, int(utils.cuOccupancyMaxActiveClusters(binary.function, shared, size)))
    except RuntimeError:  # for a size that the GPU cannot run
        return 0


class Kernel:
    """Launch it with a grid and the arguments before the Spec. Their types must be the same at every launch.

    With `spec.cluster`, the grid's first size counts clusters, and `clusters` of them are expected to run at once.
    """

    def __init__(self, function: Any, spec: Spec, cooperative: bool = False, clusters: int = 1) -> None:
        self.function, self.spec, self.cooperative, self.clusters = function, spec, cooperative, clusters
        # Left to itself, ptxas saves registers for occupancy, which a latency-bound time loop cannot use.
        self.takes_all_registers = spec.engine != "products"
        self.binary: Any = None

    def launch(self, grid: tuple[int, int, int], *arguments: Any) -> None:
        if INTERPRETED:
            return interpret(self.function, grid, (*arguments, self.spec), self.cooperative, self.spec.cluster)
        binary = self.binary or self.load(arguments)
        try:
            # `binary[grid](...)` without its lookups and Triton's launch hooks, as Inductor launches.
            binary.run(*grid, self.stream(), binary.function, binary.packed_metadata, *NO_HOOKS, *arguments, self.spec)
        except RuntimeError as error:
            # The driver's words for CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE and _NOT_SUPPORTED. Neither is sticky.
            if self.cooperative and "cooperative launch" in str(error):
                raise NotCoResident(str(error), math.prod(grid)) from error
            if self.cooperative and "not supported" in str(error):
                raise NotCoResident(str(error)) from error
            if self.spec.cluster and any(words in str(error) for words in CLUSTER_REFUSALS):
                raise ClusterRefused(str(error)) from error
            raise

    def load(self, arguments: tuple[Any, ...]) -> Any:
        try:
            self.stream = functools.partial(driver.active.get_current_stream, driver.active.get_current_device())
        except Exception as error:
            raise diagnose(error, None) from error
        start = monotonic()
        try:
            binary = self.compile(arguments)
        except Exception as error:
            raise diagnose(error, self.function.__name__) from error
        if (seconds := monotonic() - start) > NOTICEABLE_SECONDS and state.first_time("compiling"):
            log.warning(
                "tritongru is compiling its kernels, of which the first took %.1f s. Each new layer size and dtype "
                "waits like this once, and later processes read Triton's cache.",
                seconds,
            )
        if (size := self.spec.cluster) and (count := clusters_at_once(binary, size)) < self.clusters:
            counts = (0, 0, *(clusters_at_once(binary, other) for other in CLUSTER_SIZES))
            raise FewerClusters(f"the GPU runs {count} clusters of {size} at once, and not {self.clusters}", counts)
        self.binary = binary
        return binary

    def compile(self, arguments: tuple[Any, ...]) -> Any:
        binary = self.function.warmup(
            *placeholder(arguments),
            self.spec,
            grid=(1,),
            num_warps=self.spec.warps,
            num_stages=self.spec.prefetch_depth if self.spec.engine == "streamed" else 3,
            launch_cooperative_grid=self.cooperative,
            enable_fp_fusion=True,
            maxnreg=min(255, 2048 // self.spec.warps) if self.takes_all_registers else None,
        )
        if self.spec.cluster:
            launch_in_clusters(binary, self.spec)
        binary[1, 1, 1]  # loads it, which checks its resources against the device's
        return binary
