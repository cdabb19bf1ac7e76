"""The private names of torch that the package needs, each touched only here."""

import contextlib
import inspect
import math
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import torch
import torch.backends.cudnn.rnn
from torch import Tensor, nn
from torch._library import autograd as library_autograd
from torch.autograd import forward_ad
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.multiprocessing.reductions import shared_cache
from torch.utils._python_dispatch import _disable_current_modes

Function = TypeVar("Function", bound=Callable[..., object])
PLAIN_TYPES = {Tensor, nn.Parameter, type(None)}
# The Dynamo-based ONNX exporter imports this module just before it gathers its translations.
DYNAMO_ONNX_TRANSLATIONS = "torch.onnx._internal.exporter._torchlib.ops"

# Not None while Dynamo takes each new Python frame for compiling. It must be called with no frame in between.
frame_callback = torch._C._dynamo.eval_frame.get_eval_frame_callback
# `torch.cuda.device` for a plain index, at half the cost. A negative index does nothing.
on_gpu: Callable[[int], contextlib.AbstractContextManager[None]] = torch.cuda._DeviceGuard
# `torch.cuda.current_device`, for a process that already has a tensor on a GPU. CPU builds of torch lack it.
current_gpu: Callable[[], int] = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)

BACKEND_KEYS = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)
TRACER_KEY: Any = torch._C._parse_dispatch_key("Tracer")

# What is read at every call, without the Python functions that torch's public names put around it.
cudnn_enabled = torch._C._get_cudnn_enabled
cudnn_benchmark = torch._C._get_cudnn_benchmark
cudnn_deterministic = torch._C._get_cudnn_deterministic
deterministic_algorithms = torch._C._get_deterministic_algorithms
fp32_precision = torch._C._get_fp32_precision_getter  # of a back end and an operation, such as "cuda" and "rnn"
any_autocast = torch._C._is_any_autocast_enabled
functorch_is_active = torch._C._are_functorch_transforms_active
is_jit_tracing = torch._C._is_tracing
dispatch_modes = torch._C._len_torch_dispatch_stack
has_function_mode = torch._C._is_torch_function_mode_enabled
saved_tensor_hooks = torch._C._autograd._top_saved_tensors_default_hooks  # None, or the pair that is active

helpers: Any = torch._C._dynamo.guards  # for compiled code
# What Inductor's graphs allocate and slice with. They skip the dispatcher, and so take half of the public calls' time.
empty_on_cpu, empty_on_current_gpu = helpers._empty_strided_cpu, helpers._empty_strided_cuda  # (shape, strides, dtype)
reinterpret = helpers._reinterpret_tensor  # (tensor, shape, strides, offset). For autograd the result is no view.


