"""Runs a `tritongru.GRU` on one engine and judges its results and every gradient against float64."""

import contextlib
from unittest import mock

import pytest
import torch
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import tritongru
from tritongru.core.state import state
from tritongru.launch.kernel import Kernel
from tritongru.plan import planner
from tritongru.plan.problem import DTYPES
from tritongru.plan.problem import ENGINES as ENGINES
from tritongru.runtime import dispatch

from .. import oracle
from ..support import DEVICE, give_long_memory

PRECISIONS = {
    "resident": ["fp16", "bf16", "tf32", "fp32"],
    "sharded": ["fp16", "bf16", "tf32", "fp32"],
    "streamed": ["fp16", "bf16", "tf32", "fp32", "fp64"],
}
FEATURES = ["lengths", "resets", "state_decay", "update_scale"]
# A hidden size for each engine at which it has several warps or programs, and a ragged tile.
SIZES = {"resident": 48, "sharded": 136, "streamed": 40}


def compiled(cases, every=1):
    """Parameters that are too big for the interpreter. One in `every` runs by default, and the rest with --slow."""
    return [
        pytest.param(*case, marks=[pytest.mark.compiled, *[pytest.mark.slow] * (index % every > 0)])
        for index, case in enumerate(cases)
    ]


@contextlib.contextmanager
def running_on(engine, precision, plan=None, **tiling):
    """Pins the engine and asserts that it ran. `plan` replaces the planner's, and `tiling` some of its fields.

    `sharded` exchanges through L2 unless the plan says otherwise.
    """

    def retiled(problem, device, *args):
        chosen = plan or planner.plan(problem, device._replace(clusters=()), *args)
        backward = chosen.backward and chosen.backward._replace(**tiling)
        return chosen._replace(forward=chosen.forward._replace(**tiling), backward=backward)

    ran, launch = set(), Kernel.launch

    def noting(kernel, *arguments):  # a mock would keep every buffer alive, and so none would be recycled
        ran.add((kernel.spec.engine, kernel.spec.precision))
        launch(kernel, *arguments)

    with (
        tritongru.use_engine(engine),
        torch.backends.cudnn.flags(enabled=True, allow_tf32=precision == "tf32"),
        mock.patch.object(dispatch, "plan", retiled),
        mock.patch.multiple(state, prepared={}, planned={}),
        mock.patch.object(Kernel, "launch", noting),
    ):
        yield
    assert ran - {("products", precision)} == {(engine, precision)}


