"""A repeated call is only launched, and gives the same bits. One that differs in any way is prepared afresh."""

import contextlib
import weakref

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import tritongru
from tritongru.core.state import state as process
from tritongru.launch import projections, recurrence
from tritongru.launch.kernel import Kernel
from tritongru.runtime import prepared
from tritongru.runtime.autograd import Differentiable
from tritongru.tuning import choices

from ..support import DEVICE
from .support import (
    INPUTS,
    B,
    Functional,
    H,
    all_controls,
    assert_identical,
    loss,
    make,
    outcome,
    pair,
    randn,
    sequence,
    state,
    tensors,
)


@contextlib.contextmanager
def only_prepared():
    with pytest.MonkeyPatch.context() as patch:
        for name in ("__init__", "prepare_and_run"):
            patch.setattr(prepared.PreparedCall, name, lambda *args: pytest.fail("it was prepared again"))
        yield


def misaligned(x, by=1):
    return torch.cat((x.new_zeros(by), x.flatten()))[by:].view_as(x)


# Each gives a module, and the arguments of a call.
CALLS = {
    "module": lambda: (make(), (sequence(), state()), {}),
    "one step": lambda: (make(), (sequence(1), state()), all_controls(1) | {"state_decay": None}),
    "function": lambda: (Functional(make(reset_after=False)), (sequence(), state()), all_controls()),
    "cell": lambda: (make("GRUCell", dtype=torch.float16, state_dtype=torch.float32), (sequence()[0].half(),), {}),
    "unbatched": lambda: (make(bias=False), (sequence()[:, 0], state()[:, 0]), {}),
    "copied": lambda: (make(), (sequence().mT.contiguous().mT, misaligned(state())), {}),
    "packed": lambda: (make(num_layers=2), (pack_padded_sequence(sequence(), [1, 3], enforce_sorted=False),), {}),
    "stack": lambda: (
        make(num_layers=2, bidirectional=True, batch_first=True, dropout=0.5, zoneout=0.25),
        (sequence(B, 2), state(4)),
        {},
    ),
}


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(
    ("name", "engine"), [*((name, "") for name in CALLS), ("stack", "sharded"), ("function", "streamed")]
)
def test_the_second_call_is_prepared_and_gives_the_same_bits(name, engine, training, launches):
    def call(seed):
        torch.manual_seed(seed)
        launches.clear()
        module, args, kwargs = CALLS[name]()
        with torch.set_grad_enabled(training), tritongru.use_engine(engine) if engine else contextlib.nullcontext():
            results = outcome(module, *args, **kwargs) if training else tensors(module(*args, **kwargs))
        return results, [(t.stride(), t.requires_grad) for t in results], launches.passes

    expected = call(0)
    process.reset()
    call(1)
    with only_prepared():
        actual = call(0)
    assert_identical(actual[0], expected[0])
    assert actual[1:] == expected[1:]
    assert launches.engines == {engine or ("streamed" if name in ("one step", "cell") else "resident")}


@pytest.mark.usefixtures("no_clusters")
def test_library_products_chunks_and_autocast_are_prepared(monkeypatch, launches):
    monkeypatch.setattr(projections, "LIBRARY_WORK", 0)
    monkeypatch.setattr(recurrence, "EXCHANGE_BYTES", 0)
    monkeypatch.setattr(recurrence, "MINIMUM_CHUNK", 1)
    module, x = tritongru.GRU(INPUTS, 136, device=DEVICE), sequence(2)
    with torch.autocast(DEVICE, torch.bfloat16), tritongru.use_engine("sharded"):
        expected = outcome(module, x)
        outcome(module, sequence(2))
        with only_prepared():
            assert_identical(outcome(module, x), expected)
    assert launches.passes == ([("sharded", "forward")] * 2 + [("sharded", "backward")] * 2) * 3


def test_a_loop_of_cells_equals_torchs(launches):
    def loop(cell, x):
        h = None
        for row in x:
            h = checkpoint(cell, row, h, use_reentrant=False)
        return h

    x = randn(6, 4, INPUTS, requires_grad=True)
    ours, theirs = (outcome(cell, x, call=lambda x, cell=cell: loop(cell, x)) for cell in pair("GRUCell"))
    torch.testing.assert_close(ours, theirs)
    assert launches.engines == {"streamed"}


