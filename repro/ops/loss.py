"""The negative log likelihood, which ``cross_entropy`` ends in. The other usual losses are elementwise."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from repro.oracle import inputs
from repro.records import Args, Call, Flags, Sketch, TensorSpec, signature
from repro.records.calls import family
from repro.records.cut import all_but
from repro.runtime.draws import Draw, Draws, by_name
from repro.runtime.operation import Operation, add
from repro.runtime.rows import formula
from repro.runtime.rules import HALF_TERMS, Rule, size_rule
from repro.runtime.split import Axes, Box, Kernel, Tile, length, per_element, split
from repro.runtime.splitter import Splitter

_OPERATORS = [f"nll_loss{rank}_{form}" for rank in ("", "2d") for form in ("forward", "backward")]
_NONE, _MEAN = 0, 1  # torch's numbers for a reduction
_BLOCK = 2**17  # targets of one sample that a block of torch's kernel adds in float32
_TEMPORARIES = 12  # for each target
_LARGEST_HALF = 65504
_FAIR_LOSS, _FAIR_WEIGHT = 64, 256  # a rule sees no values, so it allows for targets that average so much


def _may_overflow(call: Call, each_target: int) -> bool:
    """Whether a sum over the targets of a mean, times their weights, may pass float16's range."""
    most = call.args.target.numel * max(each_target, _FAIR_WEIGHT if call.args.weight else 1)
    return bool(call.dtype == "float16" and call.args.reduction == _MEAN and most > _LARGEST_HALF)


def _weight_overflows(call: Call, *_: object) -> bool:
    return _may_overflow(call, 1)


def _total_overflows(call: Call, *_: object) -> bool:
    return not call.is_backward and _may_overflow(call, _FAIR_LOSS)


def _sums_in_half(call: Call, flags: Flags, limit: int) -> bool:
    args = call.args
    if call.family != "nll_loss2d_forward" or args.reduction == _NONE or call.dtype not in HALF_TERMS:
        return False
    batch, *plane = args.target.shape
    overflows = _total_overflows(call) or (call.dtype == "float16" and args.target.numel > 2**14)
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

    def total_weight(self, kernel: Kernel) -> Tensor:
        weights = formula(lambda target: self.weights(target, kernel), [self.target], range(self.x.dim()))
        return split(weights, kernel)[0]  # type: ignore[no-any-return]


def _loss(batch: _Batch, kernel: Kernel) -> Axes:
    """It reads only the picked values, with ``gather``, whose offsets have 64 bits."""

    def compute(box: Box, kernel: Kernel) -> Sequence[Any]:
        place = batch.place(box)
        picked = kernel.load(batch.x[place].gather(1, batch.classes(batch.target[place])))
        target = kernel.load(batch.target[place])
        losses = torch.where(target == batch.args.ignore_index, 0, -picked * batch.weights(target, kernel))
        return [losses if batch.args.reduction == _NONE else losses.sum(), None]

    extents: Tile = {dim: size for dim, size in enumerate(batch.shape) if dim != 1}
    axes = Axes(extents, [[], None], compute, per_element(_TEMPORARIES), batch.x.dtype)
    if batch.args.reduction == _NONE:
        axes.results, axes.known = [all_but([1], batch.x.dim()), None], {1: batch.x.new_zeros(())}
        axes.arrange = lambda results: [results[0].view(batch.shape), *results[1:], None][:2]
        return axes
    total, weight = split(axes, kernel)[0], batch.total_weight(kernel)
    loss = total / weight if batch.args.reduction == _MEAN else total
    return replace(axes, results=[None, None], known={0: loss, 1: weight})


