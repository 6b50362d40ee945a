"""Scratch memory that is reused, and the copy that packs into it."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from repro.runtime.native import copy
from repro.system import native


class Workspace:
    def __init__(self) -> None:
        self._memory: Tensor | None = None

    @property
    def nbytes(self) -> int:
        return 0 if self._memory is None else self._memory.nbytes

    def take(self, sizes: Sequence[int], device: torch.device) -> list[Tensor]:
        """Consecutive byte buffers of these sizes. They are valid until the next call."""
        if self._memory is None or self._memory.device != device or self.nbytes < sum(sizes):
            self._memory = None  # frees the old one first
            with torch.inference_mode(False):
                self._memory = torch.empty(sum(sizes), dtype=torch.uint8, device=device)
        return list(self._memory[: sum(sizes)].split(list(sizes)))


def shaped(room: Tensor, like: Tensor) -> Tensor:
    """The first bytes of ``room``, as a contiguous tensor like that one."""
    return room[: like.nbytes].view(like.dtype).view(like.shape)


def as_bytes(tensor: Tensor) -> Tensor:
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def move(source: Tensor, out: Tensor) -> None:
    """Copy ``source`` to ``out``, with our permute kernel where it is built."""
    if source.device != out.device:  # torch's copy between devices can lose a pending conjugation
        source = source.resolve_conj().resolve_neg().to(out.device)
    if source.numel() and native.available(out.device):
        copy(source, out)
    else:
        out.copy_(source)
