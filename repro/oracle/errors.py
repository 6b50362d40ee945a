"""The errors of one box that are past their plain bound, while other fair answers explain them away."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from repro.oracle import bias
from repro.oracle.boxes import Box
from repro.oracle.interpreter import Rounding
from repro.oracle.lazy import Evaluation
from repro.oracle.tally import Tally
from repro.oracle.tolerance import Tolerance


class Errors:
    """Of a floating-point result."""

    def __init__(
        self,
        evaluation: Evaluation,
        got: Tensor,
        expected: Tensor,
        slack: Tensor | None,
        tolerance: Tolerance,
    ) -> None:
        self._dtype, self._got = got.dtype, evaluation.widen(got)
        self._expected = expected = expected.to(self._got.dtype)
        self._samples = bias.sample(self._got), bias.sample(expected)
        self._allowed = expected.abs().nan_to_num(0, 0, 0) * tolerance.relative + (
            0 if slack is None else slack
        )
        self._allowed = self._allowed + tolerance.absolute(self._samples[1], self._dtype)
        self._keep(_mismatches(self._got, expected, self._allowed, self._dtype))
        # For a steady bias, all of the sample: its bounds, its moves under noise, and what may be off alike.
        self._bounds, self._moves = tolerance.relative * np.abs(self._samples[1]), list[np.ndarray]()
        self._alike: Any = tolerance.floor(self._dtype) + (0 if slack is None else bias.sample(slack))
        self._bias = self._steady_bias()

    def _keep(self, wrong: Tensor) -> None:
        self._wrong, self.count = wrong, int(wrong.count_nonzero())

    def _steady_bias(self) -> bias.Bias | None:
        sensitivity = np.maximum(self._bounds, np.mean(self._moves, 0)) if self._moves else self._bounds
        return bias.steady_bias(*self._samples, bias.SHARE * sensitivity + self._alike, self._dtype)

    @property
    def explained(self) -> bool:
        return not self.count and not self._bias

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
        self._bias = self._bias and self._steady_bias()

    def add_to(self, tally: Tally, box: Box) -> None:
        tally.add(box, self._wrong, self._got, self._expected, None if self.count else self._bias)


class Inequalities:
    """Of integers or truth values, which must be those of some fair answer."""

    def __init__(self, evaluation: Evaluation, got: Tensor, expected: Tensor, *_: object) -> None:
        self._got, self._expected = got.to(evaluation.device), expected.to(got.dtype)
        self._wrong = torch.ones_like(self._got, dtype=torch.bool)
        self.allow(expected, None)

    @property
    def explained(self) -> bool:
        return not self.count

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
