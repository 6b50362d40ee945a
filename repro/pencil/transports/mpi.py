"""MPI through mpi4py, with point-to-point messages. A long one goes in chunks. Messages lie in host memory."""

from __future__ import annotations

import atexit
import functools
import os
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from mpi4py import MPI

from repro.pencil.counts import narrow
from repro.pencil.transports.base import Blocks, LostRank, Transport, World

CHUNK_BYTES = 2**30


@functools.cache
def _communicator() -> MPI.Comm:
    """One of our own, so that our messages never mix with the program's."""
    return MPI.COMM_WORLD.Dup()


class MpiWorld(World):
    def __init__(self, timeout: float) -> None:
        self.communicator = _communicator()
        self.rank, self.size, self.timeout = self.communicator.rank, self.communicator.size, timeout

    def wait(self, requests: Sequence[MPI.Request]) -> None:
        deadline = time.monotonic() + self.timeout
        while not MPI.Request.Testall(list(requests)):
            if time.monotonic() > deadline:
                atexit.register(MPI.COMM_WORLD.Abort, 1)  # MPI_Finalize would wait for ever
                raise LostRank(f"another rank gave no answer in {self.timeout:g} s")
            os.sched_yield()

    def maxima(self, values: Sequence[int]) -> list[int]:
        array = np.array(values, np.int64)
        self.wait([self.communicator.Iallreduce(MPI.IN_PLACE, array, MPI.MAX)])
        return list(array.tolist())

    def gather(self, value: Any) -> list[Any]:
        return self.communicator.allgather(value)


class PointToPoint(Transport):
    world: MpiWorld

    def post(self, sends: Blocks, receives: Blocks) -> Callable[[], None]:
        communicator, requests = self.world.communicator, []
        for start, blocks in ((communicator.Irecv, receives), (communicator.Isend, sends)):
            for peer, wire in blocks.items():
                for chunk in wire.split(CHUNK_BYTES):
                    requests.append(
                        start([chunk.numpy(), narrow(len(chunk), "a message's size"), MPI.BYTE], peer)
                    )
        return functools.partial(self.world.wait, requests)
