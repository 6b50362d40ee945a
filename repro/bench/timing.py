"""Timing variants against each other. They take turns, since a GPU's clock drifts under load."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Mapping

import torch

from repro.records.benchmark import Timing

Sampler = Callable[[int], float]  # makes so many calls, and returns the milliseconds for one

_SAMPLE_MS = 4.0  # short calls are repeated to fill this
_MOST_REPEATS = 200


def sample(function: Callable[[], object], device: torch.device, repeats: int) -> float:
    if device.type != "cuda":
        began = time.perf_counter()
        for _ in range(repeats):
            function()
        return (time.perf_counter() - began) * 1000 / repeats
    with torch.cuda.device(device):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        if repeats > 1:
            function()  # the queue is then busy at the start, as it is in a model
        else:
            torch.cuda._sleep(500_000)  # cycles; the same, without the cost of a long call
        start.record()
        for _ in range(repeats):
            function()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / repeats


def compare(samplers: Mapping[str, Sampler], rounds: int, budget: float = 300.0) -> dict[str, Timing]:
    """The samplers have been warmed up. Slow ones get fewer samples, to stay near ``budget`` milliseconds."""
    first = {name: sampler(1) for name, sampler in samplers.items()}
    # A call that fills a sample by itself needs no second try to be measured.
    samples = {name: [ms] if ms >= _SAMPLE_MS else [] for name, ms in first.items()}
    names = list(samplers)
    for _ in range(rounds):
        for name in names:
            enough = 1 if first[name] > 3 * budget else min(rounds, max(3, budget / first[name]))
            if len(samples[name]) < enough:
                samples[name].append(samplers[name](min(int(_SAMPLE_MS / first[name]) + 1, _MOST_REPEATS)))
        names.reverse()
    return {name: Timing(statistics.median(ms), min(ms), max(ms), len(ms)) for name, ms in samples.items()}
