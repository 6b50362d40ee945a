"""How far any operator's result may be from its float64 reference: enough for rounding, and no more."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from repro.oracle import bias
from repro.oracle.boxes import Box
from repro.oracle.interpreter import Rounding
from repro.oracle.tally import Tally

_SAMPLE = 2**12  # elements


@dataclass(frozen=True)
class Tolerance:
    """An element may be off by ``relative`` times its own size plus that of a typical element.

    Where that is not enough, as when terms cancel, it may also be off by as much as the reference moves
    when its inputs are off by ``relative``, and each of its steps by ``step_noise``.
    """

    relative: float
    step_noise: float
    overflow: float = math.inf  # with inputs of this size, a sum of their products may overflow on the way

    @classmethod
    def of(cls, dtypes: Iterable[torch.dtype], length: int, roundings: float) -> Tolerance:
        """For sums of up to ``length`` terms, and a result that is rounded to its dtype so many times.

        With no roundings the operator only moves or picks values, and must be exact.
        """
        if not roundings:
            return cls(0.0, 0.0)
        floats = [dtype for dtype in dtypes if dtype.is_floating_point or dtype.is_complex]
        eps = max((torch.finfo(dtype).eps for dtype in floats), default=2.0**-23)
        # Kernels compute in float32 or better, but some keep a constant or a scale in float32 always.
        working = min(max(4 * math.sqrt(length), 256) * 2.0**-23, 2e-3) if eps > 1e-10 else 1e-6
        overflow = math.sqrt(torch.finfo(torch.float32 if eps > 1e-10 else torch.float64).max / length)
        return cls(working + 2 * eps * math.sqrt(roundings), min(working, 256 * eps), overflow)

    def may_overflow(self, x: Tensor) -> bool:
        """By a sample of that input. Only positive values count, since a mask holds the dtype's lowest."""
        if not (x.is_floating_point() and x.numel()):
            return False
        places = max(round(_SAMPLE ** (1 / max(x.dim(), 1))), 1)  # along each dimension
        sample = x[tuple(slice(None, None, max(n // places, 1)) for n in x.shape)].double().numpy(force=True)
        return bool((np.isfinite(sample) & (sample >= self.overflow)).any())

    def noises(self) -> Iterator[Rounding]:
        """Random errors, in pairs of opposite sign, to see both sides of a function's jump."""
        for seed in itertools.count():
            yield Rounding(self.relative, self.step_noise, seed)
            yield Rounding(-self.relative, -self.step_noise, seed)

    def floor(self, dtype: torch.dtype) -> float:
        """The error that is fair at any size. Kernels may flush what float32 holds as a subnormal number."""
        tiny = torch.finfo(dtype).tiny
        return tiny * self.relative + min(tiny, torch.finfo(torch.float32).tiny)

    def absolute(self, sample: np.ndarray, dtype: torch.dtype) -> float:
        """The part of the bound that all elements share, given a sample of them."""
        sizes = np.sort(np.nan_to_num(np.abs(sample), posinf=0))
        return float(sizes[(len(sizes) - 1) * 3 // 4]) * self.relative + self.floor(dtype)


class Errors:
    """The floating-point errors of one box that exceed the tolerance, until ``allow`` explains them.

    ``got`` has been widened from ``dtype``. ``slack`` is an error that is fair beyond the tolerance.
    """

    def __init__(
        self, got: Tensor, dtype: torch.dtype, expected: Tensor, slack: Tensor | None, tolerance: Tolerance
    ) -> None:
        self._dtype, self._got = dtype, got
        self._expected = expected = expected.to(got.dtype)
        self._samples = bias.sample(got), bias.sample(expected)
        own = expected.abs().nan_to_num(0, 0, 0) * tolerance.relative
        self._allowed = (own if slack is None else own + slack) + tolerance.absolute(self._samples[1], dtype)
        self._keep(_mismatches(self._got, expected, self._allowed, self._dtype))
        # To judge a steady bias: the sample's bounds, how far noise moves it, and errors that may all agree.
        self._bounds, self._moves = tolerance.relative * np.abs(self._samples[1]), list[np.ndarray]()
        self._alike: Any = tolerance.floor(self._dtype) + (0 if slack is None else bias.sample(slack))
        self.bias = self._steady_bias()

    def _keep(self, wrong: Tensor) -> None:
        self._wrong, self.count = wrong, int(wrong.count_nonzero())

    def _steady_bias(self) -> bias.Bias | None:
        sensitivity = np.maximum(self._bounds, np.mean(self._moves, 0)) if self._moves else self._bounds
        return bias.steady_bias(*self._samples, bias.SHARE * sensitivity + self._alike, self._dtype)

    def allow(self, other: Tensor, rounding: Rounding | None) -> None:
        """Another fair answer. Where it is NaN, a kernel may give anything."""
        moved = (other - self._expected).abs().nan_to_num(math.inf, math.inf)
        moved = moved.masked_fill(other == self._expected, 0)
        wrong = self._wrong & _mismatches(self._got, self._expected, self._allowed + 2 * moved, self._dtype)
        self._keep(wrong & (moved <= self._allowed) if rounding and rounding.float32_range else wrong)
        if rounding and rounding.inputs:
            self._moves.append(bias.sample(moved))
        else:
            self._alike = self._alike + bias.sample(moved)
        self.bias = self.bias and self._steady_bias()

    def allow_overflow(self, are_huge: Iterable[bool]) -> None:
        """If an input is huge, a result need not be finite. That is asked only where it matters."""
        if self.count and (self._wrong & ~self._got.isfinite()).any() and any(are_huge):
            self._keep(self._wrong & self._got.isfinite())

    def add_to(self, tally: Tally, box: Box) -> None:
        tally.add(box, self._wrong, self._got, self._expected, None if self.count else self.bias)


class Inequalities:
    """The same for integers or truth values, which must equal those of some fair answer."""

    bias = None

    def __init__(self, got: Tensor, expected: Tensor) -> None:
        self._got, self._expected = got, expected.to(got.dtype)
        self._wrong = torch.ones_like(self._got, dtype=torch.bool)
        self.allow(expected, None)

    def allow(self, other: Tensor, rounding: Rounding | None) -> None:
        self._wrong = self._wrong & (self._got != other.to(self._got.dtype))
        self.count = int(self._wrong.count_nonzero())

    def add_to(self, tally: Tally, box: Box) -> None:
        tally.add(box, self._wrong, self._got.double(), self._expected.double())


def _mismatches(got: Tensor, expected: Tensor, allowed: Tensor, dtype: torch.dtype) -> Tensor:
    """Where the reference is NaN nothing is known, and a value that its dtype cannot hold may overflow."""
    most = torch.finfo(dtype).max
    too_large = (expected.abs() + allowed >= most) & ~(got.abs() + allowed < most)
    if not got.is_complex():
        too_large &= ~(got.sign() * expected < 0)
    return ~(((got - expected).abs() <= allowed) | expected.isnan() | too_large)