class Case:
    """A long-memory module, its arguments and the gradients of its results. Controls are named in `features`.

    The feature "packed" passes lengths by means of a PackedSequence. Without `training` there are no gradients.
    """

    def __init__(
        self, precision, hidden, rows=3, steps=4, inputs=5, features=(), width=None, training=True, **settings
    ):
        self.precision, dtype = precision, DTYPES[precision]
        self.training, self.packed = training, "packed" in features
        self.module = give_long_memory(tritongru.GRU(inputs, hidden, **settings)).to(DEVICE, dtype)
        for name, parameter in self.module.named_parameters():
            if name.startswith("gain"):  # they start at 1, which would hide a wrong one
                torch.nn.init.uniform_(parameter, 0.5, 1.5)
        directions = 1 + self.module.bidirectional
        self.x = torch.randn(steps, rows, inputs).to(DEVICE, dtype)
        self.hx = torch.randn(self.module.num_layers * directions, rows, hidden).tanh().to(DEVICE, dtype)
        self.d_output = torch.randn(steps, rows, directions * hidden).to(DEVICE, dtype)
        self.d_h_n = torch.randn_like(self.hx)
        controls = {
            "lengths": torch.linspace(0, steps, rows).round().long().roll(1),
            "resets": torch.rand(steps, rows) < 0.35,
            "state_decay": (0.5 + torch.rand(steps, rows, width or hidden) / 2).to(dtype),
            "update_scale": torch.rand(steps, rows, width or hidden).to(dtype),
        }
        if "reset_state" in features:
            controls["reset_state"] = torch.randn(steps, *self.hx.shape).tanh().to(dtype)
        if "state_mask" in features:
            controls["state_mask"] = (torch.rand(self.hx.shape).round() * (1 + torch.rand(self.hx.shape))).to(dtype)
        self.controls = {name: controls[name].to(DEVICE) for name in features if name != "packed"}
        if self.packed:
            self.controls["lengths"] = controls["lengths"].clamp(min=1)

    def call(self, parameters, x, hx, controls):
        if not self.packed:
            return torch.func.functional_call(self.module, parameters, (x, hx), controls)
        packed = pack_padded_sequence(x, controls["lengths"], enforce_sorted=False)
        others = {name: value for name, value in controls.items() if name != "lengths"}
        output, h_n = torch.func.functional_call(self.module, parameters, (packed, hx), others)
        return pad_packed_sequence(output, total_length=len(x))[0], h_n

    def evaluate(self, run, convert):
        """`run(parameters, x, hx, controls)`'s results and gradients by name, each tensor passed through `convert`."""

        def leaves(tensors):
            return {
                k: convert(v.detach()).requires_grad_() if v.is_floating_point() else convert(v) for k, v in tensors
            }

        parameters, controls = leaves(self.module.named_parameters()), leaves(self.controls.items())
        states = leaves({"x": self.x, "hx": self.hx}.items())
        with torch.set_grad_enabled(self.training):
            output, h_n = run(parameters, states["x"], states["hx"], controls)
        if not self.training:
            return {"output": output, "h_n": h_n}
        named = {name: leaf for name, leaf in (states | parameters | controls).items() if leaf.requires_grad}
        seeds = [convert(self.d_output), convert(self.d_h_n)]
        gradients = torch.autograd.grad([output, h_n], list(named.values()), seeds, materialize_grads=True)
        return {"output": output.detach(), "h_n": h_n.detach()} | dict(zip(named, gradients, strict=True))

    def ours(self, engine, **tiling):
        with running_on(engine, self.precision, **tiling):
            return self.evaluate(self.call, lambda tensor: tensor)

    def on_cpu(self, run, dtype, factor):
        """With every floating-point argument multiplied by `factor`, in fp32."""

        def convert(t):
            return (t if factor == 1 else t.float() * factor).to("cpu", dtype) if t.is_floating_point() else t.cpu()

        return self.evaluate(run, convert)

    def truth(self, factor=1):
        """`nn.GRU` in float64, or the oracle for what it lacks."""
        module = self.module
        if self.controls or module.layer_norm or not module.reset_after:
            return self.on_cpu(lambda p, x, hx, c: oracle.stack(module, p, x, hx, None, **c), torch.float64, factor)
        sizes = (module.input_size, module.hidden_size, module.num_layers, module.bias)
        theirs = torch.nn.GRU(*sizes, bidirectional=module.bidirectional)
        return self.on_cpu(lambda p, x, hx, c: torch.func.functional_call(theirs, p, (x, hx)), torch.float64, factor)

    def model(self, factor=1):
        """What the numerics rules allow: rounded operands, and a state in fp32. An fp64 layer is modelled in fp32."""
        return self.on_cpu(
            lambda p, x, hx, c: oracle.stack(self.module, p, x, hx, self.precision, **c), torch.float32, factor
        )

    def model_errors(self, truth):
        """The model's `errors` by name. docs/numerics.md gives the reasons for both adjustments."""
        found = errors(self.model(), truth)
        small = [name for name, exact in truth.items() if exact.numel() < 8]
        if small and self.precision in ("fp32", "fp64"):
            draws = [found, *(errors(self.model(1 + k / 128), self.truth(1 + k / 128)) for k in range(1, 8))]
            found |= {name: torch.stack([draw[name] for draw in draws]).square().mean(0).sqrt() for name in small}
        return {name: error * (2**-29 if self.precision == "fp64" else 1) for name, error in found.items()}

    def assert_accurate(self, ours):
        """Error against float64 is at most twice the model's, plus a floor of one rounding (four in fp32 and fp64)."""
        truth, roundoff = self.truth(), oracle.UNIT_ROUNDOFF[self.precision]
        floor = roundoff * (4 if self.precision in ("fp32", "fp64") else 1)
        assert ours.keys() == truth.keys()
        found, modelled = errors(ours, truth), self.model_errors(truth)
        for name, exact in truth.items():
            (error, largest), (allowed, largest_allowed) = found[name].tolist(), modelled[name].tolist()
            assert ours[name].dtype == self.x.dtype, name
            assert error <= 2 * allowed + floor, f"{name}: error {error:.2e}, the model's {allowed:.2e}"
            # One wrong element can hide in a large tensor's norm, so each also has a looser limit of its own.
            limit = 4 * largest_allowed + 16 * roundoff * max(1, float(exact.abs().max()))
            assert largest <= limit, f"{name}: largest error {largest:.2e}, the model's {largest_allowed:.2e}"

    def check(self, engine, **tiling):
        self.assert_accurate(self.ours(engine, **tiling))


def errors(values, truth):
    """For each name, the relative error in the norm and the largest error of an element."""
    differences = {name: values[name].cpu().double() - exact for name, exact in truth.items()}
    return {
        name: torch.stack([difference.norm() / truth[name].norm().clamp(min=1), difference.abs().max()])
        for name, difference in differences.items()
    }


def same_bits(a, b):
    return a.keys() == b.keys() and all(torch.equal(a[name], b[name]) for name in a)
