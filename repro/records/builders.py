"""Calls written the way people write them: by shape, with dense operands."""

from __future__ import annotations

from collections.abc import Sequence

from repro.records.arguments import TensorSpec
from repro.records.calls import Call
from repro.records.contractions import CONV, CONV_BACKWARD, MASKS, PERMUTE, ConvArgs, plain_product


def conv_call(
    input: Sequence[int],
    weight: Sequence[int],
    dtype: str,
    *,
    gradient: str | None = None,
    bias: bool = False,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    transposed: bool = False,
    output_padding: int | Sequence[int] = 0,
    channels_last: bool = False,
) -> Call:
    """A batched convolution, or the ``gradient`` of its "input" or its "weight"."""

    def each(value: int | Sequence[int]) -> tuple[int, ...]:
        return (value,) * (len(input) - 2) if isinstance(value, int) else tuple(value)

    spec = TensorSpec.channels_last if channels_last else TensorSpec.dense
    conv = ConvArgs(each(stride), each(padding), each(dilation), transposed, each(output_padding), groups)
    args = {"input": spec(input, dtype), "weight": spec(weight, dtype), **vars(conv)}
    if gradient:
        grad = spec(conv.output_shape(input, weight), dtype)
        return Call.of(CONV_BACKWARD, **args, grad_output=grad, output_mask=MASKS[gradient])
    vector = TensorSpec.dense([weight[1] * groups if transposed else weight[0]], dtype)
    return Call.of(CONV, **args, bias=vector if bias else None)


def matmul_call(a: Sequence[int], b: Sequence[int], dtype: str, bias: bool = False) -> Call:
    added = TensorSpec.dense(b[-1:], dtype) if bias else None
    return Call(*plain_product(TensorSpec.dense(a, dtype), TensorSpec.dense(b, dtype), added))


def permute_call(shape: Sequence[int], dims: Sequence[int], dtype: str) -> Call:
    return Call.of(PERMUTE, input=TensorSpec.dense(shape, dtype), dims=tuple(dims))
