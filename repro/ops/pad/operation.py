"""aten's padding operators in the table. Circular padding is made of copies, which need no entry."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from repro.ops.pad.native import NativePad
from repro.ops.spatial.operation import Spatial, input_shape, rank_of, with_backward
from repro.ops.spatial.windows import Period, Windows
from repro.records import Args, Call
from repro.records.sketch import Sketch
from repro.runtime.labels import Cut
from repro.runtime.operation import Draw, Task, register
from repro.runtime.rules import GRID, Rule
from repro.runtime.split import Axes, Kernel


@dataclass(frozen=True)
class _Padded(Windows):
    before: int
    reflects: bool

    folds = True

    @property
    def _most(self) -> int:
        return max(abs(self.before), abs(self.outputs - self.inputs - self.before))

    @property
    def margin(self) -> int:
        return self._most if self.reflects else 0

    def bounds(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        return outputs - self.before, outputs - self.before + 1

    def weigh(self, outputs: Tensor, inputs: Tensor) -> tuple[Tensor, Tensor | None]:
        last = self.inputs - 1
        return last - (last - inputs.abs()).abs() if self.reflects else inputs.clamp(0, last), None

    def period(self) -> Period:
        return Period(1, 1, 2 * self._most)


def _pairs(padding: Sequence[int]) -> list[tuple[int, int]]:
    """In the order of the dimensions. torch lists the last one first."""
    return list(zip(padding[::2], padding[1::2], strict=True))[::-1]


class Pad(NativePad, Spatial):
    operators = with_backward(
        *(f"{mode}_pad{n}d" for mode in ("replication", "reflection") for n in (1, 2, 3))
    )

    small_rules = (
        Rule(
            "pad-grid",
            "a 1-D reflect pad launches one block for each sample and channel, and a grid holds 65,535",
            lambda call, *_: "reflection_pad1d" in call.op and max(call.input.shape[:-1], default=0) > GRID,
            url="https://github.com/pytorch/pytorch/pull/185024",
        ),
    )

    def windows(self, task: Task) -> Sequence[Windows]:
        rank = rank_of(task.name)
        sides = zip(input_shape(task.args)[-rank:], _pairs(task.args.padding), strict=True)
        return [_Padded(size, size + sum(pair), pair[0], "reflection" in task.name) for size, pair in sides]

    def terms(self, task: Task) -> float:
        reflects = "reflection" in task.name
        return 1 if reflects else math.prod(1 + max(0, *pair) for pair in _pairs(task.args.padding))

    def options(self, draw: Draw, name: str, rank: int) -> dict[str, Any]:
        return {"padding": tuple(draw.rng.choice((0, 1, 1, 2, 3)) for _ in range(2 * rank))}

    def accepts(self, call: Call) -> bool:
        """Only the forward pass checks that a reflection fits; the gradient would write out of bounds."""
        sides = zip(call.input.shape[-rank_of(call.op) :], _pairs(call.args.padding), strict=True)
        fits = "reflection" not in call.op or all(max(pair) < size for size, pair in sides)
        return fits and super().accepts(call)


class ConstantPad(NativePad):
    operators = ("aten::constant_pad_nd",)
    safe = True
    share = 0.1

    def roundings(self, task: Task) -> float:
        return 0

    def result_elements(self, task: Task) -> int:
        shape, pairs = task.args.input.shape, _pairs(task.args.pad)
        added = [0] * (len(shape) - len(pairs)) + [sum(pair) for pair in pairs]
        return math.prod(size + more for size, more in zip(shape, added, strict=True))

    def cut(self, task: Task) -> Cut | None:
        rank, pairs = len(task.args.input.shape), _pairs(task.args.pad)
        padded = [False] * (rank - len(pairs)) + [any(pair) for pair in pairs]
        labels = [None if own else dim for dim, own in enumerate(padded)]
        return Cut(labels, input=labels)

    def formula(self, task: Task, kernel: Kernel) -> Axes | None:
        x, pairs = task.args.input, _pairs(task.args.pad)
        pairs = [(0, 0)] * (x.dim() - len(pairs)) + pairs

        def compute(box: Any, kernel: Kernel) -> Sequence[Tensor]:
            pieces = [
                (box[dim].start - before, box[dim].stop - before) for dim, (before, _) in enumerate(pairs)
            ]
            slab = kernel.load(x[tuple(slice(max(start, 0), max(stop, 0)) for start, stop in pieces)])
            part = slab.new_full([stop - start for start, stop in pieces], task.args.value)
            starts = [max(-start, 0) for start, _ in pieces]
            if slab.numel():
                part[tuple(slice(at, at + n) for at, n in zip(starts, slab.shape, strict=True))] = slab
            return [part]

        extents: Any = {dim: x.shape[dim] + sum(pair) for dim, pair in enumerate(pairs)}
        labels = range(x.dim())
        return Axes(extents, [labels], compute, lambda tile: [2 * math.prod(tile.values())], x.dtype)

    def draw(self, draw: Draw, like: str, gpu: bool) -> Sketch:
        rank = draw.pick("dimensions", {3: 1, 4: 2, 5: 2})
        pad = tuple(draw.rng.randrange(3) for _ in range(2 * rank - 4))
        return self.sketch(draw, like, gpu, rank).with_options(pad=pad, value=draw.rng.choice((0, 1.5)))

    def example(self, sketch: Sketch) -> Args:
        return Args(input=sketch.tensor(*sketch.sizes), **sketch.options)


register(Pad())
register(ConstantPad())
