"""Two models that others wrote, with random weights, under plain torch and under the guard."""

from __future__ import annotations

import contextlib
import importlib.util
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

import repro
from repro.articles import page
from repro.articles.lab import Lab
from repro.batch import charts
from repro.cases import instruments
from repro.internals.dispatcher import TorchDispatchMode
from repro.records import Case, Measurement, Result, Verdict
from repro.records.summary import Summary
from repro.system import timing

# Takes a device. Returns the model, and a function that runs one step of it.
Build = Callable[[str], tuple[nn.Module, Callable[[], Tensor]]]

# The guard's `fast`, or None for no guard.
_WAYS = {"torch": None, "repro.guard()": False, "repro.guard(fast=True)": True}
_LAYERS_SHOWN = 12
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
        self._spans: list[tuple[str, Callable[[], float]]] = []
        self._layer, self._by_weight = "", dict[int, str]()
        layers = [(name, each) for name, each in model.named_modules() if isinstance(each, _CONVOLUTIONS)]
        self.hooks = [each.register_forward_pre_hook(self._entering(name, each)) for name, each in layers]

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
        self._spans.append((layer, milliseconds))
        return result

    def totals(self) -> dict[str, float]:
        totals: dict[str, float] = {}
        for layer, milliseconds in self._spans:
            totals[layer] = totals.get(layer, 0) + milliseconds()
        return totals


def _measure(build: Build, device: str) -> tuple[dict[str, Run], Summary]:
    place = torch.device(device)
    if place.type == "cuda":
        torch.cuda.set_device(place.index or 0)
    torch.manual_seed(0)
    model, step = build(device)
    runs, reference = {}, step().float()
    for name, fast in _WAYS.items():
        with contextlib.nullcontext() if fast is None else repro.guard(fast) as guard:
            difference = float((step().float() - reference).abs().max() / reference.abs().max())
            rerouted = sum(each.times for each in guard.reroutes) if guard else 0
            with instruments.peak_memory(place) as peak:
                milliseconds, _ = timing.timed(step, place, 5 if place.type == "cuda" else 1)
                held = peak()
            with _Timer(model) as timer:
                step()
        instruments.synchronize(place)
        for hook in timer.hooks:
            hook.remove()
        runs[name] = Run(milliseconds, held, difference, rerouted, timer.totals())
    with repro.audit() as audit:
        step()
    return runs, audit.summary()


def compare(lab: Lab, name: str, package: str, build: Build) -> Result:
    """Time the model with and without the guard. The verdict comes from an audit of torch's results."""
    case = Case(
        f"model-{name}",
        f"torch computes a call of {name} wrongly",
        advice="Call repro.guard(verify=True) once, before the model runs.",
    )
    reply = lab.call(_measure, build, lab.device, fresh=True) if importlib.util.find_spec(package) else None
    if reply is None or not reply.ok:
        reason = reply.failure if reply else f"needs {package}: `pip install {package}`"
        page.not_run(reason)
        return lab.result(case, Verdict.NOT_RUN, reason)
    runs, audited = reply.value
    in_convolutions = {way: sum(run.layers.values()) for way, run in runs.items()}
    page.rows(
        [
            {
                "way": way,
                "step, ms": charts.number(run.milliseconds),
                "convolutions, ms": charts.number(in_convolutions[way]),
                "peak memory": charts.memory(run.peak_bytes),
                "calls rerouted": run.rerouted,
                "largest difference from torch, over the largest value": f"{run.difference:.2g}",
            }
            for way, run in runs.items()
        ]
    )
    slowest = Counter(runs["torch"].layers).most_common(_LAYERS_SHOWN)
    page.table(
        ("slowest layers, ms", *runs),
        [(layer, *(charts.number(r.layers[layer]) for r in runs.values())) for layer, _ in slowest],
    )
    page.bars(f"Time in the convolutions of {name}", in_convolutions, "ms")
    times = {
        "one step": {way: run.milliseconds for way, run in runs.items()},
        "its convolutions": in_convolutions,
    }
    measured = [
        Measurement(f"{name}: {what}", way, ms, "ms") for what in times for way, ms in times[what].items()
    ]
    return lab.result(case, _verdict(audited), str(audited), measured)


def _verdict(audited: Summary) -> Verdict:
    """If a large call could not be checked, the verdict is "not run" and never "not affected"."""
    if audited.findings:
        return Verdict.AFFECTED
    return Verdict.NOT_RUN if any(each.large for each in audited.unchecked) else Verdict.NOT_AFFECTED
