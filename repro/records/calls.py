"""The description of one call: everything about it but the values. It needs no torch."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum
from itertools import zip_longest
from operator import methodcaller
from typing import TYPE_CHECKING, Any

from repro.records.codec import OMIT_DEFAULT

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


class Op(str, Enum):
    """The convolutions, matmul and permute. Any other call names its operator, such as "aten._softmax"."""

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
        if self._is_laid_out_like(self.dense(self.shape, self.dtype)):
            return "contiguous"
        if len(self.shape) > 2 and self._is_laid_out_like(self.channels_last(self.shape, "")):
            return "channels-last"
        return "strided"

    @property
    def is_dense(self) -> bool:
        """With neither gaps nor overlaps, in any order of its dimensions."""
        return self._is_laid_out_like(self.dense(self.shape, "", self.order))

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


Scalar = bool | int | float | str | None


@dataclass(frozen=True)
class Argument:
    """One argument of an operator, by its name in the schema. A dtype is given by name, as "float32"."""

    name: str
    value: TensorSpec | Scalar | tuple[TensorSpec | Scalar, ...]


class Args(dict[str, Any]):
    """A call's arguments by name. They read as attributes too, and one that is absent reads as None."""

    # A property takes a quarter of the time of __getattr__.
    input: Any = property(methodcaller("get", "input"))
    weight: Any = property(methodcaller("get", "weight"))
    bias: Any = property(methodcaller("get", "bias"))
    conv: Any = property(methodcaller("get", "conv"))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return self.get(name)

    def but(self, **changes: Any) -> Args:
        return Args(self, **changes)


NO_TENSOR = TensorSpec((), (), "")
TENSOR_FIELDS = ("input", "weight", "bias", "grad_output")


