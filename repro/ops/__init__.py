"""The table of operations and their public functions, with ``run`` and ``override`` for cases and benchmarks.

Modules that are named in the variable REPRO_OPERATIONS, with commas between, are imported with the table. So
an operation that one of them registers is known to every command and to its child processes.
"""

import importlib
import os
import pkgutil

import torch

from repro.ops.conv.functions import (
    conv1d,
    conv2d,
    conv3d,
    conv_transpose1d,
    conv_transpose2d,
    conv_transpose3d,
)
from repro.ops.explanation import explain
from repro.ops.matmul.functions import linear, matmul
from repro.ops.norm.functions import group_norm, instance_norm
from repro.ops.pad.functions import pad
from repro.ops.permute import permute, transpose
from repro.ops.resample.functions import interpolate
from repro.ops.verification import verify
from repro.records import Call
from repro.runtime.labels import Cut
from repro.runtime.operation import Task, register
from repro.runtime.operator import Operator
from repro.runtime.plan import decide, execute
from repro.runtime.settings import BACKENDS, TIERS, check_backend, override, overrides

__all__ = [
    "BACKENDS",
    "TIERS",
    "Cut",
    "Operator",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "decide",
    "explain",
    "group_norm",
    "instance_norm",
    "interpolate",
    "linear",
    "matmul",
    "override",
    "overrides",
    "pad",
    "permute",
    "register",
    "run",
    "transpose",
    "verify",
]


def run(call: Call, *tensors: torch.Tensor | None, backend: str, **args: object) -> torch.Tensor:
    """The result of ``call`` on tensors that fit its description, with no autograd and no autocast."""
    check_backend(backend)
    given = dict(zip(("input", "weight", "bias", "grad_output"), tensors, strict=False)) | args
    with torch.no_grad():
        return execute(Task(call.op, call.args.but(**given)), backend)  # type: ignore[no-any-return]


for _found in pkgutil.walk_packages(__path__, "repro.ops."):  # each registers its operations
    importlib.import_module(_found.name)
for _module in filter(None, os.environ.get("REPRO_OPERATIONS", "").split(",")):
    importlib.import_module(_module.strip())
