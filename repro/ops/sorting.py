"""Sorts, and the operators that pick from a sorted row. Rows are split from one another, but never cut."""

from __future__ import annotations

from dataclasses import replace

from repro.ops.generic import across
from repro.records import Args, Call
from repro.records.sketch import Sketch
from repro.runtime.labels import Cut
from repro.runtime.operation import Draw, Task, register
from repro.runtime.operator import Operator, family_of
from repro.runtime.split import Axes

_WORKSPACE = 16  # bytes for each element: indices, and the second buffers of a radix sort


def _has_indices(args: Args) -> bool:
    return args.dim is not None and len(args.input.shape) > 0


class Sorting(Operator):
    operators = tuple(f"aten::{name}" for name in ("sort", "topk", "kthvalue", "median", "nanmedian", "mode"))

    def cut(self, task: Task) -> Cut | None:
        args = task.args
        if not _has_indices(args):
            return None
        return across(
            Args(input=args.input), [args.dim % len(args.input.shape)], 2, args.get("keepdim", True)
        )

    def axes(self, task: Task) -> Axes | None:
        if not (axes := super().axes(task)):
            return None
        factor = 1 + _WORKSPACE / axes.dtype.itemsize / 2
        return replace(axes, elements=lambda tile: [factor * size for size in axes.elements(tile)])

    def roundings(self, task: Task) -> float:
        return 0

    def draw(self, draw: Draw, like: str, gpu: bool) -> Sketch:
        sketch = self.sketch(draw, like, gpu, rank=draw.pick("rank", {2: 2, 3: 1}))
        op = f"{sketch.op}.dim" if "median" in sketch.op else sketch.op
        return replace(sketch, op=op, dims=(draw.rng.randrange(len(sketch.sizes)),))

    def example(self, sketch: Sketch) -> Args:
        sizes, (dim,) = list(sketch.sizes), sketch.dims
        sizes[dim] = min(sizes[dim], 2**20)  # a longer row can be neither split nor checked
        args = Args(input=sketch.tensor(*sizes), dim=dim)
        picks = family_of(Task(sketch.op, args)) in ("topk", "kthvalue")
        return args.but(k=min(sizes[dim] // 2 + 1, 50)) if picks else args

    def measures(self, call: Call) -> dict[str, int]:
        return {"input": call.input.span}

    def cost(self, call: Call, gpu: bool) -> float:
        """On a GPU, the mode of long rows is found one row after the other, in about a millisecond each."""
        length = call.input.shape[call.args.dim]
        one_by_one = gpu and "mode" in call.op and length > 1024
        return 200.0 * call.work + 1e8 * one_by_one * (call.input.numel // length)


register(Sorting())
