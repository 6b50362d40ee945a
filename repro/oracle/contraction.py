"""What convolutions and matrix products have in common: each result is a sum of products."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch

from repro.oracle.boxes import Box, Sizes

_PIECE = 2048


class Load(Protocol):
    """Turns a slab into float64. It may mix the channels, if told their axis, down to one."""

    def __call__(self, slab: torch.Tensor, channels: int | None = None) -> torch.Tensor: ...


@dataclass(frozen=True)
class Factor:
    """One of the two operands, seen from the sum."""

    tensor: torch.Tensor
    summed: tuple[int, ...]  # its dimensions that a single result sums over
    uses: int = 1  # how many of its rows (the other dimensions) one result can read
    # From an index into the other factor to the term of this one that multiplies it.
    meets: Callable[[Sizes], Sizes] | None = None


class Contraction(ABC):
    """A call as a grid of results, each a sum over a grid of terms."""

    results: Sizes
    terms: Sizes
    channels: int  # the axis of `results` that only one factor has, so that it can be projected
    bias: torch.Tensor | None = None  # expanded to `results`
    stores = 1  # how often a fair kernel may round a partial sum to the result's dtype

    @abstractmethod
    def factors(self) -> tuple[Factor, Factor]:
        """The one with the channels comes first."""

    @abstractmethod
    def arrange(self, result: torch.Tensor) -> torch.Tensor:
        """A view of ``result`` in the shape of ``results``."""

    @abstractmethod
    def locate(self, box: Box) -> Box:
        """Where a box of ``results`` lies in the result itself."""

    @abstractmethod
    def cost(self, results: Sizes, terms: Sizes, projected: bool) -> float:
        """How many values ``block`` holds at once."""

    @abstractmethod
    def block(self, results: Box, terms: Box, load: Load) -> torch.Tensor:
        """These terms' share of these results."""

    def must_keep_nan(self) -> bool:
        """Whether every fair kernel gives NaN or Inf wherever the reference does."""
        return True


def long_product(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """``a @ b``. A long sum with few results is cut into pieces, to keep a whole GPU busy."""
    pieces = a.shape[-1] // _PIECE
    if pieces < 8 or a.shape[-2] * b.shape[-1] > _PIECE * min(a.shape[-2], b.shape[-1]):
        return a @ b
    end = pieces * _PIECE
    left = a[..., :end].unflatten(-1, (pieces, _PIECE)).transpose(-2, -3)
    right = b[..., :end, :].unflatten(-2, (pieces, _PIECE))
    return (left @ right).sum(-3) + a[..., end:] @ b[..., end:, :]


class Product(Contraction):
    """``torch.matmul(a, b) + bias``."""

    def __init__(self, a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor | None) -> None:
        self._has_rows, self._has_columns = a.dim() > 1, b.dim() > 1
        a, b = (a if self._has_rows else a[None]), (b if self._has_columns else b[:, None])
        batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        self._a, self._b = a.expand(*batch, -1, -1), b.expand(*batch, -1, -1)
        self.results = (*batch, a.shape[-2], b.shape[-1])
        self.terms = (a.shape[-1],)
        self.channels = len(batch) + 1
        if bias is not None:
            shape = [part.stop for part in self.locate(tuple(slice(0, n) for n in self.results))]
            self.bias = self.arrange(bias.expand(shape))

    def factors(self) -> tuple[Factor, Factor]:
        last = self.channels
        return (
            Factor(self._b, (last - 1,), meets=lambda index: (index[-1],)),
            Factor(self._a, (last,), meets=lambda index: (index[-2],)),
        )

    def arrange(self, result: torch.Tensor) -> torch.Tensor:
        result = result if self._has_columns else result.unsqueeze(-1)
        return result if self._has_rows else result.unsqueeze(-2)

    def locate(self, box: Box) -> Box:
        return box[:-2] + box[-2:-1] * self._has_rows + box[-1:] * self._has_columns

    def cost(self, results: Sizes, terms: Sizes, projected: bool) -> float:
        return math.prod(results[:-2]) * (results[-2] + results[-1]) * terms[0]

    def block(self, results: Box, terms: Box, load: Load) -> torch.Tensor:
        *batch, rows, columns = results
        a, b = self._a[(*batch, rows, *terms)], self._b[(*batch, *terms, columns)]
        return long_product(load(a), load(b, channels=self.channels))
