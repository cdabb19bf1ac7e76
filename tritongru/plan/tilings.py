"""The tilings that each engine can run on a device, and the operands, padding and grid that follow from one."""

import itertools
import math
from collections.abc import Iterator

from ..core.errors import CannotServe
from .devices import DeviceProperties
from .problem import Problem, Tiling, Variant

# Up to this H the forward recurrent product has fp32's accuracy even where TF32 is allowed. PyTorch gives these sizes
# to cuDNN's persistent kernel, which runs the same code with TF32 on or off, and trained models depend on it.
FP32_FORWARD_LIMIT = 192

REGISTERS = 255  # a thread's limit (CUDA programming guide, compute capabilities)
SMALL_STAGE = 25 * 1024  # bytes below which a product's iteration waits more for its barriers than for L2: cycle model
WITHOUT_TENSOR_CORES = ("fp32", "fp64")  # the precisions that `streamed` multiplies with scalar instructions


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def next_power_of_2(n: int) -> int:
    return 1 << (n - 1).bit_length()


def operand_count(variant: Variant, backward: bool) -> int:
    """Operands handed on in a step: the three gate gradients, or h and, with the reset before the product, r * h."""
    return 3 if backward else 1 if variant.reset_after else 2


def operand_format(engine: str, variant: Variant, backward: bool) -> str:
    """How a kernel's products hold their operands; `kernels.operands` describes the formats."""
    if engine == "products":
        return variant.precision
    exact_forward = variant.precision == "tf32" and not backward and variant.hidden <= FP32_FORWARD_LIMIT
    if not (exact_forward or (variant.precision == "fp32" and engine != "streamed")):
        return variant.precision
    return "tf32x2" if backward or engine == "streamed" else "fp16x2"


def is_fp16x1(engine: str, variant: Variant, tiling: Tiling, backward: bool) -> bool:
    """Whether a TF32 product is computed from scaled fp16 values, which have as many bits in half the space.

    A thread receives a quarter of `block_k` inputs in 16 bytes, so that field chooses between the two.
    """
    return engine == "sharded" and operand_format(engine, variant, backward) == "tf32" and tiling.block_k == 32


def operand_bytes(engine: str, variant: Variant, tiling: Tiling, backward: bool) -> int:
    """Of an element that a step hands on."""
    return 2 if is_fp16x1(engine, variant, tiling, backward) else variant.itemsize


def padded_hidden(engine: str, hidden: int, tiling: Tiling) -> int:
    multiple = max(tiling.block_h, tiling.block_k) if engine == "streamed" else tiling.k_warps * tiling.block_k
    return cdiv(hidden, multiple) * multiple


