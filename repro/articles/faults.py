"""The parts of an article about one wrong call: running it in several ways, its map, and their comparison."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import math
import os
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from matplotlib.colors import LinearSegmentedColormap

import repro
from repro.articles import page
from repro.articles.lab import Lab
from repro.cases import computing, runner, trial
from repro.cases.target import Target, signature_of, spelled_arguments, torch_module
from repro.oracle import Check
from repro.records import Call, Case, Measurement, Op, Result, Setup, Status, Trial, conv_call
from repro.records.case import Backend
from repro.rules import LIMIT, shapes
from repro.system import native

ERRATA = {"version": 1, "rules": [{"operation": "ConvFwd", "engine": 23, "rule_id": "x"}]}


@dataclass(frozen=True)
class Way:
    """One way to make a call."""

    function: Callable[..., Any] | None = None  # of the input and the weight; or else the backend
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


def workarounds(setup: Setup) -> dict[str, Way]:
    """Those that suit any call of its kind."""
    ways = {"torch": Way()}
    if setup.compile_mode:
        ways["not compiled"] = Way(eager=True)
    if setup.call.conv:
        ways |= {"cuDNN off": Way(flags={"cudnn": False}), "cudnn.benchmark": Way(flags={"benchmark": True})}
        if len(setup.call.input.shape) > 3:
            ways["channels-last"] = Way(channels_last=True)
    return ways | {name: replace(way, eager=way.backend != "guard") for name, way in OURS.items()}


def _channels_last(call: Call) -> Call:
    specs = {name: getattr(call, name) for name in ("input", "weight", "grad_output")}
    return replace(call, **{name: s.channels_last(s.shape, s.dtype) for name, s in specs.items() if s})


def _observe(setup: Setup, device: str, way: Way, repeats: int) -> tuple[Trial, Check | None]:
    setup = replace(
        setup, flags=replace(setup.flags, **way.flags), compile_mode=None if way.eager else setup.compile_mode
    )
    if way.channels_last:
        setup = replace(setup, call=_channels_last(setup.call))
    function = way.function
    compute = (
        (lambda o: function(o.input, o.weight))
        if function
        else computing.computation(setup.call, Target(way.backend))
    )  # type: ignore[arg-type]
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
    """In a fresh process, since torch keeps cuDNN's first choice for a shape."""
    reply = lab.call(_observe, setup, device or lab.device, way, repeats, fresh=True)
    return reply.value if reply.ok else (runner.failure(reply), None)


def show_as_torch(case: Case) -> None:
    if not isinstance(case.trigger, Setup):
        return
    call, like = case.trigger.call, signature_of(case.trigger.call)
    tensors = {"x": call.input, "w": call.weight, "bias": call.bias, "gradient": call.grad_output}
    lines = [
        f"{name} = torch.empty_strided({s.shape}, {s.strides}, dtype=torch.{s.dtype}, device={case.device!r})"
        for name, s in tensors.items()
        if s
    ]
    lines += ["bias = None"] * bool(call.conv and not call.bias)
    lines.append(f"y = {torch_module(call)}.{like}({spelled_arguments(call, like)})")
    if call.grad_output:
        wanted = "x" if call.op is Op.CONV_GRAD_INPUT else "w"
        lines.insert(-1, f"{wanted}.requires_grad_()")
        lines.append(f"torch.autograd.grad(y, {wanted}, gradient)")
    print("\n".join(lines))


def reproduce(
    lab: Lab, case: Case, function: Callable[..., Any] | None = None
) -> tuple[Result, Check | None]:
    """The verdict, and where the result is wrong."""
    device = lab.device_for(case)
    way = Way(function, case.backend)
    if (
        not isinstance(case.trigger, Setup)
        or case.symptom != "wrong"
        or runner.obstacle(case, lab.stack, device)
    ):
        result, check = lab.run(case), None
    else:
        control = (
            observe(lab, case.control, way, device=device)[0] if isinstance(case.control, Setup) else None
        )
        trigger, check = observe(lab, case.trigger, way, device=device)
        result = Result(
            case, *runner.judge(case, trigger, control), lab.stack, device, case.backend, trigger, control
        )
    if result.trigger is None:
        page.say(f"Not run: {result.reason}.", "muted")
    else:
        page.table(
            ("call", "result"),
            [
                (case.trigger, result.trigger),
                *[(f"control: {case.difference}", result.control)] * bool(result.control),
            ],
        )
    return result, check


