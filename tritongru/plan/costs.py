"""The estimated cost of a pass, in SM cycles.

The constants are hardware limits, or are fitted to the cycle model in benchmarks/model. None is fitted to a timing.
"""

from .clusters import cluster_count
from .devices import DeviceProperties
from .problem import Plan, Problem, Tiling, Variant
from .tilings import (
    cdiv,
    grid,
    has_strips,
    is_fp16x1,
    is_one_step,
    operand_bytes,
    operand_count,
    operand_format,
    padded_hidden,
    tiles_per_program,
    weight_tiles,
)

SHARED_BYTES_PER_CYCLE = 128  # 32 banks of 4 bytes (CUDA programming guide)
SPECIAL_PER_CYCLE = 16  # ex2 and rcp results an SM (the same, arithmetic throughput)
FMA_PER_CYCLE = {"fp32": 64, "fp64": 32}  # half an H100 SM's peak (the same): an estimate for plain Triton's tiles
MMA_CYCLES = 1.6  # an SM's time for one mma.sync, 16x8x16 in 16 bits: an estimate, 60% of the H100's dense peak
L2_BYTES_PER_CYCLE = 40  # an SM's share with all SMs reading: an estimate, from 5120 B a cycle on A100's 108 SMs
L2_LATENCY = 270  # an estimate for a hit
EXCHANGE_LATENCY = 1050  # from one SM's store to another's successful poll: an estimate, 0.6 us
GRID_BARRIER = 2 * EXCHANGE_LATENCY  # a counter barrier is a release, an atomic and a poll, before the first load
STEP = 250  # a step's chain of barrier, shared-memory and gate latencies: an estimate from the machine code
SHARDED_STEP = 1480  # the exchange through L2, and a step's chain of latencies: from the cycle model
CLUSTER_STEP = 650  # the same within a cluster: from the same model
CLUSTER_BYTES_PER_CYCLE = 13  # from each SM to its cluster: one of its constants
TILE_SWITCH = 540  # a further row tile's addresses, state and poll: from the same
ODD_WIDTH = 1.7  # a further row tile whose 16-bit gates are loaded one at a time, over one in words: the same
SCALING = 250  # finding the peaks of fp32 operands that are multiplied in fp16: from the same
SM_BYTES_PER_CYCLE, GPU_BYTES_PER_CYCLE = 64, 4472  # from L2 to one SM, and to all: the same model's constants
DRAM_BYTES_PER_CYCLE = 1400  # 2.8 TB/s
STREAMED_TWO_TERMS = 2.3  # the cost of a tile that `tl.dot` takes as two TF32 terms, over one: from the cycle model
STREAMED_ROUNDING = 1.5  # the same for a single step's TF32 tiles, which pass through registers to be rounded
STREAMED_OVERHEAD = 1.65  # the same model's steps over these terms, which leave out layout conversions: 1.1 to 2.1
RESIDENT_LOADING = 3  # the same model's time to bring a program's weights into registers, over that of reading them
STRIP_CYCLES = (0.75, 0.9)  # for the gates of one element of a tile in strips, in inference and training: the same
PIPELINE_STAGE = 290  # the barriers and addresses of a product's iteration, during which no load leaves: the same
L2_BYTES = 25 * 2**20  # in each partition of an H100's L2: one of its constants
LAUNCH = 8000  # one more launch or fill: an estimate, 4.5 us


def strips_product(variant: Variant, tiling: Tiling, backward: bool, programs: int, sharers: int) -> float:
    """Cycles of a step's products for one tile in strips, while this many programs run and so many share their rows."""
    iterations, count = cdiv(variant.hidden, tiling.block_k), operand_count(variant, backward)
    row = iterations * tiling.block_k * variant.itemsize
    operands, weights = count * tiling.block_b * row, 3 * tiling.block_h * row
    alone = (operands + weights) / SM_BYTES_PER_CYCLE + PIPELINE_STAGE * iterations * count
    together = (operands + weights) * programs / GPU_BYTES_PER_CYCLE
    in_flight = operands * programs / sharers  # if L2 cannot hold two steps' worth, each tile rereads them from DRAM
    rereading = in_flight / DRAM_BYTES_PER_CYCLE * (2 * in_flight > L2_BYTES)
    return STEP + 3 * L2_LATENCY + max(alone, together, rereading)