def constant_when_compiled(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, without the second that importing Dynamo takes."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@torch._disable_dynamo  # `torch.compiler.disable`, without that second
def without_dynamo(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def never_compiled(function: Function) -> Function:
    """Dynamo takes neither this function's frames nor those below them. Unlike a wrapper, this costs a call nothing."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def dynamo_allows_rnn() -> bool:
    """Only for code that Dynamo is tracing, so that it has been imported."""
    return torch._dynamo.config.allow_rnn


def forward_mode() -> bool:
    return forward_ad._current_level >= 0


def transformed() -> bool:
    """Whether a torch.func transform or forward-mode differentiation is active."""
    return functorch_is_active() or forward_ad._current_level >= 0


def only_vmap_and_grad() -> bool:
    """Whether each active transform is `grad`, `vjp` or a `vmap` over at least one member."""
    functorch = torch._C._functorch
    return not forward_mode() and all(
        functorch.CVmapInterpreterPtr(level).batchSize() > 0 if is_vmap(level) else level.key().name == "Grad"
        for level in functorch.get_interpreter_stack() or ()
    )


def is_vmap(level: Any) -> bool:
    return bool(level.key() == torch._C._functorch.TransformType.Vmap)


def under_vmap() -> bool:
    """Whether `vmap` is active, with no transform that `only_vmap_and_grad` excludes."""
    return only_vmap_and_grad() and any(map(is_vmap, torch._C._functorch.get_interpreter_stack() or ()))


def is_batched(tensor: Tensor | None) -> bool:
    """Whether this is a batch of gradients under `is_grads_batched`, whose vmap is not torch.func's."""
    return tensor is not None and torch._C._functorch.is_legacy_batchedtensor(tensor)


def intercepted() -> bool:
    """Whether a dispatch mode, such as that of a tracer or of fake tensors, sees this thread's operators."""
    return dispatch_modes() > 0 or (
        has_function_mode() and torch._C._dispatch_tls_is_dispatch_key_included(torch._C.DispatchKey.PreDispatch)
    )


def is_traced() -> bool:
    """Whether torch.compile, torch.export or torch.jit.trace records this thread. `is_compiling` is for any thread."""
    return is_dynamo_compiling() or is_jit_tracing() or (is_compiling() and intercepted())


def is_eager(tensors: Iterable[Tensor | None]) -> bool:
    """Whether nothing traces or intercepts these tensors, so that a kernel may be called on them directly."""
    if is_dynamo_compiling() or is_jit_tracing() or intercepted():
        return False
    return PLAIN_TYPES.issuperset(map(type, tensors))


def tensor_guard(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """Dynamo's test of whether as many other tensors agree with these, which it does not keep alive.

    It compares type, shape, strides, dtype, device, `requires_grad` and dispatch keys, which show a lazy negation. It
    also declines a tensor that comes twice, and any under other modes of the dispatcher. None may be nested.
    """
    return helpers.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check  # type: ignore[no-any-return]


@constant_when_compiled
def own_dispatch(cls: type[Tensor]) -> str:
    """The name of a tensor subclass, such as DTensor, that needs a rule of its own for each operator. Else ""."""
    passes_any_on = cls.__name__ in ("FakeTensor", "FunctionalTensor", "AsyncCollectiveTensor")
    return "" if passes_any_on or cls.__torch_dispatch__ is Tensor.__torch_dispatch__ else cls.__name__


@contextlib.contextmanager
def isolated(device: torch.device) -> Iterator[None]:
    """For work of our own in the caller's thread: none of the caller's modes, hooks or tracers sees or changes it."""
    plain_hooks = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)
    # A dispatch mode calls an operator with the tracer's key excluded, and then torch refuses to set a tracing state.
    with torch._C._SetExcludeDispatchKeyGuard(TRACER_KEY, False):
        trace = torch._C._get_tracing_state()
        torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
        try:
            with (
                torch._C.DisableTorchFunction(),
                _disable_current_modes(),
                torch.inference_mode(False),  # this also brings autograd back inside an operator's body
                torch.no_grad(),
                torch.autocast("cpu", enabled=False),
                torch.autocast("cuda" if device.type == "cuda" else "cpu", enabled=False),
                plain_hooks if saved_tensor_hooks(True) else contextlib.nullcontext(),  # torch.func.grad forbids any
            ):
                yield
        finally:
            torch._C._set_tracing_state(trace)  # type: ignore[attr-defined]


def run_composite(operator: Any, arguments: Sequence[Any]) -> Any:
    """torch's own kernel of a composite operator: its C++, or the Python that some tracers use in its place."""
    keys = torch._C.DispatchKey
    if torch._C._dispatch_tls_is_dispatch_key_included(keys.PythonDispatcher):
        return operator.decompose(*arguments)
    return operator._op_dk(keys.CompositeImplicitAutograd, *arguments)


def run_on_backend(operator: Any, keys: Any, arguments: Sequence[Any]) -> Any:
    """Pass a call on from the BackendSelect key."""
    return operator.redispatch(keys & BACKEND_KEYS, *arguments)


def unregister(library: torch.library.Library, operators: Iterable[Any]) -> None:
    """Take a library's kernels away, and make the Python dispatcher forget that it found them."""
    library._destroy()
    for operator in operators:
        operator._dispatch_cache.clear()


def register_autograd(
    library: torch.library.Library, operator: Any, kernel: Callable[..., Any], backward: Any, setup_context: Any
) -> None:
    """`torch.library.register_autograd`, except that inference on plain tensors goes straight to the `kernel`.

    That saves a second pass through the dispatcher, which is a seventh of a short compiled call.
    """
    general = library_autograd.make_autograd_impl(operator, library_autograd.Info(backward, setup_context))
    plain = (torch._C.DispatchKey.CPU, torch._C.DispatchKey.CUDA)

    def autograd_kernel(keys: Any, *arguments: Any) -> Any:
        if torch.is_grad_enabled() or (keys & torch._C._after_autograd_keyset).highestPriorityTypeId() not in plain:
            return general(keys, *arguments)
        return kernel(*arguments)

    library.impl(operator, autograd_kernel, "Autograd", with_keyset=True)


def direct_apply(function: Any) -> Callable[..., Any]:
    """`function.apply` for calls outside torch.func. Both passes skip the Python that torch puts around them."""
    function._backward_cls.apply = function.backward
    return super(torch.autograd.Function, function).apply  # type: ignore[no-any-return]


def flatten_for_cudnn(weights: list[Tensor], per_direction: int, layers: int, bidirectional: bool) -> None:
    """Move the tensors into one new buffer, in cuDNN's layout."""
    inputs, hidden, mode = weights[0].shape[1], weights[1].shape[1], torch.backends.cudnn.rnn.get_cudnn_mode("GRU")
    with torch.cuda.device_of(weights[0]):
        torch._cudnn_rnn_flatten_weight(weights, per_direction, inputs, mode, hidden, 0, layers, False, bidirectional)


def absent_input(graph: Any) -> Any:
    """An optional input that is left out, in the TorchScript exporter's ONNX graph."""
    value = graph.op("prim::Constant")
    value.setType(torch._C.OptionalType.ofTensor())
    return value


def add_onnx_translation(operator: Any, translation: Callable[..., Any]) -> None:
    """For every export by the Dynamo-based exporter, whose public way is an argument of each."""
    from torch.onnx._internal.exporter._torchlib._torchlib_registry import onnx_impl

    onnx_impl(operator, no_compile=True)(translation)


def onnx_type_of(value: Any) -> int:
    """ONNX's number for the dtype of a value in that graph."""
    from torch.onnx._internal.torchscript_exporter._type_utils import JitScalarType

    return int(JitScalarType.from_value(value).onnx_type().value)


def onnx_constant(value: Any, kind: type) -> Any:
    """A str, a float or a bool from that graph, or ONNX's number for a dtype."""
    from torch.onnx._internal.torchscript_exporter._type_utils import JitScalarType
    from torch.onnx._internal.torchscript_exporter.symbolic_helper import _parse_arg

    if value is None:
        return None
    constant = _parse_arg(value, "s" if kind is str else "f" if kind is float else "i")
    return int(JitScalarType(constant).onnx_type().value) if kind is torch.dtype else kind(constant)


def allows_tf32(operation: str) -> bool:
    """Whether `fp32_precision` is "tf32" for "matmul" or "rnn", without the public settings' Python calls."""
    return fp32_precision("cuda", operation) == "tf32"


def assert_in_graph(condition: Tensor, message: str) -> None:
    torch._assert_async(condition, message)


def attributes(module: nn.Module, names: Iterable[str]) -> list[Tensor | None]:
    """`getattr` for each name. Plain parameters skip `Module.__getattr__`, which is slow."""
    parameters = module._parameters
    return [parameters[name] if name in parameters else getattr(module, name) for name in names]


def weight_names(module: nn.GRU) -> list[str]:
    return module._flat_weights_names


def own_buffers(module: nn.Module) -> dict[str, Tensor | None]:
    return module._buffers


def rebuild_registries(module: nn.Module, rebuild: Callable[[dict[str, Any]], dict[str, Any]]) -> None:
    """Replace the dicts that list a module's parameters and its parametrizations."""
    vars(module)["_parameters"] = rebuild(module._parameters)
    if (parametrizations := module._modules.get("parametrizations")) is not None:
        parametrizations._modules = rebuild(parametrizations._modules)


def script_from(forward: Any, source: Callable[..., Any], like: type[nn.Module]) -> None:
    """Make TorchScript compile `source` where it meets `forward`, with the overloads of the class `like`.

    It finds source code through `inspect`, which follows `__wrapped__`. Calls from Python are not affected.
    """
    forward.__signature__, forward.__wrapped__ = inspect.signature(forward), source
    overloads, name = torch._jit_internal._overloaded_methods, torch._jit_internal._qualified_name
    overloads[name(forward)] = overloads[name(like.forward)]


def note_weights(module: nn.GRU) -> None:
    """Rebuild torch's list of the weights, without moving them into one buffer."""
    module._flat_weights = weights = [getattr(module, name, None) for name in module._flat_weights_names]
    module._flat_weight_refs = [None if weight is None else weakref.ref(weight) for weight in weights]


def storage_holders(storage: torch.UntypedStorage) -> float:
    """How many tensors use this memory. It is infinite if another process, a file or an array may do so too."""
    sent = any(sent.cdata == storage._cdata for sent in list(shared_cache.values()))
    if sent or not storage.resizable() or (storage.device.type == "cpu" and storage.is_shared()):
        return math.inf
    return torch._C._storage_Use_Count(storage._cdata) - 1  # the Python object counts as one


def own_parameters(module: nn.Module) -> dict[str, nn.Parameter | None]:
    return module._parameters


def view_base(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


def version(tensor: Tensor) -> int:
    """It grows with each edit in place."""
    return tensor._version


def set_version(tensor: Tensor, count: int) -> None:
    torch._C._autograd._unsafe_set_version_counter((tensor,), (count,))
