"""The tiles of the kernels outside the time loop. The thresholds and gains are the cycle model's."""

from .devices import DeviceProperties
from .problem import Plan, Tiling, Variant
from .tilings import cdiv, next_power_of_2, safe_warps

NARROWEST_SCALED = 384  # below this I or H, scaled copies take longer than fp16 saves
WIDEST_SCALED = 16384  # a longer row outgrows the registers of the program that scales it


def takes_scaled_copies(variant: Variant, plan: Plan, backward: bool) -> bool:
    """Whether a pass's TF32 products outside the time loop multiply `kernels.scaled_copies` instead."""
    widths = (variant.inputs, variant.hidden)
    fits = all(width % 8 == 0 and width >= NARROWEST_SCALED for width in widths) and variant.groups == 1
    fits &= max(variant.inputs, 4 * variant.hidden) <= WIDEST_SCALED
    fits &= {*variant.stored("x", "w_ih", "w_ih_reverse")} == {variant.dtype}  # not so under autocast to float32
    # Backward overwrites the gate gradients with their copy, and copies only one operand of W_hh.
    plain = variant.reset_after and not variant.norm
    return plan.large_products and not variant.library_products and fits and (plain or not backward)


def widest_tile(size: int, gain: float) -> int:
    """256, which is `gain` times as fast as 128, unless its padding costs more than that."""
    return 256 if 2 * cdiv(size, 256) < gain * cdiv(size, 128) else 128


def product_tiling(result: str, variant: Variant, plan: Plan, device: DeviceProperties) -> Tiling:
    """For the product whose `result` is the "gates", or the gradient of the "input" or of the "weights"."""
    backward, for_weights = result != "gates", result == "weights"
    rows = variant.hidden if for_weights else 2**31
    columns = {"gates": 3 * variant.hidden, "input": variant.inputs}.get(result, max(variant.inputs, variant.hidden))
    scaled = takes_scaled_copies(variant, plan, backward)
    limits = {"fp32": (64, 16), "fp64": (32, 16), "tf32": (128, 32 if scaled else 16)}
    limit, block_k = limits.get(variant.precision, (128, 32))
    # At an odd width each element is a load of its own, and the addresses of a tile 128 wide would spill.
    limit = min(limit, 64) if variant.hidden % 2 else limit
    columns = min(columns, 64) if backward and variant.inputs % 2 and variant.inputs > 64 else columns
    # Twice the depth, where three stages of it fit and whole vectors keep its addresses within the registers.
    if device.shared_memory > 200 * 1024 and limit == 128 and variant.hidden % 8 == 0:
        block_k *= 2
    block_b, block_h = (min(limit, max(16, next_power_of_2(size))) for size in (rows, columns))
    warps = safe_warps(8 if block_b * block_h >= limit * limit // 2 else 4, device)
    # Masking a padded input takes the registers that a larger tile needs.
    masked = variant.stored("lengths") and not variant.stored("offsets") and not scaled
    # With `wgmma`, a right operand of 256 columns is faster than one of 128.
    aligned = variant.hidden % 8 == variant.inputs % 4 == 0
    if plan.large_products and device.arch == 90 and aligned and block_b == block_h == 128:
        if for_weights:
            block_b = 128 if masked else widest_tile(rows, gain=1.3)
        elif variant.inputs >= 128 and not (scaled and backward and variant.directions == 2):  # which has two sums
            block_h = widest_tile(columns, gain=1.05)
    # A narrow layer's weight gradients are bound by memory's latency, so each warp keeps more positions in flight.
    if for_weights and device.arch == 90 and variant.hidden % 8 == 0 and not masked:
        if block_b == block_h == 32 and limit == 128:
            block_k, warps = 64, 2
        elif variant.precision == "tf32" and variant.hidden == 128 and aligned:
            block_k = 64
    return Tiling(block_b, block_h, block_k, warps)


def row_scaling_tiling(width: int) -> Tiling:
    """A tile has whole rows, and 32 elements for each thread if they allow."""
    columns = next_power_of_2(width)
    return Tiling(max(1, 8192 // columns), columns, 16, 8)


def norm_tiling(variant: Variant) -> Tiling:
    """For `norm_gradients`. The warps lie side by side along a row, so that a column's sum needs no shared memory."""
    columns = {2: 256, 4: 128, 8: 64}[variant.itemsize if variant.hidden % 8 == 0 else 8]
    warps = min(8, next_power_of_2(cdiv(variant.hidden, columns)))
    return Tiling(16, columns // 2, 16, 1) if variant.hidden <= columns // 2 else Tiling(8, columns * warps, 16, warps)


def whole_rows_tiling(variant: Variant) -> Tiling:
    """For the gates of a one-step call with LayerNorm. A thread takes four units at a time."""
    units = min(1024, max(32, next_power_of_2(variant.hidden)))
    return Tiling(max(1, 128 // units), units, 16, max(1, units // 128))
