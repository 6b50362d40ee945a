"""Nearest and linear interpolation, and their gradients, on the kernels of csrc/resample."""

from __future__ import annotations

import math
from typing import Any

from torch import Tensor

from repro.ops.resample.filters import SCALES, form_of, is_nearest
from repro.ops.spatial.operation import input_shape
from repro.records import Args, Call
from repro.runtime import native
from repro.runtime.layouts import empty, is_channels_last
from repro.runtime.native import NOT_FLOATS, holds_floats, memory_bound
from repro.runtime.plan import Plan


def kernel_mode(op: str) -> str | None:
    """None where there is no native kernel."""
    mode, _, antialias = form_of(op)
    return None if antialias or mode == "bicubic" else mode if is_nearest(op) else "linear"


def _scales(args: Args) -> list[float]:
    return [args[name] or 0.0 for name in SCALES[len(args.output_size)]]


def _shapes(args: Args) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Of the forward call's input and result."""
    small = tuple(input_shape(args))
    return small, (*small[:2], *args.output_size)


def _source(call: Call) -> Any:
    return call.args.grad_output if call.is_backward else call.args.input


def resize(call: Call, out: Tensor) -> Tensor:
    kernel = native.operator("interpolate_backward" if call.is_backward else "interpolate", out.device)
    kernel(_source(call), kernel_mode(call.op), bool(call.args.get("align_corners")), _scales(call.args), out)
    return out


def _size(call: Call) -> int:
    """torch's time goes with the elements, and its nearest kernels are fair but for channels-last ones."""
    source, elements = _source(call), max(map(math.prod, _shapes(call.args)))
    if not is_nearest(call.op) or (
        is_channels_last(source) and (len(source.shape) == 5 or not call.is_backward)
    ):
        return elements * source.itemsize if kernel_mode(call.op) else 0
    return elements // (1 + call.is_backward)


def _refusal(call: Call) -> str | None:
    if not kernel_mode(call.op):
        return "there are native kernels for nearest and linear interpolation only"
    args, (small, resized) = call.args, _shapes(call.args)
    if not holds_floats(_source(call)) or min(*small, *resized) < 1:
        return NOT_FLOATS
    fits = len(small) == len(resized) == 2 + form_of(call.op)[1]
    if not fits or (call.is_backward and call.args.grad_output.shape != resized):
        return "its shapes do not fit the operator"
    for old, new, scale in zip(small[2:], resized[2:], _scales(args), strict=True):
        if scale > 0 and (new != math.floor(old * scale) or (old == new and scale != 1)):
            return "a scale factor does not agree with the sizes"
    return None


def _slow_kind(call: Call) -> str | None:
    """On a few lines, finding each position's taps takes us longer than torch's whole call."""
    small, resized = _shapes(call.args)
    if math.prod(small) // small[-1] < (16 if is_nearest(call.op) else 4):
        return None
    return "a large upsampling" if math.prod(resized) > math.prod(small) else None


def _launch(call: Call, plan: Plan) -> Tensor:
    """In torch's layout. Its gradient of a nearest 3-D upsampling is always contiguous."""
    source, contiguous = _source(call), call.is_backward and is_nearest(call.op) and form_of(call.op)[1] == 3
    shape = _shapes(call.args)[not call.is_backward]
    return resize(call, empty(source, shape, is_channels_last(source) and not contiguous))


KERNEL = memory_bound("resample", _refusal, _launch, _slow_kind, size=_size)
