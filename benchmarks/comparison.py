"""One case made ready to time: ours and its peers on the same weights and data, each checked against float64."""

import functools
import importlib.util
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

import tritongru
from tritongru.plan.problem import DTYPES

from . import models
from .cases import NORMS

LOOP_STEPS = 64  # the eager loop is bound by launches, and would take a minute on the longest workloads
WRONG = 0.25  # a peer this far from float64 is not imprecise: it computes something else
REPLAY_WARMUPS = 3


class Contender(NamedTuple):
    run: Callable  # returns the output and, in training, the gradients
    steps: int
    checkable: bool  # it computes the case's own function


def relative_error(got, truth):
    return float((got.double() - truth).norm() / truth.norm().clamp(min=1e-30))


def tolerance(dtype):
    """Far above rounding error, far below a fault's. Float32 products run in TF32, which rounds as fp16 does."""
    return 8 * torch.finfo(torch.float16 if dtype == torch.float32 else dtype).eps


def replayed(run):
    """`run` as a CUDA graph."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(REPLAY_WARMUPS):
            run()
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph):
        results = run()

    def replay(inputs=run):  # the graph reads the tensors that `run` holds
        graph.replay()
        return results

    return replay


class Comparison:
    def __init__(self, case, device):
        torch.manual_seed(0)
        self.case, self.device, self.dtype = case, device, DTYPES[case.precision]
        size, positions = case.size, (case.size.steps, case.size.batch)
        self.settings = {
            "zoneout": 0.1 * (case.feature == "zoneout"),
            "recurrent_dropout": 0.2 * (case.feature == "recurrent_dropout"),
            "reset_after": case.feature != "reset_before",
            "layer_norm": NORMS.get(case.feature),
        }
        self.weights = list(self.stack(nn.GRU if size.groups == 1 else tritongru.GRU, self.dtype).parameters())
        like = {"device": device, "dtype": self.dtype}
        self.x = torch.randn(*positions, size.groups * size.inputs, **like)
        self.d_output = torch.randn(*positions, size.groups * size.hidden * (1 + size.bidirectional), **like)
        self.lengths = torch.tensor(size.lengths())[torch.randperm(size.batch)]
        self.controls = {}
        if size.resets:
            self.controls["resets"] = torch.rand(positions, device=device) < size.resets
        if case.feature == "lengths":
            self.controls["lengths"] = self.lengths.to(device)
        if width := {"update_scale": 1, "state_decay": size.hidden}.get(case.feature):  # attention GRU and GRU-D
            self.controls[case.feature] = torch.empty(*positions, width, **like).uniform_(0.5, 1)
        # One step from no state would have no recurrent product.
        states = (size.layers * (1 + size.bidirectional), size.batch, size.groups * size.hidden)
        self.state = {"hx": torch.randn(states, **like).tanh()} if size.steps == 1 else {}
        if case.feature == "reset_state":  # a stored state for each step, as in TorchRL
            self.controls["reset_state"] = torch.randn(size.steps, *states, **like).tanh()
        self.plain = not (self.controls or case.feature)

    def stack(self, kind, dtype, **settings):
        size = self.case.size
        groups = size.groups if kind is tritongru.GRU else 1
        shape = (groups * size.inputs, groups * size.hidden, size.layers, size.bias)
        settings |= {"groups": groups} if groups > 1 else {}
        return kind(*shape, bidirectional=size.bidirectional, device=self.device, dtype=dtype, **settings)

    def cell(self, kind, **settings):
        return kind(self.case.size.inputs, self.case.size.hidden, device=self.device, dtype=self.dtype, **settings)

    def loaded(self, module, group=None):
        """A norm's gains come last, and keep their first values."""
        with torch.no_grad():
            for parameter, value in zip(module.parameters(), self.weights, strict=False):
                parameter.copy_(value if group is None else value.chunk(self.case.size.groups)[group])
        return module

    def bind(self, model, module, controls, checkable=True, steps=None, packs=True, batch_major=False):
        """A forward call or a training step. Casting, cutting and packing the data happen here, and are not timed."""
        training, dtype, steps = self.case.training, next(module.parameters()).dtype, steps or len(self.x)
        # In training mode cuDNN saves values for backward, even under no_grad. Our masks are drawn only in it.
        module.train(training or self.case.feature in ("zoneout", "recurrent_dropout"))

        def prepared(tensor):
            tensor = tensor[:steps].detach().to(dtype) if tensor.is_floating_point() else tensor[:steps]
            return tensor.transpose(0, 1).contiguous().transpose(0, 1) if batch_major else tensor

        x, d_output, packed = prepared(self.x), prepared(self.d_output), self.case.size.packed and packs
        controls = {name: v.clamp(max=steps) if name == "lengths" else prepared(v) for name, v in controls.items()}
        controls |= {name: state.detach().to(dtype) for name, state in self.state.items()}
        if packed:
            x = pack_padded_sequence(x, self.lengths, enforce_sorted=False)
            d_output = pack_padded_sequence(d_output, self.lengths, enforce_sorted=False).data
        leaves = [x.data if packed else x, *filter(torch.is_floating_point, controls.values()), *module.parameters()]
        for leaf in leaves:
            leaf.requires_grad_(training)

        def run():
            with torch.set_grad_enabled(training):
                output = model(module, x, **controls)
            output = output.data if packed else output
            return (output.detach(), *torch.autograd.grad(output, leaves, d_output)) if training else (output,)

        return Contender(run, steps, checkable)

    def through_interface(self, contender):
        return contender._replace(run=replayed(contender.run)) if self.case.interface == "graph" else contender

    def ours(self):
        interface = self.case.interface
        if interface == "cell":
            cell = self.cell(tritongru.GRUCell, layer_norm=self.settings["layer_norm"])
            return self.bind(models.stepped, self.loaded(cell), self.controls)
        layer = self.loaded(self.stack(tritongru.GRU, self.dtype, **self.settings))
        if self.case.feature == "projected":
            return self.bind(models.normalised(models.projected), layer, {})
        if self.case.feature == "vmap":
            return self.bind(models.ensemble, layer, {})
        if interface in ("function", "compiled"):
            gru, weights = tritongru.gru, layer.all_weights[0]
            if interface == "compiled":
                torch.compiler.reset()
                gru = torch.compile(gru, fullgraph=True, dynamic=False)
            return self.bind(lambda _, x: gru(x, *weights)[0], layer, {})
        return self.through_interface(self.bind(models.module, layer, self.controls))

    def loop(self, dtype, steps):
        layer = self.loaded(self.stack(tritongru.GRU, dtype, **self.settings))
        packed, steps = self.case.size.packed, min(steps, len(self.x))
        controls = {"lengths": self.lengths.to(self.device)} if packed else self.controls
        model = functools.partial(models.loop, mask_dtype=self.dtype)
        if self.case.feature == "projected":
            model = models.normalised(lambda x, weights: models.scan(x, (None, *weights), False, True))
        elif self.case.size.groups > 1:
            model = models.loop_by_group
        return self.bind(model, layer, controls, steps == len(self.x) and not packed, steps, packs=False)

    def peer(self, name):
        """`nn.GRU`, `nn.LSTM` and the plain layer run without the case's feature, which they do not have."""
        if name == "loop":
            return self.loop(self.dtype, LOOP_STEPS)
        if name == "Dreamer":
            return self.bind(models.dreamer, self.loaded(self.cell(tritongru.GRUCell, layer_norm="joint")), {})
        if name == "plain" and self.case.interface == "cell":
            return self.bind(models.stepped, self.loaded(self.cell(tritongru.GRUCell)), {}, False)
        if name == "plain":
            return self.bind(models.module, self.loaded(self.stack(tritongru.GRU, self.dtype)), {}, False)
        if name == "identity":
            layer = self.loaded(self.stack(nn.GRU, self.dtype))
            return self.bind(models.normalised(models.ThroughIdentity(layer)), layer, {})
        if name == "separate":  # its gradients come group by group, so only its output can be compared
            layers = [self.loaded(self.stack(nn.GRU, self.dtype), group) for group in range(self.case.size.groups)]
            return self.bind(models.separate, nn.ModuleList(layers), {}, not self.case.training)
        if name == "split":
            return self.bind(models.split, self.loaded(self.stack(nn.GRU, self.dtype)), self.controls)
        if name == "nn.LSTM":
            return self.bind(models.chained, self.stack(nn.LSTM, self.dtype), {}, False)
        if name == "TorchRL":
            if importlib.util.find_spec("torchrl") is None:
                raise ModuleNotFoundError("torchrl is not installed")
            size = self.case.size
            hidden = torch.zeros(size.batch, size.steps, size.hidden, device=self.device)
            model = functools.partial(models.torchrl, hidden=hidden, compute_dtype=self.dtype)
            return self.bind(model, self.loaded(self.stack(nn.GRU, torch.float32)), self.controls, batch_major=True)
        if self.case.interface == "cell":
            return self.bind(models.stepped, self.loaded(self.cell(nn.GRUCell)), self.controls)
        layer = self.loaded(self.stack(nn.GRU, self.dtype))
        return self.through_interface(self.bind(models.chained, layer, {}, self.plain))

    @functools.cached_property
    def truth(self):
        if self.plain:
            exact = self.bind(models.chained, self.loaded(self.stack(nn.GRU, torch.float64)), {})
        else:
            exact = self.loop(torch.float64, len(self.x))
        return seeded(exact.run)

    def check(self, contender, limit):
        """The worst error over the output and the gradients."""
        errors = [relative_error(*pair) for pair in zip(seeded(contender.run), self.truth, strict=True)]
        assert all(error <= limit for error in errors), f"errors of the output and gradients exceed {limit}: {errors}"
        return max(errors)


def seeded(run):
    torch.manual_seed(1)
    return run()
