"""``flip``. A slab of the result is the flip of the slab at the other end."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from repro.records import Call, Cut, Flags
from repro.runtime.labels import axes_of
from repro.runtime.operation import Operation, add
from repro.runtime.rules import Rule
from repro.runtime.split import Axes, Box, Kernel
from repro.runtime.splitter import Splitter


def _result_outgrows_input(call: Call, _: Flags, limit: int) -> bool:
    """The result is written with negative strides, so only the input's size makes torch cut the call."""
    x = call.args.input
    return x.span < x.numel and x.numel * x.itemsize >= limit


def _axes(call: Call) -> Axes:
    x, labels = call.args.input, range(call.args.input.dim())
    flipped = {dim % x.dim() for dim in call.args.dims}

    def compute(box: Box, kernel: Kernel) -> Sequence[Any]:
        mirrored = (slice(size - box[dim].stop, size - box[dim].start) for dim, size in enumerate(x.shape))
        place = tuple(other if dim in flipped else box[dim] for dim, other in enumerate(mirrored))
        return kernel.run(call.args.but(input=kernel.load(x[place])))

    return axes_of(Cut(labels, input=labels), call.args, compute=compute)


_REASON = "the flip of an expanded tensor writes a result of 2^31 bytes or more with 32-bit offsets"
_RULE = Rule("flip-expanded", _REASON, _result_outgrows_input)
add(Operation(["flip"], [_RULE], Splitter(_axes, meta_strides=True)))
