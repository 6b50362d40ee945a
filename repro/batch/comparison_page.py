"""A comparison as one HTML page, and its two plots."""

from __future__ import annotations

import base64
import io
import math
from collections.abc import Callable
from typing import Any

from matplotlib.figure import Figure

from repro.batch import templates
from repro.display import BLUE, GREEN, GREY, ORANGE
from repro.records.comparison import Comparison, Process

_FLOOR = 1e-9  # where a drift of 0 is drawn
_MOST_PLOTTED = 4  # processes


def render(comparison: Comparison) -> str:
    ranked = sorted(comparison.processes, key=lambda x: (x.first != comparison.first, not x.first))
    plots = [(x, _image(along_layers, x), _image(along_steps, x)) for x in ranked[:_MOST_PLOTTED] if x.steps]
    values = {"comparison": comparison, "processes": ranked, "plots": plots}
    return templates.render(
        "comparison.html.jinja", title="repro compare", headline=comparison.headline, **values
    )


def _image(draw: Callable[[Any, Process], None], process: Process) -> str:
    figure, data = Figure(figsize=(5, 3.2), layout="constrained"), io.BytesIO()
    draw(figure.subplots(), process)
    figure.savefig(data, format="png", dpi=200)
    return f"data:image/png;base64,{base64.b64encode(data.getvalue()).decode()}"


def along_layers(axes: Any, process: Process) -> None:
    layers, first = process.layers, process.first
    for label, colour in (("forward", BLUE), ("backward", GREEN), ("update", GREY)):
        phases = ["backward" if x.phase == "recompute" else x.phase for x in layers]
        if label in phases:
            own = [
                max(x.drift, _FLOOR) if phase == label else math.nan
                for x, phase in zip(layers, phases, strict=True)
            ]
            axes.plot(own, ".-", color=colour, label=label, lw=1)
    axes.step(
        range(len(layers)),
        [x.rounding for x in layers],
        "--",
        where="mid",
        color="#555",
        lw=1,
        label="rounding",
    )
    if first and first.step == process.layers_step:
        place = first.layer, first.backward
        alike = [n for n, x in enumerate(layers) if (x.layer, x.phase == "backward") == place]
        if marked := [n for n in alike if layers[n].drift >= first.drift] or alike:
            axes.axvline(marked[0], color=ORANGE, lw=1.5, label="they part")
    _finish(axes, f"layers of step {process.layers_step}, in the order in which they ran")


def along_steps(axes: Any, process: Process) -> None:
    steps, style = [x.step for x in process.steps], ".-" if len(process.steps) < 100 else "-"
    axes.plot(steps, [max(x.largest, _FLOOR) for x in process.steps], style, color=GREY, label="largest")
    axes.plot(steps, [max(x.median, _FLOOR) for x in process.steps], style, color=BLUE, label="median")
    if process.first:
        axes.axvline(process.first.step, color=ORANGE, lw=1.5, label="they part")
    _finish(axes, "step")


def _finish(axes: Any, label: str) -> None:
    axes.set(yscale="log", ylim=(_FLOOR / 2, 5), xlabel=label, ylabel="relative difference")
    axes.set_yticks([_FLOOR, 1e-6, 1e-4, 1e-2, 1], ["0", "1e-6", "1e-4", "1%", "100%"])
    axes.locator_params(axis="x", integer=True, min_n_ticks=1)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(
        fontsize=8, frameon=False, ncols=5, loc="lower left", bbox_to_anchor=(-0.1, 1), columnspacing=1
    )
