"""A matmul, from its definition."""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import Tensor

from repro.oracle.boxes import Box, Sizes, budget, whole
from repro.oracle.contraction import Contraction, Factor, Load, batched_product, long_product
from repro.oracle.table import describe
from repro.records import Call
from repro.records.contractions import FACTORS, Product


def _by_elements(a: Tensor, b: Tensor) -> Tensor:
    results = math.prod(np.broadcast_shapes(a.shape[:-2], b.shape[:-2])) * a.shape[-2] * b.shape[-1]
    step = max(budget(a.device) // max(results, 1), 1)
    pieces = zip(a.split(step, -1), b.split(step, -2), strict=True)
    return sum((left[..., None] * right[..., None, :, :]).sum(-2) for left, right in pieces)  # type: ignore[return-value]


def _one_by_one(a: Tensor, b: Tensor) -> Tensor:
    if a.shape[-2] * a.shape[-1] * b.shape[-1] < 2**22:
        return _by_elements(a, b)
    pairs = zip(a.flatten(0, -3), b.flatten(0, -3), strict=True)
    return torch.stack([torch.mm(left, right) for left, right in pairs]).unflatten(0, a.shape[:-2])


class _Product(Contraction):
    family = "matmul"

    def __init__(self, call: Call) -> None:
        a, b, bias, self.alpha, self.beta, summed, self.activation, _ = Product.of(call.op, call.args)
        if summed:
            a, b = a.transpose(0, 1).flatten(1), b.flatten(0, 1)
        # On a GPU the reference must not call the operator that it judges, nor judge float64 by cuBLAS.
        self._multiply = batched_product
        if a.is_cuda and (a.dtype is torch.float64 or max(a.dim(), b.dim()) > 2):
            self._multiply = _by_elements if a.dtype is torch.float64 else _one_by_one
        if not (a.dim() and b.dim()) or a.shape[-1] != b.shape[max(b.dim() - 2, 0)]:
            raise ValueError(f"shapes {tuple(a.shape)} and {tuple(b.shape)} cannot be multiplied")
        self._has_rows, self._has_columns = a.dim() > 1, b.dim() > 1
        a, b = (a if self._has_rows else a[None]), (b if self._has_columns else b[:, None])
        batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        self._a, self._b = a.expand(*batch, -1, -1), b.expand(*batch, -1, -1)
        self.results = (*batch, a.shape[-2], b.shape[-1])
        self.terms = (a.shape[-1],)
        self.channels = len(batch) + 1
        self.shape = tuple(part.stop for part in self.locate(whole(self.results)))
        if bias is not None:
            self.bias = self.arrange(bias.expand(self.shape))

    def factors(self) -> tuple[Factor, Factor]:
        right = Factor(self._b, (self.channels - 1,), meets=lambda index: (index[-1],))
        return right, Factor(self._a, (self.channels,), meets=lambda index: (index[-2],))

    def arrange(self, result: Tensor) -> Tensor:
        result = result if self._has_columns else result.unsqueeze(-1)
        return result if self._has_rows else result.unsqueeze(-2)

    def locate(self, box: Box) -> Box:
        return box[:-2] + box[-2:-1] * self._has_rows + box[-1:] * self._has_columns

    def cost(self, results: Sizes, terms: Sizes, projected: bool) -> float:
        return math.prod(results[:-2]) * (results[-2] + results[-1]) * terms[0]

    def block(self, results: Box, terms: Box, load: Load) -> Tensor:
        *batch, rows, columns = results
        a, b = self._a[(*batch, rows, *terms)], self._b[(*batch, *terms, columns)]
        return long_product(load(a), load(b, channels=self.channels), self._multiply)


describe(*FACTORS, sums=lambda call: None if "out_dtype" in call.args else _Product(call))