def test_a_tensor_in_two_places_is_not_taken_for_the_rule():
    cell, h, other = tritongru.GRUCell(H, H, device=DEVICE), randn(B, H), randn(B, H)
    expected = cell(h, other)
    process.reset()
    cell(h, h)
    assert_identical(cell(h, other), expected)


@pytest.mark.parametrize("tied", [False, True])
def test_a_call_that_keeps_repeating_is_not_described(tied, monkeypatch):
    """Its guards recognise it, also if a tensor is in two places, or after calls of the same shape in between."""
    monkeypatch.setattr(Kernel, "launch", lambda *args: None)
    cell, h = tritongru.GRUCell(H, H, device=DEVICE), randn(B, H)
    if tied:
        cell.weight_ih = cell.weight_hh

    def step():
        cell(cell(h, h), h).sum().backward()

    step(), step()
    monkeypatch.setattr(prepared, "describe", lambda *args: pytest.fail("it was described"))
    monkeypatch.setattr(Differentiable, "backward_call", lambda *args: pytest.fail("backward was looked up"))
    step()


def test_a_repeated_backward_follows_its_gradients_and_modes(launches):
    """With one step, the output and h_n have the same shape."""
    (ours, theirs), x, seed = pair(), sequence(1), randn(1, B, H)
    seeds = [seed, seed, misaligned(seed), seed.mT.contiguous().mT, seed[:, :1].expand_as(seed), torch._neg_view(seed)]
    for given in seeds:
        for result in range(2):
            found = [torch.autograd.grad(m(x)[result], (x, m.weight_hh_l0), given) for m in (ours, theirs)]
            torch.testing.assert_close(*found)
    assert len(launches) == 4 * len(seeds)
    output = ours(x)[0]
    torch.autograd.grad(output, x, seed, retain_graph=True)
    with FlopCounterMode(display=False) as counter:
        torch.autograd.grad(output, x, seed, retain_graph=True)
    assert torch.ops.tritongru.backward in counter.get_flop_counts()["Global"]
    batch = torch.stack((seed, 2 * seed))
    (legacy,) = torch.autograd.grad(output, x, batch, retain_graph=True, is_grads_batched=True)
    (mapped,) = torch.vmap(lambda own: torch.autograd.grad(output, x, own, retain_graph=True))(batch)
    torch.testing.assert_close((legacy[1], mapped[1]), (2 * legacy[0], 2 * legacy[0]))


def test_a_stacks_states_are_aligned_at_every_offset(monkeypatch):
    """Whether the second layer's part of hx needs a copy depends on how far hx is out of line."""
    initial = []
    monkeypatch.setattr(Kernel, "launch", lambda _, grid, batch, buffers, weights: initial.append(buffers.initial))
    module, x, hx = tritongru.GRU(INPUTS, 6, 2, device=DEVICE), sequence(1, 1), randn(2, 1, 6)
    for by in (2, 2, 1):
        module(x, misaligned(hx, by))
    assert [h.data_ptr() % 16 for h in initial] == [0] * 6


def test_lengths_on_the_cpu_are_checked_at_every_call():
    module, x = make(), sequence()
    for _ in range(3):
        module(x, lengths=torch.tensor([3, 1]))
    with pytest.raises(ValueError, match="lengths must be between"):
        module(x, lengths=torch.tensor([4, 1]))


def test_a_compiled_graph_is_prepared_too(launches):
    torch.compiler.reset()
    module = Functional(make())
    call, x = torch.compile(module, backend="aot_eager", fullgraph=True), sequence(2)
    expected = outcome(module, x, call=call)
    with only_prepared():
        assert_identical(outcome(module, x, call=call), expected)
    assert len(launches) == 4


@pytest.mark.parametrize("enabled", [False, True])
def test_packed_batches_with_as_many_rows_and_tokens_are_told_apart(enabled, launches):
    (ours, theirs), hx = pair(), randn(1, B, 2 * H)[..., :H]
    for lengths, is_sorted in (([2, 2], False), ([3, 1], False), ([3, 1], True), ([2, 2], True)):
        x = pack_padded_sequence(sequence(requires_grad=False), lengths, enforce_sorted=is_sorted)
        expected = outcome(theirs, x, hx.contiguous())
        with tritongru.enable() if enabled else contextlib.nullcontext():
            torch.testing.assert_close(outcome(theirs if enabled else ours, x, hx), expected)
    assert len(launches) == 8


