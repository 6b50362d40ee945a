"""Times the guard's check of compiled models: ``python -m tools.check_compiled [NAME ...]``.

It needs what tools/audit_models.py needs. The compiler's caches are off, so each first step is a cold one.
"""

from __future__ import annotations

import contextlib
import statistics
import sys
import time
from collections import Counter
from typing import Any
from unittest import mock

import torch

import repro
from repro.compiled import checks, runs
from repro.system import timing
from tools import audit_models

_ROUNDS = 9


def _timed(owner: Any, name: str, seconds: list[float]) -> Any:
    function = getattr(owner, name)

    def wrapper(*args: Any) -> Any:
        start = time.monotonic()
        result = function(*args)
        seconds.append(time.monotonic() - start)
        return result

    return mock.patch.object(owner, name, wrapper)


def _later_step(step: audit_models.Step, context: Any) -> float:
    with context():
        return timing.sample(step, torch.device("cuda"))


def main(names: list[str]) -> None:
    torch.compiler.config.force_disable_caches = True
    audit_models.WRAPPERS.append(torch.compile)
    for name in names or audit_models.STEPS:
        torch.manual_seed(0)
        with torch.device("cuda"):
            step = audit_models.STEPS[name]()
        start, seconds = time.monotonic(), list[float]()
        with _timed(runs.Run, "_stop", seconds), _timed(checks, "pieces_of", seconds), repro.guard() as guard:
            step()
        total = time.monotonic() - start
        print(
            f"{name}: the first step takes {total:.0f} s, of which {sum(seconds):.1f} s are for checks",
            flush=True,
        )
        for finding in guard.findings:
            print(f"  {finding}")
        for reason, count in Counter(each.reason for each in guard.unchecked).items():
            print(f"  not checked: {count} kernels: {reason}")
        ratios = [
            _later_step(step, repro.guard) / _later_step(step, contextlib.nullcontext) for _ in range(_ROUNDS)
        ]
        print(
            f"  a later step takes {statistics.median(ratios):.3f} times as long as with the guard off",
            flush=True,
        )
        del step
        torch.compiler.reset()
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main(sys.argv[1:])
