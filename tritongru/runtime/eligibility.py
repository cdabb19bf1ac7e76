"""Whether a call may run on the kernels at all, and the user's say in it."""

import contextlib
import os
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, is_grad_enabled, is_inference_mode_enabled

from ..core import internals
from ..core.errors import CannotServe
from ..core.internals import (
    any_autocast,
    constant_when_compiled,
    cudnn_benchmark,
    cudnn_deterministic,
    cudnn_enabled,
    deterministic_algorithms,
    fp32_precision,
    transformed,
)
from ..core.layer import record
from ..plan.devices import facts
from ..plan.problem import DTYPES, ENGINES

OFF_SWITCH = "TRITONGRU_ENGINE"
# `os.environ.get` raises and catches an error for a variable that is not set, which is a twentieth of a short call.
ENVIRONMENT, OFF_SWITCH_KEY = os.environ._data, os.environ.encodekey(OFF_SWITCH)  # type: ignore[attr-defined]
SUPPORTED = tuple(DTYPES.values())
MOST_GROUPS = 32767  # in two directions they fill the third axis of a CUDA grid
SWITCHED_OFF = f"{OFF_SWITCH}=torch"
PINNED_OFF = 'use_engine("torch")'

# Under torch.jit.trace every look at a size warns. torch hides these warnings for its own modules in the same way.
warnings.filterwarnings("ignore", category=torch.jit.TracerWarning, module=r"tritongru\.")


class Pin:
    """Process-wide, like torch's own backend switches, so that autograd's and DataParallel's threads see it."""

    engine = ""  # that of the block opened last

    def __init__(self) -> None:
        self.blocks: dict[object, str] = {}  # the open ones, which threads may close in any order
        self.lock = threading.Lock()


pin = Pin()


class DryRun(threading.local):
    """While `note` is set, PyTorch computes this thread's layers, and `note(layer, options, call)` is told of each."""

    def __init__(self) -> None:
        self.note: Callable[..., None] | None = None

    @contextlib.contextmanager
    def noting(self, note: Callable[..., None]) -> Iterator[None]:
        previous, self.note = self.note, note
        try:
            yield
        finally:
            self.note = previous


dry_run = DryRun()


@contextlib.contextmanager
def use_engine(name: str) -> Iterator[None]:
    """Run the calls inside on one engine: "resident", "sharded", "streamed" or "torch".

    An engine that cannot serve a call raises `CannotServe`. Backward uses the engine of its forward.
    """
    if name not in (*ENGINES, "torch"):
        raise ValueError(f"engine must be one of {', '.join(ENGINES)} or torch, got {name!r}")
    block = object()
    with pin.lock:
        pin.blocks[block] = pin.engine = name
    try:
        yield
    finally:
        with pin.lock:
            del pin.blocks[block]
            pin.engine = next(reversed(pin.blocks.values()), "")


class Switches(NamedTuple):
    """All that a call depends on outside its own arguments. It is read once a call, and nothing reads around it."""

    engine: str  # from `use_engine`
    environment: Any  # the off switch
    autocast: torch.dtype | None  # on the input's device
    transformed: bool  # by torch.func or forward-mode differentiation
    gradients: bool
    # The rest only decide a plan. A recorded graph reads them when it runs, so they are left out while it is traced.
    matmul_precision: str = ""
    rnn_precision: str = ""
    cudnn: bool = False
    benchmark: bool = False
    deterministic: bool = False

    def allows_tf32(self, form: str) -> bool:
        """`nn.GRU` follows cuDNN's switch, and `nn.GRUCell` and `torch.mm` the matmul one."""
        return (self.rnn_precision if self.cudnn and form != "cell" else self.matmul_precision) == "tf32"

    @property
    def tunes(self) -> bool:
        """On first use."""
        return self.benchmark and not self.deterministic

    @property
    def trusts_cudnn(self) -> bool:
        """Whether cuDNN may serve where it is faster. Unlike the kernels, it may sum in another order at each run."""
        return self.cudnn and not self.deterministic and not self.engine


def read_switches(x: Any) -> Switches:
    values = (
        pin.engine,
        ENVIRONMENT.get(OFF_SWITCH_KEY) and off_switch(),
        autocast_dtype(x) if any_autocast() else None,
        transformed(),
        is_grad_enabled() and not is_inference_mode_enabled(),
        fp32_precision("cuda", "matmul"),
        fp32_precision("cuda", "rnn"),
        cudnn_enabled(),
        cudnn_benchmark(),
        cudnn_deterministic() or deterministic_algorithms(),
    )
    return record(Switches, values)


def switches_while_compiling(x: Any) -> Switches:
    """Dynamo can trace these."""
    return Switches(pin.engine, off_switch(), autocast_dtype(x), transformed(), torch.is_grad_enabled())


@constant_when_compiled
def off_switch() -> str | None:
    return os.environ.get(OFF_SWITCH)


def autocast_dtype(x: Any) -> torch.dtype | None:
    if not isinstance(x, Tensor):
        return None
    kind = "cuda" if x.is_cuda else "cpu" if x.is_cpu or x.is_meta else x.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None


@constant_when_compiled  # Dynamo has answers of its own: never ONNX, and in torch 2.11 always export
def purpose_of_trace() -> str:
    if torch.onnx.is_in_onnx_export():
        return "onnx"
    return "export" if torch.compiler.is_exporting() or torch.jit.is_tracing() else "compile"


def tracer() -> str:
    """What records this call: "compile", "export" (for torch.jit.trace too), "onnx" or "".

    torch's flags for the purpose are shared by all threads, so it may be another thread's. It only chooses between
    ways of recording, all of which compute the same values.
    """
    return purpose_of_trace() if internals.is_traced() else ""


@constant_when_compiled
def device_fallback_reason(device: torch.device, environment: str | None) -> str:
    """Why this process runs PyTorch on a device, or ""."""
    if environment:
        if environment != "torch":
            raise ValueError(f"{OFF_SWITCH} may only be 'torch', got {environment!r}; use_engine() pins an engine")
        return SWITCHED_OFF
    found = facts(device)
    return found if isinstance(found, str) else ""


def foreign_tensors(tensors: Sequence[Any]) -> str:
    """What kind of tensor among these neither the kernels nor our operators can take, or ""."""
    for tensor in tensors:
        if isinstance(tensor, Tensor):
            if tensor.layout != torch.strided:
                return str(tensor.layout)
            if name := internals.own_dispatch(type(tensor)):
                return name
    return ""


def fallback_reason(x: Any, w_hh: Any, switches: Switches, foreign: str = "") -> str:
    """Why a call runs PyTorch and not the kernels, or ""."""
    if switches.engine == "torch":
        return PINNED_OFF
    if reason := device_fallback_reason(x.device, switches.environment):
        if reason == SWITCHED_OFF:
            return reason
    elif switches.transformed:
        reason = "a torch.func transform other than vmap, or forward-mode differentiation, is active"
    elif foreign or x.dtype not in SUPPORTED:
        reason = f"there are no kernels for {foreign or x.dtype}"
    elif 0 in x.shape or 0 in w_hh.shape:
        return "the batch or the layer is empty"
    elif w_hh.shape[0] > MOST_GROUPS * 3 * w_hh.shape[1]:
        reason = f"a launch takes at most {MOST_GROUPS} groups"
    if reason and switches.engine:
        raise CannotServe(f"the {switches.engine} engine cannot run this call: {reason}")
    return reason
