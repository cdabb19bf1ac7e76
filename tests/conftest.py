"""The kernels run on one of three back ends: CUDA, Triton's interpreter or the emulator in tests/emulator.

The default is CUDA where there is a GPU, and otherwise the interpreter.
"""

import inspect
import os
import threading
from unittest import mock

import pytest
import torch

from .support import DEVICE, ON_GPU

if not ON_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # before anything imports triton
    torch.set_num_threads(1)

from tritongru.core.signature import describe
from tritongru.core.state import state
from tritongru.plan.devices import KNOWN
from tritongru.runtime.prepared import PreparedCall
from tritongru.tuning import selfcheck

from .emulator import why_unavailable

EMULATOR = pytest.StashKey()


def pytest_addoption(parser):
    usual = "cuda" if ON_GPU else "interpreter"
    parser.addoption("--slow", action="store_true", help="also run the exhaustive sweeps")
    parser.addoption("--backend", choices=[usual, "emulator"], default=usual, help="what runs the kernels")
    parser.addoption("--arch", type=int, choices=list(KNOWN), default=90, help="of the emulated GPU: 90 for sm_90")
    parser.addoption("--schedule", type=int, default=0, help="seeds the emulator's order of warps and its roundings")


def pytest_configure(config):
    if config.getoption("--backend") == "emulator":
        if reason := why_unavailable():
            raise pytest.UsageError(reason)
        # Triton reads this as it is imported, which is why this file imports the kernels only inside functions.
        os.environ["TRITON_INTERPRET"] = "0"
        from .emulator.driver import attach

        config.stash[EMULATOR] = attach(config.getoption("--arch"))


def pytest_runtest_setup(item):
    if emulator := item.config.stash.get(EMULATOR, None):
        emulator.seed(item.config.getoption("--schedule"))  # so that a failure repeats when its test runs alone


def pytest_collection_modifyitems(config, items):
    backend = config.getoption("--backend")
    skips = {
        "gpu": (backend != "cuda", "needs an NVIDIA GPU"),
        "interpreter": (backend != "interpreter", "needs the interpreter"),
        "emulator": (backend != "emulator", "needs --backend emulator"),
        "compiled": (backend == "interpreter", "needs an NVIDIA GPU or --backend emulator"),
        "slow": (not config.getoption("--slow"), "needs --slow"),
    }
    for item in items:
        for marker, (skipped, reason) in skips.items():
            if skipped and item.get_closest_marker(marker):
                item.add_marker(pytest.mark.skip(reason=reason))


@pytest.fixture(autouse=True)
def fresh_state(monkeypatch, tmp_path):
    """A seeded generator, nothing disabled or tuned, and NaN in every buffer that a kernel should fill."""
    from tritongru.launch import arguments
    from tritongru.launch.passes import Backward, Forward

    torch.manual_seed(0)
    monkeypatch.setenv("TRITONGRU_CACHE", str(tmp_path / "tuning.json"))
    state.reset()
    new_empty, poisoning_lock = torch.Tensor.new_empty, threading.Lock()

    def poisoned(empty):
        def allocate(*args, **kwargs):
            result = empty(*args, **kwargs)
            return result.fill_(torch.nan) if result.is_floating_point() else result

        return allocate

    def poisoning(method):
        def run(*args, **kwargs):
            with poisoning_lock, mock.patch.object(torch.Tensor, "new_empty", poisoned(new_empty)):
                return method(*args, **kwargs)

        return run

    if not ON_GPU:
        monkeypatch.setattr(arguments, "empty_on_cpu", poisoned(arguments.empty_on_cpu))
        monkeypatch.setattr(Forward, "__call__", poisoning(Forward.__call__))
        monkeypatch.setattr(Backward, "__call__", poisoning(Backward.__call__))


@pytest.fixture(autouse=True)
def passes_fit_their_tensors(monkeypatch):
    """A pass is found by its call's signature, so in every test that must decide all that the pass was built from."""
    run = PreparedCall.run

    def checked(call, index, layer, *others):
        described = describe((*layer, *others))
        assert vars(call).setdefault(f"built from {index}", described) == described
        assert call.layer is None or [*call.layer] == describe(layer)
        return run(call, index, layer, *others)

    monkeypatch.setattr(PreparedCall, "run", checked)


@pytest.fixture(autouse=True)
def first_use_check(request, monkeypatch):
    """Off unless a test names this fixture: it would double the time, and hide a fault behind a fallback."""
    if "first_use_check" not in inspect.signature(request.function).parameters:
        monkeypatch.setattr(selfcheck, "check", lambda *args: None)


class Launches(list):
    """The Spec of each recurrent kernel that was launched."""

    @property
    def engines(self):
        return {spec.engine for spec in self}

    @property
    def passes(self):
        return [(spec.engine, "backward" if spec.backward else "forward") for spec in self]


@pytest.fixture
def launches(monkeypatch):
    """Shows which engine ran. Without it, a fallback to PyTorch would pass every test."""
    from tritongru.launch.kernel import Kernel

    seen, launch = Launches(), Kernel.launch

    def recording(kernel, *args):
        if kernel.spec.engine != "products":
            seen.append(kernel.spec)
        return launch(kernel, *args)

    monkeypatch.setattr(Kernel, "launch", recording)
    return seen


@pytest.fixture
def no_clusters(fresh_state):
    """Plans as for a GPU without thread-block clusters, on which `sharded` exchanges through L2."""
    state.clusters[torch.empty(0, device=DEVICE).device] = ()


@pytest.fixture
def no_tf32():
    """Full fp32 in `nn.GRU` and in ours, so that they can be compared closely."""
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield
