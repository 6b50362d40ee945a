"""Arguments, checked and put in one form. Each error names the value and what was expected."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import Tensor


def check_tensors(**operands: Any) -> None:
    for name, value in operands.items():
        if not isinstance(value, Tensor) and not (name in ("bias", "out") and value is None):
            raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
        if value is not None and (value.layout != torch.strided or value.is_nested or value.is_quantized):
            raise TypeError(f"{name} is a sparse, nested or quantized tensor; expected a dense one")


def check_alike(**operands: Tensor | None) -> None:
    """All on the device of the first, and of its dtype."""
    (first_name, first), *others = ((name, x) for name, x in operands.items() if x is not None)
    for name, tensor in others:
        if tensor.device != first.device:
            raise ValueError(f"{name} is on {tensor.device}; expected {first.device}, like {first_name}")
        if tensor.dtype != first.dtype:
            raise TypeError(f"{name} is {tensor.dtype}; expected {first.dtype}, like {first_name}")


def integer(name: str, value: Any) -> Any:
    if type(value) is int or (isinstance(value, (int, torch.SymInt)) and not isinstance(value, bool)):
        return value
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} takes integers, got {value!r}")
    return operator.index(value)


def per_dimension(name: str, value: Any, rank: int, least: int) -> tuple[int, ...]:
    """One integer for each spatial dimension, from one for all or a sequence."""
    if type(value) is int and value >= least:
        return (value,) * rank
    values = tuple([integer(name, item) for item in (value if isinstance(value, (tuple, list)) else [value])])
    if len(values) not in (1, rank):
        raise ValueError(f"{name} is {value}; expected one integer or {rank}")
    if min(values) < least:
        raise ValueError(f"{name} is {value}; expected {least} or more")
    return values * rank if len(values) == 1 else values


def dimension(dim: Any, rank: int) -> int:
    """A dimension counted from the front. Like torch, it lets a scalar have one."""
    count, index = max(rank, 1), integer("a dimension", dim)
    if not -count <= index < count:
        raise IndexError(f"dimension {dim} is out of range; expected {-count} to {count - 1}")
    return index % count
