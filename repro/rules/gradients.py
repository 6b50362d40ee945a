"""The calls that a call's backward pass makes, for a dense incoming gradient."""

from __future__ import annotations

from dataclasses import replace

from repro.records import Call, Op, TensorSpec
from repro.rules import shapes


def gradient_calls(call: Call) -> tuple[Call, ...]:
    dtype = call.input.dtype
    if call.op is Op.CONV:
        dense = TensorSpec.channels_last if shapes.runs_channels_last(call) else TensorSpec.dense
        gradient = replace(call, bias=None, grad_output=dense(call.output_shape, dtype))
        return replace(gradient, op=Op.CONV_GRAD_INPUT), replace(gradient, op=Op.CONV_GRAD_WEIGHT)
    if call.op is Op.MATMUL:
        gemm = shapes.as_gemm(call)
        batch = (gemm.batch,) if gemm.batched else ()
        return tuple(
            Call(Op.MATMUL, TensorSpec.dense((*batch, m, k), dtype), TensorSpec.dense((*batch, k, n), dtype))
            for m, k, n in ((gemm.m, gemm.n, gemm.k), (gemm.k, gemm.m, gemm.n))
        )
    return ()
