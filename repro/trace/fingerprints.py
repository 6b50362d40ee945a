"""A tensor's fingerprint: its norm, and its elements at a few places that depend only on its size."""

from __future__ import annotations

import functools
from collections.abc import Hashable

import numpy as np
import torch
from torch import Tensor

from repro.internals.dispatcher import norms_of
from repro.internals.threads import stream_of
from repro.trace.parcels import Parcel, Ticket

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_MOST_CAST = 2**22  # elements; a larger tensor of another dtype gets only the norm of its sample
_GOLDEN = 0x9E3779B97F4A7C15  # multiples of it spread evenly, and follow no stride of a tensor


def take(x: Tensor, samples: int, parcel: Parcel) -> tuple[Ticket, Ticket]:
    """One pass over the tensor, and no wait."""
    if x.dtype not in _FLOATS:
        x = torch.view_as_real(x.resolve_conj()) if x.is_complex() else x.view(_plain(x.dtype))
        x = x.float() if x.numel() <= _MOST_CAST and x.dtype not in _FLOATS else x
    sample = torch.take(x, _places(x.numel(), samples, x.device, stream_of(x)))
    whole = x if x.dtype in _FLOATS else sample.float()
    # A CPU adds float32 in a long row, which would lose more than a small fault changes.
    wide = torch.float64 if x.is_cpu or x.dtype is torch.float64 else torch.float32
    return parcel.add(torch.linalg.vector_norm(whole, dtype=wide)), parcel.add(sample)


def of_list(tensors: list[Tensor]) -> Tensor:
    """One vector that stands for them all."""
    alike = [x for x in tensors if x.dtype is tensors[0].dtype and x.device == tensors[0].device]
    return torch.stack(norms_of(alike, 2)) if alike[0].dtype in _FLOATS else alike[0]


@functools.cache
def _plain(dtype: torch.dtype) -> torch.dtype:
    """``take`` lacks the 8-bit floats and the wide unsigned integers."""
    signed = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
    return dtype if dtype is torch.uint8 else signed[dtype.itemsize]


@functools.lru_cache(maxsize=4096)
def _places(size: int, samples: int, device: torch.device, stream: Hashable) -> Tensor:
    """They end with the last element, since faults like the edges."""
    if size <= samples:
        places = np.arange(samples) % size
    else:
        places = np.array([(n * _GOLDEN % 2**64) * size >> 64 for n in range(samples - 1)] + [size - 1])
    return torch.from_numpy(places).to(device, non_blocking=True)
