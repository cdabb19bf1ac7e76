"""Check the layer against nn.GRU, forward and backward, and time both.

With no GPU, the kernels run at a tiny size in Triton's interpreter, and are checked but not timed.
"""

import argparse
import contextlib
import copy
import functools
from collections.abc import Callable

import torch
from rich.table import Table
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from ..core.errors import CannotServe
from ..plan.problem import ENGINES
from ..runtime.eligibility import use_engine
from ..settings import inexpressible_settings
from ..tools.convert import revert
from ..tools.explain import explain
from ..tuning import selfcheck, timing
from . import common
from .common import Call, Failure

# The interpreter takes 15 ms a step and program. The input and hidden sizes here are those of one group.
TINY = {"groups": 2, "input": 5, "hidden": 6, "batch": 2, "steps": 3, "layers": 2}
Results = dict[str, Tensor]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--engine", choices=ENGINES, help="default: the planned one; with no GPU, each in turn")
    common.add_call_arguments(parser)


def data_of(sequence: Tensor | PackedSequence) -> Tensor:
    return sequence.data if isinstance(sequence, PackedSequence) else sequence


def with_data(call: Call, data: Tensor) -> Call:
    return call._replace(input=call.input._replace(data=data) if isinstance(call.input, PackedSequence) else data)


def baseline_name(call: Call) -> str:
    return "PyTorch loop" if call.controls or inexpressible_settings(call.module) else "nn.GRU"


def baseline(call: Call, dtype: torch.dtype) -> Call:
    """A copy to run under `use_engine("torch")`. It is torch's own module wherever that has the call's features."""
    module = copy.deepcopy(call.module)
    module = revert(module) if baseline_name(call) == "nn.GRU" else module
    controls = {name: value.to(dtype) if value.is_floating_point() else value for name, value in call.controls.items()}
    return with_data(Call(module.to(dtype), call.input, controls), data_of(call.input).to(dtype))


def step(call: Call, seeds: tuple[Tensor, ...]) -> Results:
    """A forward pass and, given the gradients of its two results, a backward pass."""
    x = data_of(call.input).detach().requires_grad_(bool(seeds))
    with torch.set_grad_enabled(bool(seeds)):
        output, h_n = call.module(with_data(call, x).input, **call.controls)
    results = {"output": data_of(output), "h_n": h_n}
    if seeds:
        leaves = {"input": x, **dict(call.module.named_parameters())}
        gradients = torch.autograd.grad(list(results.values()), list(leaves.values()), seeds)
        results |= {f"grad {name}": gradient for name, gradient in zip(leaves, gradients, strict=True)}
    return results


def make_seeds(call: Call) -> tuple[Tensor, Tensor]:
    """Gradients for the output and h_n."""
    x, module = data_of(call.input), call.module
    rows = int(call.input.batch_sizes[0]) if isinstance(call.input, PackedSequence) else x.shape[1]
    directions, hidden = 1 + module.bidirectional, module.hidden_size
    shapes = (*x.shape[:-1], directions * hidden), (directions * module.num_layers, rows, hidden)
    return x.new_empty(shapes[0]).uniform_(-0.5, 0.5), x.new_empty(shapes[1]).uniform_(-0.5, 0.5)


def errors(results: Results, truth: Results) -> dict[str, float]:
    """The worst error of each kind of tensor, relative to the tensor's largest value."""
    found: dict[str, list[Tensor]] = {}
    for name, exact in truth.items():
        error = (results[name] - exact).abs().max() / exact.abs().max().clamp(min=torch.finfo(exact.dtype).tiny)
        found.setdefault(name.partition("_l")[0], []).append(error.detach())
    return {kind: float(torch.stack(values).max()) for kind, values in found.items()}


