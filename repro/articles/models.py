"""Two models that others wrote, with random weights, under plain torch and under the guard."""

from __future__ import annotations

import contextlib
import importlib.util
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

import repro
from repro.articles import page
from repro.articles.lab import Lab
from repro.batch import charts
from repro.cases import instruments
from repro.records import Case, Measurement, Result, Verdict
from repro.records.summary import Summary
from repro.system import timing

Build = Callable[
    [str], tuple[nn.Module, Callable[[], Tensor]]
]  # given a device: the model, and one step of it

# The guard's `fast`, or None for no guard.
_WAYS = {"torch": None, "repro.guard()": False, "repro.guard(fast=True)": True}
_LAYERS_SHOWN = 12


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
        layers = [
            (name, each) for name, each in model.named_modules() if isinstance(each, nn.modules.conv._ConvNd)
        ]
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
    result = Result(case, Verdict.NOT_RUN, f"needs {package}: `pip install {package}`", lab.stack, lab.device)
    reply = lab.call(_measure, build, lab.device, fresh=True) if importlib.util.find_spec(package) else None
    if reply is None or not reply.ok:
        result = replace(result, reason=f"{reply.ending.value}: {reply.detail}") if reply else result
        page.not_run(result.reason)
        return result
    runs, audited = reply.value
    in_convolutions = {way: sum(run.layers.values()) for way, run in runs.items()}
    page.table(
        (
            "way",
            "step, ms",
            "convolutions, ms",
            "peak memory",
            "calls rerouted",
            "largest difference from torch, over the largest value",
        ),
        [
            (
                way,
                page.number(r.milliseconds),
                page.number(in_convolutions[way]),
                r.peak_bytes and charts.quantity(r.peak_bytes / 1e9, "GB"),
                r.rerouted,
                f"{r.difference:.2g}",
            )
            for way, r in runs.items()
        ],
    )
    slowest = Counter(runs["torch"].layers).most_common(_LAYERS_SHOWN)
    page.table(
        ("slowest layers, ms", *runs),
        [(layer, *(page.number(r.layers[layer]) for r in runs.values())) for layer, _ in slowest],
    )
    page.bars(f"Time in the convolutions of {name}", in_convolutions, "ms")
    measurements = [
        Measurement(f"{name}: one step", way, run.milliseconds, "ms") for way, run in runs.items()
    ]
    measurements += [
        Measurement(f"{name}: its convolutions", way, ms, "ms") for way, ms in in_convolutions.items()
    ]
    return replace(result, verdict=_verdict(audited), reason=str(audited), measurements=tuple(measurements))


def _verdict(audited: Summary) -> Verdict:
    """A large call that could not be checked leaves the question open."""
    if audited.findings:
        return Verdict.AFFECTED
    return Verdict.NOT_RUN if any(each.large for each in audited.unchecked) else Verdict.NOT_AFFECTED
