"""Gathers and scatters, and the operators whose result's size depends on values."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from repro.oracle import boxes
from repro.oracle.addressing import owners, read, scattered, unraveled
from repro.oracle.lazy import Evaluation, Lazy, apply
from repro.oracle.table import Results, defines
from repro.records import Args

Places = list[Any]  # for each dimension of the table: coordinates, or the dimension of the entries along it
_REDUCE = {"add": "sum", "multiply": "prod"}
_BY_ELEMENTS = ("scatter", "scatter_add", "scatter_reduce")
_BY_SLICES = ("index_select", "index_add", "index_copy", "index_fill", "index_reduce")
_PUTS = ("index_put", "_index_put_impl", "put")


def _true_places(mask: Tensor, ev: Evaluation) -> list[Lazy]:
    return unraveled(owners(apply(torch.ne, ev.array(mask), 0)), mask.shape)


def _from_the_front(index: Lazy, size: int) -> Lazy:
    return apply(lambda index: torch.where(index < 0, index + size, index).long(), index)


def _advanced(x: Tensor, indices: Sequence[Tensor | None], ev: Evaluation) -> tuple[Sequence[int], Places]:
    """Of ``x[indices]``. The indices' own dimensions come first, unless the indices are neighbours."""
    given: list[Lazy | None] = []
    for index in indices:
        is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
        given += _true_places(index, ev) if index is not None and is_mask else [ev.array(index)]
    used = {dim: index for dim, index in enumerate(given) if index is not None}
    inner = np.broadcast_shapes(*(index.shape for index in used.values()))
    free = [dim for dim in range(x.dim()) if dim not in used]
    at = min(used) if max(used) - min(used) < len(used) else 0
    shape = [*(x.shape[dim] for dim in free[:at]), *inner, *(x.shape[dim] for dim in free[at:])]
    places: dict[int, Any] = {dim: i + len(inner) * (i >= at) for i, dim in enumerate(free)}
    for dim, own in used.items():
        aligned = own.arranged(*range(len(own.shape)), *[None] * (len(free) - at))
        places[dim] = _from_the_front(aligned, x.shape[dim])
    return shape, [places[dim] for dim in range(x.dim())]


def _entries(name: str, args: Args, ev: Evaluation) -> tuple[Sequence[int], Places]:
    """The shape of the block of values that the call reads or writes, and their places."""
    x = torch.atleast_1d(args.input)
    if "indices" in args:
        return _advanced(x, args.indices, ev)
    if name in ("take", "put"):
        flat = _from_the_front(ev.array(args.index, [-1]), x.numel())
        return flat.shape, list(unraveled(flat, x.shape))
    dim, index = args.dim % x.dim(), torch.atleast_1d(args.index)
    shape: Sequence[int] = index.shape
    if name in _BY_SLICES:
        shape = (*x.shape[:dim], len(index), *x.shape[dim + 1 :])
        index = index.view(-1, *[1] * (x.dim() - dim - 1))
    places: Places = list(range(x.dim()))
    places[dim] = _from_the_front(ev.array(index), x.shape[dim])
    return shape, places


def _has_entries(args: Args) -> bool:
    return bool(args.input.numel() and ("index" not in args or args.index.numel()))


@defines("gather", "index", "index_select", "take", where=_has_entries, roundings=0)
def gather(name: str, args: Args, ev: Evaluation) -> Results:
    shape, places = _entries(name, args, ev)
    own = ev.coordinates(shape)
    return [read(torch.atleast_1d(args.input), *(own[at] if isinstance(at, int) else at for at in places))]


@defines(*_BY_ELEMENTS, *_BY_SLICES[1:], *_PUTS, where=_has_entries, roundings=8)  # atomic additions round
def scatter(name: str, args: Args, ev: Evaluation) -> Results:
    x, (shape, places) = torch.atleast_1d(args.input), _entries(name, args, ev)
    given = next(args[each] for each in ("src", "source", "values", "value") if each in args)
    given = torch.as_tensor(given, dtype=x.dtype, device=getattr(given, "device", "cpu"))
    if name in _BY_ELEMENTS and given.dim():
        given = given[boxes.whole(shape)]
    given = given.reshape(-1) if name == "put" else given[(0,) * max(given.dim() - len(shape), 0)]
    values = ev.array(given.expand(shape))
    if args.get("alpha", 1) != 1:
        values = apply(torch.mul, values, args.alpha)
    adds = name in ("scatter_add", "index_add") or args.get("accumulate")
    how = "sum" if adds else _REDUCE.get(args.get("reduce", ""), args.get("reduce"))
    result = ev.array(ev.results[0], x.shape)
    return [scattered(ev.array(x), places, values, how, args.get("include_self", True), result)]


@defines("masked_select", roundings=0)
def masked_select(name: str, args: Args, ev: Evaluation) -> Results:
    x, mask = torch.atleast_1d(*torch.broadcast_tensors(args.input, args.mask))
    return [read(x, *_true_places(mask, ev))]


@defines("masked_scatter", where=lambda args: bool(args.input.numel() and args.source.numel()), roundings=0)
def masked_scatter(name: str, args: Args, ev: Evaluation) -> Results:
    x, mask = torch.atleast_1d(*torch.broadcast_tensors(args.input, args.mask))
    places, source = _true_places(mask, ev), torch.atleast_1d(args.source)
    values = read(source, *unraveled(ev.positions(places[0].shape[0]), source.shape))
    return [scattered(ev.array(x), places, values, None)]


@defines("nonzero", where=lambda args: bool(args.input.dim()))
def nonzero(name: str, args: Args, ev: Evaluation) -> Results:
    shape = args.input.shape
    flat = owners(apply(torch.ne, ev.array(args.input), 0)).arranged(0, None)
    steps = torch.tensor([math.prod(shape[dim + 1 :]) for dim in range(len(shape))], device="cpu")
    sizes = torch.tensor(shape, device="cpu")
    return [apply(lambda flat, step, size: flat // step % size, flat, ev.array(steps), ev.array(sizes))]


@defines("repeat_interleave", where=lambda args: "input" not in args)
def repeat_interleave(name: str, args: Args, ev: Evaluation) -> Results:
    return [owners(ev.array(args.repeats))]
