"""A picture of where in a result the wrong values are."""

from __future__ import annotations

import math

from matplotlib.colors import LinearSegmentedColormap

from repro.articles import page
from repro.display import ORANGE
from repro.oracle import Check
from repro.records import Call


def draw(call: Call | None, check: Check | None, title: str = "Wrong outputs") -> None:
    """The share of wrong values over two dimensions: a convolution's outer spatial ones, or the longest."""
    if call is None or check is None:
        page.say("There is no picture, since no result was compared value by value.", "muted")
        return
    if check.ok or len(check.shape) < 2:
        page.say(f"There is no picture, since {check.summary()}." if check.ok else check.summary(), "muted")
        return
    rank = len(check.shape)
    if call.stored.op in ("conv", "conv_grad_input") and rank > 3:
        names, down, across = ["sample", "channel", *["depth", "height", "width"][5 - rank :]], 3, 2
    else:
        names = [f"dimension {dim}" for dim in range(rank)]
        down, across = sorted(sorted(range(rank), key=lambda dim: -check.shape[dim])[:2])
    plot, fractions = page.axes(f"{title}: {100 * check.fraction:.3g}%"), check.map(down, across)
    colours = LinearSegmentedColormap.from_list("wrong", ["#e6f4ef", ORANGE])
    extent = (0, fractions.shape[1] * check.cell[across], fractions.shape[0] * check.cell[down], 0)
    image = plot.imshow(
        100 * fractions, cmap=colours, vmin=0, vmax=100, aspect="auto", extent=extent, interpolation="nearest"
    )
    plot.figure.colorbar(image, label="% of values wrong")
    plot.set(xlabel=f"output {names[across]}", xlim=(0, check.shape[across]))
    plot.set(ylabel=f"output {names[down]}", ylim=(check.shape[down], 0))
    if (position := _overflow_position(call)) < check.shape[across]:
        plot.axvline(position, color="black", linestyle="--", label="the input passes 2³¹ bytes")
        plot.legend(loc="lower left")


def _overflow_position(call: Call) -> float:
    """The output depth (or height, in 2-D) whose input lies 2^31 bytes into a sample.

    cuDNN works on a channels-last copy of the input, with the channels rounded up to a multiple of 8.
    """
    if call.op != "aten.convolution" or call.args.transposed or len((x := call.args.input).shape) < 4:
        return math.inf
    plane_bytes = 8 * math.ceil(x.shape[1] / 8) * math.prod(x.shape[3:]) * x.itemsize
    return 2**31 / plane_bytes / call.args.stride[0]
