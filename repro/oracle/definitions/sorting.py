"""Sorts, and the operators that pick from a sorted row. Among equal values any index is right."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from repro.oracle.lazy import Evaluation
from repro.oracle.slabwise import Slabwise
from repro.oracle.table import Results, defines
from repro.records import Args, Cut
from repro.records.cut import all_but


def _same(a: Tensor, b: Tensor) -> Tensor:
    return (a == b) | ((a != a) & (b != b))


def _are_distinct(indices: Tensor, length: int) -> Tensor:
    counts = indices.new_zeros(*indices.shape[:-1], length)
    return counts.scatter_add_(-1, indices, torch.ones_like(indices)).gather(-1, indices) == 1


def _is_sorted(x: Tensor, indices: Tensor, descending: bool, stable: bool) -> bool:
    """Whether these indices sort the rows, which takes no sort to see. NaN is the largest."""
    picked = x.gather(-1, indices)
    low, high = (picked[..., 1:], picked[..., :-1]) if descending else (picked[..., :-1], picked[..., 1:])
    in_order = (low <= high) | (high != high)
    if stable:
        in_order &= ~_same(low, high) | (indices[..., :-1] < indices[..., 1:])
    return bool(in_order.all() & _are_distinct(indices, x.shape[-1]).all())


def _places(name: str, args: Args, x: Tensor, given: Tensor) -> Tensor:
    """Right indices along the last dimension: the given ones, wherever they are."""
    length, descending = x.shape[-1], bool(args.get("descending") or args.get("largest"))
    if name == "sort" and _is_sorted(x, given, descending, bool(args.get("stable"))):
        return given
    if name == "sort":  # numpy, which then stands in for torch's sort, is stable only when it ascends
        order = (x.flip(-1) if descending else x).sort(dim=-1, stable=True)[1]
        order = length - 1 - order.flip(-1) if descending else order
        if args.get("stable"):
            return order
    else:
        order = x.sort(dim=-1, descending=descending)[1]
    ordered, picked = x.gather(-1, order), x.gather(-1, given)
    if name == "mode":  # devices differ in their pick among the most frequent values
        places = torch.arange(length, device=x.device)
        starts = torch.nn.functional.pad(ordered[..., 1:] != ordered[..., :-1], (1, 0), value=True)
        longest, end = (places - (places * starts).cummax(-1)[0] + 1).max(-1, keepdim=True)
        return torch.where((x == picked).sum(-1, keepdim=True) >= longest, given, order.gather(-1, end))
    if name in ("median", "nanmedian"):
        known = (x == x).sum(-1, keepdim=True)
        middle = ((known - 1) // 2).clamp(min=0)
        place = torch.where(known < length, length - 1, middle) if name == "median" else middle
        order = order.gather(-1, place)
    elif name != "sort":
        order = order[..., args.k - 1 if name == "kthvalue" else 0 : args.k]
    if args.get("sorted") is False:  # each given index stands for the place that its value has in order
        order = torch.empty_like(order).scatter_(-1, picked.sort(dim=-1, descending=descending)[1], order)
    return torch.where(_same(picked, x.gather(-1, order)) & _are_distinct(given, length), given, order)


def _pick(name: str, dim: int, args: Args) -> list[Tensor]:
    x, given = args.input.movedim(dim, -1), args.given.movedim(dim, -1)
    x = x.long() if x.dtype is torch.bool else x
    indices = _places(name, args, x, given.clamp(0, x.shape[-1] - 1))
    return [x.gather(-1, indices).movedim(-1, dim), indices.movedim(-1, dim)]


@defines(
    *("sort", "topk", "kthvalue", "median", "nanmedian", "mode"),
    where=lambda args: "dim" in args and bool(args.input.dim() and args.input.numel() and args.get("k") != 0),
    roundings=0,
)
def sorting(name: str, args: Args, ev: Evaluation) -> Results:
    x, dim = args.input, args.dim % args.input.dim()
    shape = list(x.shape)
    shape[dim] = {"sort": shape[dim], "topk": args.get("k")}.get(name, 1)
    indices = ev.results[1]
    given = x.new_zeros((), dtype=torch.int64).expand(shape) if indices is None else indices.view(shape)
    labels = all_but([dim], x.dim())
    options = {key: value for key, value in args.items() if not isinstance(value, Tensor)}
    pick, cut = functools.partial(_pick, name, dim), Cut(labels, labels, input=labels, given=labels)
    return Slabwise(pick, cut, Args(options, input=x, given=given), ev, [given] * 2, ev.widen).arrays()
