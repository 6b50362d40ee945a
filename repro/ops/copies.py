"""Permuting copies on each backend, below autograd. Arguments are already checked."""

from __future__ import annotations

import math
from collections.abc import Sequence

from torch import Tensor

from repro.ops import native, overlap, slabs
from repro.ops.requests import request
from repro.records import Op


def permuted(x: Tensor, dims: Sequence[int], backend: str, out: Tensor | None = None) -> Tensor:
    """``x.permute(dims)``, copied into ``out`` or a new contiguous tensor."""
    source = x.permute(tuple(dims))
    if out is None:
        out = x.new_empty(source.shape)
    elif overlap.overlaps_itself(out):
        raise ValueError(f"out {tuple(out.shape)} has strides {out.stride()}; expected no shared elements")
    elif overlap.overlaps(x, out):
        raise ValueError("out overlaps x; expected separate memory")
    if backend == "auto":
        backend = request(Op.PERMUTE, (x,), tuple(dims)).fastest.backend
    if backend == "native":
        native.copy(source, out)
    elif backend == "split" and out.numel():
        tile = slabs.choose_tile(out.shape, lambda tile: [math.prod(tile) * x.element_size()])
        for (box,) in slabs.boxes(out.shape, tile, summed=()):
            out[box].copy_(source[box])
    else:
        out.copy_(source)
    return out
