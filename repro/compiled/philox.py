"""The uniform random numbers that Inductor's kernels draw from a seed, by torch's integer arithmetic.

It is Philox4x32 with ten rounds (Salmon et al., 2011), with each element's position as the counter.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

_WORD = 2**32 - 1
_FACTORS, _KEY_STEPS = (0xD2511F53, 0xCD9E8D57), (0x9E3779B9, 0xBB67AE85)
_SCALE = 4.6566127342e-10  # the largest that keeps every number below 1 in float32
_SLAB = 2**22


def uniform(size: Sequence[int], seed: Tensor) -> Tensor:
    """The CPU's kernels use half of the seed and another word of the counter than Triton's do."""
    out = seed.new_empty(math.prod(size), dtype=torch.float32)
    for start in range(0, len(out), _SLAB):
        places = torch.arange(start, min(start + _SLAB, len(out)), device=seed.device) & _WORD
        word = _first_word(places, seed & _WORD, 0 if seed.is_cpu else seed >> 32 & _WORD)
        word = word & _WORD // 2 if seed.is_cpu else torch.where(word > _WORD // 2, _WORD - word, word)
        out[start : start + _SLAB] = word.float() * _SCALE
    return out.view(*size)


def _first_word(counter: Tensor, *key: Tensor | int) -> Tensor:
    zero = torch.zeros_like(counter)
    a, b, c, d = counter, zero, zero, zero
    for turn in range(10):
        low, high = (half + turn * step & _WORD for half, step in zip(key, _KEY_STEPS, strict=True))
        first, second = a * _FACTORS[0], c * _FACTORS[1]  # they wrap in int64, and keep all 64 bits
        a, b, c, d = (
            second >> 32 & _WORD ^ b ^ low,
            second & _WORD,
            first >> 32 & _WORD ^ d ^ high,
            first & _WORD,
        )
    return a
