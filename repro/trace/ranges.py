"""The range of each call's results. On a GPU they reach the host later, so each call waits in a queue."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from repro.internals.dispatcher import norms_of
from repro.oracle.roles import Role
from repro.records import TensorSpec
from repro.trace.following import Seen
from repro.trace.parcels import Parcel, Ticket
from repro.trace.places import Place

NAN, PLUS, MINUS = 1, 2, 4  # the bits that say which values a tensor holds that are not finite
FEW = 4  # tensors; more are a list, such as an optimizer takes
CALLS_ON_GPU, CALLS_ON_CPU = 128, 1  # in one batch
_MEMORY_SHARE = 1 / 32  # of the GPU's, that the tensors of one batch may hold
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.complex128)


@dataclass(slots=True)
class Entry:
    seen: Seen
    place: Place
    step: int
    records: bool  # autograd is on
    overwritten: dict[int, Tensor] | None  # copies of the inputs that it changes, by their ids
    results: list[Tensor]  # its outputs that can hold a NaN
    tickets: list[tuple[Ticket, Ticket]] | None = None  # of their least and greatest values, if measured
    flaws: list[int] | None = None  # the same as bits, once they have arrived


@dataclass
class _Batch:
    parcel: Parcel = field(default_factory=Parcel)
    entries: list[Entry] = field(default_factory=list)
    bytes: int = 0


class Queue:
    """It holds at most two batches, and waits only for the older one, while the GPU works on the newer."""

    def __init__(self) -> None:
        self._open, self._sent = _Batch(), deque[_Batch]()
        self._ready: deque[Entry] = deque()
        self._most_bytes = math.inf

    def put(self, entry: Entry) -> None:
        batch, seen = self._open, entry.seen
        if entry.results and may_make_flaws(seen):
            entry.tickets = _measure(entry.results, batch.parcel)
        batch.entries.append(entry)
        if not seen.written:
            batch.bytes += sum([x.nbytes for x in seen.outputs])
        if self._most_bytes == math.inf and batch.parcel.is_from_gpu:
            self._most_bytes = torch.cuda.get_device_properties(None).total_memory * _MEMORY_SHARE
        most_calls = CALLS_ON_CPU if self._most_bytes == math.inf else CALLS_ON_GPU
        if len(batch.entries) >= most_calls or batch.bytes >= self._most_bytes:
            self.send()

    def send(self) -> None:
        batch, self._open = self._open, _Batch()
        batch.parcel.send()
        self._sent.append(batch)
        while self._sent and (len(self._sent) > 1 or self._sent[0].parcel.has_arrived):
            self._receive()

    def drain(self) -> None:
        self.send()
        while self._sent:
            self._receive()

    def _receive(self) -> None:
        batch = self._sent.popleft()
        parcel = batch.parcel
        parcel.open()
        for entry in batch.entries:
            if entry.tickets:
                entry.flaws = [_bits(parcel[low], parcel[high]) for low, high in entry.tickets]
        self._ready += batch.entries

    def arrived(self) -> Iterator[Entry]:
        while self._ready:
            yield self._ready.popleft()

    def waiting(self) -> Iterator[Entry]:
        """The calls that have run since the last one which ``arrived`` gave."""
        yield from self._ready
        for batch in (*self._sent, self._open):
            yield from batch.entries


def results_of(seen: Seen) -> list[Tensor]:
    """Beside its result, a forward kernel may return scratch memory, or statistics of masked rows."""
    floats = [x for x in seen.outputs if x.dtype in _FLOATS]
    operator = seen.operator
    takes_all = operator.family.startswith("_foreach") or "backward" in operator.family or seen.written
    return floats if takes_all or not operator.is_aten else floats[:1]


def may_make_flaws(seen: Seen) -> bool:
    role = seen.operator.role
    if role is Role.CASTS:
        return len({x.dtype for x in (*seen.inputs, *seen.outputs)}) > 1 or not seen.inputs
    if role is Role.SELECTS:
        return any(type(x) is float and not math.isfinite(x) for x in seen.args)
    return role is not Role.COMMUNICATES and role is not Role.SEEDS


def _measure(tensors: list[Tensor], parcel: Parcel) -> list[tuple[Ticket, Ticket]]:
    if len(tensors) > FEW:  # one kernel for a whole list, which gives the largest magnitudes
        return [(ticket := parcel.add(x), ticket) for x in norms_of(tensors, math.inf)]
    return [(parcel.add(low), parcel.add(high)) for low, high in map(extremes, tensors)]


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
