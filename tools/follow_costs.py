"""Times steps under ``repro audit --nan`` and ``repro record``: ``python -m tools.follow_costs [NAME ...]``.

It needs a GPU, and what ``tools.audit_models`` needs. That times the audit's checks of a first step, which
are left out here.
"""

from __future__ import annotations

import math
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import torch

import repro
from repro.records import runs
from repro.watch.recordings import Recording
from tools.audit_models import STEPS, Step

_SECONDS = 0.15  # of steps in one lap, and at least one step
_LAPS, _LONG_LAPS = 5, 2  # of which the fastest counts; fewer where one step is longer than a lap


class _AllKinds(set[object]):
    def __contains__(self, kind: object) -> bool:
        return True


def lap(step: Step, count: int) -> float:
    """Seconds for one step."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(count):
        step()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / count


def largest_step(file: Path) -> int:
    """In bytes."""
    sizes, packer = Counter[int](), runs.Packer()
    for part in runs.read(file):
        if isinstance(part, runs.Part):
            sizes[part.notes.step] += len(packer.packed(part))
    return max(sizes.values())


def row(name: str, step: Step) -> str:
    step()
    seconds = lap(step, 1)
    count, laps = math.ceil(_SECONDS / seconds), _LAPS if seconds < _SECONDS else _LONG_LAPS

    def fastest() -> float:
        return min(lap(step, count) for _ in range(laps))

    plain = fastest()
    with tempfile.TemporaryDirectory() as folder:
        with repro.audit(folder, nan=True) as audit:
            audit.ledger.done = _AllKinds()  # type: ignore[assignment]
            step()
            audited = fastest()
        recording = Recording(folder)
        step()
        recorded = fastest()
        recording.close()
        stored = largest_step(*Path(folder).glob(f"*{runs.SUFFIX}"))
    summary, plain = recording.summary(), min(plain, lap(step, count))
    costs = (f"{100 * (each / plain - 1):+.0f}%" for each in (audited, recorded))
    cells = (
        name,
        f"{1e3 * plain:.1f}",
        *costs,
        f"{stored / 1e6:.2f}",
        (summary.checked or 0) // (count * laps + 1),
    )
    cut_short = (f"  the timing was cut short: {each}" for each in (*audit.findings, *summary.unchecked))
    return "\n".join([" | ".join(map(str, cells)), *cut_short])


def main(names: list[str]) -> None:
    print("model | plain ms | first NaN | recording | MB in the largest step | calls a step")
    for name in names or STEPS:
        torch.manual_seed(0)
        with torch.device("cuda"):
            step = STEPS[name]()
        print(row(name, step), flush=True)
        torch.backends.cudnn.benchmark = False
        del step
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main(sys.argv[1:])
