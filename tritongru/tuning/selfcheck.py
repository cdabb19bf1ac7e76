"""The check of a plan against the reference, before its first use on a device.

The kernels reach GPUs and Triton versions on which they have never run. The check launches the very binaries that
the real call will, since no size or stride specialises them.

A float64 reference for a wide layer would take seconds. So the wide layer is built from a narrow one: each of its
units, and each of its inputs, is a copy of one of the narrow layer's, and so is each of its groups. Every element of
its results and gradients then follows from the narrow layer's, and only that one is computed in float64.
"""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ..core.errors import BrokenKernel, KernelFailure, PassingFailure, diagnose
from ..core.features import CONTROLS
from ..core.internals import isolated
from ..core.layer import DIFFERENTIABLE, Layer
from ..fallback import reference
from ..plan.problem import Problem, Variant
from ..plan.tilings import cdiv, grid
from .samples import sample, sample_calls

if TYPE_CHECKING:
    from ..launch.runner import Runner

NARROW = 251  # units and inputs, at most. A fault that reads another unit meets a copy of the right one 1 time in 251.
FEW_GROUPS = 5  # at most, in the narrow layer
# A time loop takes two steps an iteration, and loads them an iteration early. The check runs it in two launches.
STEPS = 12
# `weight_gradients` has three tiles of positions in flight, so a fault in their reuse shows only after more than three.
TILES = 6


def tolerance(variant: Variant) -> float:
    """Relative to a tensor's largest value: far above the sample's rounding error, and far below a fault's."""
    dtypes = [dtype for dtype in (*variant.dtypes, variant.dtype) if dtype and dtype.is_floating_point]
    rounding = max(torch.finfo(dtype).eps for dtype in dtypes + [torch.float16] * (variant.precision == "tf32"))
    return rounding * (8 if rounding > 1e-4 else 256)


