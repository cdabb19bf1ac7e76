"""The command line. Each command is a module with `add_arguments` and `run`, whose docstring is its help."""

import argparse
from collections.abc import Sequence

import torch

from .. import __version__
from ..core.errors import BrokenKernel, CannotServe
from . import bench, cache, inspect, tune
from .common import Failure, check_call

COMMANDS = {"bench": bench, "inspect": inspect, "tune": tune, "cache": cache}


def main(arguments: Sequence[str] | None = None) -> None:
    """Exits with 2 for bad arguments, and with 1 for a command that fails."""
    parser = argparse.ArgumentParser("python -m tritongru", description="A GRU layer on fused Triton kernels.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, command in COMMANDS.items():
        text = command.__doc__ or ""
        command.add_arguments(commands.add_parser(name, help=text.partition("\n")[0], description=text))
    options = parser.parse_args(arguments)
    try:
        if "hidden" in options:
            check_call(options)
        COMMANDS[options.command].run(options)
    except (Failure, CannotServe, BrokenKernel, torch.OutOfMemoryError) as error:
        parser.exit(1, f"tritongru {options.command}: {error}\n")
