"""Times steps whose calls are followed, for a NaN or a record: ``python -m tools.follow_costs [NAME ...]``.

It needs a GPU, and what ``tools.audit_models`` needs. The audit's checks of a first step are left out.
"""

from __future__ import annotations

import sys
import time

import torch

from repro.records import runs
from repro.trace.following import Follower
from repro.trace.nans import FirstNan
from repro.trace.recorder import Recorder
from tools.audit_models import STEPS, Step

_SECONDS = 0.5  # of steps for each figure, and at least two steps


def timed(step: Step, count: int, follower: Follower | None = None) -> float:
    """Seconds for one step, after one to warm up."""
    if follower:
        follower.start()
    step()
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(count):
        step()
    if follower:
        follower.stop()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / count


def main(names: list[str]) -> None:
    print("model | plain ms | first NaN | recording | MB a step | calls a step")
    for name in names or STEPS:
        torch.manual_seed(0)
        with torch.device("cuda"):
            step = STEPS[name]()
        count, sizes = max(int(_SECONDS / timed(step, 1)), 2), list[int]()
        recorder = Recorder(lambda part, sizes=sizes: sizes.append(len(runs.packed(part))))  # type: ignore[misc]
        plain = timed(step, count)
        followers = FirstNan(lambda origin: print(f"  a NaN ended the timing: {origin.text}")), recorder
        nan, recording = (f"{100 * (timed(step, count, each) / plain - 1):+.0f}%" for each in followers)
        stored = f"{sum(sizes) / (count + 1) / 1e6:.2f} | {recorder.calls // (count + 1)}"
        print(f"{name} | {1e3 * plain:.1f} | {nan} | {recording} | {stored}", flush=True)
        torch.backends.cudnn.benchmark = False
        del step
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main(sys.argv[1:])
