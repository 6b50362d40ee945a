"""Values that depend only on a position and a seed: the same on every device, with no period."""

from __future__ import annotations

import torch
from torch import Tensor

_MASK = 2**31 - 1
_BLOCK = 1024
_STARTS = 2**16


def hashed(positions: Tensor, seed: int) -> Tensor:
    """31 well-mixed bits for each int64 position. No step overflows."""
    high = ((positions >> 31) + (seed * 0x2545F491 + 0x1B873593) % _MASK) & _MASK
    bits = (positions ^ high * 0x5BD1E995) & _MASK
    for multiplier in (0x2C1B3C6D, 0x297A2D39, 0x45D9F3B):
        bits = (bits ^ bits >> 15) * multiplier & _MASK
    return bits ^ bits >> 16


def signed(bits: Tensor, amplitude: int) -> Tensor:
    """Integers from -amplitude to amplitude without 0, which would hide a lost term."""
    values = bits % (2 * amplitude) - amplitude
    return values + (values >= 0)


class Stream:
    """An endless sequence of such integers, read at the speed of a copy.

    Each block of it is a window on one table, and the hash of the block's number says where.
    """

    def __init__(
        self, amplitude: int, seed: int, length: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        self._seed = seed
        self._starts = min(_STARTS, max(length, 1))
        table = signed(hashed(torch.arange(self._starts + _BLOCK, device=device), seed), amplitude)
        self._windows = table.to(dtype).unfold(0, _BLOCK, 1)

    def read(self, start: int, count: int) -> Tensor:
        blocks = torch.arange(start // _BLOCK, -(-(start + count) // _BLOCK), device=self._windows.device)
        values = self._windows.index_select(0, hashed(blocks, self._seed + 1) % self._starts)
        return values.view(-1)[start % _BLOCK :][:count]
