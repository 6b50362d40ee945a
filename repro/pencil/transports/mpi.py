"""MPI through mpi4py, with point-to-point messages. They lie in host memory, and long ones go in pieces."""

from __future__ import annotations

import atexit
import functools
import os
import shutil
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from mpi4py import MPI
from torch import Tensor

from repro.pencil.counts import narrow
from repro.pencil.transports.base import PIECE_BYTES, Blocks, LostRank, Transport, World

SLOT_BYTES = PIECE_BYTES
_LARGE_PLANE = 2**17  # bytes
_LONG_ROW = 512  # bytes from which MPI reads rows where they lie faster than we could pack them


@functools.cache
def communicator() -> MPI.Intracomm:
    """A communicator of our own, so that our messages never mix with the program's."""
    return MPI.COMM_WORLD.Dup()


@functools.cache
def _shares_memory() -> bool:
    """Whether all ranks are on one node, with room for a slot each."""
    ranks = communicator().size
    roomy = os.path.isdir("/dev/shm") and shutil.disk_usage("/dev/shm").free > 2 * ranks * SLOT_BYTES
    on_one_node = communicator().Split_type(MPI.COMM_TYPE_SHARED).size == ranks
    return bool(communicator().allreduce(on_one_node and roomy, MPI.LAND))


class MpiWorld(World):
    def __init__(self, timeout: float) -> None:
        self.communicator = communicator()
        self.rank, self.size, self.timeout = self.communicator.rank, self.communicator.size, timeout
        self.shares_memory = _shares_memory()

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


@functools.cache
def _datatype(shape: Sequence[int], strides: Sequence[int], element: int) -> MPI.Datatype:
    """The MPI datatype of a piece whose rows are contiguous. MPI keeps strides as wide as addresses."""
    datatype = MPI.BYTE.Create_contiguous(narrow(shape[-1] * element, "a row's size"))
    for size, stride in zip(shape[-2::-1], strides[-2::-1], strict=True):
        inner, datatype = datatype, datatype.Create_hvector(narrow(size, "a count"), 1, stride * element)
        inner.Free()
    return datatype.Commit()


def _messages(wire: Tensor) -> list[list[Any]]:
    """Large planes go one by one. Contiguous on both sides, as they often are, they are copied only once."""
    apart = wire.dim() == 3 and wire.nbytes >= _LARGE_PLANE * len(wire)
    part, first, step = wire[0] if apart else wire, wire.data_ptr(), wire.stride(0) * wire.element_size()
    if part.is_contiguous():
        form = narrow(part.nbytes, "a message's size"), MPI.BYTE
    else:
        form = 1, _datatype(part.shape, part.stride(), part.element_size())
    size = part.nbytes
    return [[MPI.buffer.fromaddress(first + i * step, size), *form] for i in range(len(wire) if apart else 1)]


class PointToPoint(Transport):
    world: MpiWorld

    def can_send(self, block: Tensor) -> bool:
        return block.is_contiguous() or (
            block.stride(-1) == 1 and block.shape[-1] * block.element_size() >= _LONG_ROW
        )

    def post(self, sends: Blocks, receives: Blocks) -> Callable[[], None]:
        comm = self.world.communicator
        requests = [comm.Irecv(part, peer) for peer, wire in receives.items() for part in _messages(wire)]
        requests += [comm.Isend(part, peer) for peer, wire in sends.items() for part in _messages(wire)]
        return functools.partial(self.world.wait, requests)
