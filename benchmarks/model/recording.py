"""Lists what a call launches, with no GPU: the real module runs on meta tensors, planned as for an H100."""

import contextlib
import math
import sys
from typing import NamedTuple
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import tritongru
from tritongru.core.internals import allows_tf32, is_eager
from tritongru.kernels.records import Weights
from tritongru.launch.kernel import Kernel
from tritongru.offline.compile import Launch, compiling_for
from tritongru.plan.devices import KNOWN, facts
from tritongru.runtime import dispatch, ops
from tritongru.tuning import choices, selfcheck

from ..comparison import Comparison
from .operators import Product

H100 = KNOWN[90]
ONLY_ALLOCATE = {"empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided"}
UNMARKED_VIEWS = {"_unsafe_view", "resize_", "unsafe_split_with_sizes"}
ONLY_WRITE = {"fill_", "zero_", "copy_"}  # their first argument
MATRIX_PRODUCTS = {"mm", "addmm", "addmm_", "bmm", "baddbmm", "baddbmm_"}
OUR_OPERATORS = {"forward": ops.forward_kernel, "backward": ops.backward_kernel}


class Item(NamedTuple):
    """One of our kernels, or one of torch's operators."""

    name: str
    detail: str
    bytes: int  # that it reads and writes, each once
    launch: Launch | None = None  # its arguments end with the `Spec`
    product: Product | None = None


class Pins(NamedTuple):
    """What replaces the planner's choice. A pass's pins are pairs of a field of `Tiling` and its value."""

    engine: str = ""
    forward: tuple = ()
    backward: tuple = ()


class HandedToCudnn(Exception):
    """The layer gave the call to torch's own operator."""


class NotCompiled(Exception):
    """A kernel failed to compile. The layer would fall back, and the model would time the wrong thing."""


def on_device(values):
    return [value for value in tree_leaves(values) if isinstance(value, torch.Tensor) and value.is_meta]


def size_of(tensor):
    return min(tensor.nbytes, tensor.untyped_storage().nbytes())  # an expanded tensor is read once


def product_of(name, operands):
    if name not in MATRIX_PRODUCTS:
        return None
    a, b = operands[-2:]
    exact = a.dtype == torch.float32 and not allows_tf32("matmul")
    return Product(*a.shape[-2:], b.shape[-1], a.itemsize, math.prod(a.shape[:-2]), exact)


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.items = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = function.overloadpacket.__name__
        if function.namespace == "tritongru":  # as under `vmap`. On meta tensors the operator would launch nothing.
            with self:
                return OUR_OPERATORS[name](*args)
        results = function(*args, **(kwargs or {}))
        read, written = on_device(args), on_device(results)
        if written and not function.is_view and name not in ONLY_ALLOCATE | UNMARKED_VIEWS:
            if name in ONLY_WRITE or name.startswith("new_") or (kwargs or {}).get("beta") == 0:
                read = read[1:]
            shapes = ", ".join("x".join(map(str, tensor.shape)) for tensor in read or written)
            self.items.append(Item(name, shapes, sum(map(size_of, read + written)), product=product_of(name, read)))
        return results

    def add_launch(self, launch, spec, arguments):
        # A time loop that gets its input already projected never reads the input weights.
        used = [a._replace(w_ih=None) if isinstance(a, Weights) and not spec.inputs else a for a in arguments]
        if launch.name in ("streamed_step_gates", "step_after_products"):  # these have no product
            used = [a._replace(w_hh=None) if isinstance(a, Weights) else a for a in used]
        moved = sum(map(size_of, {id(tensor): tensor for tensor in on_device(used)}.values()))
        if launch.name == "weight_gradients":  # of the saved slots it reads only the state
            saved = arguments[2]
            moved -= size_of(saved) - size_of(saved) * spec.hidden // saved.shape[-1]
        elif launch.name in ("normalise_input", "norm_gradients"):  # a norm's triple is read and then written
            order, gates = arguments[-1], arguments[0]
            triples = 2 if launch.name == "normalise_input" else 3 * spec.norms  # backward also reads the saved one
            moved = triples * launch.grid[2] * order.size * 3 * spec.hidden * gates.itemsize
            moved += size_of(arguments[-2]) if launch.name == "norm_gradients" else 0
        elif launch.name == "project" and spec.backward:  # of the gradients' slots it reads only the three gates'
            d_gates = arguments[0]
            moved -= size_of(d_gates) - size_of(d_gates) * 3 * spec.hidden // d_gates.shape[-1]
        name = f"{launch.name}{' backward' * (spec.backward and launch.name != 'weight_gradients')}"
        grid = "grid " + "x".join(map(str, launch.grid))
        self.items.append(Item(name, grid, moved, launch._replace(arguments=(*arguments, spec))))


def replacing(function, replacement):
    """Patches for every module of the package that has imported the function."""
    modules = [module for name, module in sys.modules.items() if name.startswith("tritongru.")]
    owners = [module for module in modules if vars(module).get(function.__name__) is function]
    return [mock.patch.object(module, function.__name__, replacement) for module in owners]


def record(case, pins):
    """The `Item`s of a benchmark `Case`."""
    recorder, launch, plan = Recorder(), Kernel.launch, dispatch.plan

    def recording(kernel, grid, *arguments):
        try:
            launch(kernel, grid, *arguments)
        except RuntimeError as error:
            raise NotCompiled(str(error)) from error
        recorder.add_launch(launches.pop(), kernel.spec, arguments)

    def pinned_plan(*arguments, **keywords):
        chosen = plan(*arguments, **keywords)
        backward = chosen.backward and chosen.backward._replace(**dict(pins.backward))
        return chosen._replace(forward=chosen.forward._replace(**dict(pins.forward)), backward=backward)

    choices.adopt({})  # makes the layer plan again, since an earlier call may have had other pins
    run = Comparison(case, "meta").ours().run
    with contextlib.ExitStack() as stack:
        launches = stack.enter_context(compiling_for(H100))
        for context in (
            *replacing(facts, lambda device: H100),
            *replacing(is_eager, lambda tensors: True),  # or the recorder would see only the package's custom ops
            mock.patch.object(Kernel, "launch", recording),
            mock.patch.object(dispatch, "plan", pinned_plan),
            mock.patch.object(choices, "stored_plan", lambda *arguments: None),
            mock.patch.object(selfcheck, "check", lambda *arguments: None),
            mock.patch.object(torch, "gru", side_effect=HandedToCudnn),
            tritongru.use_engine(pins.engine) if pins.engine else contextlib.nullcontext(),
            recorder,
        ):
            stack.enter_context(context)
        run()
    return recorder.items
