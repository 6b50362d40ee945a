"""Exact inputs and independent references: is this result right, and where is it wrong?

Nothing here calls a convolution kernel or any code that it judges. References are float64 products
of slabs, each far below every size limit.
"""

from repro.oracle.checks import check_exact, check_rounded, is_working
from repro.oracle.inputs import exact_inputs
from repro.oracle.operands import Operands, result_shape
from repro.oracle.outcome import Check
from repro.oracle.public import verify

__all__ = [
    "Check",
    "Operands",
    "check_exact",
    "check_rounded",
    "exact_inputs",
    "is_working",
    "result_shape",
    "verify",
]
