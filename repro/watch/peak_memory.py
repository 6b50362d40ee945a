"""Counts the bytes that meta tensors would hold on a GPU, as ``torch.cuda.max_memory_allocated`` does."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from functools import partial

import torch
from torch import Tensor

from repro.intercept import layers

_BLOCK = 512  # torch's allocator rounds each size up to a multiple of this


def _rounded(size: int) -> int:
    return -(-size // _BLOCK) * _BLOCK


class PeakMemory:
    def __init__(self) -> None:
        self.live = self.peak = 0
        self.recent_peak = 0  # a script may reset it
        self.peak_at: str | None = None
        self._named = 0  # the peak when ``peak_at`` was last looked up, which is slow
        self._sizes: dict[int, tuple[int, weakref.ref[torch.UntypedStorage]]] = {}  # by each storage's id
        self._kept: set[object] = set()

    def hold(self, tensors: Iterable[Tensor], from_the_start: bool = False) -> None:
        """Count their storages for as long as those live."""
        for storage in (x.untyped_storage() for x in tensors if x.layout == torch.strided):
            growth = self._count(storage)
            self.peak += growth * from_the_start

    def resized(self, storage: torch.UntypedStorage) -> None:
        """FSDP frees a weight's memory this way, and takes it back."""
        if id(storage) in self._sizes:
            self._count(storage)

    def _count(self, storage: torch.UntypedStorage) -> int:
        key, size = id(storage), _rounded(storage.nbytes())
        before, reference = self._sizes.get(key) or (0, weakref.ref(storage, partial(self._free, key)))
        self._sizes[key] = size, reference
        self.live += size - before
        return size - before

    def holds(self, x: Tensor) -> bool:
        return x.layout != torch.strided or id(x.untyped_storage()) in self._sizes

    def keep(self, name: object, size: int) -> None:
        """Count a library's workspace, which is allocated once and never freed."""
        if name not in self._kept:
            self._kept.add(name)
            self.live += size

    def measure(self, temporary: int = 0) -> None:
        """Call it while an operator's arguments and results are alive, with what its kernel needs besides."""
        self.recent_peak = max(self.recent_peak, self.live + _rounded(temporary))
        self.peak = max(self.peak, self.live + _rounded(temporary))
        if self.live + temporary > self._named * 1.01:
            self._named, self.peak_at = self.peak, layers.current()

    def reset_recent(self) -> None:
        self.recent_peak = self.live

    def _free(self, key: int, _: object) -> None:
        self.live -= self._sizes.pop(key)[0]
