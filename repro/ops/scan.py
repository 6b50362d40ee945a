"""Running sums, products and extremes. A row that is too long for a slab is cut, and carries its total on."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from repro.ops.generic import across
from repro.records import Args, Call
from repro.records.sketch import Sketch
from repro.runtime import signature
from repro.runtime.labels import Cut
from repro.runtime.operation import Draw, Task, register
from repro.runtime.operator import Operator, family_of
from repro.runtime.split import Axes, Box, Kernel, Tile, length

# How a slab's scan is joined to the total of all before it, or when its value replaces their extreme.
_TOTALS: dict[str, Any] = {"cumsum": torch.add, "cumprod": torch.mul, "_logcumsumexp": torch.logaddexp}
_EXTREMES: dict[str, Any] = {"cummax": torch.ge, "cummin": torch.le}

Parts = Sequence[Tensor]  # values, and for an extreme their indices


class _Carried:
    def __init__(self, task: Task, kernel: Kernel) -> None:
        self.name, self.x, self.kernel = family_of(task), task.args.input, kernel
        self.dim, self.dtype = task.args.dim % self.x.dim(), task.args.dtype
        self._carries: dict[Hashable, Parts] = {}  # by where the next slab starts

    def _load(self, box: Box) -> Tensor:
        slab = self.x[tuple(box[dim] for dim in range(self.x.dim()))]
        return self.kernel.load(slab.to(self.dtype or slab.dtype))

    def _join(self, carry: Parts | None, parts: Parts) -> Parts:
        if carry is None:
            return parts
        if self.name in _TOTALS:
            return [_TOTALS[self.name](parts[0], carry[0])]
        later = _EXTREMES[self.name](parts[0], carry[0]) | parts[0].isnan()  # it wins a tie
        return [torch.where(later, new, old) for new, old in zip(parts, carry, strict=True)]

    def compute(self, box: Box, kernel: Kernel) -> Parts:
        dim, piece = self.dim, box[self.dim]
        others = {axis: (each.start, each.stop) for axis, each in box.items() if axis != dim}
        carry = self._carries.pop((piece.start, *sorted(others.items())), None)
        found = signature.of(f"aten.{self.name}").operator(self._load(box), dim)
        parts = self._join(carry, [found] if self.name in _TOTALS else [found[0], found[1] + piece.start])
        if piece.stop < self.x.shape[dim]:
            last = [x.narrow(dim, length(piece) - 1, 1).clone() for x in parts]
            self._carries[(piece.stop, *sorted(others.items()))] = last
        return parts


class Scan(Operator):
    operators = tuple(f"aten::{name}" for name in (*_TOTALS, *_EXTREMES))

    def cut(self, task: Task) -> Cut:
        args = Args(input=task.args.input)
        return across(
            args, [task.args.dim % max(len(args.input.shape), 1)], 1 + (family_of(task) in _EXTREMES)
        )

    def axes(self, task: Task) -> Axes | None:
        """torch keeps a running total in the tensor's own dtype, and the formula in float32."""
        half = task.args.input.dtype in (torch.float16, torch.bfloat16) and family_of(task) in _TOTALS
        return None if half and task.args.input.dim() else super().axes(task)

    def formula(self, task: Task, kernel: Kernel) -> Axes | None:
        x = task.args.input
        if not x.dim():
            return None
        if task.args.dtype is torch.float64:
            kernel.dtype = torch.float64
        scan, results, labels = _Carried(task, kernel), 1 + (family_of(task) in _EXTREMES), range(x.dim())
        extents: Tile = {dim: x.shape[dim] for dim in sorted(labels, key=lambda dim: dim == scan.dim)}
        return Axes(
            extents,
            [labels] * results,
            scan.compute,
            lambda tile: [4 * results**2 * math.prod(tile.values())],
            x.dtype,
        )

    def split(self, task: Task) -> Any:
        if "dtype" in task.args and task.args.out is not None:
            task = Task(task.name, task.args.but(dtype=task.args.dtype or task.args.out.dtype))
        return super().split(task)

    def on_meta(self, task: Task) -> list[Any]:
        """Only the public form of ``_logcumsumexp`` has a meta kernel."""
        return super().on_meta(Task(task.name.replace("._", "."), task.args))

    def why_unchecked(self, task: Task) -> str | None:
        logarithm = family_of(task) == "_logcumsumexp" and task.args.input.is_complex()
        return "it has more than one right result, 2 pi i apart" if logarithm else None

    def roundings(self, task: Task) -> float:
        """On a GPU the running total is kept in the tensor's own dtype."""
        x = task.args.input
        if family_of(task) in _EXTREMES:
            return 0
        return 2 + min(x.shape[task.args.dim], 64) if x.is_cuda and x.dim() else 2

    def draw(self, draw: Draw, like: str, gpu: bool) -> Sketch:
        sketch = self.sketch(draw, like, gpu, rank=draw.pick("rank", {1: 1, 2: 3, 3: 2, 4: 1}))
        return replace(sketch, dims=(draw.rng.randrange(len(sketch.sizes)),))

    def example(self, sketch: Sketch) -> Args:
        return Args(input=sketch.tensor(*sketch.sizes), dim=sketch.dims[0])

    def prepare(self, task: Task, seed: int) -> None:
        """Keep running totals small, so that rounding does not build up in a row of any length."""
        x, name = task.args.input, family_of(task)
        if not x.dim() or not x.is_floating_point() or 0 in x.stride():
            return
        rows = x.movedim(task.args.dim, 0)
        if name == "cumsum":
            rows.mul_(8).round_()
            torch.neg(rows[1:-1:2], out=rows[2::2])
        elif name == "cumprod":
            rows.add_(2.0**-7).sign_()
        elif name == "_logcumsumexp":
            rows.sub_(60)[:: max(len(rows) // 16, 1)].add_(60)

    def cost(self, call: Call, gpu: bool) -> float:
        """On a GPU one thread or block walks a row, unless it is the only one."""
        row = call.input.shape[call.args.dim]
        return call.work + 2e5 * row * (gpu and (row < call.input.numel or "cumm" in call.op))


register(Scan())
