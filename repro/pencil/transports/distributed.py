"""torch.distributed: gloo on the CPU, and NCCL on GPUs. Both count in 64 bits."""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import socket
import weakref
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from repro.pencil.transports.base import Blocks, LostRank, Transport, World
from repro.pencil.workspace import as_bytes


def is_started() -> bool:
    return dist.is_available() and (
        dist.is_initialized() or {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= set(os.environ)
    )


def program_ranks() -> int:
    """The size of the process group that the program opened; 0 if there is none, or ``join`` opened it."""
    is_open = dist.is_available() and dist.is_initialized() and dist.group.WORLD not in _joined
    return dist.get_world_size() if is_open else 0


_joined: weakref.WeakSet[Any] = weakref.WeakSet()
# Only this holds our groups, so that they can end before the interpreter does.
_groups: dict[tuple[str, float, object], Any] = {}


def group(backend: str, timeout: float) -> Any:
    """A process group of our own, so that our messages never mix with the program's."""
    key = backend, timeout, dist.group.WORLD
    if key not in _groups:
        _groups[key] = dist.new_group(backend=backend, timeout=timedelta(seconds=timeout))
    return _groups[key]


@atexit.register
def _end_gloo_threads() -> None:
    """A gloo thread that frees its last tensor while Python shuts down aborts the process."""
    for key in [key for key in _groups if key[0] == "gloo"]:
        ours = _groups.pop(key)
        if key[2] is dist.group.WORLD:
            dist.destroy_process_group(ours)


def join(world: World) -> None:
    """Start torch.distributed among ranks that MPI has started."""
    if dist.is_initialized():
        return
    limit, hosts = timedelta(seconds=world.timeout), world.gather(socket.gethostname())
    host = "127.0.0.1" if len(set(hosts)) == 1 else hosts[0]
    store = None if world.rank else dist.TCPStore(host, 0, world.size, True, limit, wait_for_workers=False)
    port = world.gather(store and store.port)[0]
    store = store or dist.TCPStore(host, port, world.size, False, limit)
    dist.init_process_group("gloo", store=store, rank=world.rank, world_size=world.size)
    _joined.add(dist.group.WORLD)


@contextlib.contextmanager
def _reporting_lost_ranks() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise LostRank(f"another rank has died or gives no answer: {error}") from error


class TorchWorld(World):
    def __init__(self, timeout: float) -> None:
        if not dist.is_initialized():
            dist.init_process_group("gloo")
        self.rank, self.size, self.timeout = dist.get_rank(), dist.get_world_size(), timeout
        group("gloo", timeout)

    @_reporting_lost_ranks()
    def maxima(self, values: Sequence[int]) -> list[int]:
        tensor = torch.tensor(values, dtype=torch.int64, device="cpu")
        dist.all_reduce(tensor, dist.ReduceOp.MAX, group("gloo", self.timeout))
        return tensor.tolist()

    @_reporting_lost_ranks()
    def gather(self, value: Any) -> list[Any]:
        values = [None] * self.size
        dist.all_gather_object(values, value, group("gloo", self.timeout))
        return values


@functools.cache
def _connected(nccl: Any, device: torch.device) -> Any:
    """Make a group's first call. NCCL needs every rank in it, and an exchange may leave some out."""
    dist.all_reduce(torch.zeros(1, device=device), group=nccl)
    return nccl


class Distributed(Transport):
    @property
    def _group(self) -> Any:
        return group("nccl" if self.device.type == "cuda" else "gloo", self.world.timeout)

    def connect(self) -> None:
        join(self.world)
        ours = self._group
        if self.device.type == "cuda":
            _connected(ours, self.device)

    @_reporting_lost_ranks()
    def post(self, sends: Blocks, receives: Blocks) -> Callable[[], None]:
        operations = [
            dist.P2POp(function, as_bytes(wire), peer, self._group)
            for function, blocks in ((dist.irecv, receives), (dist.isend, sends))
            for peer, wire in blocks.items()
        ]
        pending = dist.batch_isend_irecv(operations) if operations else []

        @_reporting_lost_ranks()
        def wait() -> None:
            for work in pending:
                work.wait()

        return wait