def check(call: Call, seeds: tuple[Tensor, ...], engines: list[str]) -> None:
    """An engine of "" is the planned one. Raises `Failure` after printing the errors, if any is too large."""
    console = common.console()
    with use_engine("torch"), torch.backends.cudnn.flags(enabled=False):  # cuDNN refuses T > 65535
        truth = step(baseline(call, torch.float64), tuple(seed.double() for seed in seeds))
    columns, wrong = {}, []
    for engine in engines:
        with pinned(engine), torch.set_grad_enabled(bool(seeds)):
            before = explain(call.module, call.input, **call.controls)
            variants = [layer.problem.variant for layer in before.layers if layer.problem]
            if len(variants) < len(before.layers):
                raise Failure(f"the kernels would not run:\n{before}")
            with console.status(f"running {before.engine}"):
                columns[before.engine] = errors(step(call, seeds), truth)
            after = explain(call.module, call.input, **call.controls)
        if after.engine != before.engine:
            raise Failure(f"{before.engine} failed its first-use check:\n{after}")
        limit = selfcheck.tolerance(variants[0])
        wrong += [f"{before.engine}'s {kind}" for kind, error in columns[before.engine].items() if not error <= limit]
    table = Table("", *columns, title=f"Relative error against {baseline_name(call)} in float64", min_width=50)
    for kind in next(iter(columns.values())):
        table.add_row(kind, *(f"{column[kind]:.1e}" for column in columns.values()))
    console.print(table)
    if wrong:
        raise Failure(f"wrong results, with errors above {limit:.1e}: {', '.join(wrong)}")
    console.print(f"All errors are within {limit:.1e}.")


def measure(run: Callable[[], object], device: torch.device) -> tuple[float, int]:
    """Seconds, and peak bytes beyond those held before the call."""
    seconds = timing.seconds(run, device)
    torch.cuda.reset_peak_memory_stats(device)
    held = torch.cuda.memory_allocated(device)
    run()
    return seconds, torch.cuda.max_memory_allocated(device) - held


def compare_speed(call: Call, seeds: tuple[Tensor, ...], engine: str) -> None:
    console, name, x = common.console(), baseline_name(call), data_of(call.input)
    table = Table("", "tritongru ms", f"{name} ms", "speed-up", "tritongru MiB", f"{name} MiB")
    table.title = f"Wall time and peak memory on {torch.cuda.get_device_name(x.device)}"
    theirs = baseline(call, x.dtype)
    for label, given in ({"forward": ()} | ({"forward + backward": seeds} if seeds else {})).items():
        theirs.module.train(bool(given))  # in training mode cuDNN saves for backward, even under no_grad
        with console.status(f"timing {label}"):
            with pinned(engine):
                seconds, peak = measure(functools.partial(step, call, given), x.device)
            try:
                with use_engine("torch"):
                    their_seconds, their_peak = measure(functools.partial(step, theirs, given), x.device)
            except RuntimeError as error:
                console.print(f"{name} cannot run {label}: {error}")
                their_cells = ["fails", "", ""]
            else:
                their_cells = [f"{their_seconds * 1e3:.3f}", f"{their_seconds / seconds:.2f}x", mebibytes(their_peak)]
        table.add_row(label, f"{seconds * 1e3:.3f}", *their_cells[:2], mebibytes(peak), their_cells[2])
    console.print(table)


def mebibytes(count: int) -> str:
    return f"{count / 2**20:.1f}"


def pinned(engine: str) -> contextlib.AbstractContextManager[None]:
    return use_engine(engine) if engine else contextlib.nullcontext()


def able_engines(call: Call) -> list[str]:
    able = []
    for engine in ENGINES:
        with contextlib.suppress(CannotServe), use_engine(engine):
            explain(call.module, call.input, **call.controls)
            able.append(engine)
    return able


def shrink(options: argparse.Namespace) -> None:
    groups = options.groups
    for name, limit in TINY.items():
        if name in ("input", "hidden"):
            setattr(options, name, options.groups * min((getattr(options, name) or 0) // groups or limit, limit))
        else:
            setattr(options, name, min(getattr(options, name), limit))


def run(options: argparse.Namespace) -> None:
    console, no_gpu = common.console(), common.missing_gpu()
    common.choose_triton_mode(interpret=bool(no_gpu))
    if no_gpu:
        shrink(options)
    call, engine = common.make_call(options, "cpu" if no_gpu else "cuda"), options.engine or ""
    if no_gpu:
        console.print(f"{no_gpu}, so the kernels run in Triton's interpreter, at a tiny size.")
    console.print(common.describe(options))
    seeds = () if options.inference else make_seeds(call)
    with common.precision_flags(options):
        check(call, seeds, able_engines(call) if no_gpu and not engine else [engine])
        if no_gpu:
            console.print("Nothing was timed: that takes an NVIDIA GPU.")
        else:
            compare_speed(call, seeds, engine)
