"""NVSHMEM through nvshmem4py. The workspace is symmetric, and each rank puts its blocks into its peers'.

It uses only put and barrier_all, which are also all that NVSHMEM allows to ranks that share a GPU.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from types import SimpleNamespace

import nvshmem.bindings
import nvshmem.core
import torch
from torch import Tensor

from repro.pencil.transports.base import Blocks, Exchange, Transport, World
from repro.pencil.workspace import Workspace


class _Symmetric(Workspace):
    """The process's one symmetric workspace. Allocating and freeing it are collective."""

    world: World
    address = 0  # of its memory on this rank

    def take(self, sizes: Sequence[int], device: torch.device) -> list[Tensor]:
        (most,) = self.world.maxima([max(sum(sizes), 1)])
        if self._memory is None:
            self._start(device)
        if self.nbytes < most:
            torch.cuda.synchronize(device)
            if self._memory is not None:
                nvshmem.bindings.free(self.address)
            self.address = nvshmem.bindings.malloc(most)
            array = {"shape": (most,), "typestr": "|u1", "data": (self.address, False), "version": 2}
            with torch.inference_mode(False):
                self._memory = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=array), device=device)
        assert self._memory is not None
        return list(self._memory[: sum(sizes)].split(list(sizes)))

    def _start(self, device: torch.device) -> None:
        world, gpu = self.world, nvshmem.core.init_fini.Device(device.index)
        gpu.set_current()
        name = nvshmem.core.get_unique_id(empty=world.rank != 0)
        name._data[...] = world.gather(name._data)[0]
        nvshmem.core.init(device=gpu, uid=name, rank=world.rank, nranks=world.size, initializer_method="uid")


@functools.cache
def _workspace() -> _Symmetric:
    return _Symmetric()


class Shmem(Transport):
    workspace: _Symmetric

    def __init__(self, world: World, device: torch.device) -> None:
        super().__init__(world, device, _workspace())
        self.workspace.world = world

    @property
    def shared_bytes(self) -> int:
        return self.workspace.nbytes

    def prepare(self, exchange: Exchange) -> Callable[[], None]:
        """Put off the allocation, which is collective, until the ranks have checked their arguments."""
        return lambda: Transport.prepare(self, exchange)()

    def can_send(self, block: Tensor) -> bool:
        return False

    def post(self, sends: Blocks, receives: Blocks) -> Callable[[], None]:
        world, memory, stream = self.world, self.workspace, torch.cuda.current_stream(self.device).cuda_stream
        offsets = world.gather({peer: wire.data_ptr() - memory.address for peer, wire in receives.items()})
        nvshmem.bindings.barrier_all_on_stream(stream)  # every rank has unpacked what came before
        for peer, wire in sends.items():
            target = memory.address + offsets[peer][world.rank]
            nvshmem.bindings.putmem_on_stream(target, wire.data_ptr(), wire.nbytes, peer, stream)
        return functools.partial(nvshmem.bindings.barrier_all_on_stream, stream)
