"""The negative log likelihood, which ``cross_entropy`` ends in. The other usual losses are elementwise."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from repro.oracle import inputs
from repro.records import Args, Call, Flags, TensorSpec
from repro.records.sketch import Sketch
from repro.runtime.labels import reduced
from repro.runtime.operation import Draw, Task, register
from repro.runtime.operator import Operator
from repro.runtime.rules import HALF_TERMS, Rule
from repro.runtime.split import Axes, Box, Kernel, Tile, length, split

_NONE, _MEAN = 0, 1  # torch's numbers for a reduction
_BLOCK = 2**17  # targets of one sample that a block of torch's kernel adds in float32
_TEMPORARIES = 12  # for each target


def _sums_in_half(call: Call, flags: Flags, limit: int) -> bool:
    args = call.args
    if "2d_forward" not in call.op or args.reduction == _NONE or call.dtype not in HALF_TERMS:
        return False
    batch, *plane = args.target.shape
    overflows = call.dtype == "float16" and args.target.numel > 2**14
    return bool(overflows or batch * max(math.prod(plane) // _BLOCK, 1) >= HALF_TERMS[call.dtype])


class _Batch:
    """A call's tensors with a batch dimension, and the targets with one for the classes."""

    def __init__(self, args: Args) -> None:
        self.args = args
        self.x = args.input if args.input.dim() > 1 else args.input[None]
        self.shape = (self.x.shape[0], 1, *self.x.shape[2:])
        self.target = args.target.reshape(self.shape) if args.input.dim() == 1 else args.target.unsqueeze(1)

    def place(self, box: Box) -> tuple[slice, ...]:
        return tuple(slice(None) if dim == 1 else box[dim] for dim in range(self.x.dim()))

    def classes(self, target: Tensor) -> Tensor:
        return torch.where(target == self.args.ignore_index, 0, target.long())

    def weights(self, target: Tensor, kernel: Kernel) -> Tensor:
        counted = target != self.args.ignore_index
        if self.args.weight is None:
            return counted.to(kernel.dtype)
        return torch.where(counted, kernel.load(self.args.weight)[self.classes(target)], 0)


class Loss(Operator):
    operators = tuple(
        f"aten::nll_loss{rank}_{form}" for rank in ("", "2d") for form in ("forward", "backward")
    )
    small_rules = (
        Rule("loss-half-sum", "torch adds up this loss in half precision, and loses terms", _sums_in_half),
    )
    share = 0.4

    def formula(self, task: Task, kernel: Kernel) -> Axes | None:
        batch = _Batch(task.args)
        return _gradient(batch, kernel.has_results) if "grad_output" in task.args else _loss(batch, kernel)

    def roundings(self, task: Task) -> float:
        """Once for each sample, but not so often that the fault of ``loss-half-sum`` would pass."""
        most = 8 if task.args.input.dtype is torch.bfloat16 else 256
        return 4 + min(task.args.input.shape[0], most) * ("2d_forward" in task.name)

    def draw(self, draw: Draw, like: str, gpu: bool) -> Sketch:
        sketch = self.sketch(draw, like, gpu, 4)
        reduction = draw.pick("reduction", {0: 1, 1: 3, 2: 1})
        sizes = sketch.sizes[: 4 if "2d" in sketch.op else 2]
        sketch = Sketch(sketch.op, sketch.dtype, sizes, sketch.layout, bias=draw.rng.random() < 0.4)
        return sketch.with_options(reduction=reduction, ignore_index=draw.rng.choice((-100, 0)))

    def example(self, sketch: Sketch) -> Args:
        shape = (sketch.sizes[0], *sketch.sizes[2:])
        weight = TensorSpec.dense(sketch.sizes[1:2], sketch.dtype) if sketch.bias else None
        target, total = TensorSpec.dense(shape, "int64"), TensorSpec.dense((), sketch.dtype)
        args = Args(input=sketch.tensor(*sketch.sizes), target=target, weight=weight, **sketch.options)
        if "forward" in sketch.op:
            return args
        grad = TensorSpec.dense(shape, sketch.dtype) if args.reduction == _NONE else total
        return args.but(grad_output=grad, total_weight=total)

    def prepare(self, task: Task, seed: int) -> None:
        args = task.args
        inputs.fill_integers(args.target, seed, 0, args.input.shape[min(1, args.input.dim() - 1)])
        inputs.distinct(
            args.input
        ).abs_().neg_()  # as log-probabilities are, so that their sum does not cancel
        for x in (args.weight, args.total_weight):
            if x is not None:
                x.abs_().add_(0.5)


def _loss(batch: _Batch, kernel: Kernel) -> Axes:
    """It reads only the picked values, with ``gather``, whose offsets have 64 bits."""

    def compute(box: Box, kernel: Kernel) -> Sequence[Any]:
        place = batch.place(box)
        picked = kernel.load(batch.x[place].gather(1, batch.classes(batch.target[place])))
        target = kernel.load(batch.target[place])
        losses = torch.where(target == batch.args.ignore_index, 0, -picked * batch.weights(target, kernel))
        return [losses if batch.args.reduction == _NONE else losses.sum(), None]

    def elements(tile: Tile) -> list[float]:
        return [_TEMPORARIES * math.prod(tile.values())]

    labels = [None if dim == 1 else dim for dim in range(batch.x.dim())]
    extents: Tile = {dim: size for dim, size in enumerate(batch.shape) if dim != 1}
    axes = Axes(extents, [labels, None], compute, elements, batch.x.dtype)
    if batch.args.reduction == _NONE:
        axes.arrange = lambda results: [results[0].view(batch.shape), *results[1:], None][:2]
        axes.known = {1: batch.x.new_zeros(())}
        return axes
    axes.results = [[], None]
    total = split(axes, kernel)[0]
    weight = reduced(kernel, lambda x: batch.weights(x, kernel), batch.target, over=range(batch.x.dim()))
    axes.results, axes.known = (
        [None, None],
        {0: total / weight if batch.args.reduction == _MEAN else total, 1: weight},
    )
    return axes


def _gradient(batch: _Batch, in_place: bool) -> Axes:
    args, x = batch.args, batch.x
    grad = args.grad_output.unsqueeze(1) if args.grad_output.numel() > 1 else args.grad_output.reshape(())

    def compute(box: Box, kernel: Kernel) -> Sequence[Any]:
        target = kernel.load(batch.target[batch.place(box)])
        values = -kernel.load(grad.expand(batch.shape)[batch.place(box)]) * batch.weights(target, kernel)
        if args.reduction == _MEAN:
            values = values / kernel.load(args.total_weight).reshape(())
        index = target.long() - box[1].start
        values = torch.where(
            (index >= 0) & (index < length(box[1])) & (target != args.ignore_index), values, 0
        )
        into = kernel.into[0] if kernel.into else None
        part = values.new_empty([length(box[dim]) for dim in range(x.dim())]) if into is None else into
        return [part.zero_().scatter_(1, index.clamp(0, length(box[1]) - 1), values.to(part.dtype))]

    def elements(tile: Tile) -> list[float]:
        return [math.prod(tile.values()) * max(0 if in_place else 5, _TEMPORARIES / tile[1])]

    # The classes are cut last, since each part of them reads all targets again.
    extents: Tile = {dim: x.shape[dim] for dim in (0, *range(2, x.dim()), 1)}
    axes = Axes(extents, [range(x.dim())], compute, elements, x.dtype)
    axes.arrange = lambda results: [results[0].view(x.shape)]
    return axes


register(Loss())
