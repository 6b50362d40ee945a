"""Which values a call's results hold that are not finite, and their range."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from repro.oracle.roles import Role
from repro.records import TensorSpec
from repro.trace.following import Seen
from repro.trace.places import Place

NAN, PLUS, MINUS = 1, 2, 4  # the bits that say which values a tensor holds that are not finite
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.complex128)


@dataclass(slots=True)
class Entry:
    seen: Seen
    place: Place
    order: int  # among the calls
    step: int
    records: bool  # autograd is on
    overwritten: dict[int, Tensor]  # copies of the inputs that it changes, by their ids
    changed: set[int]  # the ids of its tensors whose memory it or a later call has written
    results: list[Tensor]  # its outputs that can hold a NaN
    flaws: list[int]  # their bits. It is empty if they were not measured.


def results_of(seen: Seen) -> list[Tensor]:
    floats = [x for x in seen.outputs if x.dtype in _FLOATS]
    return floats[:1] if seen.operator.has_scratch and not seen.written else floats


def may_make_flaws(seen: Seen) -> bool:
    role = seen.operator.role
    if role is Role.CASTS:
        return len({x.dtype for x in (*seen.inputs, *seen.outputs)}) > 1 or not seen.inputs
    if role is Role.SELECTS:
        return any(type(x) is float and not math.isfinite(x) for x in seen.args)
    return role is not Role.SEEDS


def extremes(x: Tensor) -> tuple[Tensor, Tensor]:
    """Both are NaN if any value is."""
    if not x.is_contiguous():  # aminmax would copy it
        x = x.permute(sorted(range(x.dim()), key=x.stride, reverse=True))
        if not x.is_contiguous() and not x.is_complex():
            return x.amin(), x.amax()
    return torch.aminmax(torch.view_as_real(x.resolve_conj()) if x.is_complex() else x)


def _bits(low: float, high: float) -> int:
    if -math.inf < low <= high < math.inf:
        return 0
    return NAN if math.isnan(high) else PLUS * (high == math.inf) | MINUS * (low == -math.inf)


def flaws_now(x: Tensor) -> int:
    """It waits for the GPU."""
    return _bits(*map(float, extremes(x.detach()))) if x.dtype in _FLOATS and is_in_memory(x) else 0


def is_in_memory(x: Tensor) -> bool:
    """FSDP frees the storage of a tensor that lives on."""
    spec = TensorSpec.of(x)
    return 0 < (spec.offset + spec.span) * x.itemsize <= x.untyped_storage().nbytes()


def in_words(x: Tensor) -> str:
    """Such as "from -1.5 to 2, with 3 zeros"."""
    x = (x.abs() if x.is_complex() else x).detach()
    x = x.to(torch.uint8) if x.dtype is torch.bool else x.float() if x.itemsize == 1 else x
    counts = {"NaN": x.isnan(), "inf": x == math.inf, "-inf": x == -math.inf, "0": x == 0}
    notes = [f"{int(n):,} × {name}" for name, found in counts.items() if (n := found.count_nonzero())]
    if not (finite := x.isfinite()).any():
        return ", ".join(notes)
    low, high = extremes(x if finite.all() else x[finite])
    text = f"{float(low):.4g}" if low == high else f"from {float(low):.4g} to {float(high):.4g}"
    return f"{text}, with {' and '.join(notes)}" if notes and x.numel() > 1 else text
