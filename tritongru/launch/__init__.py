"""The host side of the kernels: their buffers, grids and arguments.

Importing any module of this folder imports Triton, which the package must not do before a kernel is needed.
"""

from typing import TYPE_CHECKING

from ..core.errors import diagnose
from ..plan.devices import DeviceProperties
from ..plan.problem import Plan, Variant

if TYPE_CHECKING:
    from . import passes as passes
    from .runner import Runner as Runner


def make_runner(variant: Variant, plan: Plan, properties: DeviceProperties) -> "Runner":
    """From here on, `passes` may be used too."""
    try:
        from . import passes  # noqa: F401
        from .runner import Runner
    except Exception as error:  # Triton reads the kernels' source files, which a bytecode-only install lacks
        raise diagnose(error, None) from error
    return Runner(variant, plan, properties)
