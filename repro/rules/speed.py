"""The kinds of call on which the native kernels beat torch. ``repro bench`` measures them."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from repro.records import Call, Flags, Op
from repro.rules import shapes
from repro.rules.faults import CONVOLUTIONS
from repro.system.loaded import Stack

# Below this a call is over in about the time that either side takes to launch it.
SMALL_BYTES = 4 * 2**20


@dataclass(frozen=True)
class Kind:
    description: str
    ops: tuple[Op, ...]
    matches: Callable[[Call, Stack, Flags], bool]


def is_tuned(kernel: str | None) -> bool:
    """The general kernels are there to be right on anything, and are slower than torch on slabs."""
    return kernel is not None and "general" not in kernel


def _on_hopper(stack: Stack) -> bool:
    """The matrix kernels were measured on no other generation."""
    return stack.has_gpu and stack.capability == (9, 0)


class _Layer(NamedTuple):
    narrow: int  # the fewer of the input and output channels
    wide: int
    taps: int
    strided: bool
    channels_last: bool
    weight_gradient: bool
    positions: int  # on the side that the stride thins out
    plane: int
    row: int
    odd: bool  # a contiguous tensor has rows of odd length, which are read a value at a time


def _layer(call: Call) -> _Layer:
    assert call.weight is not None and call.conv is not None
    narrow, wide = sorted(shape[1] // call.conv.groups for shape in (call.input.shape, call.output_shape))
    batch, _, *extents = call.input.shape if call.conv.transposed else call.output_shape
    return _Layer(
        narrow,
        wide,
        math.prod(call.weight.shape[2:]),
        max(call.conv.stride) > 1,
        shapes.runs_channels_last(call),
        call.op is Op.CONV_GRAD_WEIGHT,
        batch * math.prod(extents),
        math.prod(extents[-2:]),
        extents[-1],
        not shapes.runs_channels_last(call) and (call.input.shape[-1] | call.output_shape[-1]) % 2 == 1,
    )


def _ordinary(call: Call, stack: Stack) -> bool:
    """Of the kinds that were surveyed, and long enough to hide the host's time."""
    assert call.conv is not None
    plain = call.conv.groups == 1 and max(call.conv.dilation) == 1 and max(call.conv.stride) <= 2
    large = shapes.largest_conv_bytes(call) >= 4 * SMALL_BYTES
    return (
        _on_hopper(stack)
        and call.input.dtype in shapes.HALF
        and plain
        and large
        and len(call.conv.stride) > 1
    )


def _narrow_layer(call: Call, stack: Stack, _: Flags) -> bool:
    layer = _layer(call)
    if not _ordinary(call, stack) or layer.wide < 4 or layer.positions < 2**14 or layer.row < 16:
        return False
    if layer.taps < 9:
        return layer.weight_gradient and layer.narrow <= 24 and not layer.channels_last
    if layer.strided:
        return layer.narrow <= (8 if layer.channels_last or layer.odd else 32) and layer.wide <= 4 * max(
            layer.narrow, 16
        )
    if layer.channels_last:
        return layer.narrow <= (32 if layer.taps >= 27 else 24) and layer.wide <= 128
    return layer.narrow <= (32 if layer.odd else 48) and layer.wide <= 256


def _large_contiguous_layer(call: Call, stack: Stack, _: Flags) -> bool:
    """cuDNN copies these to channels-last and back."""
    layer = _layer(call)
    if not _ordinary(call, stack) or layer.channels_last or layer.strided or layer.odd:
        return False
    if layer.taps < 9 or layer.narrow <= 48:
        return False
    if layer.weight_gradient:
        return layer.wide <= 64 and layer.row >= 64 and layer.positions >= 2**17
    return layer.positions >= 2**15 and layer.row >= 32 and (layer.narrow <= 128 or layer.plane >= 6000)


def _patch_embedding(call: Call, stack: Stack, _: Flags) -> bool:
    assert call.weight is not None and call.conv is not None
    whole = (
        not call.conv.transposed
        and call.input.shape[1:] == call.weight.shape[1:]
        and not any(call.conv.padding)
    )
    few = call.input.shape[1] < 8 < call.weight.shape[-1]
    return _on_hopper(stack) and call.input.dtype in shapes.HALF and whole and few and call.work >= 2**32


def split_is_faster(call: Call) -> bool:
    """Than a tuned native kernel, on a call that must not go to torch whole."""
    if call.conv is None:
        return False
    layer = _layer(call)
    depthwise = call.conv.groups > 1 and layer.wide == 1
    return depthwise or (
        layer.channels_last and layer.narrow >= 48 and (layer.strided or layer.weight_gradient)
    )


def _unaligned_gemm(call: Call, stack: Stack, _: Flags) -> bool:
    assert call.weight is not None
    gemm = shapes.as_gemm(call)
    steps = [*shapes.matrix_strides(call.input), *shapes.matrix_strides(call.weight), gemm.n]
    unaligned = any(step > 1 and step % 8 for step in steps)
    large = min(gemm.m, gemm.n, gemm.k) >= 256 and gemm.m * gemm.n * gemm.k >= 2**32
    return _on_hopper(stack) and call.input.dtype in shapes.HALF and unaligned and large


def _reordering_copy(call: Call, _stack: Stack, _flags: Flags) -> bool:
    assert call.dims is not None
    steps = [call.input.strides[dim] for dim in call.dims if call.input.shape[dim] > 1]
    return steps != sorted(steps, reverse=True) and call.input.numel * call.input.itemsize >= SMALL_BYTES


KINDS = (
    Kind("a narrow layer", CONVOLUTIONS, _narrow_layer),
    Kind("a large contiguous layer", CONVOLUTIONS, _large_contiguous_layer),
    Kind("a patch embedding", CONVOLUTIONS, _patch_embedding),
    Kind("a large matmul whose rows are not 16-byte aligned", (Op.MATMUL,), _unaligned_gemm),
    Kind("a large copy that reorders memory", (Op.PERMUTE,), _reordering_copy),
)


def faster_kind(call: Call, stack: Stack, flags: Flags) -> Kind | None:
    """The kind of this call, if a tuned kernel of ours runs it faster than torch does."""
    return next((kind for kind in KINDS if call.op in kind.ops and kind.matches(call, stack, flags)), None)