def strips_cost(problem: Problem, tiling: Tiling, backward: bool, device: DeviceProperties) -> float:
    """Cycles of `streamed`'s time loop, or of its backward pass for one step, where the tiles have strips."""
    variant = problem.variant
    # Unless a vector holds 8 units, the gates' loads and stores take twice as long.
    elements = tiling.block_b * tiling.block_h * (1 if variant.itemsize == 2 and variant.hidden % 8 == 0 else 2)
    row_tiles, slices = cdiv(problem.batch, tiling.block_b), cdiv(variant.hidden, tiling.block_h)
    if is_one_step(problem):
        programs, slots = row_tiles * slices * variant.scans, 11  # that the gates' launch reads and writes
        gates = slots * variant.scans * problem.batch * variant.hidden * variant.itemsize / DRAM_BYTES_PER_CYCLE
        tile = strips_product(variant, tiling, True, min(programs, device.sms), slices) + STRIP_CYCLES[0] / 2 * elements
        return 3 * LAUNCH + gates + cdiv(programs, device.sms) * tile
    at_once, sharers, directions = grid("streamed", variant, problem.batch, tiling, device)
    programs, phases = at_once * sharers * directions, 1 if variant.reset_after else 2
    tile = strips_product(variant, tiling, backward, min(programs, device.sms), sharers)
    tile += STRIP_CYCLES[variant.training] * elements
    step = tiles_per_program(variant, problem.batch, tiling, device) * tile
    step += cdiv(row_tiles, at_once) * phases * GRID_BARRIER * tiling.split
    # The weights are packed first. Backward has a dead step, which lacks only a product.
    return (3 + tiling.split) * LAUNCH + (problem.steps + backward / 3) * step * cdiv(programs, device.sms)


