"""Operators that only move values, or make them from their positions."""

from __future__ import annotations

import itertools
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from repro.oracle.addressing import read, unraveled
from repro.oracle.boxes import Box, padded, sizes_of
from repro.oracle.lazy import Evaluation, Lazy, apply
from repro.oracle.table import Results, defines
from repro.records import Args, Call


def _has_elements(args: Args) -> bool:
    return bool(args.input.dim() and args.input.numel())


def _cast(x: Lazy, dtype: torch.dtype) -> Lazy:
    """As far as a cast is more than rounding."""
    if dtype.is_complex:
        return x
    return apply(lambda x: x != 0 if dtype is torch.bool else x.real if x.is_complex() else x, x)


def _rounds_if_it_casts(call: Call) -> float:
    tensors = call.args.get("tensors") or (call.args.get("input"), call.args.get("src"))
    return 2 * (len({getattr(x, "dtype", None) for x in tensors}) > 1)


@defines("copy", roundings=_rounds_if_it_casts, judged=("copy", "_to_copy"))
def copy(name: str, args: Args, ev: Evaluation) -> Results:
    source = args.src if isinstance(args.src, Tensor) else torch.from_numpy(np.array(args.src))
    source = source[(0,) * max(source.dim() - args.input.dim(), 0)].expand(args.input.shape)
    return [_cast(ev.array(source), args.input.dtype)]


@defines("fill", "zero")
def fill(name: str, args: Args, ev: Evaluation) -> Results:
    value = 0 if name == "zero" else args.value.item() if isinstance(args.value, Tensor) else args.value or 0
    dtype = {complex: torch.complex128, float: torch.float64}.get(type(value), torch.int64)
    return [_cast(ev.full(args.input.shape, value, dtype), args.input.dtype)]


@defines("cat", where=lambda args: any(x.numel() for x in args.tensors), roundings=_rounds_if_it_casts)
def cat(name: str, args: Args, ev: Evaluation) -> Results:
    parts = [x for x in args.tensors if x.numel()]
    dim = args.dim % parts[0].dim()
    stops = list(itertools.accumulate(x.shape[dim] for x in parts))

    def compute(box: Box) -> Tensor:
        values = ev.widen(ev.results[0].new_zeros(()).expand(sizes_of(box)))
        for part, stop in zip(parts, stops, strict=True):
            start = stop - part.shape[dim]
            first, count = max(start, box[dim].start), min(stop, box[dim].stop) - max(start, box[dim].start)
            if count > 0:
                own = part.narrow(dim, first - start, count)[(*box[:dim], slice(None), *box[dim + 1 :])]
                values.narrow(dim, first - box[dim].start, count).copy_(ev.widen(own))
        return values

    return [Lazy(ev, (*parts[0].shape[:dim], stops[-1], *parts[0].shape[dim + 1 :]), compute)]


@defines("flip", where=_has_elements, roundings=0)
def flip(name: str, args: Args, ev: Evaluation) -> Results:
    shape = args.input.shape
    places = ev.coordinates(shape)
    for dim in args.dims:
        places[dim] = apply(lambda at, size: size - 1 - at, places[dim], shape[dim])
    return [read(args.input, *places)]


@defines("roll", where=_has_elements, roundings=0)
def roll(name: str, args: Args, ev: Evaluation) -> Results:
    shape = args.input.shape if args.dims else (args.input.numel(),)
    places = ev.coordinates(shape)
    for shift, dim in zip(args.shifts, args.dims or [0], strict=True):
        places[dim] = apply(lambda at, shift, size: (at - shift) % size, places[dim], shift, shape[dim])
    return [read(args.input, *(places if args.dims else unraveled(places[0], args.input.shape)))]


@defines("constant_pad_nd", where=_has_elements, roundings=0)
def constant_pad(name: str, args: Args, ev: Evaluation) -> Results:
    x = args.input
    pairs = [*zip(args.pad[::2], args.pad[1::2], strict=True), *[(0, 0)] * x.dim()][x.dim() - 1 :: -1]
    held = tuple(slice(before, before + size) for size, (before, _) in zip(x.shape, pairs, strict=True))
    shape = [size + sum(pair) for size, pair in zip(x.shape, pairs, strict=True)]
    value = x.new_full((), args.value).item()  # rounded to the input's dtype
    return [Lazy(ev, shape, lambda box: padded(x, held, box, ev.widen, value))]


@defines("tril", "triu", roundings=0)
def triangle(name: str, args: Args, ev: Evaluation) -> Results:
    outside = torch.gt if name == "tril" else torch.lt
    diagonal = max(min(args.diagonal, args.input.shape[-1]), -args.input.shape[-2])
    rows, columns = ev.coordinates(args.input.shape[-2:])
    dropped = apply(lambda row, column: outside(column, row + diagonal), rows, columns)
    return [apply(Tensor.masked_fill, ev.array(args.input), dropped, 0)]


def _numbers(args: Args) -> list[Any]:
    """The start, the end and the step."""
    given = args.get("start", 0), args.end, args.get("step", 1)
    return [x.item() if isinstance(x, Tensor) else x for x in given]


def _truncates(call: Call) -> str | None:
    dtype = call.args.out.dtype if "out" in call.args else call.args.dtype
    whole = dtype and not (dtype.is_floating_point or dtype.is_complex)
    fractions = whole and ("steps" in call.args or any(x % 1 for x in _numbers(call.args)))
    return "it truncates fractions, which may round either way" if fractions else None


@defines("arange", "linspace", "logspace", unchecked=_truncates)
def progression(name: str, args: Args, ev: Evaluation) -> Results:
    start, end, step = _numbers(args)
    whole = name == "arange" and all(isinstance(x, int) for x in (start, end, step))
    if name == "arange":
        count = len(range(start, end, step)) if whole else math.ceil((end - start) / step)
    else:
        count, step = args.steps, (end - start) / max(args.steps - 1, 1)
    values = apply(lambda at: (at if whole else at.double()) * step + start, ev.positions(count))
    return [apply(lambda power: args.base**power, values) if name == "logspace" else values]
