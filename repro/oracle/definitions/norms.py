"""Softmax and the norms, with their gradients."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from repro.oracle.effects import BATCH_NORMS
from repro.oracle.lazy import Evaluation, Lazy, apply
from repro.oracle.table import Results, defines
from repro.records import Args


@defines("_softmax", "_log_softmax")
def softmax(name: str, args: Args, ev: Evaluation) -> Results:
    x = ev.array(torch.atleast_1d(args.input))
    row = [args.dim % len(x.shape)]
    shifted = apply(torch.sub, x, x.reduced(row, "amax"))
    powers = apply(torch.exp, shifted)
    if name == "_softmax":
        return [apply(torch.div, powers, powers.reduced(row))]
    return [apply(lambda shifted, total: shifted - total.log(), shifted, powers.reduced(row))]


@defines("_softmax_backward_data", "_log_softmax_backward_data")
def softmax_gradient(name: str, args: Args, ev: Evaluation) -> Results:
    grad, y = (ev.array(torch.atleast_1d(x)) for x in (args.grad_output, args.output))
    row = [args.dim % len(y.shape)]
    if name == "_softmax_backward_data":
        terms = apply(torch.mul, grad, y)
        return [apply(lambda term, y, total: term - y * total, terms, y, terms.reduced(row))]
    return [apply(lambda grad, y, total: grad - y.exp() * total, grad, y, grad.reduced(row))]


def _optional(ev: Evaluation, x: Tensor | None, shape: Sequence[int]) -> Any:
    return ev.array(x, shape) if x is not None and x.numel() else None


def _times(x: Lazy, factor: Lazy | None) -> Lazy:
    return x if factor is None else apply(torch.mul, x, factor)


def _minus(x: Lazy, mean: Lazy | None) -> Lazy:
    return x if mean is None else apply(torch.sub, x, mean)


def _affine(unit: Lazy, weight: Lazy | None, bias: Lazy | None) -> Lazy:
    return _times(unit, weight) if bias is None else apply(torch.add, _times(unit, weight), bias)


def _inverse_root(variance: Lazy, eps: float) -> Lazy:
    return apply(lambda variance: 1 / (variance + eps).sqrt(), variance)


def _normalized(x: Lazy, mean: Lazy | None, row: Sequence[int], eps: float) -> tuple[Lazy, Lazy, Lazy]:
    """With its variance and its inverse deviation. An RMS norm has no mean."""
    centred = _minus(x, mean)
    variance = apply(torch.mul, centred, centred).mean(row)
    rstd = _inverse_root(variance, eps)
    return _times(centred, rstd), variance, rstd


def _gradients(
    grad: Lazy, x: Lazy, weight: Any, mean: Any, rstd: Lazy, row: Sequence[int], shared: Sequence[int]
) -> Results:
    """Of the input, the weight and the bias. With no ``row`` the statistics do not depend on the input."""
    unit, incoming = _times(_minus(x, mean), rstd), _times(grad, weight)
    rest = incoming
    if row:
        rest = _minus(rest, _times(unit, _times(incoming, unit).mean(row)))
        rest = _minus(rest, mean and incoming.mean(row))
    return [_times(rest, rstd), _times(grad, unit).reduced(shared), grad.reduced(shared)]


def _general(
    args: Args, ev: Evaluation, shape: Sequence[int], vector: Sequence[int], row: Sequence[int], centred: bool
) -> Results:
    """For an input that is viewed in ``shape``, and a weight in the shape ``vector``."""
    x, weight = ev.array(args.input, shape), _optional(ev, args.weight, vector)
    if "grad_output" in args:
        saved = [1 if dim in row else size for dim, size in enumerate(shape)]
        mean, rstd = ev.array(args.get("mean"), saved), ev.array(args.rstd, saved)
        shared = [dim for dim, size in enumerate(vector) if size == 1]
        return _gradients(ev.array(args.grad_output, shape), x, weight, mean, rstd, row, shared)
    mean = x.mean(row) if centred else None
    default_eps = torch.finfo(torch.promote_types(args.input.dtype, torch.float32)).eps
    unit, _, rstd = _normalized(x, mean, row, default_eps if args.eps is None else args.eps)
    y = _affine(unit, weight, _optional(ev, args.get("bias"), vector))
    return [y, mean, rstd] if centred else [y, rstd]


_LAYER = ("native_layer_norm", "native_layer_norm_backward")


@defines(*_LAYER, "_fused_rms_norm", "_fused_rms_norm_backward")
def layer_norm(name: str, args: Args, ev: Evaluation) -> Results:
    shape = args.input.shape
    lead = len(shape) - len(args.normalized_shape)
    return _general(args, ev, shape, [*[1] * lead, *shape[lead:]], range(lead, len(shape)), name in _LAYER)


@defines("native_group_norm", "native_group_norm_backward")
def group_norm(name: str, args: Args, ev: Evaluation) -> Results:
    batch, channels, *plane = args.input.shape
    grouped = [args.group, channels // args.group]
    shape = [batch, *grouped, *plane]
    return _general(args, ev, shape, [1, *grouped, *[1] * len(plane)], range(2, len(shape)), True)


def _by_channel(args: Args, ev: Evaluation, *names: str) -> list[Any]:
    return [_optional(ev, args.get(name), [1, -1, *[1] * (args.input.dim() - 2)]) for name in names]


def _other_dimensions(x: Lazy) -> list[int]:
    return [0, *range(2, len(x.shape))]


@defines(*BATCH_NORMS)
def batch_norm(name: str, args: Args, ev: Evaluation) -> Results:
    """The running statistics are the last two results."""
    x, eps = ev.array(args.input), args.get("eps", args.get("epsilon"))
    weight, bias = _by_channel(args, ev, "weight", "bias")
    old_mean, old_variance = _by_channel(args, ev, "running_mean", "running_var")
    if args.get("training") is False:
        return [_affine(_times(_minus(x, old_mean), _inverse_root(old_variance, eps)), weight, bias)]
    row = _other_dimensions(x)
    mean, count = x.mean(row), math.prod(x.shape[dim] for dim in row)
    unit, variance, rstd = _normalized(x, mean, row, eps)
    results: list[Lazy | None] = [_affine(unit, weight, bias), mean, rstd]
    if old_mean is None:
        return results
    rate = args.get("momentum", args.get("exponential_average_factor"))
    unbiased = count / (count - 1 or math.nan)
    results += [None] * (name in ("_batch_norm_with_update", "cudnn_batch_norm"))  # cuDNN's saved state
    new_mean = apply(lambda old, new: (1 - rate) * old + rate * new, old_mean, mean)
    new_variance = apply(lambda old, new: (1 - rate) * old + rate * unbiased * new, old_variance, variance)
    return [*results, new_mean, new_variance]


@defines("native_batch_norm_backward", "batch_norm_backward", "cudnn_batch_norm_backward")
def batch_norm_gradient(name: str, args: Args, ev: Evaluation) -> Results:
    x, grad = ev.array(args.input), ev.array(args.grad_output)
    others = _other_dimensions(x)
    if args.get("train", args.get("update")) is False:
        weight, mean, variance = _by_channel(args, ev, "weight", "running_mean", "running_var")
        return _gradients(grad, x, weight, mean, _inverse_root(variance, args.eps), (), others)
    saved = "save_invstd" if "save_invstd" in args else "save_var"
    weight, mean, rstd = _by_channel(args, ev, "weight", "save_mean", saved)
    return _gradients(grad, x, weight, mean, rstd, others, others)


@defines("batch_norm_elemt")
def synchronized_batch_norm(name: str, args: Args, ev: Evaluation) -> Results:
    weight, bias, mean, rstd = _by_channel(args, ev, "weight", "bias", "mean", "invstd")
    return [_affine(_times(_minus(ev.array(args.input), mean), rstd), weight, bias)]


@defines("batch_norm_backward_reduce")
def synchronized_batch_norm_sums(name: str, args: Args, ev: Evaluation) -> Results:
    x, grad = ev.array(args.input), ev.array(args.grad_output)
    mean, rstd = _by_channel(args, ev, "mean", "invstd")
    plain, centred = (each.reduced(_other_dimensions(x)) for each in (grad, _times(grad, _minus(x, mean))))
    return [plain, centred, _times(centred, rstd), plain]
