"""Finds the kernels for a layer: plans it, checks a new plan, and works around one that fails."""

import warnings
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import torch

from .. import launch
from ..core.errors import (
    CannotServe,
    ClusterRefused,
    FewerClusters,
    KernelFailure,
    NotCoResident,
    PassingFailure,
    TritonUnavailable,
)
from ..core.internals import on_gpu
from ..core.layer import Layer, Options, record
from ..core.state import state
from ..plan import cudnn
from ..plan.costs import plan_cost
from ..plan.devices import CLUSTERS, DeviceProperties, facts
from ..plan.planner import plan
from ..plan.problem import DTYPES, ENGINES, ON_TORCH, Plan, Problem, Variant
from ..plan.tilings import next_power_of_2
from ..tuning import choices, selfcheck
from .eligibility import Switches

Result = TypeVar("Result")

HX = Layer._fields.index("hx")
PRECISIONS = {dtype: name for name, dtype in DTYPES.items()}
# Our plans are modelled at 2 to 8 times cuDNN's speed. One that a shortage of SMs slows by more is not worth running.
SLOWDOWN_WORTH_CUDNN = 4
# After this many passing failures in a row, the tries grow rarer, since each may wait seconds for a compiler.
PROMPT_RETRIES = 8


class NotNow(CannotServe):
    """The kernels may be able to serve the next such call."""


class TorchIsFaster(CannotServe):
    pass


class Choice(NamedTuple):
    plan: Plan
    source: str
    properties: DeviceProperties  # that it was made for


