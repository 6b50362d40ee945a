"""aten's primitive operators in numpy, with aten's own arguments. References are built from these."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

Array = Any


def _reduction(function: Callable[..., Array]) -> Callable[..., Array]:
    def reduce(x: Array, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Array:
        axis = None if dim in (None, []) or not x.ndim else tuple(dim) if isinstance(dim, list) else dim
        return function(x, axis=axis, keepdims=keepdim)

    return reduce


def _extreme(value: Callable[..., Array], index: Callable[..., Array]) -> Callable[..., Any]:
    def extreme(x: Array, dim: int | None = None, keepdim: bool = False) -> Any:
        values = _reduction(value)(x, dim, keepdim)
        return values if dim is None else (values, _reduction(index)(x, dim, keepdim))

    return extreme


def _variance(x: Array, dim: Any = None, *, correction: float | None = None, keepdim: bool = False) -> Array:
    ddof = 1 if correction is None else correction
    return _reduction(lambda x, **where: np.var(x, ddof=ddof, **where))(x, dim, keepdim)


def _divide(a: Array, b: Array, *, rounding_mode: str | None = None) -> Array:
    if rounding_mode == "trunc":
        return np.floor_divide(a - np.fmod(a, b), b) if np.result_type(a, b).kind != "f" else np.trunc(a / b)
    return np.floor_divide(a, b) if rounding_mode else np.true_divide(a, b)


def _sort(x: Array, dim: int = -1, descending: bool = False, *, stable: bool | None = None) -> Any:
    order = np.argsort(x, dim, kind="stable")
    order = np.flip(order, dim) if descending else order
    return np.take_along_axis(x, order, dim), order


def _topk(x: Array, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    return tuple(np.take(each, range(k), dim) for each in _sort(x, dim, largest))


def _ranked(rank: Callable[..., Array]) -> Callable[..., Any]:
    """Picks the place ``rank(row)`` of each sorted row. NaN sorts last."""

    def pick(x: Array, dim: int | None = None, keepdim: bool = False) -> Any:
        values, order = _sort(x.ravel() if dim is None else x, dim or 0)
        places = np.expand_dims(np.apply_along_axis(rank, dim or 0, values), dim or 0)
        found = [np.take_along_axis(each, places, dim or 0) for each in (values, order)]
        return found[0][0] if dim is None else tuple(each if keepdim else each.squeeze(dim) for each in found)

    return pick


def _most_frequent(row: Array) -> Array:
    _, starts, counts = np.unique(row, return_index=True, return_counts=True)
    return starts[counts.argmax()]


def _along(index: Array, dim: int) -> tuple[Array, ...]:
    places = list(np.indices(index.shape, sparse=True))
    places[dim] = index
    return tuple(places)


def _put(x: Array, places: Any, values: Array, accumulate: bool = False, unsafe: bool = False) -> Array:
    result, places = x.copy(), tuple(slice(None) if each is None else each for each in places)
    if accumulate:
        np.add.at(result, places, values)
    else:
        result[places] = values
    return result


def _scatter(x: Array, dim: int, index: Array, src: Array, accumulate: bool = False) -> Array:
    values = src[tuple(map(slice, index.shape))] if np.ndim(src) else src
    return _put(x, _along(index, dim), values, accumulate)


def _scatter_reduce(
    x: Array, dim: int, index: Array, src: Array, reduce: str, *, include_self: bool = True
) -> Array:
    if reduce == "mean":
        raise ValueError
    result, places, values = x.copy(), _along(index, dim), src[tuple(map(slice, index.shape))]
    join = {"sum": np.add, "prod": np.multiply, "amax": np.maximum, "amin": np.minimum}[reduce]
    if not include_self:
        result[places] = values if join.identity is None else join.identity
    join.at(result, places, values)
    return result


def _running(join: Any) -> Callable[[Array, int], Any]:
    """The last of equal values gives the index."""

    def running(x: Array, dim: int) -> Any:
        values = join.accumulate(x, dim)
        places = np.where((x == values) | (x != x), np.indices(x.shape, sparse=True)[dim], 0)
        return values, np.maximum.accumulate(places, dim)

    return running


def _masked_scatter(x: Array, mask: Array, source: Array) -> Array:
    x, mask = np.broadcast_arrays(x, mask)
    return _put(x, [mask], source.ravel()[: mask.sum()])


def _search(row: Array, x: Array, *, out_int32: bool = False, right: bool = False, side: Any = None) -> Array:
    return np.searchsorted(row, x, side or ("right" if right else "left"))


def _transform(unscaled: Callable[..., Array]) -> Callable[..., Array]:
    """A Fourier transform, divided by 1, by the root of its length, or by its length."""

    def transform(x: Array, dim: list[int], normalization: int, option: Any) -> Array:
        result = unscaled(x, dim, option)
        length = math.prod((result if result.dtype.kind == "f" else x).shape[each] for each in dim)
        return result / length ** (normalization / 2)

    return transform


_SAME_NAME = (
    "abs bitwise_and bitwise_or bitwise_xor ceil copysign cos cosh exp exp2 expm1 floor floor_divide fmax "
    "fmin fmod hypot isinf isnan log log10 log1p log2 logaddexp logical_and logical_not logical_or "
    "logical_xor maximum minimum remainder sign signbit sin sinh sqrt tan tanh trunc where"
)
PRIMITIVES: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in _SAME_NAME.split()},
    **{f"a{name}": getattr(np, f"arc{name}") for name in ("sin", "cos", "tan", "tan2")},
    **{f"a{name}": getattr(np, f"arc{name}") for name in ("sinh", "cosh", "tanh")},
    **{name: _reduction(getattr(np, name)) for name in ("sum", "mean", "prod", "amax", "amin", "any", "all")},
    **{name: _reduction(getattr(np, name)) for name in ("argmax", "argmin", "nansum")},
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    "neg": np.negative,
    "bitwise_not": np.invert,
    "round": lambda x, *, decimals=0: np.round(x, decimals),
    "add": lambda a, b, alpha=1: a + (b if alpha == 1 else alpha * b),
    "sub": lambda a, b, alpha=1: a - (b if alpha == 1 else alpha * b),
    "mul": np.multiply,
    "div": _divide,
    "pow": np.power,
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    **{name: np.vectorize(getattr(math, name), otypes=[np.float64]) for name in ("erf", "erfc")},
    "max": _extreme(np.max, np.argmax),
    "min": _extreme(np.min, np.argmin),
    "var": _variance,
    "cumsum": lambda x, dim, *, dtype=None: np.cumsum(x, dim),
    "cumprod": lambda x, dim, *, dtype=None: np.cumprod(x, dim),
    "_logcumsumexp": lambda x, dim: np.logaddexp.accumulate(x, dim),
    "cummax": _running(np.maximum),
    "cummin": _running(np.minimum),
    "tril": lambda x, diagonal=0: np.tril(x, diagonal),
    "triu": lambda x, diagonal=0: np.triu(x, diagonal),
    "nonzero": np.argwhere,
    "take": np.take,
    "put": lambda x, at, source, accumulate=False: _put(x.ravel(), [at], source, accumulate).reshape(x.shape),
    "scatter_reduce": _scatter_reduce,
    "index_fill": lambda x, dim, index, value: _put(x, [*[None] * (dim % x.ndim), index], value),
    "sort": _sort,
    "topk": _topk,
    "kthvalue": lambda x, k, dim=-1, keepdim=False: _ranked(lambda row: k - 1)(x, dim, keepdim),
    "median": _ranked(lambda row: len(row) - 1 if row[-1] != row[-1] else (len(row) - 1) // 2),
    "nanmedian": _ranked(lambda row: max((row == row).sum() - 1, 0) // 2),
    "mode": lambda x, dim=-1, keepdim=False: _ranked(_most_frequent)(x, dim, keepdim),
    "mm": np.matmul,
    "bmm": np.matmul,
    "cat": lambda tensors, dim=0: np.concatenate([x for x in tensors if x.shape != (0,)], dim),
    "flip": lambda x, dims: np.flip(x, tuple(dims)),
    "index_select": lambda x, dim, index: np.take(x, index.reshape(-1), dim),
    "index": lambda x, indices: x[tuple(slice(None) if each is None else each for each in indices)],
    "gather": lambda x, dim, index, *, sparse_grad=False: x[_along(index, dim)],
    "scatter": _scatter,
    "scatter_add": lambda x, dim, index, src: _scatter(x, dim, index, src, accumulate=True),
    "index_put": _put,
    "_index_put_impl": _put,
    "roll": lambda x, shifts, dims=(): np.roll(x, shifts, tuple(dims) or None),
    "repeat_interleave": lambda repeats, *, output_size=None: np.repeat(np.arange(len(repeats)), repeats),
    "masked_select": lambda x, mask: np.extract(*np.broadcast_arrays(mask, x)),
    "masked_scatter": _masked_scatter,
    "bincount": lambda x, weights=None, minlength=0: np.bincount(x, weights, minlength),
    "searchsorted": _search,
    "__lshift__": np.left_shift,
    "__rshift__": np.right_shift,
    "hardshrink_backward": lambda grad, x, lambd: np.where(abs(x) <= lambd, 0, grad),
    "softshrink_backward": lambda grad, x, lambd: np.where(abs(x) <= lambd, 0, grad),
    "_fft_r2c": _transform(lambda x, dim, half: (np.fft.rfftn if half else np.fft.fftn)(x, axes=dim)),
    "_fft_c2c": _transform(
        lambda x, dim, forward: np.fft.fftn(x, axes=dim) if forward else np.fft.ifftn(x, None, dim, "forward")
    ),
    "_fft_c2r": _transform(
        lambda x, dim, last: np.fft.irfftn(x, [*(x.shape[each] for each in dim[:-1]), last], dim, "forward")
    ),
    "copy": lambda x, src, non_blocking=False: np.broadcast_to(src, x.shape),
    "fill": lambda x, value: np.full(x.shape, value),
    "zero": lambda x: np.zeros(x.shape),
}
# Their results keep the dtype that numpy gives, where all others take that of their promoted operands.
OWN_DTYPE = {"sum", "nansum", "prod", "cumsum", "cumprod", "argmax", "argmin", "max", "min", "sort", "topk"}
