"""Softmax and log-softmax, and their gradients."""

from __future__ import annotations

from typing import Any

import torch

from repro.ops.lines import NativeSoftmax
from repro.records import Args
from repro.records.sketch import Sketch
from repro.runtime.labels import Cut
from repro.runtime.operation import Draw, Task, register
from repro.runtime.rows import Reduce, Result, rows
from repro.runtime.split import Axes, Kernel


def _first(args: Args) -> Any:
    return args.input if "input" in args else args.grad_output


class Softmax(NativeSoftmax):
    operators = tuple(f"aten::_{log}softmax{form}" for log in ("", "log_") for form in ("", "_backward_data"))
    share = 0.6

    def cut(self, task: Task) -> Cut:
        rank = len(_first(task.args).shape)
        labels = [None if dim == task.args.dim % rank else dim for dim in range(rank)]
        return Cut(labels, input=labels, grad_output=labels, output=labels)

    def formula(self, task: Task, kernel: Kernel) -> Axes | None:
        args, log = task.args, "log" in task.name
        tensors = [torch.atleast_1d(x) for x in (args.input, args.grad_output, args.output) if x is not None]
        row = [args.dim % tensors[0].dim()]
        if "input" in args:
            statistics = [Reduce("amax", lambda x: x), Reduce("sum", lambda x, top: (x - top).exp())]
            result = Result(lambda x, top, total: x - top - total.log() if log else (x - top).exp() / total)
        else:
            statistics = [Reduce("sum", lambda grad, y: grad if log else grad * y)]
            result = Result(lambda grad, y, total: grad - y.exp() * total if log else y * (grad - total))
        return rows(kernel, tensors, row, statistics, [result])

    def draw(self, draw: Draw, like: str, gpu: bool) -> Sketch:
        rank = draw.pick("dimensions", {1: 0.3, 2: 3, 3: 1, 4: 2, 5: 1})
        return self.sketch(draw, like, gpu, rank).with_options(dim=draw.pick("dim", {-1: 1, 1 % rank: 1}))

    def example(self, sketch: Sketch) -> Args:
        x, dim = sketch.tensor(*sketch.sizes), sketch.options.dim
        if "backward" in sketch.op:
            return Args(grad_output=x, output=x, dim=dim, input_dtype=sketch.dtype)
        return Args(input=x, dim=dim, half_to_float=False)


register(Softmax())
