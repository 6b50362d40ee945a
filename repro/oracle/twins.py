"""aten's primitive operators by way of other kernels, so that each can be judged at its device's speed.

A twin that cannot take its arguments raises a TypeError or a RuntimeError. numpy then does the work.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def _tensors(*operands: Any) -> list[Tensor]:
    """Two operands, of which one may be a number, on one device and in their common dtype."""
    device = max((x for x in operands if isinstance(x, Tensor)), key=lambda x: not x.is_cpu).device
    dtype = torch.result_type(*operands)
    return [torch.as_tensor(x, dtype=dtype, device=device) for x in operands]


def _real(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def checked(*operands: Any) -> Tensor:
        given = _tensors(*operands) if len(operands) == 2 else operands
        if not given[0].is_floating_point():
            raise TypeError
        return function(*given)

    return checked


def _add(a: Any, b: Any, alpha: Any = 1) -> Tensor:
    a, b = _tensors(a, b)
    return torch.addcmul(a, b, a.new_tensor(alpha))


def _multiply(a: Any, b: Any) -> Tensor:
    a, b = _tensors(a, b)
    return a & b if a.dtype is torch.bool else torch.addcmul(a.new_zeros(()), a, b)


def _power(base: Tensor, exponent: Tensor) -> Tensor:
    signs = torch.where(exponent % 1 == 0, 1 - 2 * (exponent % 2), math.nan)
    sizes = torch.xlogy(exponent, base.abs()).exp()
    return torch.where(base < 0, sizes * signs, sizes)


def _tanh(x: Tensor) -> Tensor:
    shrunk = (-2 * x.abs()).expm1()
    return (shrunk / (2 + shrunk)).copysign(x)


def _where(condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    condition, a, b = torch.broadcast_tensors(condition, *_tensors(a, b))
    return a.masked_fill(~condition, 0) + b.masked_fill(condition, 0)


def _folded(join: Callable[[Tensor, Tensor], Tensor], counts: bool = False) -> Callable[..., Tensor]:
    """A reduction that joins one half of a row with the other, until one value is left."""

    def reduce(x: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
        if not x.numel() or not x.dim():
            raise TypeError
        dims = [dim] if isinstance(dim, int) else dim or list(range(x.dim()))
        x = x.long() if counts and not (x.is_floating_point() or x.is_complex()) else x
        for each in dims:
            odd = []
            while (size := x.shape[each]) > 1:
                odd += [x.narrow(each, size - 1, 1)] * (size % 2)
                x = join(x.narrow(each, 0, size // 2), x.narrow(each, size // 2, size // 2))
            x = functools.reduce(join, odd, x)
        return x if keepdim else x.squeeze(dims)

    return reduce


def _arange(*bounds: int, device: Any = None, pin_memory: bool = False) -> Tensor:
    places = range(*bounds)
    steps = torch.full((len(places),), places.step, device=device)
    return steps.cumsum(0) + (places.start - places.step)


def _converted(x: Tensor, *, dtype: Any = None, device: Any = None, **_: Any) -> Tensor:
    """A product with 1 widens a value without the copy kernel."""
    if device not in (None, x.device) or dtype is not torch.float64 or not x.dim():
        raise TypeError
    return torch.mul(x, x.new_ones([1], dtype=dtype), out=x.new_empty(x.shape, dtype=dtype))


TWINS: dict[str, Callable[..., Tensor]] = {
    "add": _add,
    "sub": lambda a, b, alpha=1: _add(a, b, -alpha),
    "mul": _multiply,
    "div": _real(lambda a, b: a * b.reciprocal()),
    "reciprocal": _real(lambda x: x.new_ones(()) / x),
    "neg": lambda x: x * -1,
    "abs": lambda x: torch.maximum(x, -x),
    "pow": _real(_power),
    "sqrt": _real(lambda x: x.rsqrt().reciprocal()),
    "rsqrt": _real(lambda x: x.sqrt().reciprocal()),
    "exp": _real(lambda x: x.new_tensor(math.e).pow(x)),
    "log": _real(lambda x: x.log2() * math.log(2)),
    "log2": _real(lambda x: x.log() / math.log(2)),
    "log10": _real(lambda x: x.log() / math.log(10)),
    "log1p": _real(lambda x: 2 * (x / (2 + x.clamp(max=1))).atanh().where(x < 1, (1 + x).log() / 2)),
    "tanh": _real(_tanh),
    "sin": _real(lambda x: torch.polar(x.new_ones(()), x).imag),
    "cos": _real(lambda x: torch.polar(x.new_ones(()), x).real),
    "erf": _real(lambda x: 1 - x.erfc()),
    "floor": _real(lambda x: -(-x).ceil()),
    "ceil": _real(lambda x: -(-x).floor()),
    "sign": _real(lambda x: (x > 0).to(x.dtype) - (x < 0).to(x.dtype)),
    "isnan": lambda x: ~(x == x),
    "eq": lambda a, b: (a <= b) & (a >= b),
    "ne": lambda a, b: ~((a <= b) & (a >= b)),
    "lt": lambda a, b: (a <= b) & (a != b),
    "gt": lambda a, b: (a >= b) & (a != b),
    "le": lambda a, b: (a < b) | (a == b),
    "ge": lambda a, b: (a > b) | (a == b),
    "where": _where,
    "maximum": lambda a, b: torch.where((a > b) | a.isnan(), a, b),
    "minimum": lambda a, b: torch.where((a < b) | a.isnan(), a, b),
    "bitwise_and": lambda a, b: (a | b) ^ (a ^ b),
    "bitwise_or": lambda a, b: (a & b) ^ (a ^ b),
    "bitwise_xor": lambda a, b: (a | b) & ~(a & b),
    "bitwise_not": lambda x: x ^ (True if x.dtype is torch.bool else -1),
    "logical_and": lambda a, b: (a != 0) & (b != 0),
    "logical_or": lambda a, b: (a != 0) | (b != 0),
    "logical_not": lambda x: x == 0,
    "sum": _folded(torch.add, counts=True),
    "prod": _folded(torch.mul, counts=True),
    "amax": _folded(torch.maximum),
    "amin": _folded(torch.minimum),
    "any": lambda x: x.count_nonzero() > 0,
    "take": lambda x, index: x.reshape(-1)[index],
    "arange": _arange,
    "_to_copy": _converted,
}
