"""The memory that a call takes and the kernels that it runs, measured in its own process."""

from __future__ import annotations

import contextlib
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import psutil
import torch

from repro.system.memory import free_gpu_bytes

_cap: int | None = None


def cap_memory(device: torch.device, limit: int | None) -> None:
    """Keep this process within ``limit`` bytes. On a GPU that includes cuDNN's workspace."""
    global _cap
    before, _cap = _cap, limit
    if limit != before and device.type == "cuda":
        total = torch.cuda.get_device_properties(device).total_memory
        torch.cuda.set_per_process_memory_fraction(min((limit or total) / total, 1.0), device.index or 0)


def free_bytes(device: torch.device | str) -> int:
    if torch.device(device).type == "cuda":
        held, free = torch.cuda.memory_allocated(device), free_gpu_bytes(device)
    else:
        held, free = 0, psutil.virtual_memory().available
        with contextlib.suppress(OSError, ValueError):  # a container's own limit; "max" if it has none
            free = min(free, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return int(free if _cap is None else min(free, _cap - held))


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


@contextlib.contextmanager
def peak_memory(device: torch.device) -> Iterator[Callable[[], int | None]]:
    """Gives a function for the most bytes held beyond those at the start; None on the CPU."""
    if device.type != "cuda":
        yield lambda: None
        return
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    yield lambda: torch.cuda.max_memory_allocated(device) - before


@contextlib.contextmanager
def profiler(device: torch.device) -> Iterator[Any]:
    """Records a GPU's kernels, or on the CPU torch's operators."""
    activity: dict[str, Any] = {"use_device": "cuda", "use_cpu": False} if device.type == "cuda" else {}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        with torch.autograd.profiler.profile(**activity, use_kineto=True) as profile:
            yield profile


def kernel_names(profile: Any, device: torch.device) -> tuple[str, ...]:
    """What a finished ``profiler`` saw, the longest-running first."""
    spent: Counter[str] = Counter()
    for event in profile.kineto_results.events() if profile.kineto_results else ():
        if event.device_type().name == device.type.upper():
            spent[event.name()] += event.duration_ns()
    return tuple(name for name, _ in spent.most_common())