def _gradient(batch: _Batch, kernel: Kernel) -> Axes:
    args, x = batch.args, batch.x
    grad = args.grad_output.unsqueeze(1) if args.grad_output.numel() > 1 else args.grad_output.reshape(())
    total = kernel.load(args.total_weight).reshape(()) if args.reduction == _MEAN else None
    if total is not None and x.dtype is torch.float16:  # the forward pass had no room for a larger one
        total = torch.where(total.isinf(), batch.total_weight(kernel), total)

    def compute(box: Box, kernel: Kernel) -> Sequence[Any]:
        target = kernel.load(batch.target[batch.place(box)])
        values = -kernel.load(grad.expand(batch.shape)[batch.place(box)]) * batch.weights(target, kernel)
        if total is not None:
            values = values / total
        index = target.long() - box[1].start
        picked = (index >= 0) & (index < length(box[1])) & (target != args.ignore_index)
        values = torch.where(picked, values, 0)
        into = kernel.into[0] if kernel.into else None
        part = values.new_empty([length(box[dim]) for dim in range(x.dim())]) if into is None else into
        return [part.zero_().scatter_(1, index.clamp(0, length(box[1]) - 1), values.to(part.dtype))]

    def elements(tile: Tile) -> list[float]:
        return [math.prod(tile.values()) * (_TEMPORARIES / tile[1])]

    # The classes are cut last, since each part of them reads all targets again.
    extents: Tile = {dim: x.shape[dim] for dim in (0, *range(2, x.dim()), 1)}
    return Axes(extents, [range(x.dim())], compute, elements, x.dtype, arrange=lambda y: [y[0].view(x.shape)])


def _formula(call: Call, kernel: Kernel) -> Axes | None:
    return (_gradient if call.is_backward else _loss)(_Batch(call.args), kernel)


def _sketch(draw: Draw) -> Sketch:
    sketch, reduction = draw.sketch(4), draw.pick("reduction", {0: 1, 1: 3, 2: 1})
    sketch = sketch if family(sketch.op) in _OPERATORS[2:] else replace(sketch, sizes=sketch.sizes[:2])
    sketch = sketch.flagged(bias=draw.rng.random() < 0.4)
    return sketch.with_options(reduction=reduction, ignore_index=draw.rng.choice((-100, 0)))


def _example(sketch: Sketch) -> Args:
    shape = (sketch.sizes[0], *sketch.sizes[2:])
    weight = TensorSpec.dense(sketch.sizes[1:2], sketch.dtype) if sketch.options.get("bias") else None
    target, total = TensorSpec.dense(shape, "int64"), TensorSpec.dense((), sketch.dtype)
    args = Args(input=sketch.tensor(*sketch.sizes), target=target, weight=weight)
    args |= sketch.without("bias").options
    grad = TensorSpec.dense(shape, sketch.dtype) if args.reduction == _NONE else total
    return args.but(**signature.taken_from(sketch.op, Args(grad_output=grad, total_weight=total)))


def _prepare(call: Call, seed: int) -> None:
    args = call.args
    inputs.fill_integers(args.target, seed, 0, args.input.shape[min(1, args.input.dim() - 1)])
    inputs.distinct(args.input).abs_().neg_()  # as log-probabilities are, so that their sum does not cancel
    for x in (args.weight, args.get("total_weight")):
        if x is not None:
            x.abs_().add_(0.5)


_HALF_SUM = Rule("loss-half-sum", "torch adds up this loss in half precision, and loses terms", _sums_in_half)
_HALF_WEIGHT = Rule(
    "loss-half-weight",
    "torch keeps the targets' total weight in float16, where it overflows and makes the gradient zero",
    _weight_overflows,
    devices=("cpu", "cuda"),
)
_HALF_TOTAL = Rule(
    "loss-half-total",
    "the CPU's kernel keeps the sum behind this mean in float16, where it overflows",
    _total_overflows,
    devices=("cpu",),
)
_RULES = _HALF_SUM, _HALF_TOTAL, _HALF_WEIGHT, size_rule("loss")
_DRAWS = Draws(by_name(*_OPERATORS), _sketch, _example, share=0.4)
add(Operation(_OPERATORS, _RULES, Splitter(formula=_formula), draws=_DRAWS, prepare=_prepare))
