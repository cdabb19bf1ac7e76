"""Each private name of torch still means what `internals` takes it to mean."""

import ast
import importlib

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

from tritongru.core import internals
from tritongru.core.signature import describe

from ..support import DEVICE, ROOT


def seen_under(wrap, probe):
    seen = []
    wrap(lambda x: (seen.append(probe(x)), x + 1)[1])
    return seen[0]


def trace(function):
    """As the TorchScript ONNX exporter does, which outlives `torch.jit.trace`."""
    return torch.jit._get_trace_graph(function, torch.ones(1))[0]


def test_no_other_file_touches_a_private_name_of_torch():
    for path in set((ROOT / "tritongru").rglob("*.py")) - {ROOT / "tritongru/core/internals.py"}:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Attribute | ast.Import | ast.ImportFrom):
                name = ast.unparse(node).removeprefix("import ").removeprefix("from ").replace(" import ", ".")
                private = any(
                    part.startswith("_") and not part.endswith("__") for part in name.split("(")[0].split(".")
                )
                assert not (name.startswith("torch.") and private), f"{path.name}: {name}"


def test_transformed_and_forward_mode():
    assert not internals.transformed()
    assert seen_under(
        lambda f: torch.vmap(f)(torch.ones(2)), lambda x: (internals.transformed(), internals.forward_mode())
    ) == (True, False)
    with forward_ad.dual_level():
        assert internals.transformed() and internals.forward_mode()


def test_under_vmap():
    def seen(transform, members=2):
        found = []
        transform(lambda x: found.append(internals.under_vmap()) or x.sum())(torch.ones(members, 1))
        return found[0]

    assert seen(torch.vmap) and seen(lambda f: torch.vmap(torch.func.grad(f)))
    assert not (internals.under_vmap() or seen(torch.func.grad) or seen(torch.vmap, members=0))
    assert not (seen(torch.func.jacfwd) or seen(lambda f: torch.vmap(torch.func.functionalize(f))))


@pytest.mark.parametrize("batched", [False, True])
def test_is_batched(batched):
    x, seen = torch.ones(2, requires_grad=True), []
    (y := x * 2).register_hook(lambda gradient: seen.append(internals.is_batched(gradient)))
    torch.autograd.grad(y, x, torch.eye(2) if batched else torch.ones(2), is_grads_batched=batched)
    assert seen == [batched]


def test_is_eager():
    x = torch.ones(1)
    assert internals.is_eager((x, nn.Parameter(x), None))
    assert not internals.is_eager((x.as_subclass(type("Subclass", (torch.Tensor,), {})),))
    with FlopCounterMode(display=False):
        assert not internals.is_eager((x,))
    assert seen_under(trace, lambda x: (internals.is_traced(), internals.is_eager((x,)))) == (True, False)


def test_isolated_hides_work_from_tracers_modes_and_hooks():
    def function(x):
        with internals.isolated(x.device):
            hidden = x.sin()
        return x.cos() + hidden

    graph = str(trace(function))
    assert "aten::cos" in graph and "aten::sin" not in graph
    with (
        torch.autograd.graph.saved_tensors_hooks(lambda t: pytest.fail("a hook ran"), lambda t: t),
        FlopCounterMode(display=False) as counter,
        torch.device("meta"),
        torch.autocast("cpu"),
        torch.inference_mode(),
        internals.isolated(torch.device("cpu")),
        torch.enable_grad(),
    ):
        x = torch.ones(2, 2, requires_grad=True)
        product = x @ x
    assert (product.dtype, product.device.type, product.requires_grad) == (torch.float32, "cpu", True)
    assert counter.get_total_flops() == 0


def test_intercepted_sees_a_tracer_that_works_before_the_dispatcher():
    assert not internals.intercepted()
    assert seen_under(lambda f: make_fx(f, pre_dispatch=True)(torch.ones(1)), lambda x: internals.intercepted())


def test_constant_when_compiled():
    marked, public = internals.constant_when_compiled(lambda: 1), torch.compiler.assume_constant_result(lambda: 1)
    assert vars(marked) == vars(public) != {}


@pytest.mark.parametrize("allowed", [False, True])
def test_dynamo_allows_rnn(allowed):
    with importlib.import_module("torch._dynamo.config").patch(allow_rnn=allowed):
        assert internals.dynamo_allows_rnn() == allowed


def test_frame_callback_and_without_dynamo():
    @torch.compiler.disable(recursive=False)
    def skipped():
        return internals.frame_callback(), internals.without_dynamo(internals.frame_callback)

    assert internals.frame_callback() is None
    watching, inside = torch.compile(lambda x: (x + 1, skipped()), backend="eager")(torch.ones(1))[1]
    assert watching is not None and inside is None


