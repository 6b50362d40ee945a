"""Ranks on one node, through an MPI shared-memory window.

A rank packs a piece into its slot, and its peer unpacks straight from there while it is in cache. That is
one copy less than a message takes. Empty messages say when a slot is full, and when it is free again.
"""

from __future__ import annotations

import functools

import torch
from mpi4py import MPI
from torch import Tensor

from repro.pencil.transports.base import Pieces
from repro.pencil.transports.mpi import SLOT_BYTES, PointToPoint, communicator
from repro.pencil.workspace import move, shaped

_FULL, _FREE = 1, 2  # tags
_LINE = 64  # bytes
_NOTHING = [None, 0, MPI.BYTE]


@functools.cache
def _window() -> tuple[MPI.Win, list[Tensor]]:
    """The shared window, and each rank's slot in it. The first call is collective."""
    window = MPI.Win.Allocate_shared(SLOT_BYTES + _LINE, comm=communicator())
    window.Lock_all(MPI.MODE_NOCHECK)
    memories = [window.Shared_query(rank)[0] for rank in range(communicator().size)]
    # MPI aligns a window to less than complex128 needs. Every rank maps it at the same place in a page.
    with torch.inference_mode(False):
        return window, [torch.frombuffer(m, dtype=torch.uint8, offset=-m.address % _LINE) for m in memories]


class SharedWindow(PointToPoint):
    @property
    def shared_bytes(self) -> int:
        return SLOT_BYTES

    def connect(self) -> None:
        _window()

    def _packing_bytes(self, block: Tensor) -> int:
        return 0

    def _round(self, sends: Pieces, receives: Pieces, own: tuple[Tensor, Tensor] | None) -> None:
        (window, slots), world = _window(), self.world
        # Peers are served in order of their distance in rank, the same on all ranks, which avoids deadlock.
        outgoing = {(peer - world.rank) % world.size: piece for peer, (piece, _) in sends.items()}
        incoming = {(world.rank - peer) % world.size: piece for peer, (piece, _) in receives.items()}
        for distance in sorted({*outgoing, *incoming}):
            ahead, behind = (world.rank + distance) % world.size, (world.rank - distance) % world.size
            pending = []
            if (piece := outgoing.get(distance)) is not None:
                move(piece, shaped(slots[world.rank], piece))
                window.Sync()
                pending.append(world.communicator.Isend(_NOTHING, ahead, _FULL))
                pending.append(world.communicator.Irecv(_NOTHING, ahead, _FREE))
            if (piece := incoming.get(distance)) is not None:
                world.wait([world.communicator.Irecv(_NOTHING, behind, _FULL)])
                window.Sync()
                move(shaped(slots[behind], piece), piece)
                pending.append(world.communicator.Isend(_NOTHING, behind, _FREE))
            world.wait(pending)
        if own:
            move(*own)
