"""A steady bias: errors that are each within their bound, but that all go one way."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

SHARE = 0.3  # of one value's bound, which the mean error may reach: a shared factor may have been rounded
_SAMPLE = 2**14
_SIGMAS = 5


class Bias(NamedTuple):
    mean: float  # of the errors, as a share of the mean size of the values
    of_sizes: bool  # the values are too large or too small, rather than too high or too low

    def shown_by(self, got: Tensor, expected: Tensor) -> Tensor:
        """The elements whose error goes its way."""
        return (got - expected) * (expected.sign() if self.of_sizes else 1) * self.mean > 0

    def __str__(self) -> str:
        way = (("low", "high"), ("small", "large"))[self.of_sizes][self.mean > 0]
        return f"they are {100 * abs(self.mean):.2g}% too {way} on average"


def sample(values: Tensor) -> np.ndarray:
    """Evenly spread elements, on the host. Tensors of one shape give those of the same places."""
    step = max(values.numel() // _SAMPLE, 1)
    while math.gcd(step, values.numel()) > 1:  # so that it meets every column
        step += 1
    chosen = values.reshape(-1)[::step]
    return chosen.to(torch.complex128 if values.is_complex() else torch.float64).numpy(force=True)


def steady_bias(got: np.ndarray, expected: np.ndarray, fair: np.ndarray, dtype: torch.dtype) -> Bias | None:
    """Of samples. ``fair`` is the error that each element could have if all of them erred alike."""
    known = np.isfinite(got) & (np.abs(expected) < torch.finfo(dtype).max) & np.isfinite(fair)
    if np.iscomplexobj(got) or np.iscomplexobj(expected) or known.sum() <= _SIGMAS**2:
        return None
    unit = np.abs(expected[known]).max() or 1.0  # which keeps the squares in range
    errors, expected, fair = (x / unit for x in (got[known] - expected[known], expected[known], fair[known]))
    # Equal values are rounded alike, so they count as one.
    chance = _SIGMAS * math.sqrt((errors**2).sum() * len(errors) / len(np.unique(expected)))
    for of_sizes, total in ((True, (errors * np.sign(expected)).sum()), (False, errors.sum())):
        if abs(total) > fair.sum() + chance:
            return Bias(float(total / np.abs(expected).sum()), of_sizes)
    return None
