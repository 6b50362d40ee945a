"""The matmuls that must not go to cuBLAS, or to Inductor's own kernels."""

from __future__ import annotations

from repro.ops.matmul import shapes
from repro.records import Call, Flags
from repro.runtime.rules import Rule, Window


def _long_dimension(call: Call, flags: Flags, limit: int) -> bool:
    gemm, (a, b, *_) = shapes.as_gemm(call), shapes.product_of(call)
    strides = (*shapes.matrix_strides(a), *shapes.matrix_strides(b))
    return max(gemm.batch, gemm.m, gemm.n, gemm.k, *strides) >= limit - 1


def _offsets_wrap(call: Call, _: Flags, limit: int) -> bool:
    return max(shapes.spans(call).values()) > limit


def _large_outer_products(call: Call, flags: Flags, limit: int) -> bool:
    gemm = shapes.as_gemm(call)
    real = not call.dtype.startswith("complex")
    return gemm.batched and gemm.k == 1 and real and _offsets_wrap(call, flags, limit)


def _few_rows_with_bias(call: Call, flags: Flags, limit: int) -> bool:
    _, b, bias, *_ = shapes.product_of(call)
    large = b.span >= limit // 2 and b.strides[-1] == 1
    wide_type = call.dtype in ("float32", "float64")
    return bias is not None and wide_type and large and 2 <= shapes.as_gemm(call).m < 16


RULES = (
    Rule(
        "matmul-dimension",
        "cuBLAS takes no dimension, batch count or row stride of 2^31 - 1 or more",
        _long_dimension,
    ),
    Rule(
        "matmul-thin",
        "cuBLAS adds the bias wrongly to a few rows times a matrix of 2^30 elements or more",
        _few_rows_with_bias,
    ),
    Rule(
        "bmm-outer-product",
        "torch 2.13 and 2.14 index a batch of outer products with 32 bits, and write outside the result",
        _large_outer_products,
        Window("torch", (2, 13), (2, 15)),
        "https://github.com/pytorch/pytorch/pull/196431",
    ),
)

# Not among RULES: eager calls of this size are right, so only the guard's compile pass asks.
INDUCTOR_MATMUL = Rule(
    "inductor-matmul",
    "the Triton matmul that torch.compile generates wraps its offsets past 2^31 elements",
    _offsets_wrap,
    Window("torch", (0,), (2, 12, 1)),
    "https://github.com/pytorch/pytorch/issues/189054",
)
