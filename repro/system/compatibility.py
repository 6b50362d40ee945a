"""Which toolkit, driver and GPU code fit which GPU. What no table lists is reported as unknown."""

from __future__ import annotations

import re
from dataclasses import dataclass

Capability = tuple[int, int]


@dataclass(frozen=True)
class Generation:
    name: str
    first: tuple[int, int]  # the first toolkit that compiles for it
    last: tuple[int, int] | None = None  # the last one, if it has been dropped


GENERATIONS: dict[Capability, Generation] = {
    (3, 5): Generation("Kepler", (5, 0), (11, 8)),
    (3, 7): Generation("Kepler", (6, 5), (11, 8)),
    (5, 0): Generation("Maxwell", (6, 0), (12, 9)),
    (5, 2): Generation("Maxwell", (7, 0), (12, 9)),
    (6, 0): Generation("Pascal", (8, 0), (12, 9)),
    (6, 1): Generation("Pascal", (8, 0), (12, 9)),
    (6, 2): Generation("Pascal", (8, 0), (12, 9)),
    (7, 0): Generation("Volta", (9, 0), (12, 9)),
    (7, 2): Generation("Volta", (9, 2), (12, 9)),
    (7, 5): Generation("Turing", (10, 0)),
    (8, 0): Generation("Ampere", (11, 0)),
    (8, 6): Generation("Ampere", (11, 1)),
    (8, 7): Generation("Ampere", (11, 4)),
    (8, 9): Generation("Ada", (11, 8)),
    (9, 0): Generation("Hopper", (11, 8)),
    (10, 0): Generation("Blackwell", (12, 8)),
    (10, 3): Generation("Blackwell", (12, 9)),
    (11, 0): Generation("Blackwell", (13, 0)),
    (12, 0): Generation("Blackwell", (12, 8)),
    (12, 1): Generation("Blackwell", (12, 9)),
}

# The driver series that came with each toolkit, and so the first that reads its PTX.
DRIVERS: dict[tuple[int, ...], int] = {
    (8, 0): 367, (9, 0): 384, (9, 1): 390, (9, 2): 396, (10, 0): 410, (10, 1): 418, (10, 2): 440,
    (11, 0): 450, (11, 1): 455, (11, 2): 460, (11, 3): 465, (11, 4): 470, (11, 5): 495, (11, 6): 510,
    (11, 7): 515, (11, 8): 520, (12, 0): 525, (12, 1): 530, (12, 2): 535, (12, 3): 545, (12, 4): 550,
    (12, 5): 555, (12, 6): 560, (12, 8): 570, (12, 9): 575, (13, 0): 580, (13, 1): 590,
    (13, 2): 595, (13, 3): 610, (13, 4): 615, (13, 5): 620,
}  # fmt: skip

# The first cuDNN without code for GPUs before Turing.
CUDNN_NEEDS_TURING = (9, 11)


@dataclass(frozen=True)
class TorchBuild:
    cuda: tuple[int, int]
    architectures: tuple[str, ...]
    requirement: str
    default: bool  # whether plain pip gives this build for that requirement


TORCH_BUILDS = (
    TorchBuild((13, 0), ("sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120"), "torch>=2.11", True),
    TorchBuild((12, 8), ("sm_70", "sm_75", "sm_80", "sm_90", "sm_100", "sm_120"), "torch>=2.8,<2.11", True),
    TorchBuild((12, 6), ("sm_50", "sm_60", "sm_70", "sm_75", "sm_80", "sm_90"), "torch>=2.8,<2.15", False),
)
# On aarch64 they start at Ampere, and before 2.11 plain pip gives a torch without CUDA.
AARCH64_TORCH_BUILDS = (
    TorchBuild((13, 0), ("sm_80", "sm_90", "sm_100", "sm_110", "sm_120"), "torch>=2.11", True),
    TorchBuild((12, 8), ("sm_80", "sm_90", "sm_100", "sm_120"), "torch>=2.9,<2.11", False),
)


def _runs_on(architecture: str, gpu: Capability) -> bool | None:
    """Whether one kind of code runs on a GPU. None if its name is not understood.

    "sm_80" is a cubin for 8.0 and any later 8.x, and "compute_80" is PTX for every GPU from 8.0 on. The
    suffix "a" limits either to that capability, and "f" to that major version.
    """
    if not (found := re.fullmatch(r"(sm|compute)_([0-9]+)([0-9])([af]?)", architecture)):
        return None
    target, suffix = (int(found[2]), int(found[3])), found[4]
    crosses_majors = found[1] == "compute" and not suffix
    return gpu == target if suffix == "a" else gpu >= target and (crosses_majors or gpu[0] == target[0])


def code_for(architectures: tuple[str, ...], capability: Capability) -> str:
    """The best of this code for a GPU: "cubin", "ptx", "none", or "unknown" for a name not understood."""
    runs = {name: _runs_on(name, capability) for name in architectures}
    if usable := [name for name in runs if runs[name]]:
        return "cubin" if any(name.startswith("sm") for name in usable) else "ptx"
    return "none" if runs and None not in runs.values() else "unknown"


def toolkit_fit(cuda: tuple[int, ...], capability: Capability) -> str:
    """Whether a toolkit compiles for a GPU: "fits", "too old", "too new" or "unknown"."""
    generation = GENERATIONS.get(capability)
    if generation is None:
        return "unknown"
    if cuda[:2] < generation.first:
        return "too old"
    if generation.last and cuda[:2] > generation.last:
        return "too new"
    return "fits" if (cuda[0], 0) <= max(DRIVERS) else "unknown"


def least_driver_cuda(cuda: tuple[int, ...]) -> tuple[int, ...]:
    """What a driver must support to run a toolkit's cubins. From 11 on, the same major is enough."""
    return (cuda[0], 0) if cuda[0] >= 11 else cuda[:2]


def driver_cuda(series: int) -> tuple[int, ...] | None:
    """The newest toolkit that a driver series supports; None outside the table."""
    if not min(DRIVERS.values()) <= series <= max(DRIVERS.values()):
        return None
    return max(cuda for cuda, first in DRIVERS.items() if first <= series)
