"""``nonzero``, which also serves ``x[mask]`` and ``masked_select``. A first pass counts each slab's rows."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from repro.oracle import boxes
from repro.records import Args, Call
from repro.records.sketch import Sketch
from repro.runtime.operation import Declined, Draw, Task, register
from repro.runtime.operator import Operator
from repro.runtime.split import Axes, Box, Kernel, split

_LONGEST_RUN = 2**24


class Nonzero(Operator):
    operators = ("aten::nonzero",)

    def result_elements(self, task: Task) -> int:
        """As if no value were zero."""
        return math.prod(task.args.input.shape) * len(task.args.input.shape)

    def measures(self, call: Call) -> dict[str, int]:
        return {"input": call.input.span}

    def formula(self, task: Task, kernel: Kernel) -> Axes | None:
        x = task.args.input
        if not x.dim():
            return None
        room = max(kernel.budget // (32 * x.dim()), 1)
        runs = list(boxes.runs(x.shape, min(room * 4, _LONGEST_RUN)))
        counts = torch.stack([(x[run] != 0).sum() for run in runs]).tolist() if runs else []
        starts = [0, *itertools.accumulate(counts)]

        def compute(box: Box, kernel: Kernel) -> Sequence[Tensor]:
            first, stop, parts = box["row"].start, box["row"].stop, []
            for run, start, count in zip(runs, starts, counts, strict=False):
                if count and start < stop and start + count > first:
                    found = kernel.load(x[run] != 0).nonzero()[max(first - start, 0) : stop - start]
                    parts.append(found + found.new_tensor([piece.start for piece in run]))
            return [torch.cat(parts)]

        return Axes(
            {"row": starts[-1]},
            [("row", None)],
            compute,
            lambda tile: [4 * x.dim() * tile["row"]],
            torch.int64,
        )

    def split(self, task: Task) -> Any:
        x, kernel = task.args.input, Kernel(dtype=torch.float64)
        axes = self.formula(task, kernel)
        if axes is None:
            raise Declined("a scalar has no slabs")
        blanks = [torch.empty(x.dim(), axes.extents["row"], dtype=torch.int64, device="meta").t()]

        def compute(into: Any) -> Any:
            results = into or self.allocate(task, blanks)
            return split(axes, kernel, results) if axes.extents["row"] else results

        return self.write(task, blanks, compute)

    def draw(self, draw: Draw, like: str, gpu: bool) -> Sketch:
        return self.sketch(draw, like, gpu, rank=draw.pick("rank", {1: 1, 2: 2, 3: 1}))

    def example(self, sketch: Sketch) -> Args:
        return Args(input=sketch.tensor(*sketch.sizes))

    def prepare(self, task: Task, seed: int) -> None:
        """Few values stay, so that the result is no larger than the input."""
        if (x := task.args.input).is_floating_point() and 0 not in x.stride():
            x.sub_(1.875).relu_()

    def accepts(self, call: Call) -> bool:
        return True  # it has no meta kernel


register(Nonzero())
