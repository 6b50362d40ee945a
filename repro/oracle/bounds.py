"""How far a fair kernel's sum of products may stray from the float64 result."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch

from repro.internals.settings import cpu_precision, tf32

_TF32 = 2.0**-10  # tensor cores may truncate an operand, which costs a whole last place
_SHORTEST_PIECE = 512  # no kernel splits a sum finer than this,
_MOST_PIECES = 64  # or adds up more pieces than this in the result's dtype
# A kernel that loses more than this in a sum of any length has a fault: it should have added in pieces.
_MOST_DRIFT = {torch.float64: 1e-9, torch.float32: 0.004, torch.float16: 0.02, torch.bfloat16: 0.02}
_TRANSFORM = 256  # last places of the accumulator that a Winograd or FFT transform may lose


@dataclass(frozen=True)
class Precision:
    """What torch's settings allow a kernel to round."""

    operands: float = 0.0  # the relative error of a float32 operand
    float16_sums: bool = False

    @classmethod
    def allowed(cls, family: str, device: torch.device) -> Precision:
        """For "conv" or "matmul"."""
        if device.type == "cuda":
            float16_sums = family == "matmul" and torch.backends.cuda.matmul.allow_fp16_accumulation
            return cls(_TF32 * tf32(family), float16_sums)
        return cls({"tf32": _TF32, "bf16": 2.0**-9}.get(cpu_precision(family), 0.0))


FULL, TF32 = Precision(), Precision(_TF32)


@dataclass(frozen=True)
class Bound:
    """An element may be off by ``relative`` times its own scale, plus ``absolute``.

    The scale is |result| + |bias| + the root of the sum of its squared terms. The last is the size
    of the partial sums when the terms cancel. A transform spreads its rounding over a whole plane, so
    such a kernel may also be off by ``spread`` times that scale and the plane's largest value. All elements
    may be off the same way by ``steady`` times their scale: rounding to nearest has next to no part in that.
    From a scale of ``overflow`` on, a partial sum may overflow although the whole fits.
    """

    relative: float
    absolute: float
    spread: float
    steady: float
    overflow: float

    @classmethod
    def of(cls, dtype: torch.dtype, length: int, stores: int, precision: Precision) -> Bound:
        info = torch.finfo(dtype)
        accumulator = torch.finfo(torch.promote_types(dtype, torch.float32))
        pieces = max(stores, min(-(-length // _SHORTEST_PIECE), _MOST_PIECES), 1)
        most = accumulator.max
        if precision.float16_sums and dtype is torch.float16:
            pieces, most = max(pieces, min(length, 2**14)), info.max
        # Rounding to nearest grows as a random walk. An accumulator that truncates drifts.
        storing = math.sqrt(pieces) * info.eps
        summing = min((length / 4 + 4) * accumulator.eps, _MOST_DRIFT[dtype])
        operands = 4 * precision.operands if dtype is torch.float32 else 0.0
        subnormal = pieces * info.tiny * info.eps + (length + 1) * accumulator.tiny
        unsquarable = math.sqrt(torch.finfo(torch.float64).tiny) if dtype is torch.float64 else 0.0
        spread = _TRANSFORM * accumulator.eps
        steady = storing / 4 / math.sqrt(min(pieces, _MOST_PIECES)) + summing + operands / 4 + spread
        # The terms' sizes add up to at most this root times the scale.
        overflow = most / math.sqrt(length + 1)
        return cls(storing + summing + operands, subnormal + unsquarable, spread, steady, overflow)
