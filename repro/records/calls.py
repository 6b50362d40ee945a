"""The description of one call: everything about it but the values. It needs no torch."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from itertools import zip_longest
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch

ITEMSIZE = {
    **dict.fromkeys(("bool", "uint8", "int8", "float8_e4m3fn", "float8_e5m2"), 1),
    **dict.fromkeys(("float16", "bfloat16", "int16", "uint16"), 2),
    **dict.fromkeys(("float32", "int32", "uint32", "complex32"), 4),
    **dict.fromkeys(("float64", "int64", "uint64", "complex64"), 8),
    "complex128": 16,
}


class Op(str, Enum):
    """Which result a call computes."""

    CONV = "conv"
    CONV_GRAD_INPUT = "conv_grad_input"
    CONV_GRAD_WEIGHT = "conv_grad_weight"
    MATMUL = "matmul"
    PERMUTE = "permute"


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
        if self._is_laid_out_like(self.dense(self.shape, self.dtype)):
            return "contiguous"
        if len(self.shape) > 2 and self._is_laid_out_like(self.channels_last(self.shape, "")):
            return "channels-last"
        return "strided"

    def _is_laid_out_like(self, other: TensorSpec) -> bool:
        dims = zip(self.shape, self.strides, other.strides, strict=True)
        return all(mine == theirs for size, mine, theirs in dims if size > 1)

    def __str__(self) -> str:
        text = _compact(self.shape)
        if self.layout == "channels-last":
            text += " channels-last"
        elif self.layout == "strided":
            text += f" strides {_compact(self.strides)}"
        return f"{text} offset {self.offset}" if self.offset else text


@dataclass(frozen=True)
class ConvArgs:
    """The arguments of ``aten::convolution``, with one entry for each spatial dimension."""

    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    transposed: bool
    output_padding: tuple[int, ...]
    groups: int


@dataclass(frozen=True)
class Call:
    """One call. A gradient is described by its forward call, plus the incoming gradient."""

    op: Op
    input: TensorSpec  # a matmul's left operand
    weight: TensorSpec | None = None  # a matmul's right operand
    bias: TensorSpec | None = None
    grad_output: TensorSpec | None = None
    conv: ConvArgs | None = None
    dims: tuple[int, ...] | None = None  # of a permute

    @property
    def output_shape(self) -> tuple[int, ...]:
        """The shape of the forward call's output, also for a gradient."""
        if self.dims is not None:
            return tuple(self.input.shape[dim] for dim in self.dims)
        assert self.weight is not None
        if self.conv is not None:
            return _conv_output(self.input.shape, self.weight.shape, self.conv)
        return _matmul_output(self.input.shape, self.weight.shape)

    @property
    def result_shape(self) -> tuple[int, ...]:
        """The shape of the tensor that this call computes."""
        if self.op is Op.CONV_GRAD_INPUT:
            return self.input.shape
        if self.op is Op.CONV_GRAD_WEIGHT:
            assert self.weight is not None
            return self.weight.shape
        return self.output_shape

    @property
    def bytes(self) -> int:
        """The memory that the operands and the result take."""
        specs = (self.input, self.weight, self.bias, self.grad_output)
        elements = sum(spec.offset + spec.span for spec in specs if spec is not None)
        return (elements + math.prod(self.result_shape)) * self.input.itemsize

    @property
    def work(self) -> int:
        """Multiply-adds, or for a permute the elements moved."""
        if self.weight is None:
            return self.input.numel
        if self.conv is None:
            return math.prod(self.output_shape) * self.input.shape[-1]
        smaller_side = self.input.shape if self.conv.transposed else self.output_shape
        return math.prod(smaller_side) * math.prod(self.weight.shape[1:])

    @property
    def function(self) -> str:
        """The torch function of the forward call, such as "conv_transpose2d"."""
        if self.conv is None:
            return self.op.value
        return f"conv{'_transpose' if self.conv.transposed else ''}{len(self.conv.stride)}d"

    def __str__(self) -> str:
        prefix = {Op.CONV_GRAD_INPUT: "input gradient of ", Op.CONV_GRAD_WEIGHT: "weight gradient of "}
        head = f"{prefix.get(self.op, '')}{self.function} {self.input.dtype}"
        if self.dims is not None:
            parts = [f"{head} {self.input}", f"dims {_compact(self.dims)}"]
        elif self.conv is None:
            parts = [f"{head} {self.input} @ {self.weight}"]
        else:
            parts = [head, f"input {self.input}", f"weight {self.weight}"]
            for name, default in {"stride": 1, "padding": 0, "dilation": 1, "output_padding": 0}.items():
                if set(values := getattr(self.conv, name)) != {default}:
                    parts.append(f"{name} {_compact(values)}")
            if self.conv.groups != 1:
                parts.append(f"groups {self.conv.groups}")
        return ", ".join(parts if self.bias is None else [*parts, "bias"])


def _compact(values: Sequence[int]) -> str:
    return f"({','.join(map(str, values))})"


def _conv_output(x: Sequence[int], w: Sequence[int], args: ConvArgs) -> tuple[int, ...]:
    sizes = []
    for dim, size in enumerate(x[2:]):
        reach = args.dilation[dim] * (w[2 + dim] - 1) + 1 - 2 * args.padding[dim]
        if args.transposed:
            sizes.append((size - 1) * args.stride[dim] + reach + args.output_padding[dim])
        else:
            sizes.append((size - reach) // args.stride[dim] + 1)
    return (x[0], w[1] * args.groups if args.transposed else w[0], *sizes)


def _matmul_output(a: Sequence[int], b: Sequence[int]) -> tuple[int, ...]:
    pairs = zip_longest(reversed(a[:-2]), reversed(b[:-2]), fillvalue=1)
    batch = [left if right == 1 else right for left, right in pairs]
    return (*reversed(batch), *a[-2:-1], *(b[-1:] if len(b) > 1 else ()))
