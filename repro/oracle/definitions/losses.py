"""The negative log likelihood and its gradient."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from repro.oracle.addressing import read
from repro.oracle.lazy import Evaluation, Lazy, apply
from repro.oracle.table import Results, defines
from repro.records import Args, Call

_NONE, _MEAN = 0, 1  # torch's numbers for a reduction


def _targets(args: Args, ev: Evaluation) -> tuple[Tensor, Lazy, Any, Lazy]:
    """The input with a batch, and for each target whether it counts, its class and its weight."""
    x = args.input if args.input.dim() > 1 else args.input[None]
    target = ev.array(args.target, [x.shape[0], 1, *x.shape[2:]])
    counted = apply(lambda target: target.long() != args.ignore_index, target)
    classes = apply(lambda target, counted: target.long() * counted, target, counted)
    weights = ev.full((), 1.0) if args.weight is None else read(args.weight, classes)
    return x, counted, classes, apply(torch.where, counted, weights, 0)


def _roundings(call: Call) -> float:
    """The 2-D loss rounds once for each sample. The cap keeps the fault of ``loss-half-sum`` from passing."""
    most = 8 if call.args.input.dtype is torch.bfloat16 else 256
    return 4 + min(call.args.input.shape[0], most) * (call.family == "nll_loss2d_forward")


@defines("nll_loss_forward", "nll_loss2d_forward", roundings=_roundings)
def loss(name: str, args: Args, ev: Evaluation) -> Results:
    x, counted, classes, weights = _targets(args, ev)
    batch, _, *plane = ev.coordinates(classes.shape)
    picked = read(x, batch, classes, *plane)
    losses = apply(torch.where, counted, apply(lambda value, weight: -value * weight, picked, weights), 0)
    if args.reduction == _NONE:
        return [losses]
    total, weight = (each.reduced(range(x.dim())) for each in (losses, weights))
    return [apply(torch.div, total, weight) if args.reduction == _MEAN else total, weight]


@defines("nll_loss_backward", "nll_loss2d_backward", roundings=4)
def loss_gradient(name: str, args: Args, ev: Evaluation) -> Results:
    x, counted, classes, weights = _targets(args, ev)
    grad = ev.array(args.grad_output, classes.shape if args.reduction == _NONE else ())
    total = ev.array(args.total_weight, ()) if args.reduction == _MEAN else 1
    if args.reduction == _MEAN and x.dtype is torch.float16 and args.total_weight.isinf().all():
        total = weights.reduced(range(x.dim()))  # the forward pass had no room for it
    slopes = apply(lambda grad, weight, total: -grad * weight / total, grad, weights, total)
    is_target = apply(torch.eq, ev.coordinates(x.shape)[1], classes)
    return [apply(torch.where, is_target, apply(torch.where, counted, slopes, 0), 0)]
