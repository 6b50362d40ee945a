"""How far a fair kernel may stray from the float64 result, from the dtype and the sum's length."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch

_TF32 = 2.0**-10  # tensor cores may truncate an operand, which costs a whole last place
_SHORTEST_PIECE = 512  # no kernel splits a sum finer than this,
_MOST_PIECES = 64  # or adds up more pieces than this in the result's dtype


@dataclass(frozen=True)
class Bound:
    """An element may be off by ``relative`` times its own scale, plus ``absolute``.

    The scale is |result| + |bias| + the root of the sum of its squared terms. The last is the size
    of the partial sums when the terms cancel.
    """

    relative: float
    absolute: float

    @classmethod
    def of(cls, dtype: torch.dtype, length: int, stores: int, tf32: bool) -> Bound:
        info = torch.finfo(dtype)
        accumulator = torch.finfo(torch.promote_types(dtype, torch.float32))
        pieces = max(stores, min(-(-length // _SHORTEST_PIECE), _MOST_PIECES), 1)
        # Rounding to nearest grows as a random walk. An accumulator that truncates drifts.
        storing = math.sqrt(pieces) * info.eps
        summing = (length / 4 + 4) * accumulator.eps
        operands = 4 * _TF32 if tf32 and dtype is torch.float32 else 0.0
        subnormal = pieces * info.tiny * info.eps + (length + 1) * accumulator.tiny
        unsquarable = math.sqrt(torch.finfo(torch.float64).tiny) if dtype is torch.float64 else 0.0
        return cls(storing + summing + operands, subnormal + unsquarable)
