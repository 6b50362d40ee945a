"""How far two fingerprints are apart, and how far rounding may put them."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from repro.records.runs import Site

GROWTH = 16  # how much a right call may enlarge the drift of its inputs
NORM_ERROR = 3e-7  # a norm is summed in float32, in an order that depends on the tensor's address
_LEAST_ROUNDING = 1e-4  # long sums in float32 differ by so much
_MASK = -1e8  # models fill a mask with less than that, or with one of these:
_SMALL_MASKS = (-1e4, -65504)


def rounding_of(*sites: Site) -> float:
    return max(4 * max(site.eps for site in sites), _LEAST_ROUNDING)


class Drifts:
    """Of the pairs of one step. ``a`` and ``b`` have a fingerprint for each of a's ``sites``."""

    def __init__(self, a: np.ndarray, b: np.ndarray, sites: Sequence[Site]) -> None:
        sizes = np.array([max(math.prod(site.shape), 1) for site in sites], np.float64)
        with np.errstate(all="ignore"):
            a, b = _without_masks(a.astype(np.float64), b.astype(np.float64))
            equal = (a == b) | (np.isnan(a) & np.isnan(b))
            largest = np.nan_to_num(np.maximum(np.abs(a), np.abs(b)), posinf=0)
            self.size = np.maximum(largest[:, 0] / np.sqrt(sizes), _rms(largest[:, 1:]))
            gaps = np.where(equal, 0, np.abs(a - b))
            self._samples = np.nan_to_num(gaps[:, 1:] / self.size[:, None], nan=0, posinf=2).clip(max=1e3)
            self._samples[~np.isfinite(gaps[:, 1:])] = 2
            self.of_norm = np.where(np.isfinite(gaps[:, 0]), np.nan_to_num(gaps[:, 0] / largest[:, 0]), 2)
        # torch aligns what it allocates, but a checkpoint's weights may lie at any address.
        is_given = np.array([site.kind == "input" for site in sites], bool)
        self.of_norm[is_given & (self.of_norm <= NORM_ERROR)] = 0
        self.whole = np.maximum(_rms(self._samples), self.of_norm).clip(max=2)

    def is_only_in_norm(self, at: int) -> bool:
        return not self._samples[at].any()

    def without_outliers(self, at: int, before: float) -> float:
        """Once inputs differ, a few elements cross a threshold, as in a ReLU's gradient."""
        samples = np.sort(self._samples[at])
        dropped = 2 + int(len(samples) * min(4 * before, 0.25))
        return max(float(_rms(samples[None, :-dropped])[0]), float(self.of_norm[at]))


def _without_masks(a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Two masks are the same, whatever each is filled with. Their norms say nothing but the filling."""
    low, high = np.minimum(a, b), np.maximum(a, b)
    is_filling = [high <= _MASK, *(np.abs(high / each - 1) < 0.005 for each in _SMALL_MASKS)]
    is_masked = (low <= _MASK) & (low < 2 * high) & np.any(is_filling, 0)
    is_masked[:, 0] = is_masked.any(1)
    return np.where(is_masked, 0, a), np.where(is_masked, 0, b)


def _rms(x: np.ndarray) -> np.ndarray:
    return np.sqrt(np.square(x).mean(1))  # type: ignore[no-any-return]
