"""A call's arguments, and a tensor described without its values. It needs no torch."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    import torch

ITEMSIZE = {
    **dict.fromkeys(("bool", "uint8", "int8", "float4_e2m1fn_x2"), 1),
    **{f"float8_{kind}": 1 for kind in ("e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz", "e8m0fnu")},
    **dict.fromkeys(("float16", "bfloat16", "int16", "uint16"), 2),
    **dict.fromkeys(("float32", "int32", "uint32", "complex32"), 4),
    **dict.fromkeys(("float64", "int64", "uint64", "complex64"), 8),
    "complex128": 16,
}
HALF = ("float16", "bfloat16")
FLOATS = (*HALF, "float32", "float64")


@dataclass(frozen=True)
class TensorSpec:
    """A tensor without its values. Strides and the storage offset count elements."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str  # torch's name without the prefix, such as "bfloat16"
    offset: int = 0

    @classmethod
    def of(cls, tensor: torch.Tensor) -> TensorSpec:
        dtype = str(tensor.dtype).removeprefix("torch.")
        return cls(tuple(tensor.shape), tuple(tensor.stride()), dtype, int(tensor.storage_offset()))

    @classmethod
    def dense(cls, shape: Sequence[int], dtype: str, order: Sequence[int] | None = None) -> TensorSpec:
        """A tensor with no gaps. ``order`` lists its dimensions from the outermost in memory."""
        strides, step = [0] * len(shape), 1
        for dim in reversed(order or range(len(shape))):
            strides[dim] = step
            step *= max(shape[dim], 1)
        return cls(tuple(shape), tuple(strides), dtype)

    @classmethod
    def channels_last(cls, shape: Sequence[int], dtype: str) -> TensorSpec:
        return cls.dense(shape, dtype, (0, *range(2, len(shape)), 1))

    @property
    def order(self) -> list[int]:
        """The dimensions, from the outermost in memory."""
        return sorted(range(len(self.shape)), key=lambda dim: (-self.strides[dim], self.shape[dim] == 1))

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return ITEMSIZE[self.dtype]

    @property
    def span(self) -> int:
        """Elements of storage from the first one to the last, gaps included."""
        if 0 in self.shape:
            return 0
        return 1 + sum((n - 1) * s for n, s in zip(self.shape, self.strides, strict=True))

    @property
    def layout(self) -> str:
        """One of "contiguous", "channels-last" and "strided"."""
        if self.is_laid_out_like(self.dense(self.shape, self.dtype)):
            return "contiguous"
        if len(self.shape) > 2 and self.is_laid_out_like(self.channels_last(self.shape, "")):
            return "channels-last"
        return "strided"

    @property
    def is_dense(self) -> bool:
        """With neither gaps nor overlaps, in any order of its dimensions."""
        return self.is_laid_out_like(self.dense(self.shape, "", self.order))

    def t(self) -> TensorSpec:
        return replace(self, shape=self.shape[::-1], strides=self.strides[::-1])

    def is_laid_out_like(self, other: TensorSpec) -> bool:
        dims = zip(self.shape, self.strides, other.strides, strict=True)
        return all(mine == theirs for size, mine, theirs in dims if size > 1)

    def __str__(self) -> str:
        text = compact(self.shape)
        if self.layout == "channels-last":
            text += " channels-last"
        elif self.layout == "strided":
            text += f" strides {compact(self.strides)}"
        return f"{text} offset {self.offset}" if self.offset else text


Scalar = bool | int | float | str | None


@dataclass(frozen=True)
class Argument:
    """One argument of an operator, by its name in the schema. A dtype is given by name, as "float32"."""

    name: str
    value: TensorSpec | Scalar | tuple[TensorSpec | Scalar, ...]


class Args(dict[str, Any]):
    """A call's arguments by name, which read as attributes too. Use ``get`` for one that a call may lack."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(f"the call has no argument {name!r}; it has {', '.join(self)}") from None

    if TYPE_CHECKING:

        def get(self, name: str, default: Any = None, /) -> Any: ...

    def __hash__(self) -> int:  # type: ignore[override]
        """For described arguments, which nothing changes."""
        return hash(frozenset(self.items()))

    def but(self, **changes: Any) -> Args:
        return Args(self, **changes)

    def specs(self) -> Iterator[tuple[str, TensorSpec]]:
        """The described tensors, with the names of their arguments. Those of a list share one."""
        for name, value in self.items():
            items = value if isinstance(value, tuple) else (value,)
            yield from ((name, x) for x in items if isinstance(x, TensorSpec))


def broadcast(*shapes: Sequence[int]) -> tuple[int, ...] | None:
    """The shape that they broadcast to, or None. torch's own function imports sympy, which takes a second."""
    try:
        return np.broadcast_shapes(*shapes)
    except (ValueError, RuntimeError):  # the latter past numpy's limit of dimensions
        return None


def compact(values: Sequence[object]) -> str:
    return f"({','.join(map(str, values))})"
