"""Find, show and get past wrong answers from PyTorch on NVIDIA GPUs.

Every public name is imported on first use, so that `repro check` can diagnose a torch that will not import.
"""

import importlib.util
import os
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from repro import pencil
    from repro.intercept.state import CoverageWarning, WrongResultWarning
    from repro.ops import (
        Cut,
        Operator,
        conv1d,
        conv2d,
        conv3d,
        conv_transpose1d,
        conv_transpose2d,
        conv_transpose3d,
        explain,
        group_norm,
        instance_norm,
        interpolate,
        linear,
        matmul,
        pad,
        permute,
        register,
        transpose,
        verify,
    )
    from repro.system.machines import stack
    from repro.watch.audits import audit
    from repro.watch.forecasts import forecast
    from repro.watch.guards import guard

__all__ = [
    "CoverageWarning",
    "Cut",
    "Operator",
    "WrongResultWarning",
    "audit",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "explain",
    "forecast",
    "group_norm",
    "guard",
    "instance_norm",
    "interpolate",
    "linear",
    "matmul",
    "pad",
    "pencil",
    "permute",
    "register",
    "stack",
    "transpose",
    "verify",
]

# Where each name lives, if not in repro.ops.
_HOMES = {
    "CoverageWarning": "repro.intercept.state",
    "WrongResultWarning": "repro.intercept.state",
    "audit": "repro.watch.audits",
    "forecast": "repro.watch.forecasts",
    "guard": "repro.watch.guards",
    "stack": "repro.system.machines",
}


def __getattr__(name: str) -> Any:
    if name.isidentifier() and not name.startswith("_") and importlib.util.find_spec(f"repro.{name}"):
        return importlib.import_module(f"repro.{name}")
    if name not in __all__:
        raise AttributeError(f"module 'repro' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(_HOMES.get(name, "repro.ops")), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


# Under `repro guard`, importing torch starts the guard, which must not find our own modules half imported.
if "REPRO_WATCH" in os.environ:
    importlib.import_module("torch")
