"""The calls that must not go to torch's own kernels. Each rule is one entry."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from repro.records import Call, Flags, Op
from repro.rules import shapes
from repro.system.loaded import Stack, release

LIMIT = 2**31  # of a signed 32-bit offset; tests pass a smaller one to reach the rules cheaply

CONVOLUTIONS = (Op.CONV, Op.CONV_GRAD_INPUT, Op.CONV_GRAD_WEIGHT)
DEFAULT_FLAGS = Flags()


@dataclass(frozen=True)
class Window:
    """The versions of one library, as loaded at run time, that have a fault."""

    library: str  # a field of Stack
    first: tuple[int, ...]
    first_without: tuple[int, ...]

    def holds(self, stack: Stack) -> bool:
        version = getattr(stack, self.library)
        return version is not None and self.first <= release(version) < self.first_without


@dataclass(frozen=True)
class Rule:
    """A kind of call that torch gets wrong or refuses on a GPU."""

    name: str
    reason: str
    ops: tuple[Op, ...]
    matches: Callable[[Call, Flags, int], bool]
    window: Window | None = None
    url: str | None = None

    def applies(self, call: Call, stack: Stack, flags: Flags = DEFAULT_FLAGS, limit: int = LIMIT) -> bool:
        return (
            call.op in self.ops
            and stack.has_gpu
            and (self.window is None or self.window.holds(stack))
            and call.input.numel * math.prod(call.output_shape) > 0
            and self.matches(call, flags, limit)
        )


def _large_half_conv3d(call: Call, flags: Flags, limit: int) -> bool:
    assert call.weight is not None and call.conv is not None
    return (
        flags.cudnn
        and len(call.weight.shape) == 5
        and not call.conv.transposed
        and call.input.dtype in shapes.HALF
        and not shapes.runs_channels_last(call)
        and any(extent != 1 for extent in call.weight.shape[2:])
        and call.input.numel * call.input.itemsize >= limit
    )


def _large_convolution(call: Call, _: Flags, limit: int) -> bool:
    return shapes.largest_conv_bytes(call) >= limit


def _long_dimension(call: Call, _: Flags, limit: int) -> bool:
    assert call.weight is not None
    gemm = shapes.as_gemm(call)
    strides = (*shapes.matrix_strides(call.input), *shapes.matrix_strides(call.weight))
    return max(gemm.batch, gemm.m, gemm.n, gemm.k, *strides) >= limit - 1


def _offsets_wrap(call: Call, _: Flags, limit: int) -> bool:
    return shapes.largest_matmul_elements(call) > limit


def _large_outer_products(call: Call, flags: Flags, limit: int) -> bool:
    gemm = shapes.as_gemm(call)
    real = not call.input.dtype.startswith("complex")
    return gemm.batched and gemm.k == 1 and real and _offsets_wrap(call, flags, limit)


def _few_rows_with_bias(call: Call, _: Flags, limit: int) -> bool:
    assert call.weight is not None
    large = call.weight.span >= limit // 2 and call.weight.strides[-1] == 1
    wide_type = call.input.dtype in ("float32", "float64")
    return call.bias is not None and wide_type and large and 2 <= shapes.as_gemm(call).m < 16


# The narrower rule comes first, so that a decision names the most exact cause.
RULES = (
    Rule(
        "cudnn-conv3d",
        "cuDNN 9.8 to 9.14 computes a contiguous half-precision conv3d wrongly past 2^31 bytes of input",
        (Op.CONV,),
        _large_half_conv3d,
        Window("cudnn", (9, 8), (9, 15)),
        "https://github.com/pytorch/pytorch/issues/163539",
    ),
    Rule(
        "conv-size",
        "a tensor of this convolution spans 2^31 bytes or more, where cuDNN has silent faults",
        CONVOLUTIONS,
        _large_convolution,
    ),
    Rule(
        "matmul-dimension",
        "cuBLAS takes no dimension, batch count or row stride of 2^31 - 1 or more",
        (Op.MATMUL,),
        _long_dimension,
    ),
    Rule(
        "matmul-thin",
        "cuBLAS adds the bias wrongly to a few rows times a matrix of 2^30 elements or more",
        (Op.MATMUL,),
        _few_rows_with_bias,
    ),
    Rule(
        "bmm-outer-product",
        "torch 2.13 and 2.14 index a batch of outer products with 32 bits, and write outside the result",
        (Op.MATMUL,),
        _large_outer_products,
        Window("torch", (2, 13), (2, 15)),
        "https://github.com/pytorch/pytorch/pull/196431",
    ),
)

# Not among RULES: eager calls of this size are right, so only the guard's compile pass asks.
INDUCTOR_MATMUL = Rule(
    "inductor-matmul",
    "the Triton matmul that torch.compile generates wraps its offsets past 2^31 elements",
    (Op.MATMUL,),
    _offsets_wrap,
    url="https://github.com/pytorch/pytorch/issues/189054",
)


def forbidding(call: Call, stack: Stack, flags: Flags = DEFAULT_FLAGS, limit: int = LIMIT) -> Rule | None:
    """The first rule that keeps this call from torch, if any does."""
    return next((rule for rule in RULES if rule.applies(call, stack, flags, limit)), None)
