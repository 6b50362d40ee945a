"""The convolutions that must not go to cuDNN."""

from __future__ import annotations

from repro.ops.conv import shapes
from repro.records import Call, Flags, Op
from repro.records.calls import HALF
from repro.runtime.rules import Rule, Window


def _large_half_conv3d(call: Call, flags: Flags, limit: int) -> bool:
    assert call.weight is not None and call.conv is not None
    return (
        flags.cudnn
        and call.op is Op.CONV
        and len(call.weight.shape) == 5
        and not call.conv.transposed
        and call.input.dtype in HALF
        and not shapes.runs_channels_last(call)
        and any(extent != 1 for extent in call.weight.shape[2:])
        and call.input.numel * call.input.itemsize >= limit
    )


RULES = (
    Rule(
        "cudnn-conv3d",
        "cuDNN 9.8 to 9.14 computes a contiguous half-precision conv3d wrongly past 2^31 bytes of input",
        _large_half_conv3d,
        Window("cudnn", (9, 8), (9, 15)),
        "https://github.com/pytorch/pytorch/issues/163539",
    ),
    Rule(
        "conv-size",
        "a tensor of this convolution spans 2^31 bytes or more, where cuDNN has silent faults",
        lambda call, _, limit: shapes.largest_conv_bytes(call) >= limit,
    ),
)
