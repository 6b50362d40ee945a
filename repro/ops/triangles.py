"""``tril`` and ``triu``, which make the causal masks of long sequences. A slab has its own diagonal."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from repro.records import Args
from repro.records.sketch import Sketch
from repro.runtime.labels import Cut
from repro.runtime.operation import Draw, Task, register
from repro.runtime.operator import Operator
from repro.runtime.split import Axes, Box, Kernel


class Triangle(Operator):
    operators = ("aten::tril", "aten::triu")

    def cut(self, task: Task) -> Cut:
        labels = range(len(task.args.input.shape))
        return Cut(labels, input=labels)

    def axes(self, task: Task) -> Axes:
        args, rank = task.args, task.args.input.dim()

        def compute(box: Box, kernel: Kernel) -> Sequence[Any]:
            slab = kernel.load(args.input[tuple(box[dim] for dim in range(rank))])
            diagonal = args.diagonal + box[rank - 2].start - box[rank - 1].start
            return kernel.run(args.but(input=slab, diagonal=diagonal), in_place=True)

        return replace(self.cut(task).axes(args), compute=compute)

    def roundings(self, task: Task) -> float:
        return 0

    def draw(self, draw: Draw, like: str, gpu: bool) -> Sketch:
        sketch = self.sketch(draw, like, gpu, rank=draw.pick("rank", {2: 2, 3: 1, 4: 1}))
        return sketch.with_options(diagonal=draw.rng.randint(-2, 2))

    def example(self, sketch: Sketch) -> Args:
        return Args(input=sketch.tensor(*sketch.sizes), diagonal=sketch.options.diagonal)


register(Triangle())
