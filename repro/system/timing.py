"""The one timer: CUDA events on a GPU, and the host's clock elsewhere. All times are in milliseconds."""

from __future__ import annotations

import contextlib
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch

Sampler = Callable[[int], float]  # takes a number of calls to make, and returns the milliseconds per call

_SAMPLE_MS = 4.0  # short calls are repeated to fill this
_LONG_MS = 10.0
_MOST_REPEATS = 200
_PILOT = 4  # calls in a row, from which the repeats of a short call are worked out


@dataclass(frozen=True)
class Timing:
    """Milliseconds for one call, over the samples."""

    median: float
    least: float
    most: float
    samples: int

    @classmethod
    def of(cls, samples: Sequence[float]) -> Timing:
        return cls(statistics.median(samples), min(samples), max(samples), len(samples))


@contextlib.contextmanager
def stopwatch(
    device: torch.device | str = "cpu", lead_cycles: int = 500_000
) -> Iterator[Callable[[], float]]:
    """Time a block. It yields a function that returns the time once the block is over.

    On a GPU only that function waits for the work. The GPU first spins for ``lead_cycles``, so that the host
    is ahead with its launches, as it is in a model.
    """
    if not str(device).startswith("cuda"):
        began = time.perf_counter()
        yield lambda: 1000 * (ended - began)
        ended = time.perf_counter()
        return
    import torch

    from repro.internals.settings import keep_gpu_busy

    def elapsed() -> float:
        end.synchronize()
        return float(start.elapsed_time(end))

    with torch.cuda.device(device):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        if lead_cycles:
            keep_gpu_busy(lead_cycles)
        start.record()
        yield elapsed
        end.record()


def sample(function: Callable[[], object], device: torch.device | str, repeats: int = 1) -> float:
    """The time for one call, from ``repeats`` calls in a row."""
    watch = stopwatch(device)
    if repeats > 1 and str(device).startswith("cuda"):
        function()  # a short call fills the queue by itself; a spin would hide the cost of its launches
        watch = stopwatch(device, lead_cycles=0)
    with watch as elapsed:
        for _ in range(repeats - 1):
            function()
        result = function()  # under fast=True, the last kernel of a result that is dropped would never run
    del result
    return elapsed() / repeats


def timed(function: Callable[[], object], device: torch.device | str, repeats: int) -> tuple[float, float]:
    """The median time of a warm function, and its spread: (slowest - fastest) / median."""
    times = Timing.of([sample(function, device) for _ in range(repeats)])
    return times.median, (times.most - times.least) / times.median


def compare(
    samplers: Mapping[str, Sampler], rounds: int, budget: float = 300.0, sample_ms: float | None = None
) -> dict[str, Timing]:
    """Time warm samplers in turns, since a GPU's clock drifts under load.

    Slow ones get fewer than ``rounds`` samples, so that each takes about ``budget`` milliseconds at most.
    Quick ones are repeated for about ``sample_ms`` in each sample.
    """
    length, first = sample_ms or _SAMPLE_MS, {name: sampler(1) for name, sampler in samplers.items()}
    # The first call counts as a sample if it was far too long for a stall of the host to matter.
    samples = {name: [ms] if ms >= _LONG_MS else [] for name, ms in first.items()}
    # One call shows only the GPU's time, and the host may take much longer. It may also have stalled.
    for name in [name for name, ms in first.items() if ms < _LONG_MS]:
        if (ms := min(first[name], samplers[name](1))) < length / (2 * _PILOT):
            ms = min(samplers[name](_PILOT) for _ in range(2))
        first[name] = ms
    names = list(samplers)
    for _ in range(rounds):
        for name in names:
            enough = 1 if first[name] > 3 * budget else min(rounds, max(3, budget / first[name]))
            if len(samples[name]) < enough:
                samples[name].append(samplers[name](min(int(length / first[name]) + 1, _MOST_REPEATS)))
        names.reverse()
    return {name: Timing.of(ms) for name, ms in samples.items()}
