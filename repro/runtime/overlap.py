"""Whether writing one tensor would change another, or another element of itself."""

from __future__ import annotations

from collections.abc import Sequence
from types import SimpleNamespace

import numpy as np
from torch import Tensor

from repro.internals.dispatcher import storage_address

_MAX_WORK = 100_000  # candidate solutions; the problem is NP-complete, and real views take a few


def _addresses(tensor: Tensor) -> np.ndarray:
    """An array at the tensor's addresses. They may be a GPU's, so it must never be read or printed."""
    size = tensor.element_size()
    dims = [(n, step * size) for n, step in zip(tensor.shape, tensor.stride(), strict=True) if n > 1]
    interface = {
        "version": 3,
        "data": (storage_address(tensor) + int(tensor.storage_offset()) * size, True),
        "typestr": f"|V{size}",
        "shape": tuple(n for n, _ in dims),
        "strides": tuple(step for _, step in dims),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def overlaps(read: Tensor, written: Tensor) -> bool:
    """Exact, so that interleaved slices of one buffer pass. Views too tangled to decide overlap."""
    first, second = read.untyped_storage(), written.untyped_storage()
    # data_ptr() comes first: it moves a copy-on-write storage to where it will be written.
    apart = second.data_ptr() - storage_address(read)
    if apart >= first.nbytes() or -apart >= second.nbytes() or read.numel() == 0 or written.numel() == 0:
        return False
    try:
        return bool(np.shares_memory(_addresses(read), _addresses(written), max_work=_MAX_WORK))  # type: ignore[arg-type,unused-ignore]
    except RuntimeError:  # numpy's TooHardError
        return True


def overlaps_itself(tensor: Tensor) -> bool:
    """False only if every dimension steps over all of the shorter-stepping ones."""
    return not tensor.is_contiguous() and repeats_addresses(tensor.shape, tensor.stride())


def repeats_addresses(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """``overlaps_itself`` for a layout."""
    reach = 0
    for step, size in sorted(zip(strides, shape, strict=True)):
        if size > 1 and step <= reach:
            return True
        reach += step * (size - 1)
    return False
