"""``flip``. A slab of the result is the flip of the slab at the other end."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from repro.ops.generic import Generic
from repro.records import Call, Flags
from repro.runtime.labels import Cut
from repro.runtime.operation import Task, register
from repro.runtime.rules import Rule
from repro.runtime.split import Axes, Box, Kernel


def _result_outgrows_input(call: Call, _: Flags, limit: int) -> bool:
    """The result is written with negative strides, so only the input's size makes torch cut the call."""
    x = call.input
    return x.span < x.numel and x.numel * x.itemsize >= limit


class Flip(Generic):
    operators = ("aten::flip",)
    safe = meta_strides = True
    small_rules = (
        Rule(
            "flip-expanded",
            "the flip of an expanded tensor writes a result of 2^31 bytes or more with 32-bit offsets",
            _result_outgrows_input,
        ),
    )

    def axes(self, task: Task) -> Axes:
        x, labels = task.args.input, range(task.args.input.dim())
        flipped = {dim % x.dim() for dim in task.args.dims}

        def compute(box: Box, kernel: Kernel) -> Sequence[Any]:
            mirrored = (
                slice(size - box[dim].stop, size - box[dim].start) for dim, size in enumerate(x.shape)
            )
            place = tuple(other if dim in flipped else box[dim] for dim, other in enumerate(mirrored))
            return kernel.run(task.args.but(input=kernel.load(x[place])))

        return replace(Cut(labels, input=labels).axes(task.args), compute=compute)


register(Flip())
