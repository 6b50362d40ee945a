"""Times whole models beside torch.compile: ``python -m tools.time_models NAME[:WAY,WAY] ...``.

The names are those of audit_models.py and unseen_models.py. The ways are compiled, fast, both and
guard, and by default the first two; eager torch is always timed. Each model has a process of its own. They
all compile at once, and are then timed in turn. A sample is three steps in a row, and ends once the results
have been read.
"""

from __future__ import annotations

import contextlib
import functools
import multiprocessing
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

import repro
from repro.bench.steps import read, warm_up
from tools import audit_models, unseen_models

_STEPS_IN_A_SAMPLE, _ROUNDS = 3, 3


def _guard(way: str) -> Any:
    return contextlib.nullcontext() if way in ("eager", "compiled") else repro.guard(fast=way != "guard")


def wait_for(results: Any) -> None:
    """Waits until each tensor has been computed, in torch's layout."""
    read(list(filter(torch.is_tensor, tree_leaves(results))))
    torch.cuda.synchronize()


def _milliseconds(step: audit_models.Step, way: str, count: int) -> float:
    with _guard(way):
        start = time.perf_counter()
        for _ in range(count):
            results = None
            results = step()
        wait_for(results)
        return 1000 * (time.perf_counter() - start) / count


def _prepared(name: str, ways: list[str]) -> dict[str, audit_models.Step]:
    steps = {}
    for way in sorted(
        ways, key=lambda each: each != "fast"
    ):  # the first guard drops what was compiled before
        audit_models.WRAPPERS[:] = [lambda model: torch.compile(model, dynamic=False)] * (
            way in ("compiled", "both")
        )
        torch.manual_seed(0)
        with torch.device("cuda"):
            steps[way] = (audit_models.STEPS | unseen_models.STEPS)[name]()
        with repro.ops.override(autotune=False, checks=False):  # the GPU is not idle yet
            _milliseconds(steps[way], way, 1)
        torch.cuda.empty_cache()
    return steps


def _time(name: str, ways: list[str], ready: Any, turn: Any) -> None:
    try:
        steps = _prepared(name, ["eager", *ways])
    finally:
        ready.wait()
    with turn:
        for way in (each for each in steps if each in ("fast", "both")):
            warm_up(functools.partial(_milliseconds, steps[way], way, 1))
        peaks, held = {}, torch.cuda.memory_allocated()
        for way, step in steps.items():
            torch.cuda.reset_peak_memory_stats()
            _milliseconds(step, way, 1)
            peaks[way] = (torch.cuda.max_memory_allocated() - held) / 1e9
        rounds = [
            {
                way: _milliseconds(step, way, _STEPS_IN_A_SAMPLE)
                for way, step in steps.items()
                if way not in ("eager", "guard")
            }
            for _ in range(_ROUNDS)
        ]
        times = {way: statistics.median(each[way] for each in rounds) for way in rounds[0]}
        times |= {
            way: _milliseconds(steps[way], way, _STEPS_IN_A_SAMPLE) for way in steps if way not in times
        }
        print(name, *(f"| {way} {ms:.1f} ms, {peaks[way]:.2f} GB" for way, ms in times.items()), flush=True)
        torch.cuda.empty_cache()


def in_turns(function: Callable[..., None], jobs: list[tuple[Any, ...]]) -> None:
    """Each job has a process. The function also gets a barrier for all of them, and a lock."""
    context = multiprocessing.get_context("fork")
    ready, turn = context.Barrier(len(jobs)), context.Lock()
    processes = [context.Process(target=function, args=(*job, ready, turn)) for job in jobs]
    for process in processes:
        process.start()
    for process in processes:
        process.join()


def main(asked: list[str]) -> None:
    pairs = (each.partition(":")[::2] for each in asked)
    in_turns(_time, [(name, (ways or "compiled,fast").split(",")) for name, ways in pairs])


if __name__ == "__main__":
    main(sys.argv[1:])
