"""What the commands share: the options that describe a call, the call itself, and the choice of Triton's mode."""

import argparse
import contextlib
import importlib.util
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from rich.console import Console
from torch.nn.utils.rnn import pack_padded_sequence

from ..core import checks
from ..core.features import CONTROLS, GAINS
from ..modules import GRU
from ..plan.devices import KNOWN, facts

DTYPES = ("float16", "bfloat16", "float32", "float64")
# Far beyond any real model, and small enough that the host builds the layers and their tables of T and B quickly.
LARGEST = {"input": 2**15, "hidden": 2**14, "batch": 2**24, "steps": 2**24, "layers": 2**8, "groups": 2**14}
LARGEST_MEMORY = 2**39  # bytes, which is more than any GPU has


class Failure(Exception):
    """Ends a command with this message and no traceback."""


def console() -> Console:
    return Console(highlight=False, markup=False)


def size(name: str) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or not text.strip("0"):
            raise argparse.ArgumentTypeError(f"expected a whole number of at least 1, got {text!r}")
        if float(text) > LARGEST[name]:
            raise argparse.ArgumentTypeError(f"{text} is too large: expected at most {LARGEST[name]}")
        return int(text)

    return parse


def check_call(options: argparse.Namespace) -> None:
    """Refuse settings that the layer would, and sizes whose weights, input and gates alone would fit on no GPU."""
    inputs, gates = options.input or options.hidden, 3 * options.hidden * (1 + options.bidirectional)
    try:
        checks.check_groups(options.groups, **{"--hidden": options.hidden, "--input": inputs})
        checks.check_settings(not options.reset_before, layer_norm=options.layer_norm)
    except ValueError as error:
        raise Failure(str(error)) from None
    weights = gates * (inputs + options.hidden * (2 * options.layers - 1)) // options.groups
    values = weights + options.steps * options.batch * (inputs + gates)
    if (needed := values * getattr(torch, options.dtype).itemsize) > LARGEST_MEMORY:
        raise Failure(f"{describe(options)} is too large: it needs over {needed >> 30:,} GiB of GPU memory")


def add_call_arguments(parser: argparse.ArgumentParser) -> None:
    sizes = parser.add_argument_group("sizes")
    sizes.add_argument("--input", type=size("input"), metavar="I", help="input size (default: the hidden size)")
    for name, letter, default, meaning in (
        ("hidden", "H", 128, "hidden size"),
        ("batch", "B", 32, "sequences in a batch"),
        ("steps", "T", 256, "sequence length"),
        ("layers", "N", 1, "stacked layers"),
        ("groups", "G", 1, "independent GRUs side by side, of which I and H are the totals"),
    ):
        sizes.add_argument(f"--{name}", type=size(name), metavar=letter, default=default, help=f"{meaning} ({default})")
    sizes.add_argument("--dtype", choices=DTYPES, default="float16", help="of weights and input (float16)")
    features = parser.add_argument_group("features")
    for name, meaning in {
        "bidirectional": "both directions",
        "inference": "the forward pass alone, without gradients",
        "no-bias": "bias=False",
        "no-tf32": "full precision in float32 products",
        "reset-before": "reset_after=False, the textbook equations",
        "packed": "a PackedSequence, with lengths from T/2 to T",
        **{control.name.replace("_", "-"): control.meaning for control in CONTROLS},
    }.items():
        features.add_argument(f"--{name}", action="store_true", help=meaning)
    features.add_argument("--layer-norm", choices=list(filter(None, GAINS)), help="LayerNorm in this form")


class Call(NamedTuple):
    module: GRU
    input: Any
    controls: dict[str, torch.Tensor]


def make_call(options: argparse.Namespace, device: str) -> Call:
    steps, rows, hidden, inputs = options.steps, options.batch, options.hidden, options.input or options.hidden
    like: dict[str, Any] = {"device": device, "dtype": getattr(torch, options.dtype)}
    torch.manual_seed(0)
    module = GRU(
        inputs,
        hidden,
        options.layers,
        bias=not options.no_bias,
        bidirectional=options.bidirectional,
        reset_after=not options.reset_before,
        groups=options.groups,
        layer_norm=options.layer_norm,
        **like,
    )
    x = torch.randn(steps, rows, inputs, **like)
    lengths = torch.linspace(steps, (steps + 1) // 2, rows).round().long()
    makers = {
        "lengths": lambda width: lengths.to(device),
        "mask": lambda width: torch.arange(steps * rows, device=device).view(steps, rows) % 33 == 2,
        "factor": lambda width: torch.rand(steps, rows, width, **like),
        "state": lambda width: torch.randn(options.layers * (1 + options.bidirectional), rows, hidden, **like).tanh(),
        "constant": lambda width: torch.rand(options.layers * (1 + options.bidirectional), rows, hidden, **like),
    }
    asked = [name for c in CONTROLS if getattr(options, c.name) for name in (c.name, c.needs)]
    controls = {c.name: makers[c.kind](hidden if c.per_unit else 1) for c in CONTROLS if c.name in asked}
    if options.packed and any(c.kind != "constant" for c in CONTROLS if c.name in asked):
        raise Failure(f"--packed cannot be combined with --{asked[0].replace('_', '-')}; --lengths can")
    return Call(module, pack_padded_sequence(x, lengths) if options.packed else x, controls)


def precision_flags(options: argparse.Namespace) -> contextlib.AbstractContextManager[None]:
    return torch.backends.cudnn.flags(enabled=True, allow_tf32=not options.no_tf32)


def describe(options: argparse.Namespace) -> str:
    flags = [name.replace("_", "-") for name, value in vars(options).items() if value is True]
    sizes = f"I={options.input or options.hidden} H={options.hidden} B={options.batch} T={options.steps}"
    counts = [f"{count} {name}" for name in ("layers", "groups") if (count := getattr(options, name)) > 1]
    norm = [f"{options.layer_norm} LayerNorm"] * bool(options.layer_norm)
    return ", ".join([sizes, *counts, options.dtype, *norm, *flags])


def missing_gpu() -> str:
    """Why no GPU here runs the kernels, or ""."""
    if not torch.cuda.is_available():
        return "PyTorch finds no CUDA GPU"
    # `facts` imports Triton, and then it is too late to choose the interpreter.
    major, minor = torch.cuda.get_device_capability()
    if (arch := 10 * major + minor) < min(KNOWN):
        return f"{torch.cuda.get_device_name()} is sm_{arch}, older than the sm_{min(KNOWN)} that the kernels need"
    found = facts(torch.device("cuda", torch.cuda.current_device()))
    return found if isinstance(found, str) else ""


def choose_triton_mode(interpret: bool) -> None:
    """Triton reads this variable as it is imported, which importing the package does not do."""
    if importlib.util.find_spec("triton") is None:
        raise Failure("triton is not installed. It runs on Linux; elsewhere tritongru.GRU runs PyTorch's own code.")
    os.environ["TRITON_INTERPRET"] = str(int(interpret))
