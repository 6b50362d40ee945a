"""The prior: the kinds of convolution that go to the native kernels where nothing may be measured.

tools/survey.py times random calls, and tests/ops/test_prior.py holds these bounds against its data.
"""

from __future__ import annotations

import math

from repro.ops.conv import shapes
from repro.records import Call, Flags, Op
from repro.runtime.native import SMALL_BYTES, on_hopper
from repro.system.loaded import Stack


def kind_that_wins(call: Call, stack: Stack, flags: Flags) -> str | None:
    assert call.weight is not None and call.conv is not None
    if not on_hopper(stack) or call.dtype == "float64" or shapes.largest_conv_bytes(call) < 4 * SMALL_BYTES:
        return None
    narrow, wide = sorted(shape[1] // call.conv.groups for shape in (call.input.shape, call.output_shape))
    taps, contiguous = math.prod(call.weight.shape[2:]), not shapes.runs_channels_last(call)
    if call.conv.groups > 1:
        return "a depthwise layer" if wide == 1 and (contiguous or len(call.conv.stride) == 3) else None
    if (
        call.input.shape[1:] == call.weight.shape[1:]
        and not call.conv.transposed
        and narrow < 8 < call.weight.shape[-1]
    ):
        return "a patch embedding"
    if taps < 8 or max(call.conv.dilation) > 1 or min(call.input.shape[-1], call.output_shape[-1]) < 16:
        return None
    if narrow <= 48 and wide <= (128 if contiguous else 64):
        return "a narrow layer"
    if contiguous and wide <= 192 and max(call.conv.stride) == 1 and call.op is not Op.CONV_GRAD_WEIGHT:
        return "a contiguous layer of up to 192 channels"
    return None
