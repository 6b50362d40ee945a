"""Which inputs each output reads along one dimension of an interpolation, a padding or a pooling."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from repro.records import Args

_SCALES = {1: ("scales",), 2: ("scales_h", "scales_w"), 3: ("scales_d", "scales_h", "scales_w")}
_FLOAT32_ERROR = 2.0**-22  # of a position, relative to its size


@dataclass(frozen=True)
class Taps:
    inputs: int
    outputs: int
    width: int  # the most taps of one output
    # From a column of outputs and a row of tap numbers to the inputs, -1 for none, and their weights.
    at: Callable[[Tensor, Tensor], tuple[Tensor, Tensor | None]]


def padding(args: Args, dim: int, size: int, reflects: bool) -> Taps:
    before, after = args.padding[len(args.padding) - 2 * dim - 2 :][:2]

    def at(outputs: Tensor, taps: Tensor) -> tuple[Tensor, None]:
        inputs = outputs - before + taps
        if reflects:
            inputs = torch.where(inputs < size, inputs.abs(), 2 * size - 2 - inputs)
        return inputs.clamp(0, size - 1), None

    return Taps(size, size + before + after, 1, at)


def sliding(args: Args, dim: int, size: int, rank: int) -> Taps:
    options = args.kernel_size, args.stride or args.kernel_size, args.padding or 0, args.get("dilation") or 1
    width, stride, pad, dilation = (int(np.broadcast_to(each, rank)[dim]) for each in options)
    room = size + 2 * pad - dilation * (width - 1) - 1
    outputs = 1 + (-(-room // stride) if args.ceil_mode else room // stride)
    if args.ceil_mode and (outputs - 1) * stride >= size + pad:  # no window starts in the padding
        outputs -= 1

    def at(outputs: Tensor, taps: Tensor) -> tuple[Tensor, Tensor]:
        first = outputs * stride - pad
        inputs, counted = first + taps * dilation, 0 if args.get("count_include_pad") is False else pad
        divisors = ((first + width).clamp(max=size + counted) - first.clamp(min=-counted)).double()
        if args.get("divisor_override"):
            divisors.fill_(1 if dim else args.divisor_override)
        return torch.where((inputs >= 0) & (inputs < size), inputs, -1), 1 / divisors

    return Taps(size, outputs, width, at)


def adaptive(size: int, count: int) -> Taps:
    whole, rest = divmod(size, max(count, 1))  # which keeps the products within 64 bits

    def at(outputs: Tensor, taps: Tensor) -> tuple[Tensor, Tensor]:
        first = outputs * whole + outputs * rest // count
        length = (outputs + 1) * whole + ((outputs + 1) * rest + count - 1) // count - first
        return torch.where(taps < length, first + taps, -1), 1 / length.double()

    return Taps(size, count, whole + 2 * bool(rest), at)


class Filter(NamedTuple):
    points: int  # 1 is nearest, 2 linear and 4 cubic
    centred: bool = True  # an element lies at its centre; plain "nearest" puts it at its start
    antialias: bool = False


class Interpolation:
    def __init__(self, kind: Filter, args: Args, dim: int, size: int) -> None:
        self._size, self._count = size, args.output_size[dim]
        self._points = kind.points
        self._antialias, scale = kind.antialias, args.get(_SCALES[len(args.output_size)][dim])
        self._corners = bool(args.get("align_corners")) and not self._antialias
        self._centre = 0.5 * (not self._corners and kind.centred)
        self._step = self._other_step = size / max(self._count, 1)  # inputs for each output
        if args.get("align_corners"):
            self._step = self._other_step = (size - 1) / (self._count - 1) if self._count > 1 else 0
        elif scale and scale > 0:  # some of torch's kernels ignore it where the size stays or doubles
            self._step = 1 / scale
            self._other_step = self._other_step if self._count in (size, 2 * size) else self._step
        self._stretch = max(self._step, 1) if self._antialias else 1

    def taps(self, doubtful: bool = False, sizes: bool = False) -> Taps:
        """``sizes`` gives absolute weights. ``doubtful`` widens them by a kernel's rounding of positions."""
        spare = 2 * doubtful
        width = math.ceil(self._points * self._stretch) + self._antialias + 2 * spare

        def at(outputs: Tensor, taps: Tensor) -> tuple[Tensor, Tensor | None]:
            position = self._position(outputs, self._step)
            inputs = self._first(position) + taps - spare
            weights = self._weights(position, inputs)
            if doubtful:
                exact = (self._step * 64).is_integer()  # in float32 too
                error = (position * _FLOAT32_ERROR * (not exact)).clamp(max=1)
                others = position - error, position + error, self._position(outputs, self._other_step)
                changes = [(self._weights(each, inputs) - weights).abs() for each in others]
                weights = weights.abs() + torch.stack(changes).amax(0)
            places = inputs.clamp(0, self._size - 1)
            places = torch.where(places == inputs, places, -1) if self._antialias else places
            return places, None if self._points == 1 and not doubtful else weights.abs() if sizes else weights

        return Taps(self._size, self._count, width, at)

    def _position(self, outputs: Tensor, step: float) -> Tensor:
        """Input i covers the positions from i to i + 1."""
        places = outputs.double() + self._centre
        if self._points == 1 and max(self._size, self._count) * _FLOAT32_ERROR <= 1:
            return (places.float() * step).double()  # a tie falls as it does in torch
        return places * step + 0.5 * self._corners

    def _first(self, position: Tensor) -> Tensor:
        return (position + 0.5 - self._points * self._stretch / 2).floor().long()

    def _weights(self, position: Tensor, inputs: Tensor) -> Tensor:
        if self._points == 1:
            return (inputs == position.floor()).double()
        weights = self._filter(position, inputs)
        if not self._antialias:
            return weights
        # A window is cut off at the ends, and what is left of it sums to 1.
        width = min(math.ceil(self._points * self._stretch) + 1, self._size)
        window = self._first(position).clamp(min=0) + torch.arange(width, device=inputs.device)
        return weights / (self._filter(position, window) * (window < self._size)).sum(-1, keepdim=True)

    def _filter(self, position: Tensor, inputs: Tensor) -> Tensor:
        x = (inputs.double() + 0.5 - position).abs() / self._stretch
        if self._points == 2:
            return (1 - x).clamp(min=0)
        return cubic(x, -0.5 if self._antialias else -0.75)  # Pillow's constant, or OpenCV's


def cubic(x: Tensor, a: float) -> Tensor:
    """Keys' cubic filter, at the distance ``x``."""
    inner, outer = ((a + 2) * x - (a + 3)) * x * x + 1, a * (x - 1) * (x - 2) ** 2
    return torch.where(x <= 1, inner, torch.where(x < 2, outer, 0))
