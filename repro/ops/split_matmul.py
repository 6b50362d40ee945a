"""A matmul as torch's own on slabs that stay under every limit. The loops are (*batch, m, n, k)."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from repro import vendor
from repro.ops import slabs
from repro.records import TensorSpec


def multiply(a: Tensor, b: Tensor, bias: Tensor | None, out: Tensor) -> None:
    """Write ``a @ b + bias``. All have two dimensions or more, and none is empty."""
    batch = out.shape[:-2]
    a, b = a.expand(*batch, -1, -1), b.expand(*batch, -1, -1)
    bias = None if bias is None else bias.expand_as(out)
    extents, summed = (*out.shape, a.shape[-1]), [out.dim()]
    tile, dtype = slabs.plan(extents, summed, _elements, out.dtype)

    def part(box: slabs.Box) -> Tensor:
        *batches, m, n, k = box
        return vendor.matmul(_compact(a[(*batches, m, k)], dtype), _compact(b[(*batches, k, n)], dtype))

    for boxes in slabs.boxes(extents, tile, summed):
        place = boxes[0][:-1]
        slabs.store_sum(out[place], map(part, boxes), None if bias is None else bias[place])


def _elements(tile: list[int]) -> list[int]:
    *batches, m, n, k = tile
    return [math.prod(batches) * size for size in (m * k, k * n, m * n)]


def _compact(slab: Tensor, dtype: torch.dtype) -> Tensor:
    """The slab itself, unless its strides carry it over the limit."""
    slab = slab.to(dtype)
    if max(TensorSpec.of(slab).span, *slab.stride()) * dtype.itemsize <= slabs.slab_bytes():
        return slab
    return slab.new_empty(slab.shape).copy_(slab)