def cost(engine: str, problem: Problem, tiling: Tiling, backward: bool, device: DeviceProperties) -> float:
    """Cycles of one pass: its launches, and its steps at the pace of the busiest SM."""
    variant = problem.variant
    if engine == "streamed" and has_strips(variant, tiling, device.arch) and (backward or not is_one_step(problem)):
        return strips_cost(problem, tiling, backward, device)
    groups, shards, directions = grid(engine, variant, problem.batch, tiling, device)
    padded, phases = padded_hidden(engine, variant.hidden, tiling), 1 if variant.reset_after and not variant.norm else 2
    inner = padded
    if engine == "streamed" and is_one_step(problem) and not backward:
        shards, inner = padded // tiling.block_h, padded + variant.inputs
    elif engine == "streamed" and is_one_step(problem) and variant.norm:
        shards = padded // tiling.block_h
    products = 3 * tiling.block_h * inner * max(tiling.block_b, 8)
    # Two terms take three products. In fp16 each covers twice the inputs, and spare columns save one of the three.
    instructions = {"tf32x2": 3, "fp16x2": 1.5 if tiling.block_b >= 8 else 1}
    itemsize = operand_bytes(engine, variant, tiling, backward)
    multiply = products * itemsize / 4096 * MMA_CYCLES
    multiply *= instructions.get(operand_format(engine, variant, backward), 1)
    gates = 6 * tiling.block_h * tiling.block_b / SPECIAL_PER_CYCLE
    operands = operand_count(variant, backward) * inner * tiling.block_b * itemsize
    launches = 1 if inner > padded else 2
    if engine == "streamed":
        if variant.precision in FMA_PER_CYCLE:
            multiply = products / FMA_PER_CYCLE[variant.precision]
        traffic = (3 * tiling.block_h * inner * variant.itemsize + operands) / L2_BYTES_PER_CYCLE
        tile = STREAMED_OVERHEAD * (phases * (STEP + 3 * L2_LATENCY) + max(traffic, multiply) + gates)
        if operand_format(engine, variant, backward) == "tf32x2":
            tile *= STREAMED_TWO_TERMS
        elif variant.precision == "tf32" and inner > padded:
            tile *= STREAMED_ROUNDING
        step = cdiv(padded // tiling.block_h, shards) * tile + phases * GRID_BARRIER * tiling.split
        step *= cdiv(groups * shards * directions, device.sms)
        steps = 1 if is_one_step(problem) else problem.steps + backward  # a time loop's backward ends with a dead step
        return (launches + tiling.split) * LAUNCH + steps * step
    count, size = weight_tiles(engine, variant, tiling, backward)
    rereading = tiling.smem_tiles * size / SHARED_BYTES_PER_CYCLE
    if engine == "resident":
        # Programs of one or two warps share an SM's four schedulers at no cost.
        sharing = cdiv(groups * directions, device.sms * max(1, 4 // tiling.warps))
        step = phases * STEP + (multiply + gates + rereading) * sharing
        loading = RESIDENT_LOADING * count * size / L2_BYTES_PER_CYCLE * sharing
        return launches * LAUNCH + loading + (problem.steps + backward) * step
    # The weights of these terms say how much of each is not hidden behind the others. With the three constants, they
    # fit the cycle model's steps of 60 tilings to 4% (root mean square).
    bandwidth = min(SM_BYTES_PER_CYCLE, GPU_BYTES_PER_CYCLE / (groups * shards * directions))
    partial_sums = (1 if backward else 3) * tiling.k_warps * tiling.block_h * tiling.block_b * 4
    scaled = is_fp16x1(engine, variant, tiling, backward)
    reading = SHARED_BYTES_PER_CYCLE if tiling.cluster else bandwidth
    tile = operands * (tiling.warps // tiling.k_warps) / reading + 0.25 * multiply + 0.55 * rereading
    tile += 0.8 * (gates + 2 * partial_sums / SHARED_BYTES_PER_CYCLE) + TILE_SWITCH * tiling.multi_tile
    tile += phases * SCALING * (scaled or operand_format(engine, variant, backward) == "fp16x2")
    tile += scaled * 2.7 * operands / (128 * tiling.k_warps)  # a thread rescales each word that it receives
    if tiling.cluster:
        clusters = cluster_count(variant, problem.batch, tiling, device)
        sending = operands / tiling.block_b * cdiv(problem.batch, clusters) / CLUSTER_BYTES_PER_CYCLE
        wave = count * size / SM_BYTES_PER_CYCLE + (problem.steps + backward) * (phases * CLUSTER_STEP + sending + tile)
        return launches * LAUNCH + cdiv(clusters * variant.scans, device.clusters_at_once(tiling.cluster)) * wave
    rounds = cdiv(cdiv(problem.batch, tiling.block_b), groups)
    if tiling.multi_tile and variant.hidden * variant.itemsize % 4:
        tile *= ODD_WIDTH
    step = SHARDED_STEP + rounds * (tile + (phases - 1) * SHARDED_STEP)
    # The exchange buffer is filled before each launch, which at a large batch takes as long as several steps' waits.
    step += operands * cdiv(problem.batch, tiling.block_b) * directions / DRAM_BYTES_PER_CYCLE
    one_pass = LAUNCH + count * size * (1 + scaled) / bandwidth + (problem.steps + backward) * step
    return (launches + scaled * variant.scans) * LAUNCH + variant.scans // directions * one_pass


def plan_cost(chosen: Plan, problem: Problem, device: DeviceProperties) -> float:
    tilings = enumerate((chosen.forward, chosen.backward))
    return sum(cost(chosen.engine, problem, tiling, bool(i), device) for i, tiling in tilings if tiling)
