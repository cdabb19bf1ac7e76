"""Calls that are checked and planned once, and then only launched. Host time decides rollouts and loops of cells.

A call's *signature* is its settings, the process's `Switches` and a `TensorInfo` for each tensor. A `PreparedCall` is
built from those and is given nothing else, so whatever changes its work is also compared when it is looked up.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

from .. import launch
from ..core.errors import CannotServe, KernelFailure
from ..core.layer import Layer, Options, record
from ..core.signature import ALIGNMENT, describe, guard_for
from ..core.state import state
from . import dispatch
from .eligibility import Switches

Call = TypeVar("Call", bound="PreparedCall")

# A prepared call is a few kilobytes. These limits keep a model whose tensors never repeat from filling the memory.
MOST_KEYS, MOST_CALLS_A_KEY = 1024, 8


class NoPlainMemory(RuntimeError):
    """A tensor cannot be described: it is sparse, nested or batched, or it is no tensor at all."""


def no_kernels(*tensors: Any) -> None:
    """Takes the place of a pass that PyTorch must run."""


class PreparedCall:
    """A subclass checks the call's arguments in `__init__`, and says which pass runs each of its layers."""

    # `prepare` sets these: the signature's `TensorInfo`s and, once the call is repeated, a quick test for them.
    tensors: list[Any]
    guard: Callable[..., bool] | None = None

    def __init__(self, switches: Switches) -> None:
        self.switches = switches
        self.layer: Layer | None = None  # the `TensorInfo`s of the only layer, if the signature shows them
        self.hands_over = self.handed_over = False  # whether cuDNN may serve where it is faster, and whether it does
        self.passes: dict[int, Callable[..., Any]] = {}  # by layer, each with its sizes, strides, grids and kernels

    def options_for(self, layer: Layer) -> Options:
        raise NotImplementedError

    def make_pass(self, runner: "launch.Runner", layer: Layer, options: Options) -> Any:
        raise NotImplementedError

    def run(self, index: int, layer: Layer, *others: Any) -> Any:
        """The results of the kernels for one layer, or None if they cannot serve it."""
        prepared = self.passes.get(index)
        if prepared is not None:
            try:
                return prepared(layer, *others) if others else prepared(layer)  # Python calls faster without a star
            except KernelFailure:
                pass  # `dispatch.serve` meets the failure again, and finds a way around it
        return self.prepare_and_run(index, layer, others)

    def prepare_and_run(self, index: int, layer: Layer, others: Sequence[Any]) -> Any:
        layer_info = self.layer or record(Layer, describe(layer))
        options = self.options_for(layer_info)

        def attempt(runner: "launch.Runner", settled: bool) -> Any:
            prepared = self.make_pass(runner, layer_info, options).__call__  # Python calls a method faster
            results = prepared(layer, *others)
            if settled:
                self.passes[index] = prepared
            return results

        problem = dispatch.describe(layer_info, options, self.switches)
        try:
            return dispatch.serve(
                problem, layer_info.x.device, options.engine, self.switches.tunes, self.hands_over, attempt
            )
        except CannotServe as refusal:
            if options.engine:
                raise
            self.handed_over |= isinstance(refusal, dispatch.TorchIsFaster)
            if not isinstance(refusal, dispatch.NotNow):
                self.passes[index] = no_kernels
            return None


def prepare(
    kind: Callable[[Any, Switches, Sequence[Any]], Call], settings: Hashable, switches: Switches, tensors: Sequence[Any]
) -> Call:
    """The call of this kind for these tensors, or `NoPlainMemory`.

    Describing the tensors would take a third of a short call. So the key holds only the first one's shape, and what
    no guard sees. The guards of the few calls under that key then compare the rest.
    """
    cache, present = state.prepared, []
    try:
        parts = [kind, settings, switches, tensors[0].shape]
        for tensor in tensors:
            if tensor is None:
                parts.append(None)
            elif tensor.is_nested:
                raise RuntimeError("a nested tensor has no strides")
            else:
                parts.append((tensor.data_ptr() or 1) % ALIGNMENT)
                present.append(tensor)
        calls: tuple[Call, ...] = cache.get(key := tuple(parts), ())
        for call in calls:
            if call.guard is not None and call.guard(*present):
                return call
        described = describe(tensors)
    except (RuntimeError, AttributeError) as error:
        raise NoPlainMemory(str(error)) from error
    for call in calls:
        if call.tensors == described:  # it has no guard yet, or one that was made under other modes
            call.guard = guard_for(present)
            return call
    call = kind(settings, switches, described)
    call.tensors = described
    if len(cache) >= MOST_KEYS:
        cache.clear()
    cache[key] = (call, *calls[: MOST_CALLS_A_KEY - 1])
    return call
