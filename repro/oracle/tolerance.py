"""How far any operator's result may be from its float64 reference: enough for rounding, and no more."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

_TYPICAL_SAMPLE = 4096


@dataclass(frozen=True)
class Tolerance:
    """An element may be off by ``relative`` times its own size plus that of a typical element.

    Where that is not enough, as when terms cancel, it may also be off by as much as the reference moves
    when its inputs are off by ``input_noise``, and each of its steps by ``step_noise``.
    """

    relative: float
    input_noise: float
    step_noise: float

    @classmethod
    def of(cls, dtypes: Iterable[torch.dtype], length: int, roundings: float) -> Tolerance:
        """For sums of up to ``length`` terms, and a result that is rounded to its dtype so many times."""
        floats = [dtype for dtype in dtypes if dtype.is_floating_point or dtype.is_complex]
        eps = max((torch.finfo(dtype).eps for dtype in floats), default=2.0**-23)
        # Kernels compute in float32 or better, but some keep a constant or a scale in float32 always.
        working = min(max(4 * math.sqrt(length), 256) * 2.0**-23, 2e-3) if eps > 1e-10 else 1e-6
        stored = 2 * eps * math.sqrt(roundings)
        return cls(working + stored, working + stored, min(working, 256 * eps))

    def reversed(self) -> Tolerance:
        """With each random error going the other way."""
        return Tolerance(self.relative, -self.input_noise, -self.step_noise)

    def allowed(self, expected: Tensor, dtype: torch.dtype) -> Tensor:
        sizes = expected.abs().nan_to_num(0, 0, 0)
        sample = sizes.flatten()[:: sizes.numel() // _TYPICAL_SAMPLE | 1].tolist()
        typical = sorted(sample)[(len(sample) - 1) * 3 // 4] if sample else 0
        tiny = torch.finfo(dtype).tiny  # kernels may flush what float32 holds as a subnormal number
        return (sizes + (typical + tiny)) * self.relative + min(tiny, torch.finfo(torch.float32).tiny)


def mismatches(got: Tensor, expected: Tensor, allowed: Tensor, dtype: torch.dtype) -> Tensor:
    """Where the reference is NaN nothing is known, and a value that its dtype cannot hold may overflow."""
    most = torch.finfo(dtype).max
    too_large = (expected.abs() + allowed >= most) & ~(got.abs() + allowed < most)
    if not got.is_complex():
        too_large &= ~(got.sign() * expected < 0)
    return ~(((got - expected).abs() <= allowed) | expected.isnan() | too_large)
