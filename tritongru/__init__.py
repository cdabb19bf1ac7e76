"""A GRU layer for PyTorch whose time loop runs in fused Triton kernels."""

__version__ = "0.2.0"

from .core.errors import CannotServe
from .functional import gru
from .modules import GRU, GRUCell, GRUModel
from .runtime import integrations  # noqa: F401
from .runtime.eligibility import use_engine
from .tools.autotune import autotune
from .tools.convert import convert, revert
from .tools.enable import disable, enable
from .tools.explain import explain
from .tools.foreign_weights import from_keras, from_onnx
from .tools.group import group
from .tuning.choices import load_tuning, save_tuning

__all__ = [
    "GRU",
    "CannotServe",
    "GRUCell",
    "GRUModel",
    "autotune",
    "convert",
    "disable",
    "enable",
    "explain",
    "from_keras",
    "from_onnx",
    "group",
    "gru",
    "load_tuning",
    "revert",
    "save_tuning",
    "use_engine",
]
