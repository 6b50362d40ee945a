"""Where the script believes a meta tensor to be, and its values if they are known.

Both are noted on its storage, so views share them. Small tensors that depend on no parameter keep their
values in a twin on the CPU, since schedules, masks and counters decide what a script does next.
"""

from __future__ import annotations

import enum
import mmap
import os
from dataclasses import dataclass

import numpy
import torch
from torch import Tensor

MOST_KNOWN_FLOATS = 2**16  # elements. They cost arithmetic on the CPU.
MOST_KNOWN_INTEGERS = 2**22  # tokens, labels and masks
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


@dataclass
class Note:
    place: Place
    values: torch.UntypedStorage | None = None
    pages: numpy.ndarray | None = None  # what ``data_ptr()`` points to


def note_of(x: Tensor) -> Note | None:
    if not x.is_meta:
        return None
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


def is_small(x: Tensor) -> bool:
    most = MOST_KNOWN_FLOATS if x.is_floating_point() or x.is_complex() else MOST_KNOWN_INTEGERS
    return x.layout == torch.strided and x.untyped_storage().nbytes() <= most * x.itemsize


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
