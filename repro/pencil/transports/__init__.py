"""Which ranks this process was started with, and which transport moves a tensor between them."""

from __future__ import annotations

import os
import sys

import torch

from repro.pencil.transports import distributed
from repro.pencil.transports.base import CPU, LostRank, Transport, World
from repro.pencil.workspace import Workspace

__all__ = ["BACKENDS", "LostRank", "Transport", "check", "choose", "world"]

BACKENDS = ("auto", "gloo", "nccl", "nvshmem", "mpi", "mpi-alltoall", "mpi-alltoallv", "mpi-shared")
_MPI_VARIABLES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "PMIX_RANK")


def _under_mpi() -> bool:
    if "TORCHELASTIC_RUN_ID" in os.environ:
        return False
    loaded = sys.modules.get("mpi4py.MPI")
    if loaded and loaded.Is_initialized() and loaded.COMM_WORLD.size > 1:
        return True
    return any(name in os.environ for name in _MPI_VARIABLES)


def world(timeout: float) -> World:
    if _under_mpi():
        try:
            from repro.pencil.transports.mpi import MpiWorld
        except ImportError as error:
            if not distributed.is_started():
                raise RuntimeError(
                    f"MPI started this process, but mpi4py is missing ({error}); install cuda-repro[mpi]"
                ) from None
        else:
            return MpiWorld(timeout)
    return distributed.TorchWorld(timeout) if distributed.is_started() else World()


def check(backend: str, ranks: World) -> None:
    if backend not in BACKENDS:
        raise ValueError(f"unknown backend {backend!r}; expected one of {', '.join(BACKENDS)}")
    if backend.startswith("mpi") and ranks.size > 1 and isinstance(ranks, distributed.TorchWorld):
        raise ValueError(
            f"backend {backend!r} needs ranks that mpirun has started, and these are torch.distributed's"
        )
    if backend == "mpi-shared" and ranks.size > 1 and not ranks.shares_memory:
        raise ValueError("backend 'mpi-shared' needs all ranks on one node, and 8 MiB of /dev/shm for each")


def choose(backend: str, ranks: World, device: torch.device, workspace: Workspace) -> Transport:
    if device.type not in ("cpu", "cuda"):
        raise ValueError(f"local is on {device}; expected the CPU or a CUDA device")
    if backend in ("nccl", "nvshmem") and device.type != "cuda":
        raise ValueError(f"local is on {device}, and backend {backend!r} moves CUDA tensors only")
    if ranks.size == 1:
        return Transport(ranks, device, workspace)
    if backend == "auto" and isinstance(ranks, distributed.TorchWorld):
        backend = "nccl" if device.type == "cuda" else "gloo"
    if backend == "nvshmem":
        try:
            from repro.pencil.transports.shmem import Shmem
        except ImportError as error:
            raise RuntimeError(
                f"backend 'nvshmem' needs nvshmem4py ({error}); install cuda-repro[nvshmem]"
            ) from None
        return Shmem(ranks, device)
    if backend in ("gloo", "nccl"):
        return distributed.Distributed(ranks, device if backend == "nccl" else CPU, workspace)
    from repro.pencil.transports import mpi, mpi_collective, mpi_shared

    kinds: dict[str, type[Transport]] = {
        "auto": mpi_shared.SharedWindow if ranks.shares_memory and device == CPU else mpi.PointToPoint,
        "mpi-shared": mpi_shared.SharedWindow,
        "mpi-alltoall": mpi_collective.Alltoall,
        "mpi-alltoallv": mpi_collective.Alltoallv,
    }
    return kinds.get(backend, mpi.PointToPoint)(ranks, CPU, workspace)
