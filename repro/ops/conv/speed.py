"""The prior: the kinds of convolution that go to the native kernels where nothing may be measured.

tools/survey.py times random calls, and tests/ops/test_prior.py holds these bounds against its data.
"""

from __future__ import annotations

import math

from repro.ops.conv import shapes
from repro.records import Call, Flags
from repro.records.contractions import ConvArgs, conv_gradient
from repro.runtime import native
from repro.system.loaded import Stack


def kind_that_wins(call: Call, stack: Stack, flags: Flags) -> str | None:
    if (
        not native.on_hopper(stack)
        or call.dtype == "float64"
        or shapes.largest_conv_bytes(call) < 4 * native.SMALL_BYTES
    ):
        return None
    x, w, y, conv = call.args.input, call.args.weight, shapes.output_shape(call), ConvArgs.of(call.args)
    narrow, wide = sorted(shape[1] // conv.groups for shape in (x.shape, y))
    taps, contiguous = math.prod(w.shape[2:]), not shapes.runs_channels_last(call)
    if conv.groups > 1:
        return "a depthwise layer" if wide == 1 and (contiguous or len(conv.stride) == 3) else None
    if x.shape[1:] == w.shape[1:] and not conv.transposed and narrow < 8 < w.shape[-1]:
        return "a patch embedding"
    if taps < 8 or max(conv.dilation) > 1 or min(x.shape[-1], y[-1]) < 16:
        return None
    if narrow <= 48 and wide <= (128 if contiguous else 64):
        return "a narrow layer"
    if contiguous and wide <= 192 and max(conv.stride) == 1 and conv_gradient(call.args) != "weight":
        return "a contiguous layer of up to 192 channels"
    return None


def is_worth_timing(call: Call, flags: Flags) -> bool:
    """cuDNN's slow calls start at small sizes, above all for groups and for float32."""
    slowness = 8 if call.args.groups > 1 or call.dtype == "float32" else 1
    return slowness * max(shapes.largest_conv_bytes(call), call.stored.work // 512) >= native.SMALL_BYTES // 2
