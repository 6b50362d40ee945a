"""``repro bench model`` and ``repro bench layer``, as tables in a notebook."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from repro.articles import page
from repro.articles.lab import Lab
from repro.batch import charts
from repro.bench import layers, measure, steps
from repro.bench.models import Model
from repro.records.benchmark import Benchmark, ModelRow

_KERNELS_SHOWN = 6


def _time_model(build: Callable[..., Any], device: str, ways: Sequence[str]) -> ModelRow:
    options = steps.Options(torch.device(device), tuple(ways), 3)
    *_, last = steps.benchmark([Model(build.__name__, build)], options)
    return last.rows[0]


def _time_layers(device: str, shape: Sequence[int]) -> Benchmark:
    rows = layers.rows(shape=shape, dtype="float32" if shape else "bfloat16")
    *_, last = layers.benchmark(rows, measure.Options(torch.device(device), ("native", "auto"), 2))
    return last


def model(lab: Lab, build: Callable[..., Any], compile: bool) -> None:
    """Time one step each way. ``build`` takes the device, and returns the model and its input."""
    row = lab.value_of(_time_model, build, lab.device, steps.WAYS if compile else ("fast",))
    if row and row.problem:
        page.not_run(row.problem)
    if not row or not row.runs:
        return
    page.rows(
        [
            {
                "way": way,
                "step, ms": charts.number(run.timing.median),
                "first call, ms": charts.number(run.first_call),
                "peak memory": charts.memory(run.peak_bytes),
                "difference from eager": f"{run.difference:.2g}",
            }
            for way, run in row.runs.items()
        ]
    )
    page.bars("One step", {way: run.timing.median for way, run in row.runs.items()}, "ms")
    longest = [
        (way, name[:80], charts.number(ms))
        for way, run in row.runs.items()
        for name, ms in list(run.kernels.items())[:_KERNELS_SHOWN]
    ]
    page.table(("way", "longest kernels", "ms"), longest)


def layer_rows(lab: Lab, shape: Sequence[int] = ()) -> None:
    """Time the memory-bound layers. A ``shape`` replaces that of each layer of its rank, in float32."""
    if result := lab.value_of(_time_layers, lab.device, shape):
        cells = []
        for row in result.rows:
            ours = "native" if "native" in row.ours else "auto"
            share, gain = row.of_floor(ours), row.speedup(ours)
            figures = (f"{share:.0%}", f"{gain:.1f}×") if share and gain else (row.problem or "wrong", None)
            cells.append((row.name, row.group, *figures))
        page.table(("layer", "pass", "share of a copy's speed", "against torch"), cells)
