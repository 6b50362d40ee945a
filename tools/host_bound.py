"""Times the models whose steps wait for the host, beside eager torch: ``python -m tools.host_bound``.

It needs what tools/audit_models.py needs.
"""

from __future__ import annotations

import contextlib
import functools
import statistics
import time
from typing import Any

import torch

import repro
from tools import audit_models

_STEPS_IN_A_SAMPLE = {"llama-token": 5, "sdxl-unet": 1}
_SECONDS = 8  # for each model
_WAYS: dict[str, Any] = {
    "eager": contextlib.nullcontext,
    "guard": repro.guard,
    "fast": functools.partial(repro.guard, fast=True),
}


def _seconds(step: audit_models.Step, way: str, count: int) -> float:
    with _WAYS[way]():
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(count):
            step()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) / count


def main() -> None:
    for name, count in _STEPS_IN_A_SAMPLE.items():
        torch.manual_seed(0)
        with torch.device("cuda"):
            step = audit_models.STEPS[name]()
        for way in _WAYS:
            _seconds(step, way, 3)  # plans and tunes
        rounds, deadline = [], time.monotonic() + _SECONDS
        while time.monotonic() < deadline:
            rounds.append({way: _seconds(step, way, count) for way in _WAYS})
        for way in _WAYS:
            milliseconds = 1000 * statistics.median(each[way] for each in rounds)
            speed = statistics.median(each["eager"] / each[way] for each in rounds)
            print(
                f"{name}, {way}: {milliseconds:.2f} ms, {speed:.3f}× eager, in {len(rounds)} rounds",
                flush=True,
            )


if __name__ == "__main__":
    main()