def test_a_checkpoint_may_be_recomputed_under_a_dispatch_mode(launches):
    (ours, theirs), x = pair(), sequence(2)
    total = loss(checkpoint(ours, x, use_reentrant=False))
    with FlopCounterMode(display=False):
        total.backward()
    torch.testing.assert_close(x.grad, outcome(theirs, x)[2])
    assert len(launches) == 3


def test_backward_sees_a_weight_whose_memory_was_swapped_after_forward():
    module, x = make(), sequence(2)
    expected = outcome(module, x)

    def swapping(change):
        def call(x):
            results = module(x)
            module.weight_hh_l0.data = change(module.weight_hh_l0.data)
            return results

        return call

    assert_identical(outcome(module, x, call=swapping(lambda w: w.T.contiguous().T)), expected)
    with pytest.raises(RuntimeError, match="weight_hh"):
        outcome(module, x, call=swapping(lambda w: w[:6]))


@pytest.mark.parametrize("kind", ["GRU", "GRUCell"])
def test_any_tensor_may_be_lazily_negated(kind, launches):
    def negated(tensor):
        return torch._neg_view(-tensor.detach()).requires_grad_()

    module = make(kind)
    arguments = (sequence(2), state()) if kind == "GRU" else (sequence()[0], state()[0])
    controls = {k: v for k, v in all_controls(2).items() if v.is_floating_point() and kind == "GRU"}
    expected = outcome(module, *arguments, **controls)
    for name, weight in list(module.named_parameters()):
        module._parameters[name] = negated(weight)
    assert_identical(
        outcome(module, *map(negated, arguments), **{k: negated(v) for k, v in controls.items()}), expected
    )
    results = tensors(module(*arguments))
    seeds = [torch.randn_like(result) for result in results]
    found = [torch.autograd.grad(results, arguments, s, retain_graph=True) for s in (seeds, [*map(negated, seeds)])]
    assert_identical(*found)
    assert len(launches) == 7


def test_a_prepared_call_keeps_no_tensor_alive():
    module, x = make(), sequence()
    for _ in range(3):
        results = outcome(module, x)
    alive = [weakref.ref(t) for t in (x, *module.parameters(), *results)]
    del module, x, results
    assert len(process.prepared) == 2  # forward and backward
    assert not any(ref() is not None for ref in alive)


class Scene:
    """A call whose every circumstance can be changed."""

    def __init__(self, form):
        self.form, self.keywords, self.context = form, {}, contextlib.nullcontext
        self.module = make("GRUCell" if form == "GRUCell" else "GRU", dtype=torch.float16).requires_grad_(False)
        rows = (B,) if form == "GRUCell" else (2, B)
        self.x = randn(*rows, INPUTS).half()
        self.hx = randn(*[1] * (form == "GRU"), B, H).half()

    def replace_weight(self, change):
        name, weight = list(self.module.named_parameters())[1]
        setattr(self.module, name, nn.Parameter(change(weight), requires_grad=False))

    def __call__(self):
        module = self.module
        with self.context():
            if self.form != "function":
                return module(self.x, self.hx, **self.keywords)
            settings = {"reset_after": module.reset_after, "state_dtype": module.state_dtype}
            return tritongru.gru(self.x, *module.parameters(), self.hx, **settings | self.keywords)


def setting(**values):
    return lambda scene: vars(scene).update({k: v(scene) for k, v in values.items()})


def inside(context):
    return setting(context=lambda scene: context)


