"""aten's padding operators in the table. Circular padding is made of copies, which need no entry."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from repro.ops.pad.native import KERNEL, mode_of, padded_shape
from repro.ops.spatial.operation import Spatial, input_shape
from repro.ops.spatial.windows import Period, Windows, rank_of
from repro.records import Call, Cut, Sketch
from repro.runtime.draws import Draw, Draws, by_name
from repro.runtime.labels import labelled
from repro.runtime.operation import Operation, add
from repro.runtime.rules import GRID, Rule
from repro.runtime.split import Axes, Box, Kernel, Tile, clip, per_element
from repro.runtime.splitter import Splitter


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

    @property
    def is_valid(self) -> bool:
        """Only the forward pass checks that a reflection fits. The gradient would write out of bounds."""
        after = self.outputs - self.inputs - self.before
        return self.outputs > 0 and not (self.reflects and max(self.before, after) >= self.inputs)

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


def _windows(call: Call) -> Sequence[Windows]:
    rank = rank_of(call.op)
    sides = zip(input_shape(call.args)[-rank:], _pairs(call.args.padding), strict=True)
    return [_Padded(size, size + sum(pair), pair[0], mode_of(call) == "reflect") for size, pair in sides]


def _options(draw: Draw, op: str) -> dict[str, Any]:
    return {"padding": tuple(draw.rng.choice((0, 1, 1, 2, 3)) for _ in range(2 * rank_of(op)))}


def _passes_grid(call: Call, *_: object) -> bool:
    one_dimension = mode_of(call) == "reflect" and rank_of(call.op) == 1
    return one_dimension and max(call.args.input.shape[:-1], default=0) > GRID


def _constant_cut(call: Call) -> Cut:
    rank, pairs = len(call.args.input.shape), _pairs(call.args.pad)
    padded = [False] * (rank - len(pairs)) + [any(pair) for pair in pairs]
    labels = [None if own else dim for dim, own in enumerate(padded)]
    return Cut(labels, input=labels)


def _constant_formula(call: Call, kernel: Kernel) -> Axes:
    x, pairs = call.args.input, _pairs(call.args.pad)
    pairs = [(0, 0)] * (x.dim() - len(pairs)) + pairs

    def compute(box: Box, kernel: Kernel) -> Sequence[Tensor]:
        window = [slice(box[dim].start - n, box[dim].stop - n) for dim, (n, _) in enumerate(pairs)]
        inside, margins = clip(x, window)
        return [torch.constant_pad_nd(kernel.load(inside), margins, call.args.value)]

    extents: Tile = {dim: x.shape[dim] + sum(pair) for dim, pair in enumerate(pairs)}
    return Axes(extents, [range(x.dim())], compute, per_element(2), x.dtype)


def _constant_sketch(draw: Draw) -> Sketch:
    rank = draw.pick("dimensions", {3: 1, 4: 2, 5: 2})
    pad = tuple(draw.rng.randrange(3) for _ in range(2 * rank - 4))
    return draw.sketch(rank).with_options(pad=pad, value=draw.rng.choice((0, 1.5)))


_GRID = Rule(
    "pad-grid",
    "a 1-D reflect pad launches one block for each sample and channel, and a grid holds 65,535",
    _passes_grid,
    url="https://github.com/pytorch/pytorch/pull/185024",
)
_OPERATORS = [f"{mode}_pad{n}d" for mode in ("replication", "reflection") for n in (1, 2, 3)]
add(Spatial(_windows, _options).operation("pad", _OPERATORS, [_GRID], KERNEL))

_DRAWS = Draws(
    by_name("constant_pad_nd"),
    _constant_sketch,
    share=0.1,
    results=lambda call: math.prod(padded_shape(call.args.input.shape, call.args.pad)),
)
_SPLITTER = Splitter(labelled(_constant_cut), _constant_formula)
add(Operation(["constant_pad_nd"], split=_SPLITTER, native=KERNEL, draws=_DRAWS))