@dataclass(frozen=True)
class Call:
    """One call. A convolution's gradient is described by its forward call, plus the incoming gradient."""

    op: Op | str
    # A matmul's left operand, and what aten calls `self`.
    input: TensorSpec = field(default=NO_TENSOR, metadata=OMIT_DEFAULT)
    weight: TensorSpec | None = None  # a matmul's right operand
    bias: TensorSpec | None = None
    grad_output: TensorSpec | None = None
    conv: ConvArgs | None = None
    dims: tuple[int, ...] | None = None  # of a permute
    arguments: tuple[Argument, ...] = field(default=(), metadata=OMIT_DEFAULT)  # all others

    def __post_init__(self) -> None:
        object.__setattr__(self, "op", _OPS.get(self.op, self.op))

    @classmethod
    def of(cls, op: Op | str, /, **args: Any) -> Call:
        """From the arguments by name, each in the field of that name if there is one."""
        fields = {name: args.pop(name) for name in TENSOR_FIELDS if isinstance(args.get(name), TensorSpec)}
        if op in _OPS:
            fields |= {name: args.pop(name, None) for name in ("conv", "dims")}
            args = {name: value for name, value in args.items() if value is not None}
        rest = (Argument(name, tuple(x) if isinstance(x, list) else x) for name, x in args.items())
        return cls(op, **fields, arguments=tuple(rest))

    @property
    def args(self) -> Args:
        """The inverse of ``of``."""
        fields = {name: getattr(self, name) for name in (*TENSOR_FIELDS, "conv", "dims")}
        given = {name: value for name, value in fields.items() if value not in (None, NO_TENSOR)}
        return Args(given | {each.name: each.value for each in self.arguments})

    def tensors(self) -> Iterator[tuple[str, TensorSpec]]:
        """With the names of their arguments. Those of a list share one."""
        for name, value in self.args.items():
            yield from ((name, x) for x in _items(value) if isinstance(x, TensorSpec))

    @property
    def dtype(self) -> str:
        """That of the first tensor."""
        return next((spec.dtype for _, spec in self.tensors()), "")

    @property
    def output_shape(self) -> tuple[int, ...]:
        """For an ``Op``: the shape of the forward call's output, also for a gradient."""
        assert isinstance(self.op, Op)
        if self.dims is not None:
            return tuple(self.input.shape[dim] for dim in self.dims)
        assert self.weight is not None
        if self.conv is not None:
            return conv_output(self.input.shape, self.weight.shape, self.conv)
        return matmul_output(self.input.shape, self.weight.shape)

    @property
    def result_shape(self) -> tuple[int, ...]:
        """For an ``Op``: the shape of the tensor that this call computes."""
        computed = {Op.CONV_GRAD_INPUT.value: self.input, Op.CONV_GRAD_WEIGHT.value: self.weight}.get(self.op)
        return computed.shape if computed else self.output_shape

    @property
    def bytes(self) -> int:
        """The memory that the operands take, and for an ``Op`` the result too."""
        operands = sum((spec.offset + spec.span) * spec.itemsize for _, spec in self.tensors())
        return operands + (math.prod(self.result_shape) * ITEMSIZE[self.dtype] if self.op in _OPS else 0)

    @property
    def work(self) -> int:
        """Multiply-adds of a convolution or matmul. For any other call, the elements that it reads."""
        if self.op not in _OPS or self.weight is None:
            return sum(spec.numel for _, spec in self.tensors())
        if self.conv is None:
            return math.prod(self.output_shape) * self.input.shape[-1]
        smaller_side = self.input.shape if self.conv.transposed else self.output_shape
        return math.prod(smaller_side) * math.prod(self.weight.shape[1:])

    @property
    def function(self) -> str:
        """The torch function of the forward call, such as "conv_transpose2d", or the operator."""
        if self.conv is None:
            return self.op.value if isinstance(self.op, Op) else self.op.removeprefix("aten.")
        return f"conv{'_transpose' if self.conv.transposed else ''}{len(self.conv.stride)}d"

    def __str__(self) -> str:
        prefix = {"conv_grad_input": "input gradient of ", "conv_grad_weight": "weight gradient of "}
        head = f"{prefix.get(self.op, '')}{self.function} {self.dtype}"
        if self.op not in _OPS:
            given = {name: x for name, x in self.args.items() if x is not None}
            return ", ".join([head, *(f"{name} {_spelled(x, self.dtype)}" for name, x in given.items())])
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
        scales = [f"{each.name} {each.value}" for each in self.arguments if each.name in ("alpha", "beta")]
        return ", ".join([*parts, *["bias"] * (self.bias is not None), *scales])


_OPS: dict[str, Op] = {op.value: op for op in Op}


def _items(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)


def _spelled(value: Any, dtype: str) -> str:
    if isinstance(value, tuple):
        return _compact([*(_spelled(item, dtype) for item in value[:8]), *["..."] * (len(value) > 8)])
    other_dtype = isinstance(value, TensorSpec) and value.dtype != dtype
    return f"{value.dtype} {value}" if other_dtype else str(value)


def _compact(values: Sequence[object]) -> str:
    return f"({','.join(map(str, values))})"


def conv_output(x: Sequence[int], w: Sequence[int], args: ConvArgs) -> tuple[int, ...]:
    sizes = []
    for dim, size in enumerate(x[2:]):
        reach = args.dilation[dim] * (w[2 + dim] - 1) + 1 - 2 * args.padding[dim]
        if args.transposed:
            sizes.append((size - 1) * args.stride[dim] + reach + args.output_padding[dim])
        else:
            sizes.append((size - reach) // args.stride[dim] + 1)
    return (x[0], w[1] * args.groups if args.transposed else w[0], *sizes)


def matmul_output(a: Sequence[int], b: Sequence[int]) -> tuple[int, ...]:
    pairs = zip_longest(reversed(a[:-2]), reversed(b[:-2]), fillvalue=1)
    batch = [left if right == 1 else right for left, right in pairs]
    return (*reversed(batch), *a[-2:-1], *(b[-1:] if len(b) > 1 else ()))
