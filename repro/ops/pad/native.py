"""Constant, replicate and reflect padding, and their gradients, on the native kernels."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from repro.ops.spatial.windows import rank_of
from repro.records import Call
from repro.runtime import native
from repro.runtime.layouts import empty, is_channels_last
from repro.runtime.native import NOT_FLOATS, holds_floats, memory_bound
from repro.runtime.plan import Plan

OPERATORS = {"constant": "constant_pad_nd", "replicate": "replication_pad{}d", "reflect": "reflection_pad{}d"}
MODES = {name.format(rank): mode for mode, name in OPERATORS.items() for rank in (1, 2, 3)}


def mode_of(call: Call) -> str:
    return MODES[call.family.removesuffix("_backward")]


def padded_shape(shape: Sequence[int], pads: Sequence[int], sign: int = 1) -> list[int]:
    """The first pair is for the last dimension. A ``sign`` of -1 takes the padding off."""
    sizes = list(shape)
    for pair in range(len(pads) // 2):
        sizes[-1 - pair] = sizes[-1 - pair] + sign * (pads[2 * pair] + pads[2 * pair + 1])
    return sizes


def problem(shape: Sequence[int], pads: Sequence[int], mode: str) -> str | None:
    """What was expected, if a tensor of this shape cannot be padded so."""
    pairs = len(pads) // 2
    if len(pads) % 2 or pairs > len(shape):
        return f"at most {len(shape)} pairs of integers"
    if mode != "constant" and not (1 <= pairs <= 3 and 1 <= len(shape) - pairs <= 2):
        return f"1 to 3 pairs that leave 1 or 2 dimensions unpadded, with mode {mode!r}"
    for pair in range(pairs):
        size, front, back = shape[-1 - pair], pads[2 * pair], pads[2 * pair + 1]
        if mode == "constant" and size + min(front, 0) + min(back, 0) < 0:
            return "to cut off no more than there is"
        if mode != "constant" and min(size, size + front + back) < 1:
            return f"no empty dimension among the padded ones, with mode {mode!r}"
        if mode == "reflect" and max(front, back) >= size:
            return "a reflection to be shorter than its dimension"
    return None


def keeps_channels_last(x: Any, mode: str, on_cpu: bool) -> bool:
    """Whether torch's result is channels-last. Its GPU kernels replicate and reflect into contiguous ones."""
    return (mode == "constant" or on_cpu) and is_channels_last(x)


def pads_of(call: Call) -> Sequence[int]:
    return call.args.pad if "pad" in call.args else call.args.padding  # type: ignore[no-any-return]


def _refusal(call: Call) -> str | None:
    x, pads, mode, value = call.args.input, pads_of(call), mode_of(call), call.args.get("value") or 0
    if not holds_floats(x):
        return NOT_FLOATS
    if mode != "constant" and len(pads) // 2 != rank_of(call.op):
        return "the padding does not fit the operator"
    if expected := problem(x.shape, pads, mode):
        return f"it expected {expected}"
    if len(x.shape) > 9 or 0 in (shape := tuple(padded_shape(x.shape, pads))):
        return "it has over 9 dimensions, or an empty result"
    if call.is_backward and (call.args.grad_output.shape, call.args.grad_output.dtype) != (shape, x.dtype):
        return "the gradient is not of the result's shape and dtype"
    if isinstance(value, str) or torch.finfo(getattr(torch, x.dtype)).max < abs(value) < math.inf:
        return "the dtype cannot hold the value"
    return None


def _slow_kind(call: Call) -> str | None:
    """Only a constant padding by nothing is a plain copy in torch. Our gradient is slow on a few lines."""
    if call.is_backward and math.prod(call.args.input.shape[:-1]) < 4:
        return None
    return "a large padding" if any(pads_of(call)) or mode_of(call) != "constant" else None


def _launch(call: Call, plan: Plan) -> Any:
    x, grad, pads, mode = call.args.input, call.args.get("grad_output"), pads_of(call), mode_of(call)
    last = keeps_channels_last(x, mode, x.is_cpu)
    if grad is not None:
        native.operator("pad_backward", x.device)(grad, pads, mode, grad_x := empty(x, x.shape, last))
        return grad_x
    shape = padded_shape(x.shape, pads)
    if mode == "constant" and max(pads, default=0) <= 0:  # torch clones a view
        out = torch.empty_like(x.as_strided(shape, x.stride()))
    else:
        out = empty(x, shape, last)
    value = float(call.args.value) if mode == "constant" else 0.0
    native.operator("pad", x.device)(x, pads, mode, value, out)
    return out


def _size(call: Call) -> int:
    """A gradient takes us two or three launches, and torch a time that goes with its elements."""
    return 2 * call.args.grad_output.numel if call.is_backward else native.largest_bytes(call)


KERNEL = memory_bound("pad", _refusal, _launch, _slow_kind, size=_size)
