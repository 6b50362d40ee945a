"""The table of operations and their public functions, with ``override`` for tests and benchmarks.

Modules that are named in the variable REPRO_OPERATIONS, with commas between, are imported with the table. So
an operation that one of them registers is known to every command and to its child processes.
"""

# ruff: noqa: F401 (the imported names are the public ones)
import importlib
import os
import pkgutil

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
from repro.records import Cut
from repro.runtime.custom import Operator, register
from repro.runtime.settings import TIERS, override

for _found in pkgutil.walk_packages(__path__, "repro.ops."):  # each registers its operations
    importlib.import_module(_found.name)
for _module in filter(None, os.environ.get("REPRO_OPERATIONS", "").split(",")):
    importlib.import_module(_module.strip())
