"""Which ranks this process was started with, and which transport moves a tensor between them."""

from __future__ import annotations

import sys

import torch

from repro.pencil import environment
from repro.pencil.transports import distributed
from repro.pencil.transports.base import CPU, LostRank, Transport, World
from repro.pencil.workspace import Workspace

__all__ = ["BACKENDS", "LostRank", "Transport", "check", "choose", "world"]

BACKENDS = ("auto", "gloo", "nccl", "nvshmem", "mpi", "mpi-alltoall", "mpi-alltoallv", "mpi-shared")


def world(timeout: float, backend: str = "auto") -> World:
    """The ranks to work with: the program's open process group, or else MPI's, or else torchrun's.

    An MPI backend takes MPI's ranks even where a group is open.
    """
    if distributed.program_ranks() > 1 and not str(backend).startswith("mpi"):
        return distributed.TorchWorld(timeout)
    launched, problem = environment.launched_ranks(), "no process group is open"
    # PMIx alone gives a rank but no count, so it may have started more.
    expects_more = environment.under_mpi() if launched is None else launched > 1
    if environment.under_mpi() or _mpi_is_running():
        try:
            from repro.pencil.transports.mpi import MpiWorld

            found = MpiWorld(timeout)
            alone = launched is None and environment.own_rank() == 0 and not distributed.is_started()
            if found.size > 1 or alone:
                return found
            problem = "MPI sees only one, as when it was built without support for this launcher"
        except (ImportError, RuntimeError) as error:  # mpi4py raises the latter if it finds no libmpi
            problem = f"mpi4py does not load ({str(error).partition(chr(10))[0]}); see cuda-repro[mpi]"
    ranks = distributed.TorchWorld(timeout) if distributed.is_started() else World()
    if ranks.size == 1 and expects_more:
        raise RuntimeError(
            f"this process is one of {launched or 'several'} ranks, but cannot reach the others: {problem}. "
            "Call torch.distributed.init_process_group() on all ranks first, or start them with torchrun"
        )
    return ranks


def _mpi_is_running() -> bool:
    loaded = None if environment.under_torchrun() else sys.modules.get("mpi4py.MPI")
    return bool(loaded and loaded.Is_initialized() and loaded.COMM_WORLD.size > 1)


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
            extra = f"nvshmem-cu{str(torch.version.cuda).partition('.')[0]}"
            raise RuntimeError(
                f"backend 'nvshmem' needs nvshmem4py ({error}); install cuda-repro[{extra}]"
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
