"""The gradients of norms that torch's own kernels get wrong at any size."""

from __future__ import annotations

import math

from repro.records import HALF, Call, Flags, TensorSpec
from repro.runtime.rules import Rule, Window

BY_CUDNN = ("cudnn_batch_norm", "cudnn_batch_norm_backward")
_FLOAT16_RANGE = 2**16  # so many terms of size 1 overflow it
_FAIR_ROWS = 16  # of a layer norm; so few additions in half precision stay within its rounding


def takes_channels_last_kernels(x: TensorSpec) -> bool:
    """As torch's batch norm decides it on a GPU. A transposed (N, L, C) tensor does not."""
    if x.layout == "contiguous":
        return x.strides[1] == 1 or (len(x.shape) in (4, 5) and math.prod(x.shape[2:]) == 1)
    return x.layout == "channels-last" and len(x.shape) in (4, 5)


def _sums_in_half(call: Call, flags: Flags, limit: int) -> bool:
    """The sums are the gradients of the weight and the bias. The input's suffers only if they overflow."""
    x, grad, args = call.args.input, call.args.get("grad_output"), call.args
    if grad is None or call.family in BY_CUDNN or x.dtype not in HALF:
        return False
    # Only the kernel for small channels-last tensors keeps its partial sums in float32.
    if x.span < limit - 1 and all(map(takes_channels_last_kernels, (x, grad))):
        return False
    overflows = x.dtype == "float16" and x.numel // x.shape[1] >= _FLOAT16_RANGE
    return overflows or any(args.output_mask[1:] if "output_mask" in args else (args.weight_g, args.bias_g))


HALF_SUM = Rule(
    "batch-norm-half-sum",
    "torch rounds this gradient's partial sums to half precision, where they overflow or lose what cancels",
    _sums_in_half,
)


def sums_rows_in_half(call: Call, *_: object) -> bool:
    x = call.args.input
    if call.family != "native_layer_norm_backward" or x.dtype not in HALF:
        return False
    return any(call.args.output_mask[1:]) and x.numel > _FAIR_ROWS * math.prod(call.args.normalized_shape)


def _skips_the_input(call: Call, *_: object) -> bool:
    return call.is_backward and not call.args.output_mask[0] and call.args.input.layout == "channels-last"


LAYER_HALF_SUM = Rule(
    "layer-norm-half-sum",
    "the CPU's kernel adds up the rows of the weight's and the bias's gradient in half precision",
    sums_rows_in_half,
    devices=("cpu",),
)
GROUP_WEIGHTS_ONLY = Rule(
    "group-norm-weights-only",
    "the CPU's channels-last kernel crashes if the input needs no gradient",
    _skips_the_input,
    Window("torch", (2,), (2, 14, 1)),
    devices=("cpu",),
)
