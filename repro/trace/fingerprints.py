"""A tensor's fingerprint: its norm, and its elements at a few places that depend only on its size.

The kernel in csrc/measure takes the same ones. These are for a process without the native build.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.uint8)
_SIGNED = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_GOLDEN = 0x9E3779B97F4A7C15
_SLAB = 2**24  # elements that are widened at once


def take(x: Tensor, samples: int) -> list[float]:
    """It waits for the GPU."""
    x = _real(x)
    places = torch.tensor(_places(x.numel(), samples), device=x.device)
    return [_norm(x), *torch.take(x, places).tolist()]


def of_list(tensors: Sequence[Tensor], samples: int) -> list[float]:
    """That of the vector of their norms."""
    return take(torch.tensor([_norm(_real(x)) for x in tensors], dtype=torch.float64, device="cpu"), samples)


def _real(x: Tensor) -> Tensor:
    """A complex number is two elements, and an unusual dtype is read as a signed integer."""
    if x.is_complex():
        return torch.view_as_real(x.conj() if x.is_conj() else x)
    return x if x.dtype in _FLOATS else x.view(_SIGNED[x.itemsize])


def _norm(x: Tensor) -> float:
    return float(sum(slab.double().square().sum() for slab in x.flatten().split(_SLAB)) ** 0.5)


@functools.lru_cache(maxsize=4096)
def _places(size: int, samples: int) -> list[int]:
    if size <= samples:
        return [n % size for n in range(samples)]
    return [(n * _GOLDEN % 2**64) * size >> 64 for n in range(samples - 1)] + [size - 1]
