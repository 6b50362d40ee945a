"""Embedding bags, and the gradients of embeddings and of bags."""

from __future__ import annotations

import torch
from torch import Tensor

from repro.oracle.addressing import read, scattered
from repro.oracle.lazy import Evaluation, Lazy, apply
from repro.oracle.table import Results, defines
from repro.records import Args, Call

_SUM, _MEAN, _MAX = range(3)


def _column(ev: Evaluation, x: Tensor) -> Lazy:
    return ev.array(x, [-1, 1])  # type: ignore[no-any-return]


def _rows(table: Tensor, rows: Lazy) -> Lazy:
    return read(table, rows, rows.evaluation.positions(table.shape[1]))


def _bags(args: Args, ev: Evaluation) -> Lazy:
    """The bag of each index. One that is past the last bag gets the next number."""
    starts = args.offsets[1:].to(ev.device, torch.int64).contiguous()
    return apply(lambda at: torch.searchsorted(starts, at, right=True), ev.positions(len(args.indices), 1))


def _unless_padding(places: Lazy, indices: Lazy, args: Args) -> Lazy:
    return apply(lambda place, index: torch.where(index == args.padding_idx, -1, place), places, indices)


def _weighted(values: Lazy, args: Args) -> Lazy:
    if args.per_sample_weights is None:
        return values
    return apply(torch.mul, values, _column(values.evaluation, args.per_sample_weights))


def _roundings(call: Call) -> float:
    """On a CPU these sums are kept in the tensor's own dtype."""
    return 16 if call.args.indices.is_cpu else 4


@defines("_embedding_bag", "_embedding_bag_forward_only", roundings=_roundings)
def bag(name: str, args: Args, ev: Evaluation) -> Results:
    """Its other results differ from one kernel to the next."""
    indices = _column(ev, args.indices)
    zeros = ev.full((len(args.offsets) - args.include_last_offset, args.weight.shape[1]), 0)
    bags = _unless_padding(_bags(args, ev), indices, args)
    values = _weighted(_rows(args.weight, indices), args)
    return [scattered(zeros, [bags, 1], values, ("sum", "mean", "amax")[args.mode], include_base=False)]


@defines("embedding_dense_backward", "_embedding_bag_dense_backward", roundings=_roundings)
def table_gradient(name: str, args: Args, ev: Evaluation) -> Results:
    grad = args.grad if "grad" in args else args.grad_output
    zeros = ev.full((args.num_weights, grad.shape[-1]), 0)
    if args.get("mode") == _MAX:
        rows, sizes = ev.array(args.maximum_indices), _column(ev, args.bag_size[: len(grad)])
        rows = apply(torch.where, apply(torch.gt, sizes, 0), _unless_padding(rows, rows, args), -1)
        return [scattered(zeros, [rows, 1], ev.array(grad))]
    indices = _column(ev, args.indices)
    if args.get("offset2bag") is None:
        terms = ev.array(grad, (args.indices.numel(), grad.shape[-1]))
    else:
        bags = _column(ev, args.offset2bag)
        terms = _weighted(_rows(grad, bags), args)
        if args.mode == _MEAN:
            terms = apply(lambda term, size: term / size.clamp(min=1), terms, read(args.bag_size, bags))
    rows = _unless_padding(indices, indices, args)
    total = scattered(zeros, [rows, 1], terms)
    if not args.scale_grad_by_freq:
        return [total]
    counts = scattered(ev.full((args.num_weights, 1), 0), [rows, 1], ev.full(rows.shape, 1))
    return [apply(lambda total, count: total / count.clamp(min=1), total, counts)]


@defines("_embedding_bag_per_sample_weights_backward", roundings=_roundings)
def sample_weight_gradient(name: str, args: Args, ev: Evaluation) -> Results:
    indices = _column(ev, args.indices)
    bags = apply(lambda bag: bag.clamp(max=len(args.grad) - 1), _bags(args, ev))
    sums = apply(torch.mul, _rows(args.grad, bags), _rows(args.weight, indices)).reduced([1])
    return [apply(lambda total, index: total.masked_fill(index == args.padding_idx, 0), sums, indices)]
