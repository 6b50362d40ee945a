"""Making one call in several ways (plain torch, workarounds, our backends), and comparing them."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

import repro
from repro.articles import page
from repro.articles.lab import Lab, Measurements
from repro.batch import charts
from repro.cases import functions, runner, trial
from repro.cases.target import Target
from repro.oracle import Check
from repro.records import Measurement, Setup, Status, Trial, signature
from repro.records.case import Backend
from repro.watch.guards import guard_for_timing

# An errata file lists engines (cuDNN's kernels) that must not be used. Engine 23 has the conv3d fault.
ERRATA = {"version": 1, "rules": [{"operation": "ConvFwd", "engine": 23, "rule_id": "x"}]}


@dataclass(frozen=True)
class Way:
    """One way to make a call."""

    function: Callable[..., Any] | None = None  # takes the input and the weight; None uses the backend
    backend: Backend = "torch"
    flags: Mapping[str, bool] = dataclasses.field(default_factory=dict)
    channels_last: bool = False  # the operands are in that layout already
    errata: Mapping[str, Any] | None = None  # for CUDNN_ERRATA_JSON_FILE
    eager: bool = False  # leave out the case's torch.compile


OURS = {
    'repro, backend="split"': Way(backend="split"),
    'repro, backend="native"': Way(backend="native"),
    "repro.guard()": Way(backend="guard"),
}
GUARDS = {"repro.guard()": False, "repro.guard(fast=True)": True}  # the value of `fast`


def guarded(way: str) -> contextlib.AbstractContextManager[Any]:
    """The guard that ``way`` names. Any other way runs unguarded."""
    return guard_for_timing(GUARDS[way]) if way in GUARDS else contextlib.nullcontext()


def start_on(device: str) -> torch.device:
    """Make the device the current one, and seed torch so that a model gets the same weights each time."""
    if (place := torch.device(device)).type == "cuda":
        torch.cuda.set_device(place.index or 0)
    torch.manual_seed(0)
    return place


def workarounds(setup: Setup) -> dict[str, Way]:
    """Plain torch, the workarounds that apply to this kind of call, and our backends."""
    ways = {"torch": Way()}
    if setup.compile_mode:
        ways["not compiled"] = Way(eager=True)
    if setup.call.stored.conv:
        ways |= {"cuDNN off": Way(flags={"cudnn": False}), "cudnn.benchmark": Way(flags={"benchmark": True})}
        if len(setup.call.args.input.shape) > 3:
            ways["channels-last"] = Way(channels_last=True)
    ways |= {name: replace(way, eager=way.backend != "guard") for name, way in OURS.items()}
    if not setup.is_exact:  # few layers have a kernel of ours, and the guard takes it if so
        del ways['repro, backend="native"']
    return ways


def _observe(setup: Setup, device: str, way: Way, repeats: int) -> tuple[Trial, Check | None]:
    call, mode = setup.call, None if way.eager else setup.compile_mode
    if way.channels_last:
        operands = {name: spec for name, spec in call.tensors() if name != "bias"}
        call = call.but(**{name: x.channels_last(x.shape, x.dtype) for name, x in operands.items()})
    setup = replace(setup, call=call, flags=replace(setup.flags, **way.flags), compile_mode=mode)
    if function := way.function:
        compute = lambda args: function(*signature.tensors_of(args)[:2])  # noqa: E731
    else:
        compute = functions.computation(call, Target(way.backend))
    with contextlib.ExitStack() as stack:
        if way.errata:
            file = stack.enter_context(tempfile.NamedTemporaryFile("w", suffix=".json"))
            print(json.dumps(way.errata), file=file, flush=True)
            os.environ["CUDNN_ERRATA_JSON_FILE"] = file.name
        if way.backend == "guard":
            stack.enter_context(repro.guard())
        return trial.observe(setup, device, compute, repeats=repeats)


def observe(
    lab: Lab, setup: Setup, way: Way, repeats: int = 0, device: str | None = None
) -> tuple[Trial, Check | None]:
    """Run and check one way. It gets a fresh process, since torch keeps cuDNN's first choice for a shape."""
    if not setup.is_exact:  # its check imports this, which takes seconds
        lab.child.share("torch._dynamo")
    reply = lab.call(_observe, setup, device or lab.device, way, repeats, fresh=True)
    return reply.value if reply.ok else (runner.failure(reply), None)


def compare(lab: Lab, setup: Setup, ways: Mapping[str, Way], device: str | None = None) -> Measurements:
    """Check and time each way, and show the outcome."""
    return tabulate({name: observe(lab, setup, way, 5, device)[0] for name, way in ways.items()})


def tabulate(trials: Mapping[str, Trial], subject: str = "one call") -> Measurements:
    """Show a table of each way's result, time and memory, and a chart of the times."""
    rows, measurements = [], list[Measurement]()
    for name, each in trials.items():
        measured = measurements_of(each, name, subject)
        cells = {m.unit: charts.quantity(m.value, m.unit) for m in measured}
        rows.append((name, _outcome(each), cells.get("ms"), cells.get("GB")))
        measurements += measured
    page.table(("way", "result", "time", "extra memory"), rows)
    page.bars(f"Time of {subject}", {m.label: m.value for m in measurements if m.unit == "ms"}, "ms")
    return tuple(measurements)


def measurements_of(each: Trial, name: str, subject: str = "one call") -> Measurements:
    label = name if each.status is Status.RIGHT else name + charts.WRONG
    return costs(subject, label, each.milliseconds, "extra", each.extra_bytes)


def costs(subject: str, label: str, ms: float | None, memory: str, size: int | None) -> Measurements:
    """A time and a size in bytes, each if it was measured. ``memory`` says which: "extra" or "peak"."""
    figures = ("time", ms, "ms"), (f"{memory} memory", size and size / 1e9, "GB")
    measured = [(what, value, unit) for what, value, unit in figures if value is not None]
    return tuple(Measurement(f"{subject}: {what}", label, value, unit) for what, value, unit in measured)


def _outcome(each: Trial) -> str:
    if each.status is Status.RIGHT:
        return "right"
    return f"{100 * each.wrong_fraction:.3g}% wrong" if each.wrong_fraction else str(each)[:160]
