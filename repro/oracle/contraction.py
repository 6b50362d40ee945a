"""What convolutions and matrix products have in common: each result is a sum of products."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from repro.oracle.boxes import Box, Sizes

_PIECE = 2048


class Load(Protocol):
    """Turns a slab into float64. It may mix the channels, if told their axis, down to one."""

    def __call__(self, slab: Tensor, channels: int | None = None) -> Tensor: ...


@dataclass(frozen=True)
class Factor:
    """One of the two operands, seen from the sum."""

    tensor: Tensor
    summed: tuple[int, ...]  # its dimensions that a single result sums over
    uses: int = 1  # how many of its rows (the other dimensions) one result can read
    # From an index into the other factor to the term of this one that multiplies it.
    meets: Callable[[Sizes], Sizes] | None = None


class Contraction(ABC):
    """A call as a grid of results, each a sum over a grid of terms."""

    family: str  # "conv" or "matmul", as torch's precision settings name it
    shape: Sizes  # of the result, worked out here so that a kernel cannot agree with itself
    results: Sizes
    terms: Sizes
    channels: int  # the axis of `results` that only one factor has, so that it can be projected
    bias: Tensor | None = None  # expanded to `results`
    stores = 1  # how often a fair kernel may round a partial sum to the result's dtype
    plane = 0  # over how many last axes of `results` a Winograd or FFT kernel spreads its rounding
    alpha: float = 1.0  # a result is activation(alpha * sum + beta * bias)
    beta: float = 1.0
    activation: str | None = None  # "relu" or "gelu"

    @abstractmethod
    def factors(self) -> tuple[Factor, Factor]:
        """The two operands. The one that has the ``channels`` axis comes first."""

    @abstractmethod
    def arrange(self, result: Tensor) -> Tensor:
        """A view of ``result`` in the shape of ``results``."""

    @abstractmethod
    def locate(self, box: Box) -> Box:
        """Where a box of ``results`` lies in the result itself."""

    @abstractmethod
    def cost(self, results: Sizes, terms: Sizes, projected: bool) -> float:
        """How many values ``block`` holds at once."""

    @abstractmethod
    def block(self, results: Box, terms: Box, load: Load) -> Tensor:
        """These terms' share of these results."""

    def must_keep_nan(self) -> bool:
        """Whether every fair kernel gives NaN or Inf wherever the reference does."""
        return True


def batched_product(a: Tensor, b: Tensor) -> Tensor:
    """``a @ b`` in float64. On a CPU numpy does it, and on a GPU ``bmm``, even for one matrix."""
    if not a.is_cuda:
        with np.errstate(all="ignore"):
            return torch.from_numpy(a.numpy() @ b.numpy())
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    left, right = (x.expand(*batch, -1, -1).reshape(batch.numel(), *x.shape[-2:]) for x in (a, b))
    return torch.bmm(left, right).view(*batch, a.shape[-2], b.shape[-1])


def long_product(a: Tensor, b: Tensor, multiply: Callable[..., Tensor] = batched_product) -> Tensor:
    """``a @ b``. A long sum with few results is cut into pieces, to keep a whole GPU busy."""
    pieces = a.shape[-1] // _PIECE
    if pieces < 8 or a.shape[-2] * b.shape[-1] > _PIECE * min(a.shape[-2], b.shape[-1]):
        return multiply(a, b)
    end = pieces * _PIECE
    left = a[..., :end].unflatten(-1, (pieces, _PIECE)).transpose(-2, -3)
    right = b[..., :end, :].unflatten(-2, (pieces, _PIECE))
    return multiply(left, right).sum(-3) + multiply(a[..., end:], b[..., end:, :])
