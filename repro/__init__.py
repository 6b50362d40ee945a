"""Find, show and get past wrong answers from PyTorch on NVIDIA GPUs.

Every public name is imported on first use, so that `repro check` can diagnose a torch that will not import.
"""

import importlib.util
import os
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from repro import pencil as pencil
    from repro.intercept.state import CoverageWarning as CoverageWarning
    from repro.intercept.state import WrongResultWarning as WrongResultWarning
    from repro.ops import Cut as Cut
    from repro.ops import Operator as Operator
    from repro.ops import conv1d as conv1d
    from repro.ops import conv2d as conv2d
    from repro.ops import conv3d as conv3d
    from repro.ops import conv_transpose1d as conv_transpose1d
    from repro.ops import conv_transpose2d as conv_transpose2d
    from repro.ops import conv_transpose3d as conv_transpose3d
    from repro.ops import explain as explain
    from repro.ops import group_norm as group_norm
    from repro.ops import instance_norm as instance_norm
    from repro.ops import interpolate as interpolate
    from repro.ops import linear as linear
    from repro.ops import register as register
    from repro.ops import transpose as transpose
    from repro.ops import verify as verify
    from repro.ops.matmul.functions import matmul as matmul
    from repro.ops.pad.functions import pad as pad
    from repro.ops.permute import permute as permute
    from repro.system.machines import stack as stack
    from repro.watch.active import active as active
    from repro.watch.audits import audit as audit
    from repro.watch.comparisons import compare as compare
    from repro.watch.forecasts import forecast as forecast
    from repro.watch.guards import guard as guard

_EXPORTS = {
    "intercept.state": "CoverageWarning WrongResultWarning",
    "ops": "conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d linear matmul "
    "group_norm instance_norm interpolate pad permute transpose Cut Operator explain register verify",
    "system.machines": "stack",
    "watch.active": "active",
    "watch.audits": "audit",
    "watch.comparisons": "compare",
    "watch.forecasts": "forecast",
    "watch.guards": "guard",
}
_HOMES = {name: f"repro.{module}" for module, names in _EXPORTS.items() for name in names.split()}
__all__ = sorted([*_HOMES, "pencil"])


def __getattr__(name: str) -> Any:
    if name.isidentifier() and not name.startswith("_") and importlib.util.find_spec(f"repro.{name}"):
        return importlib.import_module(f"repro.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'repro' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(_HOMES[name]), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


# Under `repro guard`, importing torch starts the guard, which must not find our own modules half imported.
if "REPRO_WATCH" in os.environ:
    importlib.import_module("torch")