def grid(engine: str, variant: Variant, batch: int, tiling: Tiling, device: DeviceProperties) -> tuple[int, int, int]:
    """(row tiles at once, programs that share a row tile, directions). Programs that wait get an SM each.

    If the weights of all directions and groups do not fit on chip together, `sharded` takes equal shares in turn.
    """
    tiles, directions = cdiv(batch, tiling.block_b), variant.scans
    slices = padded_hidden(engine, variant.hidden, tiling) // tiling.block_h
    if engine == "sharded":
        directions = max(d for d in range(1, max(1, device.sms // slices) + 1) if directions % d == 0)
        rounds = cdiv(tiles, device.sms // (slices * directions)) if tiling.multi_tile else 1
        return cdiv(tiles, rounds), slices, directions
    if tiling.split:
        room = max(1, device.sms // (directions * (1 if tiling.multi_tile else tiles)))
        sharers = cdiv(slices, cdiv(slices, room))
        rounds = cdiv(tiles, max(1, device.sms // (sharers * directions))) if tiling.multi_tile else 1
        return cdiv(tiles, rounds), sharers, directions
    return tiles, 1, directions


def tiles_per_program(variant: Variant, batch: int, tiling: Tiling, device: DeviceProperties) -> int:
    """For each step of `streamed`'s time loop."""
    at_once, sharers, _ = grid("streamed", variant, batch, tiling, device)
    slices = padded_hidden("streamed", variant.hidden, tiling) // tiling.block_h
    return cdiv(cdiv(batch, tiling.block_b), at_once) * cdiv(slices, sharers)


def weight_tiles(engine: str, variant: Variant, tiling: Tiling, backward: bool) -> tuple[int, int]:
    """A program's weight tiles, one for each gate and chunk of the inputs: their number, and the bytes of one."""
    chunk = tiling.k_warps * tiling.block_k
    terms = 2 if operand_format(engine, variant, backward) == "tf32x2" else 1  # two fp16 terms fill one fp32
    size = tiling.block_h * chunk * operand_bytes(engine, variant, tiling, backward) * terms
    return 3 * cdiv(variant.hidden, chunk), size


def working_registers(engine: str, variant: Variant, tiling: Tiling, backward: bool) -> int:
    """A thread's registers apart from the weights. The allowances are fitted to compiled kernels' spills."""
    elements = cdiv(tiling.block_h * tiling.block_b, 32 * tiling.warps)
    controls = len(variant.stored("decay", "scale", "lengths", "offsets", "resets", "restored", "mask"))
    sums = {"tf32x2": 3, "fp16x2": 2}.get(operand_format(engine, variant, backward), 1)
    independent = tiling.block_h * tiling.k_warps // (16 * tiling.warps) * cdiv(tiling.block_b, 8)
    accumulators = 4 * sums * independent * (1 if backward and independent >= 4 else 3)
    registers = (
        (56 if backward else 46)
        + accumulators
        + elements * ((13 + variant.itemsize if backward else 6 + 2 * variant.itemsize) + 3 * controls)
        + 4 * controls
    )
    norms = len(variant.stored("gain_ih", "gain_hh"))
    registers += norms * (8 + elements * (8 if backward else 5))  # gains, saved values and the shares of the sums
    if sums == 1 and (tiling.block_b < 8 if backward else independent == 1):
        registers += 8  # a second sum for each gate, for the odd chunks
    if engine == "resident" and sums == 2 and elements >= 4 and variant.training and not variant.stored("b_hh"):
        registers += 16  # the state's scale changes at each step, and Triton 3.9 spills beside the saved values
    if engine == "sharded":  # a poll holds all its operands at once
        padded = padded_hidden(engine, variant.hidden, tiling)
        words = padded * tiling.block_b * operand_bytes(engine, variant, tiling, backward) // (128 * tiling.k_warps)
        registers += (3 if backward else 1) * words
        if norms:  # a row's shares are spread over its threads, and each takes a pointer and a word
            threads_of_a_row, rows_held = tiling.block_h // min(elements, 4), cdiv(elements, 4)
            registers += 4 * rows_held * cdiv(next_power_of_2(padded // tiling.block_h), threads_of_a_row)
        if is_fp16x1(engine, variant, tiling, backward):  # and a scale for each vector
            registers += 8 + 3 * min(elements, 4) + words // 4 * (2 if backward and not variant.reset_after else 1)
    return registers


def fit_weights(
    engine: str, variant: Variant, tiling: Tiling, backward: bool, device: DeviceProperties
) -> Iterator[Tiling]:
    """The tiling with the fewest weights in shared memory that leaves no spills, if there is one."""
    count, size = weight_tiles(engine, variant, tiling, backward)
    free = REGISTERS - working_registers(engine, variant, tiling, backward)
    smem_tiles = max(0, count - free // (size // (128 * tiling.warps)))
    # Two stages of three operands, or partial sums and scales. Before those, each weight tile passes through once.
    partial_sums = ((1 if backward else 3) * tiling.block_h + 1) * tiling.k_warps * tiling.block_b * 4
    buffers = 6 * tiling.block_h * 8 * 4 if engine == "resident" else partial_sums
    if smem_tiles <= count and smem_tiles * size + max(size, buffers) <= device.shared_memory:
        yield tiling._replace(smem_tiles=smem_tiles)


def resident_tilings(problem: Problem, backward: bool, device: DeviceProperties) -> Iterator[Tiling]:
    variant = problem.variant
    if variant.precision == "fp64":
        raise CannotServe("resident has no fp64 kernel")
    limit = 64 if operand_format("resident", variant, backward) == "tf32x2" else 128
    if variant.hidden > limit:
        raise CannotServe(f"resident serves H up to {limit} in {variant.precision}, got {variant.hidden}")
    block_h = max(16, next_power_of_2(variant.hidden))
    block_k = 16 if operand_format("resident", variant, backward) in ("tf32", "tf32x2") else 32
    for block_b in (2, 4, 8):
        tiling = Tiling(block_b, block_h, min(block_h, block_k), block_h // 16)
        yield from fit_weights("resident", variant, tiling, backward, device)


def sharded_tilings(problem: Problem, backward: bool, device: DeviceProperties) -> Iterator[Tiling]:
    variant = problem.variant
    if variant.precision == "fp64":
        raise CannotServe("sharded has no fp64 kernel")
    shapes = [(16, 8, 8), (16, 4, 4), (32, 8, 8), (32, 8, 4), (32, 4, 4), (64, 8, 8), (64, 8, 4), (64, 8, 2)]
    # Four threads share `block_k` inputs, in vectors of at most 16 bytes; Triton's products take at least 16 inputs.
    halves = variant.itemsize == 2 or operand_format("sharded", variant, backward) == "tf32"
    for (block_h, warps, k_warps), block_k in itertools.product(shapes, (32, 16) if halves else (16,)):
        for block_b in (8, 16, 32):
            tiling = Tiling(block_b, block_h, block_k, warps, k_warps, prefetch_depth=4)
            padded = padded_hidden("sharded", variant.hidden, tiling)
            if padded % block_h or padded // block_h > device.sms:
                break
            programs = math.prod(grid("sharded", variant, problem.batch, tiling, device))
            yield from fit_weights(
                "sharded", variant, tiling._replace(multi_tile=programs > device.sms), backward, device
            )
            # More rows only add work once every tile has its own programs. A tuned choice serves up to a power of two.
            if math.prod(grid("sharded", variant, next_power_of_2(problem.batch), tiling, device)) <= device.sms:
                break


def safe_warps(warps: int, device: DeviceProperties) -> int:
    """With tensor memory, tl.dot in a loop has varied from run to run at 4 and 8 warps, and not at 2 or 16.

    Reported for Triton 3.6 and 3.7.0: triton-lang/triton#9871 and #10590.
    """
    return {4: 2, 8: 16}[warps] if device.arch // 10 in (10, 11) else warps


def has_strips(variant: Variant, tiling: Tiling, arch: int) -> bool:
    """Whether `streamed` computes the gates of such a tile in strips, which `kernels.strips` describes."""
    return arch == 90 and tiling.block_b == 16 * tiling.warps and tiling.block_h >= 32


def hopper_shapes(problem: Problem, backward: bool) -> list[tuple[int, int, int]]:
    """Tiles of `streamed` that fit the registers only with `wgmma`. Most have strips."""
    variant = problem.variant
    two_terms = operand_format("streamed", variant, backward) == "tf32x2"
    # Backward has one sum for each unit, and forward three. The widest tile leaves room only for the plainest gates.
    widest = (
        variant.itemsize == 2
        and variant.hidden % 8 == 0
        and not variant.stored("decay", "scale", "restored", "mask", "gain_hh")
    )
    wide = [(128, 256, 8)] * widest + [(128, 128, 8)] if backward else []
    if not is_one_step(problem):
        return [] if two_terms else [*wide, (128, 64, 8), (64, 64, 4), (64, 32, 4)]
    # Where each SM gets several programs, one multiplies while another computes its gates.
    narrow = [(64, 16 if variant.hidden <= 16 else 32, 4)] * (problem.batch > 16384 or variant.hidden % 8 > 0)
    controlled = variant.stored("lengths", "resets", "scale", "mask")
    if two_terms or controlled or {*variant.stored("x", "hx", "w_ih", "w_hh")} != {variant.dtype}:
        return [] if backward else narrow
    # Only whole 32-bit words go from memory straight to the tensor cores.
    in_words = variant.itemsize == 4 or variant.hidden % 2 == 0 == (0 if backward else variant.inputs % 2)
    if backward:
        single = [(64, 128, 8) if variant.itemsize == 2 else (64, 64, 8)] * (variant.hidden % 8 == 0)
        return single + wide * (in_words and variant.itemsize == 2) + narrow * (variant.hidden <= 16)
    return [(128, 64, 8)] * in_words + narrow


def streamed_tilings(problem: Problem, backward: bool, device: DeviceProperties) -> Iterator[Tiling]:
    variant, one_step = problem.variant, is_one_step(problem)
    shapes = [(16, 16, 4), (16, 32, 4)]
    if variant.precision not in WITHOUT_TENSOR_CORES:
        # The largest tiles spill in 32 bits, and where rows are not whole 16-byte vectors.
        larger = [[], [(64, 32, 8)], [(64, 32, 8), (64, 64, 8), (128, 32, 8)]]
        room = (variant.itemsize == 2) + (variant.hidden * variant.itemsize % 16 == 0)
        shapes += [(32, 32, 4 if room else 8), *larger[room]]
        if device.arch == 90:  # they come first, and so win a tie in cost
            shapes = hopper_shapes(problem, backward) + shapes
    block_k = 16 if variant.precision in WITHOUT_TENSOR_CORES else 128 // variant.itemsize
    block_k = min(block_k, max(16, next_power_of_2(max(variant.hidden, variant.inputs * one_step))))
    itemsize = max(dtype.itemsize for dtype in variant.stored("x", "hx", "w_ih", "w_hh"))
    for block_b, block_h, warps in shapes:
        tiling = Tiling(block_b, block_h, block_k, safe_warps(warps, device))
        strips = has_strips(variant, tiling, device.arch)
        # A pipeline stage holds a tile of the operand and up to three of the weights, which autocast leaves in fp32.
        stage = (block_b + (1 if backward and strips else 3) * block_h) * block_k
        stage *= variant.itemsize if strips and not one_step else itemsize
        while strips and not one_step and stage < SMALL_STAGE and variant.hidden > 8 * tiling.block_k:
            if padded_hidden("streamed", variant.hidden, tiling) % (2 * tiling.block_k):
                break
            tiling, stage = tiling._replace(block_k=2 * tiling.block_k), 2 * stage
        tiling = tiling._replace(prefetch_depth=3 if 3 * stage <= device.shared_memory else 2)
        yield tiling
        if one_step and (strips or variant.norm or not backward):  # every tile has a program of its own
            continue
        splits = [tiling._replace(split=True, multi_tile=multi_tile) for multi_tile in (False, True)[: 1 + strips]]
        if splits := [split for split in splits if grid("streamed", variant, problem.batch, split, device)[1] > 1]:
            yield min(splits, key=lambda split: tiles_per_program(variant, problem.batch, split, device))


def projects_input(engine: str, variant: Variant, tiling: Tiling) -> bool:
    """Whether the forward time loop projects the input itself, which saves a launch and the projection's memory.

    With one element a thread and up to 4 inputs, that takes 12 multiply-adds a step and about 24 spare registers.
    """
    narrow = variant.inputs <= 4 and not variant.norm
    return engine == "resident" and narrow and tiling.block_b == 2 and not tiling.smem_tiles


def is_one_step(problem: Problem) -> bool:
    """Whether the forward pass has no time loop. It is then a single launch, or two with LayerNorm."""
    variant, rows, steps = problem
    # That launch loads 16-bit rows of odd width one value at a time. Beyond this much work it takes 35 us by the cycle
    # model, which repays the launches of cuBLAS and of the time loop, whose operands are padded.
    odd = sum(width for width in (variant.inputs, variant.hidden) if width * variant.itemsize % 4)
    slow = odd > 64 and variant.hidden > 128 and variant.scans * rows * variant.hidden * odd > 2**28
    return steps == 1 and variant.reset_after and not variant.decay_width and not slow


def has_large_products(problem: Problem) -> bool:
    """Whether the products outside the time loop are in TF32, last 40 us or more, and fill a GPU with wide tiles."""
    variant, positions = problem.variant, problem.batch * problem.steps
    weights = variant.scans * 3 * variant.hidden * (variant.inputs + variant.hidden)
    return variant.precision == "tf32" and positions >= 4096 and positions * weights >= 2**32


TILINGS = {"resident": resident_tilings, "sharded": sharded_tilings, "streamed": streamed_tilings}
