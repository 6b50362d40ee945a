"""Where the script believes a meta tensor to be, and its values if they are known.

Both are noted on its storage, so views share them. Small tensors that depend on no parameter keep their
values in a twin on the CPU, since schedules, masks and counters decide what a script does next.
"""

from __future__ import annotations

import enum
import mmap
import os
import weakref
from dataclasses import dataclass

import numpy
import torch
from torch import Tensor

MOST_KNOWN = 2**22  # elements of one tensor
HOST_BUDGET = 2**29  # bytes of twins, and as many of the host tensors that factories make
ALWAYS_ALLOWED = 2**20  # bytes of one tensor
_MAP_NORESERVE = 0x4000


def own_gpu() -> int:
    """A process has one GPU, whichever it names."""
    return int(os.environ.get("LOCAL_RANK", 0))


class Place(enum.Enum):
    GPU = "cuda"
    HOST = "cpu"  # a real tensor, or a meta one that is too large to make or came from the GPU
    META = "meta"  # the script's own meta tensors

    @property
    def device(self) -> torch.device:
        return torch.device(self.value, own_gpu()) if self is Place.GPU else torch.device(self.value)

    @classmethod
    def named(cls, device: torch.device | str | int) -> Place:
        kind = "cuda" if isinstance(device, int) else torch.device(device).type
        return {"cuda": cls.GPU, "meta": cls.META}.get(kind, cls.HOST)


class Budget:
    """A limit on the host memory that some storages hold at one time."""

    def __init__(self) -> None:
        self._used = 0

    def allows(self, size: int) -> bool:
        return size <= ALWAYS_ALLOWED or self._used + size <= HOST_BUDGET

    def charge(self, storage: torch.UntypedStorage) -> None:
        if (size := storage.nbytes()) > ALWAYS_ALLOWED:
            self._add(size)
            weakref.finalize(storage, self._add, -size)

    def _add(self, size: int) -> None:
        self._used += size


_twins = Budget()


@dataclass
class Note:
    place: Place
    values: torch.UntypedStorage | None = None
    pages: numpy.ndarray | None = None  # what ``data_ptr()`` points to


def note_of(x: Tensor) -> Note | None:
    if not x.is_meta:
        return None
    if hasattr(x, "__tensor_flatten__"):  # a wrapper, such as a DTensor
        return Note(place_of(getattr(x, x.__tensor_flatten__()[0][0])))
    if x.layout != torch.strided:  # a sparse tensor has no storage
        return Note(Place.GPU)
    return getattr(torch.func.debug_unwrap(x).untyped_storage(), "repro_note", None)


def mark(storage: torch.UntypedStorage, place: Place) -> None:
    vars(storage).setdefault("repro_note", Note(place))


def place_of(x: Tensor) -> Place:
    note = note_of(x)
    return note.place if note else Place.META if x.is_meta else Place.HOST


def is_known(x: Tensor) -> bool:
    """A model's weights count as unknown however small, so that a small model is treated like a large one."""
    if isinstance(x, torch.nn.Parameter):
        return False
    return not x.is_meta or ((note := note_of(x)) is not None and note.values is not None)


def can_be_known(x: Tensor) -> bool:
    size = x.untyped_storage().nbytes()
    return size <= MOST_KNOWN * x.itemsize and _twins.allows(size)


def twin(x: Tensor) -> Tensor:
    """The real tensor that holds a known tensor's values."""
    note = note_of(x)
    if note is None or note.values is None:
        return x
    return torch.empty(0, dtype=x.dtype, device="cpu").set_(
        note.values, x.storage_offset(), x.shape, x.stride()
    )


def remember(x: Tensor, values: Tensor) -> None:
    if note := note_of(x):
        note.values = torch.UntypedStorage(x.untyped_storage().nbytes())
        _twins.charge(note.values)
        twin(x).copy_(values)


def forget(x: Tensor) -> None:
    if note := note_of(x):
        note.values = None


def address(storage: torch.UntypedStorage) -> int | None:
    """Libraries find tied weights by their addresses. Pages that nobody touches take no memory."""
    note: Note | None = getattr(storage, "repro_note", None)
    if note is None or note.place is Place.META or not storage.nbytes():
        return None
    if note.pages is None:
        pages = mmap.mmap(-1, storage.nbytes(), mmap.MAP_PRIVATE | _MAP_NORESERVE)
        note.pages = numpy.frombuffer(pages, numpy.uint8)
    return int(note.pages.ctypes.data)
