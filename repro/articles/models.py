"""Models with random weights under plain torch and under the guard, and ``repro bench`` as tables."""

from __future__ import annotations

import importlib.util
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

import repro
from repro.articles import page, ways
from repro.articles.lab import Lab, inconclusive, measurements
from repro.batch import charts
from repro.bench import measure, steps, workloads
from repro.bench.models import Model
from repro.cases import instruments
from repro.internals.dispatcher import TorchDispatchMode
from repro.records import Case, Result, Verdict
from repro.records.benchmark import Benchmark, ModelRow
from repro.records.summary import Summary
from repro.system import timing

# Takes a device. Returns the model, and a function that runs one step of it.
Build = Callable[[str], tuple[nn.Module, Callable[[], Tensor]]]

ON_THE_CPU = "The model ran on the CPU, and a GPU runs other kernels."
_LAYERS_SHOWN = 12
_KERNELS_SHOWN = 6
_CONVOLUTIONS = nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d


@dataclass(frozen=True)
class Run:
    milliseconds: float
    peak_bytes: int | None
    difference: float  # the largest difference from torch's result, relative to its largest value
    rerouted: int
    layers: dict[str, float]  # milliseconds in each layer's convolutions


class _Timer(TorchDispatchMode):
    """Times each convolution. A backward call is matched to its layer by the weight's address."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.spans: dict[str, list[Callable[[], float]]] = defaultdict(list)  # stopwatches, by layer
        self._layer, self._by_weight = "", dict[int, str]()
        convs = [(name, each) for name, each in model.named_modules() if isinstance(each, _CONVOLUTIONS)]
        self.hooks = [each.register_forward_pre_hook(self._entering(name, each)) for name, each in convs]

    def _entering(self, name: str, layer: Any) -> Callable[..., None]:
        return lambda *_: setattr(self, "_layer", f"{name} ({layer.in_channels}→{layer.out_channels})")

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten.convolution.default:
            layer = self._by_weight[args[1].data_ptr()] = self._layer
        elif func is torch.ops.aten.convolution_backward.default:
            layer = self._by_weight[args[2].data_ptr()]
        else:
            return func(*args, **(kwargs or {}))
        with timing.stopwatch(args[0].device, lead_cycles=1_000_000) as milliseconds:
            result = func(*args, **(kwargs or {}))
        self.spans[layer].append(milliseconds)
        return result


def _measure(build: Build, device: str) -> tuple[dict[str, Run], Summary]:
    place = ways.start_on(device)
    model, step = build(device)
    runs, reference = {}, step().float()
    for name in ("torch", *ways.GUARDS):
        with ways.guarded(name) as guard:
            difference = float((step().float() - reference).abs().max() / reference.abs().max())
            rerouted = sum(each.times for each in guard.reroutes) if guard else 0
            if place.type == "cuda":
                steps.warm_up(step)
            with instruments.peak_memory(place) as peak:
                milliseconds, _ = timing.timed(step, place, 5 if place.type == "cuda" else 1)
                held = peak()
            with _Timer(model) as timer:
                if place.type == "cuda":  # the timer ends chains elsewhere, so they need other kernels
                    steps.warm_up(step)
                    timer.spans.clear()
                step()
        instruments.synchronize(place)
        for hook in timer.hooks:
            hook.remove()
        totals = {layer: sum(span() for span in spans) for layer, spans in timer.spans.items()}
        runs[name] = Run(milliseconds, held, difference, rerouted, totals)
    with repro.audit() as audit:
        step()
    return runs, audit.summary()


def case_of(name: str) -> Case:
    """The case that an audit of a model decides."""
    advice = "Call repro.guard(verify=True) once, before the model runs."
    label = re.sub(r"[^A-Za-z0-9_.-]+", "-", name)[:90]
    return Case(f"model-{label}", f"torch computes a call of {name} wrongly", advice=advice)


def heading(name: str, full: bool) -> None:
    page.heading(f"At full size: {name}" if full else f"A small stand-in for {name}")


def compare(lab: Lab, name: str, package: str, build: Build, full: bool) -> Result:
    """Time the model with and without the guard. The verdict comes from an audit of torch's results.

    Unless it is ``full``, the model is a small stand-in, which clears no stack and whose times are noise.
    """
    case = case_of(name)
    reply = lab.call(_measure, build, lab.device, fresh=True) if importlib.util.find_spec(package) else None
    if reply is None or not reply.ok:
        reason = reply.failure if reply else f"needs {package}: `pip install {package}`"
        page.not_run(reason)
        return lab.result(case, Verdict.NOT_RUN, reason)
    runs, audited = reply.value
    heading(name, full)
    difference = "largest difference from torch, over the largest value"
    if not full:
        compared = [(way, run.rerouted, f"{run.difference:.2g}") for way, run in runs.items()]
        page.table(("way", "calls rerouted", difference), compared)
        small = f"Only a small stand-in for {name} ran. The real one needs a GPU, and `size` auto or full."
        return inconclusive(lab.result(case, verdict_of(audited), str(audited)), small)
    in_steps = {way: run.milliseconds for way, run in runs.items()}
    rows = []
    for way, run in runs.items():
        costs = charts.number(run.milliseconds), charts.memory(run.peak_bytes)
        rows.append((way, *costs, run.rerouted, f"{run.difference:.2g}"))
    page.table(("way", "step, ms", "peak memory", "calls rerouted", difference), rows)
    slowest = Counter(runs["torch"].layers).most_common(_LAYERS_SHOWN)
    by_layer = [(layer, *(charts.number(r.layers[layer]) for r in runs.values())) for layer, _ in slowest]
    page.bars(f"Time of one step of {name}", in_steps, "ms")
    page.table(("slowest convolutions, ms", *runs), by_layer)
    page.say(
        "With `fast=True`, a convolution's time includes the fused chain of calls that feeds it.", "muted"
    )
    measured = measurements(f"{name}: one step", in_steps)
    result = lab.result(case, verdict_of(audited), str(audited), measured)
    return result if lab.has_gpu else inconclusive(result, ON_THE_CPU)


def verdict_of(audited: Summary) -> Verdict:
    """If nothing was checked, or a large call was not, the verdict is "not run" and never "not affected"."""
    if audited.findings:
        return Verdict.AFFECTED
    has_gaps = not audited.checked or any(each.large for each in audited.unchecked)
    return Verdict.NOT_RUN if has_gaps else Verdict.NOT_AFFECTED


def _time_model(build: Callable[..., Any], device: str, chosen: Sequence[str]) -> ModelRow:
    options = steps.Options(torch.device(device), tuple(chosen), 3)
    *_, last = steps.benchmark([Model(build.__name__, build)], options)
    return last.rows[0]


def _time_layers(device: str, shape: Sequence[int]) -> Benchmark:
    rows = workloads.layer_rows(shape=shape, dtype="float32" if shape else "bfloat16")
    *_, last = measure.benchmark(rows, measure.Options(torch.device(device), ("native", "auto"), 2))
    return last


def bench_model(lab: Lab, build: Callable[..., Any], compile: bool, full: bool) -> None:
    """Time one step each way. ``build`` takes the device, and returns the model and its input."""
    row = lab.value_of(_time_model, build, lab.device, steps.WAYS if compile else ("fast",))
    if row and row.problem:
        page.not_run(row.problem)
    if not row or not row.runs:
        return
    heading("the block", full)
    rows = []
    for way, run in row.runs.items():
        times = charts.number(run.timing.median), charts.number(run.first_call)
        rows.append((way, *times, charts.memory(run.peak_bytes), f"{run.difference:.2g}"))
    page.table(("way", "step, ms", "first call, ms", "peak memory", "difference from eager"), rows)
    if full:
        page.bars("One step", {way: run.timing.median for way, run in row.runs.items()}, "ms")
    longest = [
        (way, name[:80], charts.number(ms))
        for way, run in row.runs.items()
        for name, ms in list(run.kernels.items())[:_KERNELS_SHOWN]
    ]
    page.table(("way", "longest kernels", "ms"), longest)


def bench_layers(lab: Lab, shape: Sequence[int] = ()) -> None:
    """Time the memory-bound layers. A ``shape`` replaces that of each layer of its rank, in float32."""
    if result := lab.value_of(_time_layers, lab.device, shape):
        heading("these layers", not shape)
        cells = []
        for row in result.rows:
            ours = "native" if "native" in row.ours else "auto"
            share, gain = row.of_floor(ours), row.speedup(ours)
            figures = (f"{share:.0%}", f"{gain:.1f}×") if share and gain else (row.problem or "wrong", None)
            cells.append((row.name, row.group, *figures))
        page.table(("layer", "pass", "share of a copy's speed", "against torch"), cells)
