"""Times grids and transports, and keeps the fastest."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import torch

from repro.pencil import transports
from repro.pencil.agreement import agreement
from repro.pencil.decomposition import Decomposition, Device
from repro.pencil.geometry import grids
from repro.system import timing

_CYCLE = (("x", "y"), ("y", "z"), ("z", "y"), ("y", "x"))


def autotune(
    global_shape: Sequence[int],
    dtype: torch.dtype = torch.float32,
    device: Device = "cpu",
    *,
    backends: Sequence[str] | None = None,
    repeats: int = 3,
    **options: Any,
) -> Decomposition:
    """The fastest decomposition for the four transposes. ``options`` are those of ``Decomposition``.

    Its ``timings`` hold the seconds for each backend and grid, or why that was skipped.
    """
    first = Decomposition(global_shape, **options)
    if repeats < 1:
        raise ValueError(f"repeats is {repeats}; expected 1 or more")
    timings: dict[tuple[str, tuple[int, int]], float | str] = {}
    for backend, grid in itertools.product(backends or transports.BACKENDS[1:], grids(first.ranks)):
        try:
            candidate = Decomposition(global_shape, grid, backend, **options)
            timings[backend, grid] = _time(candidate, dtype, device, repeats)
        except transports.LostRank:
            raise
        except (RuntimeError, ValueError) as error:  # raised on all ranks alike
            timings[backend, grid] = str(error)
    ran = {key: seconds for key, seconds in timings.items() if isinstance(seconds, float)}
    if not ran:
        reasons = "; ".join(map(str, dict.fromkeys(timings.values())))
        raise RuntimeError(f"no transport can do this size: {reasons}")
    backend, grid = min(ran, key=ran.__getitem__)
    best = Decomposition(global_shape, grid, backend, **options)
    best.timings = timings
    return best


def _time(decomposition: Decomposition, dtype: torch.dtype, device: Device, repeats: int) -> float:
    world, nanoseconds = decomposition._world, []
    with agreement(world) as description:
        local = decomposition.empty("x", dtype, device).zero_()
        description.append(str(dtype))
    for _ in range(repeats + 1):
        with timing.stopwatch(local.device) as milliseconds:
            for source, target in _CYCLE:
                local = decomposition.transpose(local, source, target)
        nanoseconds.append(round(1e6 * milliseconds()))
    return min(world.maxima(nanoseconds[1:])) / 1e9
