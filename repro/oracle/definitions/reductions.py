"""Reductions, and running sums, products and extremes."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from repro.oracle.lazy import Evaluation, Lazy, apply, scan
from repro.oracle.table import Results, defines
from repro.records import Args, Call, TensorSpec

_EXTREMES = ("amax", "amin", "aminmax", "max", "min", "argmax", "argmin")
_SCANS: dict[str, Any] = {"cumsum": torch.add, "cumprod": torch.mul, "_logcumsumexp": torch.logaddexp}


def _has_values(args: Args) -> bool:
    return isinstance(args.get("input"), Tensor) and args.input.numel() > 0 and "other" not in args


def _input(args: Args, ev: Evaluation) -> tuple[Lazy, list[int]]:
    """After the cast that the call makes first, and the dimensions that it reduces."""
    given = torch.atleast_1d(args.input)
    x, result = ev.array(given), ev.results[0]
    into_out = args.get("out") is not None and "dtype" in args and not given.is_complex()
    dtype = args.get("dtype") or (result.dtype if into_out else given.dtype)
    if dtype != given.dtype:
        x = Lazy(ev, given.shape, lambda box: ev.widen(given[box].to(dtype)))
    dim = args.get("dim")
    dims = dim if isinstance(dim, list | tuple) else [] if dim is None else [dim]
    return x, [each % given.dim() for each in dims] or list(range(given.dim()))


def _numbers(x: Lazy) -> Lazy:
    return apply(lambda x: x if x.is_floating_point() or x.is_complex() else x.long(), x)


@defines("sum", "nansum", "mean", "prod", where=_has_values)
def total(name: str, args: Args, ev: Evaluation) -> Results:
    x, dims = _input(args, ev)
    if name == "nansum":
        x = apply(lambda x: x.masked_fill(x.isnan(), 0), x)
    how = "prod" if name == "prod" else "sum"
    return [x.mean(dims) if name == "mean" else _numbers(x).reduced(dims, how)]


@defines(
    "any", "all", "count_nonzero", where=lambda args: _has_values(args) and args.get("dim") not in ([], ())
)
def count(name: str, args: Args, ev: Evaluation) -> Results:
    x, dims = _input(args, ev)
    found = apply(lambda x: (x == 0) if name == "all" else (x != 0), x).reduced(dims)
    return [found if name == "count_nonzero" else apply(torch.eq if name == "all" else torch.ne, found, 0)]


def _first_place(x: Lazy, extreme: Lazy, dims: list[int]) -> Lazy:
    """Counted in row-major order over ``dims``. NaN is the extreme."""
    sizes = [size if dim in dims else 1 for dim, size in enumerate(x.shape)]
    steps = TensorSpec.dense(sizes, "").strides

    def place(x: Tensor, extreme: Tensor, *coordinates: Tensor) -> Tensor:
        flat: Any = sum(each * step for each, step in zip(coordinates, steps, strict=True))
        return torch.where((x == extreme) | (x != x), flat, math.prod(sizes))

    return apply(place, x, extreme, *x.evaluation.coordinates(sizes)).reduced(dims, "amin")


@defines(*_EXTREMES, where=_has_values, roundings=lambda call: 2 * ("other" in call.args))
def extreme(name: str, args: Args, ev: Evaluation) -> Results:
    x, dims = _input(args, ev)
    if name == "aminmax":
        return [x.reduced(dims, "amin"), x.reduced(dims, "amax")]
    values = x.reduced(dims, f"a{name[-3:]}")
    places = _first_place(x, values, dims)
    return [places] if name in ("argmax", "argmin") else [values, places]


@defines("var", "std", "var_mean", "std_mean", where=lambda args: _has_values(args) and "correction" in args)
def spread(name: str, args: Args, ev: Evaluation) -> Results:
    x, dims = _input(args, ev)
    mean, correction = x.mean(dims), 1 if args.correction is None else args.correction
    squares = apply(lambda x, mean: (x - mean).abs().square(), x, mean).reduced(dims)
    freedom = max(math.prod(x.shape[dim] for dim in dims) - correction, 0)
    power = 0.5 if name in ("std", "std_mean") else 1
    return [apply(lambda total: (total / freedom) ** power, squares), mean]


@defines("linalg_vector_norm", "norm", where=_has_values)
def length(name: str, args: Args, ev: Evaluation) -> Results:
    (x, dims), order = _input(args, ev), args.get("ord", args.get("p"))
    order = 2 if order is None else order
    if math.isinf(order):
        return [apply(torch.abs, x).reduced(dims, "amax" if order > 0 else "amin")]
    if not order:
        return [apply(lambda x: (x != 0).double(), x).reduced(dims)]
    return [apply(lambda total: total ** (1 / order), apply(lambda x: x.abs() ** order, x).reduced(dims))]


def _scan_roundings(call: Call) -> float:
    """On a GPU the running total is kept in the tensor's own dtype."""
    x = call.args.input
    return 2 + min(x.shape[call.args.dim], 64) if x.is_cuda and x.dim() else 2


def _is_ambiguous(call: Call) -> str | None:
    logarithm = call.family == "_logcumsumexp" and call.args.input.is_complex()
    return "it has more than one right result, 2 pi i apart" if logarithm else None


@defines(*_SCANS, where=_has_values, roundings=_scan_roundings, unchecked=_is_ambiguous)
def running_total(name: str, args: Args, ev: Evaluation) -> Results:
    x, (dim,) = _input(args, ev)
    return [scan(_numbers(x), dim, _SCANS[name])]


@defines("cummax", "cummin", where=_has_values, roundings=0)
def running_extreme(name: str, args: Args, ev: Evaluation) -> Results:
    """The last of equal values gives the index."""
    x, (dim,) = _input(args, ev)
    values = scan(x, dim, torch.maximum if name == "cummax" else torch.minimum)
    places = apply(lambda x, best, at: at * ((x == best) | (x != x)), x, values, ev.coordinates(x.shape)[dim])
    return [values, scan(places, dim, torch.maximum)]
