"""How far any operator's result may be from its float64 reference: enough for rounding, and no more."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import torch

from repro.oracle.interpreter import Rounding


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
        """For sums of up to ``length`` terms, and a result that is rounded to its dtype so many times.

        With no roundings the operator only moves or picks values, and must be exact.
        """
        if not roundings:
            return cls(0.0, 0.0, 0.0)
        floats = [dtype for dtype in dtypes if dtype.is_floating_point or dtype.is_complex]
        eps = max((torch.finfo(dtype).eps for dtype in floats), default=2.0**-23)
        # Kernels compute in float32 or better, but some keep a constant or a scale in float32 always.
        working = min(max(4 * math.sqrt(length), 256) * 2.0**-23, 2e-3) if eps > 1e-10 else 1e-6
        stored = 2 * eps * math.sqrt(roundings)
        return cls(working + stored, working + stored, min(working, 256 * eps))

    def noises(self) -> Iterator[Rounding]:
        """Every second one has the errors before it reversed, to see both sides of a function's jump."""
        for seed in itertools.count():
            yield Rounding(self.input_noise, self.step_noise, seed)
            yield Rounding(-self.input_noise, -self.step_noise, seed)

    def floor(self, dtype: torch.dtype) -> float:
        """The error that is fair at any size. Kernels may flush what float32 holds as a subnormal number."""
        tiny = torch.finfo(dtype).tiny
        return tiny * self.relative + min(tiny, torch.finfo(torch.float32).tiny)

    def absolute(self, sample: np.ndarray, dtype: torch.dtype) -> float:
        """The part of the bound that all elements share, given a sample of them."""
        sizes = np.sort(np.nan_to_num(np.abs(sample), posinf=0))
        return float(sizes[(len(sizes) - 1) * 3 // 4]) * self.relative + self.floor(dtype)