@pytest.mark.parametrize("allowed", [False, True])
def test_allows_tf32(allowed):
    with torch.backends.cudnn.flags(allow_tf32=allowed):
        assert (internals.allows_tf32("rnn"), internals.allows_tf32("matmul")) == (allowed, False)


@pytest.mark.parametrize("on", [False, True])
def test_cudnns_flags(on):
    with torch.backends.cudnn.flags(enabled=on, benchmark=not on):
        assert (internals.cudnn_enabled(), internals.cudnn_benchmark()) == (on, not on)


@pytest.mark.parametrize("on", [False, True])
def test_the_deterministic_flags(on):
    torch.use_deterministic_algorithms(not on)
    try:
        with torch.backends.cudnn.flags(deterministic=on):
            assert (internals.cudnn_deterministic(), internals.deterministic_algorithms()) == (on, not on)
    finally:
        torch.use_deterministic_algorithms(False)


def test_autocast_and_saved_tensor_hooks():
    assert not internals.any_autocast() and internals.saved_tensor_hooks(True) is None
    with torch.autocast(DEVICE), torch.autograd.graph.save_on_cpu():
        assert internals.any_autocast() and internals.saved_tensor_hooks(True)


def test_assert_in_graph():
    internals.assert_in_graph(torch.tensor(True), "unseen")
    with pytest.raises(RuntimeError, match="the message"):
        internals.assert_in_graph(torch.tensor(False), "the message")


def test_on_gpu_leaves_the_cpu_alone():
    with internals.on_gpu(torch.ones(1).get_device()):
        pass


def test_the_weights_of_a_module():
    module = nn.GRU(1, 1, 2, bidirectional=True)
    names, weights = zip(*module.named_parameters(), strict=True)
    assert internals.weight_names(module) == list(names)
    nn.utils.parametrize.register_parametrization(module, names[1], nn.Tanh())
    first, second = internals.attributes(module, names[:2])
    assert first is weights[0] and torch.equal(second, weights[1].tanh())


def test_storage_holders():
    tensor = torch.ones(2)
    assert internals.storage_holders(tensor.untyped_storage()) == 1
    view = tensor[1:]
    assert internals.storage_holders(view.untyped_storage()) == 2
    assert internals.storage_holders(tensor.share_memory_().untyped_storage()) == float("inf")


def test_versions_and_views():
    tensor = torch.ones(2)
    assert internals.view_base(tensor[1:]) is tensor is internals.view_base(tensor)
    count = internals.version(tensor)
    assert internals.version(tensor.add_(1)) == count + 1
    internals.set_version(tensor, count)
    assert internals.version(tensor) == count


def test_absent_input():
    from torch.onnx._internal.torchscript_exporter.jit_utils import GraphContext

    graph = torch.Graph()
    value = internals.absent_input(GraphContext(graph, graph.block(), 18, None, {}, {}, set()))
    assert value.node().mustBeNone()


def test_a_guard_sees_every_field_of_a_description_and_every_mode():
    x = torch.zeros(2, 2, device=DEVICE)
    guard, others = internals.tensor_guard([x]), [x[:1], x.T, x.half(), x.to("meta"), torch._neg_view(x)]
    others.append(x.clone().requires_grad_())
    assert guard(x.clone()) and not any(map(guard, others))
    own, *theirs = describe([x, *others])
    assert all(any(info[field] != own[field] for info in theirs) for field in range(len(own)))
    assert not guard(x.as_subclass(type("Subclass", (torch.Tensor,), {})))
    with FlopCounterMode(display=False):
        assert not guard(x)
    for wrap in (trace, lambda f: torch.vmap(f)(torch.ones(2)), lambda f: make_fx(f, pre_dispatch=True)(torch.ones(1))):
        assert not seen_under(wrap, lambda _: guard(x))


def test_inductors_allocation_and_slicing():
    empty = internals.empty_on_current_gpu if DEVICE == "cuda" else internals.empty_on_cpu
    flat = empty((8,), (1,), torch.float16).copy_(torch.arange(8))
    part = internals.reinterpret(flat, (2, 3), (3, 1), 2)
    assert (part.dtype, part.device.type, part.tolist()) == (torch.float16, DEVICE, [[2, 3, 4], [5, 6, 7]])
    flat.zero_()
    assert not part.any() and internals.version(part) == 0 and internals.view_base(part) is part
