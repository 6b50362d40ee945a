"""The kinds of convolution on which the native kernels beat torch. ``repro bench`` measures them."""

from __future__ import annotations

import math
from enum import IntEnum
from typing import Literal, NamedTuple

from repro.ops.conv import shapes
from repro.records import Call, Op
from repro.records.calls import HALF
from repro.runtime.native import SMALL_BYTES, on_hopper
from repro.system.loaded import Stack


class _Role(IntEnum):
    """What a kernel does. A transposed layer's forward pass and input gradient trade places."""

    GATHER = 0  # a forward pass
    SCATTER = 1  # an input gradient, which takes one launch for each phase of the stride
    WEIGHT = 2


# In an "odd" layout a contiguous tensor has rows of odd length, which are read a value at a time.
_Layout = Literal["contiguous", "odd", "channels-last"]


class _Layer(NamedTuple):
    role: _Role
    layout: _Layout
    narrow: int  # the fewer of the input and output channels
    wide: int
    written: int  # the channels of the result, unless that is a weight gradient
    taps: int
    strided: bool
    positions: int  # on the side that the stride thins out
    plane: int
    row: int

    @property
    def read(self) -> int:
        return self.narrow + self.wide - self.written


def _layer(call: Call) -> _Layer:
    assert call.weight is not None and call.conv is not None
    narrow, wide = sorted(shape[1] // call.conv.groups for shape in (call.input.shape, call.output_shape))
    batch, _, *extents = call.input.shape if call.conv.transposed else call.output_shape
    role = _Role.GATHER if (call.op is Op.CONV) != call.conv.transposed else _Role.SCATTER
    layout: _Layout = "odd" if (call.input.shape[-1] | call.output_shape[-1]) % 2 else "contiguous"
    return _Layer(
        _Role.WEIGHT if call.op is Op.CONV_GRAD_WEIGHT else role,
        "channels-last" if shapes.runs_channels_last(call) else layout,
        narrow,
        wide,
        (call.output_shape if call.op is Op.CONV else call.input.shape)[1],
        math.prod(call.weight.shape[2:]),
        max(call.conv.stride) > 1,
        batch * math.prod(extents),
        math.prod(extents[-2:]),
        extents[-1],
    )


def _ordinary(call: Call, stack: Stack) -> bool:
    """Of the kinds that were surveyed, and long enough to hide the host's time."""
    assert call.conv is not None
    plain = call.conv.groups == 1 and max(call.conv.dilation) == 1 and max(call.conv.stride) <= 2
    brief = shapes.runs_channels_last(call) or max(call.conv.stride) > 1
    large = shapes.largest_conv_bytes(call) >= (10 if brief else 4) * SMALL_BYTES
    return on_hopper(stack) and call.input.dtype in HALF and plain and large and len(call.conv.stride) > 1


# The most channels that a layer's narrow side may have, for each role, by layout, stride and taps (9 or 27).
_NARROW = {
    ("contiguous", False, 9): (48, 48, 48),
    ("contiguous", False, 27): (48, 48, 48),
    ("contiguous", True, 9): (96, 24, 32),
    ("contiguous", True, 27): (96, 24, 32),
    ("odd", False, 9): (24, 24, 24),
    ("odd", False, 27): (48, 48, 32),
    ("odd", True, 9): (24, 8, 24),
    ("odd", True, 27): (24, 8, 32),
    ("channels-last", False, 9): (24, 24, 24),
    ("channels-last", False, 27): (48, 48, 32),
    ("channels-last", True, 9): (7, 8, 8),
    ("channels-last", True, 27): (7, 8, 8),
}


def _narrow_layer(call: Call, stack: Stack) -> bool:
    layer = _layer(call)
    if not _ordinary(call, stack) or layer.wide < 4 or layer.positions < 2**14:
        return False
    if layer.taps < 9:
        plain = layer.role is _Role.WEIGHT and layer.layout != "channels-last"
        few = 24 if len(call.input.shape) == 5 else 8 if layer.strided or layer.taps > 1 else 0
        return plain and layer.narrow <= few and (layer.strided or layer.wide <= 64) and layer.row >= 16
    if layer.role is not _Role.WEIGHT and (_bound_by_stores(layer) or _first_layer(layer)):
        return False
    most = _NARROW[layer.layout, layer.strided, 27 if layer.taps >= 27 else 9][layer.role]
    return layer.narrow <= most and layer.wide <= _widest(layer) and layer.row >= _shortest_row(layer)


def _bound_by_stores(layer: _Layer) -> bool:
    """Storing odd rows a value at a time then takes longer than all that cuDNN does."""
    if layer.layout != "odd":
        return False
    if layer.taps == 27:
        return layer.narrow >= 8 and layer.written > 96
    return layer.written >= (32 if layer.read <= 2 else 64)


def _first_layer(layer: _Layer) -> bool:
    """cuDNN is fast on some of these, but for a plain 3×3×3 layer."""
    few = layer.role is _Role.GATHER and layer.layout == "channels-last" and layer.read in (1, 2, 4)
    return few and (layer.taps != 27 or layer.strided)


def _widest(layer: _Layer) -> int:
    if layer.role is _Role.WEIGHT and layer.layout != "contiguous":
        if not layer.strided and layer.taps >= 27:
            return 96
        if layer.strided and layer.layout == "channels-last" and layer.taps not in (9, 27):
            return 48
    if not layer.strided and layer.layout == "channels-last":
        return 128 if layer.narrow <= 24 else 96
    if not layer.strided:
        return 256 if layer.taps >= 27 or layer.narrow <= 16 else 128
    if layer.role is _Role.SCATTER and layer.layout != "contiguous":
        return 16
    if layer.role is _Role.GATHER and layer.layout == "channels-last" and layer.read > layer.written:
        return 24
    return 4 * max(layer.narrow, 16)


def _shortest_row(layer: _Layer) -> float:
    """Short rows fill the tiles poorly, above all those of a weight gradient."""
    if layer.role is _Role.SCATTER and layer.strided:
        return 32
    last = layer.layout == "channels-last"
    if layer.role is not _Role.WEIGHT or layer.narrow <= (8 if last else 16):
        return 16
    return math.inf if layer.taps > 27 else 64 if last and layer.narrow > 24 else 32


def _medium_volume_layer(call: Call, stack: Stack) -> bool:
    """In channels-last, where cuDNN copies nothing."""
    layer = _layer(call)
    if not _ordinary(call, stack) or layer.layout != "channels-last" or layer.role is _Role.WEIGHT:
        return False
    return (
        layer.taps == 27 and not layer.strided and 48 < layer.narrow <= layer.wide <= 96 and layer.row >= 32
    )


def _resampling_layer(call: Call, stack: Stack) -> bool:
    """The 2×2×2 layer of stride 2 with which a U-Net changes its resolution."""
    layer = _layer(call)
    if not _ordinary(call, stack) or layer.layout != "contiguous" or not layer.strided:
        return False
    if layer.role is _Role.SCATTER and layer.narrow > 32 and layer.row < 64:
        return False
    return layer.taps == 8 and layer.narrow >= 4 and layer.wide <= 128 and layer.row >= 32


def _large_contiguous_layer(call: Call, stack: Stack) -> bool:
    """cuDNN copies these to channels-last and back."""
    layer = _layer(call)
    if not _ordinary(call, stack) or layer.layout != "contiguous" or layer.strided:
        return False
    if layer.taps < 9 or not 48 < layer.narrow <= (384 if layer.taps in (9, 27) else 96):
        return False
    if layer.role is _Role.WEIGHT:
        return layer.wide <= 64 and layer.row >= 64 and layer.positions >= 2**17
    roomy = layer.row >= (32 if layer.wide <= 96 else 64) and (layer.narrow <= 128 or layer.plane >= 6000)
    return roomy and layer.positions >= 2**15


def _patch_embedding(call: Call, stack: Stack) -> bool:
    assert call.weight is not None and call.conv is not None
    whole = (
        not call.conv.transposed
        and call.input.shape[1:] == call.weight.shape[1:]
        and not any(call.conv.padding)
    )
    few = call.input.shape[1] < 8 < call.weight.shape[-1]
    return on_hopper(stack) and call.input.dtype in HALF and whole and few and call.work >= 2**32


def split_is_faster(call: Call) -> bool:
    """Than a tuned native kernel. Copying the slabs costs torch every lead but on tiny 2-D groups."""
    assert call.conv is not None
    layer = _layer(call)
    if call.conv.groups == 1 or layer.wide > 4 or layer.taps >= 27:
        return False
    return layer.role is not _Role.WEIGHT or (layer.wide == 1 and layer.layout == "channels-last")


KINDS = {
    "a narrow layer": _narrow_layer,
    "a large contiguous layer": _large_contiguous_layer,
    "a 3×3×3 layer of up to 96 channels": _medium_volume_layer,
    "a 2×2×2 layer of stride 2": _resampling_layer,
    "a patch embedding": _patch_embedding,
}