def draw(call: Call | None, check: Check | None, title: str = "Wrong outputs") -> None:
    """Over the two outermost dimensions that tell most, with the place where an offset passes 2^31 bytes."""
    if call is None or check is None:
        page.say("There is no result to draw.", "muted")
        return
    if len(check.shape) < 2:
        page.say(check.summary())
        return
    spatial = call.conv is not None and call.op is not Op.CONV_GRAD_WEIGHT and len(check.shape) > 3
    across, down = (
        (2, 3)
        if spatial
        else sorted(sorted(range(len(check.shape)), key=lambda d: -check.shape[d])[:2])[::-1]
    )
    names = (
        ["sample", "channel", *["depth", "height", "width"][5 - len(check.shape) :]]
        if spatial
        else [f"dimension {d}" for d in range(len(check.shape))]
    )
    plot, fractions = page.axes(f"{title}: {100 * check.fraction:.3g}%"), check.map(down, across)
    colours = LinearSegmentedColormap.from_list("wrong", ["#e6f4ef", page.COLOURS["bad"]])
    extent = (0, fractions.shape[1] * check.cell[across], fractions.shape[0] * check.cell[down], 0)
    image = plot.imshow(
        100 * fractions, cmap=colours, vmin=0, vmax=100, aspect="auto", extent=extent, interpolation="nearest"
    )
    plot.figure.colorbar(image, label="% wrong")
    plot.set(
        xlabel=f"output {names[across]}",
        ylabel=f"output {names[down]}",
        xlim=(0, check.shape[across]),
        ylim=(check.shape[down], 0),
    )
    if spatial and call.conv and call.op is Op.CONV and not call.conv.transposed:
        # cuDNN works on a channels-last copy, in which depth is the outermost dimension of a sample.
        x = call.input
        line = (
            LIMIT
            / (shapes.padded_channels(x.shape[1]) * math.prod(x.shape[3:]) * x.itemsize)
            / call.conv.stride[0]
        )
        if line < check.shape[across]:
            plot.axvline(line, color="black", linestyle="--", label="2³¹ bytes into a channels-last input")
            plot.legend(loc="lower left")


def compare(
    lab: Lab, setup: Setup, ways: Mapping[str, Way], device: str | None = None
) -> tuple[Measurement, ...]:
    return tabulate({name: observe(lab, setup, way, 5, device)[0] for name, way in ways.items()})


def tabulate(trials: Mapping[str, Trial], group: str = "one call") -> tuple[Measurement, ...]:
    """A table of error, time and memory, and a plot of the times."""
    rows, figures = [], []
    tones: dict[str, page.Tone] = {}
    for name, each in trials.items():
        right = each.status is Status.RIGHT
        outcome = (
            "right"
            if right
            else f"{100 * each.wrong_fraction:.3g}% wrong"
            if each.wrong_fraction
            else str(each)[:160]
        )
        gigabytes = None if each.extra_bytes is None else each.extra_bytes / 1e9
        rows.append(
            (
                name,
                outcome,
                each.milliseconds and page.number(each.milliseconds),
                None if gigabytes is None else f"{gigabytes:.2f}",
            )
        )
        label = name if right else f"{name} (wrong)"
        tones[label] = "bad" if not right else "good" if name.startswith("repro") else "plain"
        for what, value, unit in (("time", each.milliseconds, "ms"), ("extra memory", gigabytes, "GB")):
            if value is not None:
                figures.append(Measurement(f"{group}: {what}", label, value, unit))
    page.table(("way", "result", "ms", "extra GB"), rows)
    page.bars(f"Time of {group}", {m.label: m.value for m in figures if m.unit == "ms"}, "ms", tones)
    return tuple(figures)


def _narrowed(call: Call) -> Callable[..., Any]:
    def convolve(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
        assert call.conv is not None
        y = x.new_empty(call.output_shape)
        native.load().conv_forward_int32(x, w, y, call.conv.stride, call.conv.padding, call.conv.dilation, 1)
        return y

    return convolve


def model(lab: Lab, dtype: str) -> None:
    """Our portable kernel with 32-bit and with 64-bit offsets, on a CPU."""
    if not native.available():
        page.say("Not run: the model needs the native kernels, and so a C++ compiler.", "muted")
        return
    depth = math.ceil(1.15 * LIMIT / (16 * 1282 * 722 * getattr(torch, dtype).itemsize))
    # The stride keeps the work small. The input is as large as it must be.
    call = conv_call(
        (1, 16, depth, 1282, 722), (2, 16, 1, 3, 3), dtype, stride=(1, 32, 32), channels_last=True
    )
    narrow, check = observe(lab, Setup(call), Way(_narrowed(call)), device="cpu")
    wide, _ = observe(lab, Setup(call), Way(backend="native"), device="cpu")
    page.say(f"A model of the mechanism, not a fault of this machine: {call}.", "muted")
    page.table(("offsets", "result"), [("32 bits", narrow), ("64 bits", wide)])
    draw(call, check, "Model with 32-bit offsets, wrong outputs")
