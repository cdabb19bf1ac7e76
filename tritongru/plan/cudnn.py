"""When torch's own operator should serve in place of the kernels, because cuDNN or cuBLAS would be faster."""

from ..core.features import CONTROLS
from .costs import DRAM_BYTES_PER_CYCLE, LAUNCH, plan_cost
from .devices import DeviceProperties
from .problem import Plan, Problem, Variant
from .products import takes_scaled_copies
from .tilings import FP32_FORWARD_LIMIT, cdiv, is_one_step

LONGEST = 65535  # cuDNN refuses more steps
# Above H=192 cuDNN launches a product and a gate kernel for each step and direction. docs/model.md has the sources.
STEP = 16000  # cycles: 8 us of host time for the two launches
FMA_PER_CYCLE = {"tf32": 600, "fp32": 110, "fp64": 110}  # an SM, in cuBLAS on an H100: 310, 57 and 57 TFLOP/s
OWN_FMA_PER_CYCLE = 360  # in our TF32 weight gradients, by the cycle model
MARGIN = 1.12  # at the large sizes where cuDNN can win, the cycle model's time over `plan_cost`
HOST = (100_000, 500_000)  # cycles: cuDNN's host time for an inference call and a training step, 50 and 250 us
HAND_OVER = 40_000  # cycles: our dispatch, and the launch that copies the weights. An estimate, 20 us


def is_plain(variant: Variant) -> bool:
    """Whether torch's own operator has this layer's equations."""
    padded = variant.stored("lengths") and not variant.stored("offsets")
    controlled = padded or variant.stored(*(control.field for control in CONTROLS if control.kind != "lengths"))
    same_weights = variant.inputs > 0 and variant.groups == 1 and not variant.norm
    return same_weights and variant.reset_after and variant.state_dtype == variant.dtype and not controlled


def may_serve(problem: Problem) -> bool:
    """Whether the operator keeps all that the kernels promise. In 16 bits it would round the state."""
    variant = problem.variant
    exact_enough = variant.precision in FMA_PER_CYCLE and (
        variant.precision != "tf32" or variant.hidden > FP32_FORWARD_LIMIT
    )
    return exact_enough and is_plain(variant) and problem.steps <= LONGEST


def cost(problem: Problem, device: DeviceProperties) -> float:
    """Cycles of a call: its work on the GPU, or the host's if that takes longer."""
    variant, rows, steps = problem
    gates = rows * 3 * variant.hidden

    def product(inputs: int) -> float:
        moved = (gates + (rows + 3 * variant.hidden) * inputs) * variant.itemsize / DRAM_BYTES_PER_CYCLE
        arithmetic = gates * inputs / FMA_PER_CYCLE[variant.precision] / device.sms
        return max(moved, arithmetic) + min(moved, arithmetic) / 4

    gate_kernel = 3 * gates * variant.itemsize / DRAM_BYTES_PER_CYCLE
    step = max(STEP, LAUNCH + product(variant.hidden) + gate_kernel)
    projection = product(variant.inputs) if is_one_step(problem) else 0
    bias_sums = 2 * steps * gate_kernel / 3 * variant.training
    on_gpu = variant.directions * (projection + steps * step * (1 + variant.training) + bias_sums)
    weights = variant.directions * 3 * variant.hidden * (variant.inputs + variant.hidden)
    copy = 2 * weights * variant.itemsize / DRAM_BYTES_PER_CYCLE
    return max(HOST[variant.training], on_gpu + outer_products(problem, device)) + HAND_OVER + copy


def outer_products(problem: Problem, device: DeviceProperties) -> float:
    """Cycles of the products that `plan_cost` leaves out, at cuBLAS's speed. Both sides have them."""
    variant, rows, steps = problem
    inputs = variant.inputs * (not is_one_step(problem)) + (2 * variant.inputs + variant.hidden) * variant.training
    return (
        3 * variant.hidden * inputs * variant.directions * rows * steps / FMA_PER_CYCLE[variant.precision] / device.sms
    )


def slower_products(chosen: Plan, problem: Problem, device: DeviceProperties) -> float:
    """Cycles by which our TF32 weight gradients, in tiles of 128, take longer than cuBLAS's."""
    variant, rows, steps = problem
    if variant.library_products or variant.precision != "tf32" or not variant.training:
        return 0
    if takes_scaled_copies(variant, chosen, backward=True):  # in fp16 they keep up
        return 0
    hidden, inputs = variant.hidden, variant.inputs
    padded_hidden, padded_inputs = (128 * cdiv(size, 128) for size in (hidden, inputs))
    ours = padded_hidden * (padded_hidden + padded_inputs) / OWN_FMA_PER_CYCLE
    theirs = hidden * (hidden + inputs) / FMA_PER_CYCLE["tf32"]
    return 3 * variant.directions * rows * steps * (ours - theirs) / device.sms


def is_faster(chosen: Plan, problem: Problem, device: DeviceProperties) -> bool:
    if not may_serve(problem):
        return False
    products = outer_products(problem, device) + slower_products(chosen, problem, device)
    ours = MARGIN * plan_cost(chosen, problem, device) + products
    return cost(problem, device) < ours
