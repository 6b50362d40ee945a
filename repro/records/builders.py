"""Calls written the way people write them: by shape, with dense operands."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from repro.records.calls import Call, ConvArgs, Op, TensorSpec


def conv_call(
    input: Sequence[int],
    weight: Sequence[int],
    dtype: str,
    *,
    op: Op = Op.CONV,
    bias: bool = False,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    transposed: bool = False,
    output_padding: int | Sequence[int] = 0,
    channels_last: bool = False,
) -> Call:
    """A batched convolution or, with ``op``, one of its gradients."""

    def each(value: int | Sequence[int]) -> tuple[int, ...]:
        return (value,) * (len(input) - 2) if isinstance(value, int) else tuple(value)

    spec = TensorSpec.channels_last if channels_last else TensorSpec.dense
    args = ConvArgs(each(stride), each(padding), each(dilation), transposed, each(output_padding), groups)
    call = Call(op, spec(input, dtype), spec(weight, dtype), conv=args)
    if op is not Op.CONV:
        return replace(call, grad_output=spec(call.output_shape, dtype))
    return replace(call, bias=TensorSpec.dense(call.output_shape[1:2], dtype)) if bias else call


def matmul_call(a: Sequence[int], b: Sequence[int], dtype: str) -> Call:
    return Call(Op.MATMUL, TensorSpec.dense(a, dtype), TensorSpec.dense(b, dtype))


def permute_call(shape: Sequence[int], dims: Sequence[int], dtype: str) -> Call:
    return Call(Op.PERMUTE, TensorSpec.dense(shape, dtype), dims=tuple(dims))