def round_up(rows: int) -> int:
    """To four significant bits. A plan also serves fewer rows, so a changing B seldom needs a new one."""
    step = 1 << max(0, rows.bit_length() - 4)
    return -(-rows // step) * step


def describe(layer: Layer, options: Options, switches: Switches) -> Problem:
    tf32 = options.dtype == torch.float32 and switches.allows_tf32(options.form)
    matmul_tf32 = options.dtype == torch.float32 and switches.allows_tf32("cell")
    dtypes = [None if tensor is None else tensor.dtype for tensor in layer]
    dtypes[HX] = options.state_dtype  # the same kernel serves with and without hx
    hidden = layer.hidden
    fields = (
        "tf32" if tf32 else PRECISIONS[options.dtype],
        layer.inputs,
        hidden,
        tuple(dtypes),
        options.state_dtype,
        layer.directions,
        options.reverse,
        options.reset_after,
        0 if layer.decay is None else min(layer.decay.shape[-1], hidden),
        0 if layer.scale is None else min(layer.scale.shape[-1], hidden),
        tf32 == matmul_tf32,  # whether torch.mm can compute the products
        options.training,
        layer.groups,
    )
    steps, rows = layer.extent()
    return record(Problem, (record(Variant, fields), round_up(rows), next_power_of_2(steps)))


def waits(chosen: Plan) -> bool:
    return chosen.engine == "sharded" or any(tiling and tiling.split for tiling in (chosen.forward, chosen.backward))


def properties_of(device: torch.device) -> DeviceProperties:
    properties = facts(device)
    assert isinstance(properties, DeviceProperties)
    return properties._replace(clusters=state.clusters.get(device, properties.clusters))


def cluster_sizes(chosen: Plan) -> list[int]:
    return [tiling.cluster for tiling in (chosen.forward, chosen.backward) if tiling and tiling.cluster]


def choose(problem: Problem, device: torch.device, pinned: str, hands_over: bool = False) -> Choice:
    """Raises `CannotServe` when no engine is left, or if the call `hands_over` to a faster cuDNN."""
    properties = properties_of(device)
    if state.triton_failure:
        raise CannotServe(state.triton_failure)
    disabled, allowed = state.disabled.get((device, problem.variant), {}), (pinned,) if pinned else ENGINES
    engines = tuple(engine for engine in allowed if engine not in disabled)
    if not engines:
        raise CannotServe("; ".join(disabled[engine] for engine in allowed))
    stored = choices.stored_plan(problem, properties._replace(clusters=CLUSTERS.get(properties.arch, ())))
    if "cluster" in disabled:
        properties = properties._replace(clusters=())
    if stored == ON_TORCH and hands_over and cudnn.may_serve(problem):
        raise TorchIsFaster("the tuner timed it faster than the kernels")
    if stored and stored.engine in engines and all(map(properties.clusters_at_once, cluster_sizes(stored))):
        best = Choice(stored, "the tuning cache", properties)
    else:
        best = Choice(plan(problem, properties, engines), "the planner", properties)
        if hands_over and cudnn.is_faster(best.plan, problem, properties):
            raise TorchIsFaster(f"it is estimated to beat {best.plan}")
    sms = state.usable_sms.get(device)
    if sms is None or not waits(best.plan):
        return best
    fewer = properties._replace(sms=sms or properties.sms)
    smaller = plan(problem, fewer, engines, sms > 0)
    slowdown = plan_cost(smaller, problem, fewer) / plan_cost(best.plan, problem, properties)
    if slowdown > SLOWDOWN_WORTH_CUDNN and cudnn.is_plain(problem.variant) and not pinned:
        raise CannotServe(f"the driver runs too few programs at once on {device} for the kernels to beat cuDNN")
    return Choice(smaller, "the planner", fewer)


def find_runner(problem: Problem, device: torch.device, pinned: str, hands_over: bool) -> "launch.Runner":
    runner = state.planned.get((device, problem, pinned, hands_over))
    if runner is None:
        chosen, _, properties = choose(problem, device, pinned, hands_over)
        key = (device, problem.variant, chosen, properties)
        runner = state.runners.get(key) or state.runners.setdefault(key, launch.make_runner(*key[1:]))
        state.planned[device, problem, pinned, hands_over] = runner
    return runner  # type: ignore[no-any-return]


def avoid(failure: KernelFailure, problem: Problem, runner: "launch.Runner | None", device: torch.device) -> str:
    """Keep a lasting failure from happening again. Returns what to tell the user, if anything."""
    state.replan()
    if runner is None or isinstance(failure, TritonUnavailable):
        state.triton_failure = str(failure)
        return state.triton_failure
    if isinstance(failure, NotCoResident):
        # The driver does not say how many would fit: MPS or a green context may hold any share of the SMs.
        state.usable_sms[device] = min(failure.programs, state.usable_sms.get(device, failure.programs)) * 3 // 4
        return f"the driver refused a cooperative launch on {device}, so plans there use fewer SMs: {failure}"
    if isinstance(failure, FewerClusters):  # GPUs differ in this, and nothing is wrong
        state.clusters[device] = tuple(map(min, properties_of(device).clusters, failure.counts))
        return "" if any(failure.counts) else f"the driver reports room for no thread-block cluster on {device}"
    if isinstance(failure, ClusterRefused):
        state.clusters[device] = ()
        return f"the driver refused to launch thread-block clusters on {device}, so plans there use none: {failure}"
    variant = problem.variant
    layer = f"I={variant.inputs}, H={variant.hidden} in {variant.precision} on {device}"
    reason = f"{runner.plan} is disabled for {layer}: {failure}"
    state.disabled.setdefault((device, variant), {})[
        "cluster" if cluster_sizes(runner.plan) else runner.plan.engine
    ] = reason
    return reason


def warn(reasons: list[str], outcome: str) -> None:
    warnings.warn(f"tritongru: {'; '.join(dict.fromkeys(reasons))}. {outcome}.", RuntimeWarning, stacklevel=2)


def serve(
    problem: Problem,
    device: torch.device,
    pinned: str,
    tunes: bool,
    hands_over: bool,
    run: Callable[["launch.Runner", bool], Result],
) -> Result:
    """`run(runner, settled)` with the best plan that works, or `CannotServe`. Failures cost one warning.

    During a graph capture nothing may wait for the GPU, so the check and the tuning are put off: it is not `settled`.
    """
    runner = state.planned.get((device, problem, pinned, hands_over))
    if runner is not None and runner.checked and not (tunes or state.passing_failures):  # nothing is left to try out
        try:
            return run(runner, True)
        except KernelFailure:
            pass  # the loop below meets the failure again
    reasons: list[str] = []
    subject = device, problem.variant
    tries = state.passing_failures.pop(subject, 0) + 1
    if tries > PROMPT_RETRIES and tries != next_power_of_2(tries):
        state.passing_failures[subject] = tries
        raise NotNow("the kernels have failed to load several times in a row")
    on_cuda = device.index is not None
    with on_gpu(device.index if on_cuda else -1):
        settled = not (on_cuda and torch.cuda.is_current_stream_capturing())
        tunes = tunes and on_cuda and not pinned
        while True:
            runner = None
            try:
                runner = find_runner(problem, device, pinned, hands_over)
                if settled and not runner.checked:
                    selfcheck.check(runner, problem, device)
                    runner.checked = True
                if settled and tunes and choices.tune(problem, properties_of(device), device):
                    continue
                results = run(runner, settled)
                break
            except PassingFailure as failure:
                state.passing_failures[subject] = tries
                if not pinned and state.first_time((device, PassingFailure)):
                    warn([*reasons, str(failure)], "PyTorch serves this call, and a later one tries the kernels again")
                raise NotNow(str(failure)) from failure
            except KernelFailure as failure:
                if reason := avoid(failure, problem, runner, device):
                    reasons.append(reason)
            except CannotServe as refusal:
                if (
                    isinstance(refusal, TorchIsFaster)
                    and settled
                    and tunes
                    and choices.tune(problem, properties_of(device), device)
                ):
                    continue
                if reasons and not pinned:
                    warn(reasons, "PyTorch serves in place of the kernels")
                raise
    if reasons:
        warn(reasons, f"{runner.plan} serves")
    return results
