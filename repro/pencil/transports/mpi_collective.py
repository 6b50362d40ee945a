"""MPI's Alltoall and Alltoallv. Past 2^31 bytes they count in a derived datatype of many bytes."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence

from mpi4py import MPI
from torch import Tensor

from repro.pencil import counts
from repro.pencil.transports.base import Exchange
from repro.pencil.transports.mpi import PointToPoint, communicator
from repro.pencil.workspace import move, shaped

Slots = list[list[int]]  # for each buffer, the number of units in each partner's slot


@functools.cache
def _among(partners: tuple[int, ...]) -> MPI.Comm:
    return communicator().Create_group(communicator().group.Incl(partners))


@functools.cache
def _datatype(unit: int) -> MPI.Datatype:
    return MPI.BYTE.Create_contiguous(counts.narrow(unit, "a datatype's size")).Commit()


class Alltoallv(PointToPoint):
    """Blocks lie in slots of whole units. Halos, which go to neighbours only, stay point-to-point."""

    def slots(self, exchange: Exchange, units: Callable[[int], int]) -> Slots:
        """The slots of the buffer that is sent, and of the one that is received."""
        sides = exchange.sends, exchange.receives
        return [[units(side[p].nbytes) if p in side else 0 for p in exchange.partners] for side in sides]

    def start(self, comm: MPI.Comm, buffers: Sequence[Tensor], slots: Slots, unit: int) -> MPI.Request:
        messages = []
        for buffer, side in zip(buffers, slots, strict=True):
            sizes = [counts.narrow(n, "a count") for n in side]
            offsets = [counts.narrow(n, "an offset") for n in itertools.accumulate(side[:-1], initial=0)]
            messages.append([buffer.numpy(), (sizes, offsets), _datatype(unit)])
        return comm.Ialltoallv(*messages)

    def prepare(self, exchange: Exchange) -> Callable[[], None]:
        partners = exchange.partners
        if len(partners) < 2 or exchange.own is None:
            return super().prepare(exchange)
        source, target = exchange.own
        unit = source.element_size()
        while math.ceil(exchange.largest_bytes / unit) * len(partners) > counts.MAX_COUNT:
            unit *= 2
        slots = self.slots(exchange, lambda size: -(-size // unit))
        sizes = [unit * sum(side) for side in slots]
        *buffers, room = self.workspace.take([*sizes, source.nbytes * exchange.aliased], self.device)
        outgoing, incoming = (
            dict(zip(partners, buffers[side].split([unit * n for n in slots[side]]), strict=True))
            for side in (0, -1)
        )
        kept = shaped(room, source) if exchange.aliased else source

        def run() -> None:
            for peer, block in exchange.sends.items():
                move(block, shaped(outgoing[peer], block))
            if exchange.aliased:
                move(source, kept)
            request = self.start(_among(tuple(partners)), buffers, slots, unit)
            move(kept, target)
            self.world.wait([request])
            for peer, block in exchange.receives.items():
                move(shaped(incoming[peer], block), block)

        return run


class Alltoall(Alltoallv):
    """Every slot has the largest block's size. It runs in place, so a rank's own slot is never touched."""

    def slots(self, exchange: Exchange, units: Callable[[int], int]) -> Slots:
        return [[units(exchange.largest_bytes)] * len(exchange.partners)]

    def start(self, comm: MPI.Comm, buffers: Sequence[Tensor], slots: Slots, unit: int) -> MPI.Request:
        count = counts.narrow(slots[0][0], "a count")
        return comm.Ialltoall(MPI.IN_PLACE, [buffers[0].numpy(), count, _datatype(unit)])
