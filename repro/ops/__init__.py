"""The public operations, and ``run`` and ``override`` for the cases, the benchmarks and the tests."""

from repro.ops.execution import decide, run
from repro.ops.explanation import explain
from repro.ops.functional import (
    conv1d,
    conv2d,
    conv3d,
    conv_transpose1d,
    conv_transpose2d,
    conv_transpose3d,
    linear,
    matmul,
    permute,
    transpose,
)
from repro.ops.settings import BACKENDS, TIERS, override, overrides

__all__ = [
    "BACKENDS",
    "TIERS",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "decide",
    "explain",
    "linear",
    "matmul",
    "override",
    "overrides",
    "permute",
    "run",
    "transpose",
]
