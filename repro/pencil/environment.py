"""What the launcher of this process (torchrun, mpirun or srun) says in environment variables."""

from __future__ import annotations

import os

# Each launcher's variables for the number of ranks and for this rank. An inner launcher inherits the
# variables of an outer one, so the innermost comes first. A batch script has SLURM_NTASKS but no step.
_TORCH = ("WORLD_SIZE", "RANK")
_OTHERS = (
    ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK"),
    ("PMI_SIZE", "PMI_RANK"),
    ("SLURM_STEP_NUM_TASKS", "SLURM_PROCID"),
)


def under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def under_mpi() -> bool:
    """Whether the launcher lets MPI connect the ranks."""
    names = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "PMIX_RANK")
    return not under_torchrun() and any(name in os.environ for name in names)


def launched_ranks() -> int | None:
    """How many ranks were started, if the launcher says."""
    return _first([size for size, _ in _launchers()])


def own_rank() -> int:
    return _first([*(rank for _, rank in _launchers()), "PMIX_RANK"]) or 0


def _launchers() -> tuple[tuple[str, str], ...]:
    if under_torchrun():
        return (_TORCH,)
    return (*_OTHERS, _TORCH) if "RANK" in os.environ else _OTHERS


def _first(names: list[str]) -> int | None:
    return next((int(os.environ[name]) for name in names if os.environ.get(name, "").isdecimal()), None)