CHANGES = {
    "input width": setting(x=lambda s: s.x[..., :2]),
    "input rows": setting(x=lambda s: s.x[..., :1, :]),
    "input dtype": setting(x=lambda s: s.x.float()),
    "input strides": setting(x=lambda s: s.x.transpose(0, 1).contiguous().transpose(0, 1)),
    "input gradient": lambda s: s.x.requires_grad_(),
    "input alignment": setting(x=lambda s: misaligned(s.x)),
    "input sign": setting(x=lambda s: torch._neg_view(s.x)),
    "inference mode": inside(torch.inference_mode),
    "hx strides": setting(hx=lambda s: s.hx.mT.contiguous().mT),
    "weight strides": lambda s: s.replace_weight(lambda w: w.T.contiguous().T),
    "tuned": lambda s: choices.adopt({}),
    "TF32": inside(lambda: torch.backends.cudnn.flags(enabled=True, allow_tf32=True)),
    "unbatched": setting(x=lambda s: s.x[..., 0, :], hx=lambda s: s.hx[..., 0, :]),
    "hx dtype": setting(hx=lambda s: s.hx.float()),
    "hx device": setting(hx=lambda s: s.hx.to("meta")),
    "hx sparse": setting(hx=lambda s: s.hx.to_sparse()),
    "hx nested": setting(hx=lambda s: torch.nested.as_nested_tensor(s.hx)),
    "weight alignment": lambda s: s.replace_weight(misaligned),
    "weight shape": lambda s: s.replace_weight(lambda w: w[:, :2]),
    "weight dtype": lambda s: s.replace_weight(torch.Tensor.float),
    "weight gradient": lambda s: s.module.requires_grad_(),
    "reset_after": lambda s: setattr(s.module, "reset_after", False),
    "state_dtype": lambda s: setattr(s.module, "state_dtype", torch.float32),
    "autocast": inside(lambda: torch.autocast(DEVICE, torch.bfloat16)),
    "pin": inside(lambda: tritongru.use_engine("sharded")),
    "off": inside(lambda: tritongru.use_engine("torch")),
    "no_grad": inside(torch.no_grad),
    "forward mode": inside(torch.autograd.forward_ad.dual_level),
}
OWN_CHANGES = [
    ("GRU", lambda s: setattr(s.module, "zoneout", 0.5)),
    ("GRU", lambda s: setattr(s.module, "num_layers", 2)),
    ("GRU", lambda s: setattr(s.module, "batch_first", True)),
    ("GRU", lambda s: setattr(s.module, "hidden_size", 5)),
    ("GRU", lambda s: s.keywords.update(lengths=[1, 2])),
    ("function", lambda s: s.keywords.update(lengths=[1, 2])),
    ("function", lambda s: s.keywords.update(reverse=True)),
    ("function", lambda s: s.keywords.update(resets=s.x[..., 0] > 0)),
]


@pytest.mark.parametrize(
    ("form", "change"),
    [
        pytest.param(form, c, id=f"{form}-{name}")
        for form in ("GRU", "function", "GRUCell")
        for name, c in CHANGES.items()
    ]
    + OWN_CHANGES,
)
def test_a_changed_call_is_prepared_afresh(form, change, monkeypatch):
    monkeypatch.setattr(Kernel, "launch", lambda *args: None)
    scene = Scene(form)
    scene()
    scene()  # now it has a guard
    ((call,),) = process.prepared.values()
    call.passes[0] = lambda layer: pytest.fail("the earlier call's pass ran")
    with pytest.raises(pytest.fail.Exception):
        scene()
    change(scene)
    with contextlib.suppress(RuntimeError, ValueError):
        scene()


def test_a_change_of_mode_is_followed():
    module, x = make(num_layers=2, dropout=0.5), sequence()
    expected = module.eval()(x)
    module.train()(x), module(x)
    assert_identical(module.eval()(x), expected)


def test_ever_new_sizes_do_not_fill_the_memory(monkeypatch):
    monkeypatch.setattr(Kernel, "launch", lambda *args: None)
    monkeypatch.setattr(prepared, "MOST_KEYS", 20)
    module, x = make(), sequence(2, 1000, requires_grad=False)
    for rows in range(500, 1000):
        module(x[:, :rows])
    for stride in range(1, 50):  # these share a key
        module(x[:, ::stride][:, :16])
    assert max(map(len, process.prepared.values())) == prepared.MOST_CALLS_A_KEY
    sizes = {name: len(held) for name, held in vars(process).items()}
    assert max(sizes.values()) <= 20, sizes


def test_a_loop_of_cells_launches_less_than_torchs(monkeypatch):
    """On a GPU, a step of `nn.GRUCell` is two products and a gate kernel, and its backward at least seven more."""
    launched, cell = [], make("GRUCell")
    monkeypatch.setattr(Kernel, "launch", lambda kernel, *args: launched.append(kernel.function.__name__))
    x, h = sequence()[0].detach().requires_grad_(), state()[0].detach().requires_grad_()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as trace:
        torch.autograd.grad(cell(x, h), (x, h, *cell.parameters()), h)
    free = (
        "empty",
        "resize_",
        "view",
        "split",
        "strided",
        "narrow",
        "slice",
        "resolve_conj",
        "fill_",
    )  # tests fill NaN
    operators = [e.name for e in trace.events() if e.name.startswith("aten::") and not any(f in e.name for f in free)]
    assert launched == ["streamed_step", "streamed_step_backward", "weight_gradients"]
    assert operators == ["aten::addmm"]
