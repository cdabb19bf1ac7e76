"""The host side of the products outside the time loop: `torch.mm` where it serves, else `kernels.products`.

Each class is built once from `TensorInfo`s, and then called with the tensors.
"""

import torch
from torch import Tensor

from ..core.layer import Gradients, Layer, Options, empty_input_gradient, weight_sizes
from ..kernels.products import Scaled
from ..kernels.records import Batch, Positions, Spec
from ..plan.devices import DeviceProperties
from ..plan.problem import DTYPES
from ..plan.tilings import cdiv
from .arguments import InputMatrix, allocator
from .kernel import Kernel
from .runner import Runner

# Multiply-adds from which a weight gradient outlasts the five launches that torch needs for it (about 20 us at 200
# TFLOP/s), and cuBLAS's better tiles pay. An estimate.
LIBRARY_WORK = 2**31
FEWEST_POSITIONS = 1024  # a shorter product takes about as long as this many, since it is bound by writing its result
# Writing and reading one more partial sum of the weight gradients takes as long as multiplying this many positions:
# 8 bytes an element at 2.8 TB/s, against two operations at 200 TFLOP/s.
POSITIONS_PER_SPLIT = 256


def programs_per_sm(spec: Spec, properties: DeviceProperties) -> int:
    """Of `weight_gradients`. The registers beside the sums are fitted to compiled kernels."""
    itemsize, threads = 2 if spec.operand_format == "fp16x1" else DTYPES[spec.precision].itemsize, 32 * spec.warps
    registers = spec.block_b * spec.block_h // threads + (64 if itemsize == 2 else 104)
    stages = 3 * (spec.block_b + spec.block_h) * spec.block_k * itemsize
    return max(1, min(65536 // (registers * threads), properties.shared_memory // stages))


def best_splits(tiles: int, at_once: int, positions: int, size: int, gate_values: int) -> int:
    """Into how many shares to divide the positions, so that the last wave of programs leaves few SMs idle."""
    if positions < 8 * POSITIONS_PER_SPLIT:  # too few to repay the launch that adds the shares
        return 1
    # The partial sums may fill two waves of tiles, or a sixteenth of the memory of the gate gradients.
    most = min(max(1, 2 * at_once // tiles, gate_values // (16 * size)), at_once)

    def cost(splits: int) -> float:
        return positions * cdiv(tiles * splits, at_once) * at_once / (tiles * splits) + splits * POSITIONS_PER_SPLIT

    return min(range(1, most + 1), key=cost)


def projects_by_library(runner: Runner) -> bool:
    """Whether `torch.mm` serves the input projection and the input's gradient.

    Narrow 16-bit products are bound by memory or by launches. There our kernel takes both directions in one launch, and
    loses nothing to rows of x that are not whole vectors.
    """
    variant = runner.variant
    narrow = variant.itemsize == 2 and variant.inputs <= 256 and variant.hidden <= 128 and variant.hidden % 8 == 0
    helps = variant.directions == 2 if variant.inputs % 8 == 0 else variant.inputs < 32
    return variant.library_products and not (narrow and helps)


def by_rows(matrix: Tensor, groups: int) -> Tensor:
    """A view of the matrices that lie one below the other in this one."""
    return matrix.unflatten(0, (groups, -1))


def by_columns(matrix: Tensor, groups: int) -> Tensor:
    """A view of the matrices that lie side by side in this one."""
    return matrix.unflatten(1, (groups, -1)).transpose(0, 1)


class RoundedWeights:
    """W_ih of all directions, as `products.round_weights` writes it."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel, spec = kernel, kernel.spec
        scans = spec.directions * spec.groups
        self.size = scans * 3 * spec.hidden * spec.inputs
        self.grid = (cdiv(3 * spec.hidden, spec.block_b) * cdiv(spec.inputs, spec.block_h), 1, scans)

    def __call__(self, w_ih: tuple[Tensor, ...]) -> Tensor:
        rounded = w_ih[0].new_empty(self.size, dtype=torch.float32)
        self.kernel.launch(self.grid, w_ih, rounded)
        return rounded


class InputProjection:
    """x W_ih^T, (D * G, N, 3H). The recurrent kernels add the biases, in fp32."""

    def __init__(self, runner: Runner, layer: Layer, options: Options) -> None:
        self.kernel, self.by_library = runner.projection, projects_by_library(runner)
        self.x = InputMatrix(layer.x, options, cast=True)
        positions, columns, spec = self.x.shape[0], 3 * layer.hidden, self.kernel.spec
        self.shape, self.order = (runner.variant.scans * positions, columns), Positions(positions, 0)
        self.grid = (cdiv(positions, spec.block_b) * cdiv(columns, spec.block_h), 1, runner.variant.scans)
        self.groups = layer.groups
        self.rounded = runner.round_weights and RoundedWeights(runner.round_weights)

    def __call__(self, x: Tensor, w_ih: tuple[Tensor, ...]) -> Tensor:
        x = self.x(x) if self.by_library else self.x.memory(x)
        gates = x.new_empty(*self.shape)
        if self.by_library:
            for w, target in zip(w_ih, gates.chunk(2) if len(w_ih) == 2 else (gates,), strict=True):
                w = w if w.dtype == x.dtype else w.to(x.dtype)
                if (groups := self.groups) == 1:
                    torch.mm(x, w.t(), out=target)
                else:
                    torch.bmm(by_columns(x, groups), by_rows(w, groups).mT, out=by_rows(target, groups))
        else:
            self.kernel.launch(self.grid, x, w_ih, self.rounded and self.rounded(w_ih), None, gates, self.order)
        return gates


class InputGradient:
    """The gates' gradients times W_ih, summed over the directions."""

    def __init__(self, runner: Runner, layer: Layer, options: Options) -> None:
        self.kernel, self.by_library, self.options = runner.input_gradient, projects_by_library(runner), options
        self.shape, self.groups = InputMatrix(layer.x, options, cast=False).shape, layer.groups
        positions, spec = self.shape[0], self.kernel.spec
        self.grid, self.order = (
            (cdiv(positions, spec.block_b) * cdiv(layer.inputs, spec.block_h), 1, self.groups),
            Positions(positions, 0),
        )
        self.rounded = runner.round_transposed_weights and RoundedWeights(runner.round_transposed_weights)

    def __call__(self, d_gates: Tensor, x: Tensor, w_ih: tuple[Tensor, ...]) -> Tensor:
        d_x = empty_input_gradient(x, self.options)
        if self.by_library:
            matrix = d_x if d_x.dim() == 2 else d_x.as_strided(self.shape, (self.shape[1], 1))
            _, positions, pitch = d_gates.shape
            for direction, w in enumerate(w_ih):
                w = w if w.dtype == d_x.dtype else w.to(d_x.dtype)
                if (groups := self.groups) == 1:
                    d_projected = d_gates.as_strided((positions, len(w)), (pitch, 1), direction * positions * pitch)
                    torch.addmm(matrix, d_projected, w, beta=direction, out=matrix)
                else:
                    d_projected = by_rows(d_gates, len(w_ih))[direction, :, :, : len(w) // groups]
                    by_columns(matrix, groups).baddbmm_(d_projected, by_rows(w, groups), beta=direction)
        else:
            self.kernel.launch(self.grid, d_gates, w_ih, self.rounded and self.rounded(w_ih), None, d_x, self.order)
        return d_x


class WeightGradients:
    """`Gradients.weights`, in the weights' own dtype."""

    def __init__(self, runner: Runner, layer: Layer, options: Options, checking: bool = False) -> None:
        """The check on first use chooses as the shortest call would, so that it runs the kernel if any call may."""
        self.kernel, self.size, self.dtype = runner.weight_gradients, sum(weight_sizes(layer)), layer.w_hh.dtype
        spec, self.x = self.kernel.spec, InputMatrix(layer.x, options, cast=False)
        positions = self.x.shape[0]
        # One kernel reads the gradients once for all the products and the biases, and torch three times. That decides
        # up to H=128, and up to widths of 384 where 16-bit tiles go from memory straight to `wgmma` (the cycle model).
        direct = spec.arch == 90 and layer.x.dtype.itemsize == 2 and spec.hidden % 8 == spec.inputs % 8 == 0
        narrow = spec.hidden <= 128 or (direct and not spec.padded and max(spec.hidden, spec.inputs) <= 384)
        large = not narrow and self.size * max(0 if checking else positions, FEWEST_POSITIONS) >= LIBRARY_WORK
        self.by_library = runner.variant.library_products and large and spec.groups == 1
        if self.by_library:
            self.x = InputMatrix(layer.x, options, cast=True)
        column_tiles = cdiv(spec.inputs, spec.block_h) + cdiv(spec.hidden, spec.block_h)
        tiles = 3 * cdiv(spec.hidden, spec.block_b) * column_tiles
        at_once = runner.properties.sms * programs_per_sm(spec, runner.properties)
        scans = runner.variant.scans
        gate_values = scans * positions * spec.slots.gradient_count * spec.hidden
        self.splits = best_splits(tiles * scans, at_once, positions, self.size, gate_values)
        self.grid, self.order = (tiles, self.splits, scans), Positions(positions, int(options.batch_major))
        self.rows = Batch(*layer.extent(), None, None, None, None, None)
        # The kernel writes wide partial sums or else the total. The target that it does not write is empty.
        wide = torch.float64 if options.dtype == torch.float64 else torch.float32
        self.unused = torch.empty(0, dtype=wide if self.splits == 1 else self.dtype, device=layer.x.device)
        self.wide, self.new_total = wide, allocator((self.size,), self.dtype, layer.x.device)

    def __call__(self, d_gates: Tensor, saved: Tensor, layer: Layer, batch: Batch) -> Tensor:
        if self.by_library:
            return self.by_torch(d_gates, saved, layer, batch)
        rows = self.rows._replace(lengths=batch.lengths) if self.kernel.spec.padded else self.rows
        return self.by_kernel(d_gates, self.x.memory(layer.x), saved, rows)

    def by_kernel(self, d_gates: Tensor, x: Tensor, saved: Tensor, rows: Batch, scaled: Scaled | None = None) -> Tensor:
        if self.splits == 1:
            total = self.new_total()
            self.kernel.launch(self.grid, d_gates, x, saved, (self.unused, total), rows, self.order, scaled)
            return total
        sums = saved.new_empty(self.splits, self.size, dtype=self.wide)
        self.kernel.launch(self.grid, d_gates, x, saved, (sums, self.unused), rows, self.order, scaled)
        return sums.sum(0).to(self.dtype)

    def by_torch(self, d_gates: Tensor, saved: Tensor, layer: Layer, batch: Batch) -> Tensor:
        spec = self.kernel.spec
        hidden, slots, x = spec.hidden, spec.slots, self.x(layer.x)
        if spec.padded:  # the input's padding may hold NaN
            past_the_end = torch.arange(batch.steps, device=x.device)[:, None] >= batch.lengths
            x = x.masked_fill((past_the_end.T if self.order.batch_major else past_the_end).reshape(-1, 1), 0)

        def columns(slot: int, count: int = 1) -> slice:
            return slice(slot * hidden, (slot + count) * hidden)

        flat = d_gates.new_empty(self.size)
        targets = Layer(*Gradients(None, None, None, None, flat).by_field(layer))  # type: ignore[arg-type]
        sums, biases = d_gates.sum(1), flat.view(len(d_gates), -1)[:, -6 * hidden :]
        gates, r_z, n = columns(slots.r, 3), columns(slots.d_recurrent_rz, 2), columns(slots.d_recurrent_n)
        for direction, (gradients, values) in enumerate(zip(d_gates.mT, saved, strict=True)):
            d_w_ih, d_w_hh, _, _ = targets.weights_of(direction)
            assert d_w_hh is not None
            state = values[:, columns(slots.operand)]
            n_operand = state if spec.reset_after else values[:, columns(slots.candidate_term)]
            torch.mm(gradients[gates], x, out=d_w_ih)
            torch.mm(gradients[r_z], state, out=d_w_hh[columns(slots.r, 2)])
            torch.mm(gradients[n], n_operand, out=d_w_hh[columns(slots.n)])
            torch.cat((sums[direction, gates], sums[direction, r_z], sums[direction, n]), out=biases[direction])
        return flat.to(self.dtype)