def extent(runner: "Runner", problem: Problem) -> tuple[int, int]:
    """A B and T that cover several row tiles and a ragged one, and take every pipelined loop to its steady state."""
    from ..kernels.dialect import INTERPRETED

    plan, variant, properties = runner.plan, runner.variant, runner.properties
    tilings = [tiling for tiling in (plan.forward, plan.backward) if tiling]
    rows = 2 * max(tiling.block_b for tiling in tilings)
    for tiling in tilings:
        if tiling.multi_tile and plan.engine == "sharded":  # more tiles than run at once
            _, sharers, directions = grid(plan.engine, variant, problem.batch, tiling, properties)
            rows = max(rows, tiling.block_b * (properties.sms // (sharers * directions)))
        if tiling.cluster:  # a second wave, so that the clusters are full
            rows = max(rows, tiling.block_b * (properties.clusters_at_once(tiling.cluster) // variant.scans))
    rows = min(problem.batch, rows + 3)
    if INTERPRETED:  # which pipelines nothing, and takes milliseconds for each step of each program
        return max(3, rows), 1 if plan.one_step else STEPS
    positions = TILES * runner.weight_gradients.spec.block_k if plan.backward else 0
    if not plan.one_step:
        rows = max(7, rows)
        return rows, max(STEPS, cdiv(positions, rows))
    if plan.backward and plan.backward.split:  # its programs must all fit the GPU
        positions = min(positions, plan.backward.block_b * (properties.sms // variant.scans))
    return max(3, rows, positions - 1), 1


class Copies:
    """Which of a narrow axis's elements each element of a wide one copies."""

    def __init__(self, wide: int, device: torch.device, most: int) -> None:
        self.narrow, generator = min(wide, most), torch.Generator().manual_seed(0)
        source = torch.randperm(wide, generator=generator, device="cpu") % self.narrow
        self.source, self.counts = source.to(device), source.bincount().double()

    def widen(self, tensor: Tensor, axis: int) -> Tensor:
        """The axis may hold several blocks side by side, such as the gates or the directions."""
        axis %= tensor.dim()
        blocks = tensor.unflatten(axis, (-1, self.narrow))
        return blocks.index_select(axis + 1, self.source).flatten(axis, axis + 1)

    def counts_like(self, tensor: Tensor, axis: int) -> Tensor:
        counts = self.counts.repeat(tensor.shape[axis] // self.narrow)
        return counts[:, None] if axis == 0 and tensor.dim() == 2 else counts


class GroupCopies(Copies):
    """The same for the groups, each of which is a run of elements."""

    def __init__(self, variant: Variant, device: torch.device) -> None:
        super().__init__(variant.groups, device, FEW_GROUPS)
        self.directions = variant.directions

    def runs(self, name: str, tensor: Tensor, axis: int) -> Tensor:
        """A view whose last three axes are the directions that lie side by side, the groups, and a group's elements."""
        return tensor.movedim(axis, -1).unflatten(-1, (self.directions if name == "output" else 1, self.narrow, -1))

    def repeat(self, name: str, tensor: Tensor, axis: int) -> Tensor:
        return self.runs(name, tensor, axis).index_select(-2, self.source).flatten(-3).movedim(-1, axis).contiguous()

    def times_counts(self, name: str, tensor: Tensor, axis: int, power: int = 1) -> Tensor:
        return (self.runs(name, tensor, axis) * self.counts[:, None] ** power).flatten(-3).movedim(-1, axis)


def narrow_units(variant: Variant) -> int:
    """LayerNorm has the same statistics in both layers only if each unit has as many copies."""
    hidden = variant.hidden
    if not variant.norm or hidden <= NARROW:
        return NARROW
    return next(count for count in range(NARROW // 4, hidden + 1) if hidden % count == 0)


def exact(tensor: Tensor | None) -> Tensor | None:
    return tensor.double() if tensor is not None and tensor.is_floating_point() else tensor


def compare(runner: "Runner", problem: Problem, device: torch.device) -> None:
    variant, (rows, steps) = runner.variant, extent(runner, problem)
    units, groups = Copies(variant.hidden, device, narrow_units(variant)), GroupCopies(variant, device)
    inputs = Copies(variant.inputs, device, NARROW) if variant.inputs else units  # projected: three blocks of units
    # For each tensor, the axis that its gradient is shared out along, and for a matrix the axis that it sums over.
    shared = {
        "x": (inputs, -1),
        "hx": (units, -1),
        "output": (units, -1),
        "restored": (units, -1),
        "mask": (units, -1),
    } | {name: (units, 0) for name in Layer._fields if name.startswith(("w_", "b_", "gain_"))}
    summed = {name: inputs if "_ih" in name else units for name in Layer._fields if name.startswith("w_")}
    sizes = {"inputs": variant.inputs and inputs.narrow, "hidden": units.narrow, "groups": groups.narrow}
    for control in CONTROLS:
        if control.kind == "factor" and getattr(variant, f"{control.field}_width") > 1:
            shared[control.field], sizes[f"{control.field}_width"] = (units, -1), units.narrow
    layer, options, d_output, d_h_n = sample(Problem(variant._replace(**sizes), rows, steps), "cpu")  # type: ignore[arg-type]

    def widen(name: str, tensor: Tensor) -> Tensor:
        tensor = tensor.to(device)
        if name in summed:
            tensor = summed[name].widen(tensor, 1)
        if name not in shared:
            return tensor
        copies, axis = shared[name]
        return groups.repeat(name, copies.widen(tensor, axis), axis)

    # The copies of an input divide its weight between them, and the copies of a result each get its gradient.
    wide, narrow = {}, {}
    for name, tensor in layer._asdict().items():
        if tensor is not None:
            counts = summed[name].counts if name in summed else None
            tensor = tensor if counts is None else (tensor / counts).to(tensor.dtype)
            wide[name], narrow[name] = widen(name, tensor), exact(tensor) if counts is None else tensor * counts
    wide_layer, narrow_layer = (Layer._make(map(fields.get, Layer._fields)) for fields in (wide, narrow))
    seeds = widen("output", d_output), widen("hx", d_h_n)
    forward, *backward = sample_calls(runner, wide_layer, options, *seeds, chunk=cdiv(steps, 2))

    def expect(label: str, name: str, ours: Tensor | None, truth: Tensor | None) -> None:
        if ours is not None and truth is not None:
            size = float(truth.abs().max()) + 0.25 / float(inputs.counts.max() if name == "x" else 1)
            expected = widen(name, truth.to(torch.promote_types(ours.dtype, torch.float32)))
            if not (error := float((expected.sub_(ours)).abs_().max()) / size) <= tolerance(variant):
                raise BrokenKernel(f"{label} differs from the reference by {error:.1e} of its size")

    options = options._replace(dtype=torch.float64, state_dtype=torch.float64)
    results = {"the output": "output", "h_n": "hx"}
    for label, ours, truth in zip(results, forward(), reference.forward(narrow_layer, options), strict=False):
        expect(label, results[label], ours, truth)
    if backward:
        narrow_seeds = [
            groups.times_counts(name, seed * units.counts_like(seed, -1), -1)
            for name, seed in (("output", d_output), ("hx", d_h_n))
        ]
        truths = reference.backward(narrow_layer, options, narrow_seeds[0], narrow_seeds[1], [True] * DIFFERENTIABLE)
        for name, ours, truth in zip(Layer._fields, backward[0]().by_field(wide_layer), truths, strict=False):
            if truth is not None and name in shared:
                copies, axis = shared[name]
                truth = groups.times_counts(name, truth / copies.counts_like(truth, axis), axis, power=-1)
            expect(f"the gradient of {name}", name, ours, truth)


def check(runner: "Runner", problem: Problem, device: torch.device) -> None:
    """Raises a `KernelFailure` unless the runner's results are right."""
    try:
        with isolated(device):
            compare(runner, problem, device)
    except KernelFailure:
        raise
    except RuntimeError as error:  # such as no memory for the sample
        if isinstance(failure := diagnose(error, "the check on first use"), PassingFailure):
            raise failure from error
        raise
