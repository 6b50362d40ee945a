"""A convolution or one of its gradients, as torch's own on slabs that stay under every limit.

The three tensors are named as in the forward pass, y = conv(x, w), and a transposed convolution is the
pass that writes x. The loops are (batch, *positions, group, k, c, *taps), and any of them can be cut, so
that even a single row or a single filter over the limit is handled. Positions are those of x when x is
written, and of y otherwise.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from repro.ops.conv import rules
from repro.ops.conv.shapes import Pass, padded_channels
from repro.records.contractions import MASKS, ConvArgs
from repro.runtime import layouts
from repro.runtime.planner import stack_of
from repro.runtime.split import Axes, Box, Kernel, Tile, clip, length, split, within


class Loops(NamedTuple):
    """One value for each loop: a size, a slice or its own number."""

    batch: Any
    positions: Sequence[Any]
    group: Any
    k: Any
    c: Any
    taps: Sequence[Any]

    @classmethod
    def of(cls, numbered: Mapping[Hashable, Any]) -> Loops:
        flat, rank = [numbered[axis] for axis in range(len(numbered))], (len(numbered) - 4) // 2
        group, k, c = flat[1 + rank : 4 + rank]
        return cls(flat[0], flat[1 : 1 + rank], group, k, c, flat[4 + rank :])


class SplitConv:
    """``run`` writes the tensor that ``which`` names. None of the three is empty."""

    def __init__(
        self, which: Pass, x: Tensor, w: Tensor, y: Tensor, bias: Tensor | None, conv: ConvArgs
    ) -> None:
        self.which, self.conv, self.dtype = which, conv, x.dtype
        # Each slab is kept from cuDNN by itself: torch's switch for that would reach all threads.
        self.avoids_cudnn = rules.slabs_avoid_cudnn(stack_of(x.device))
        self.memory_format = layouts.memory_format(x.dim(), any(map(layouts.is_channels_last, (x, w, y))))
        # With the group as a dimension of its own, every box is a plain slice.
        self.x, self.y = x.unflatten(1, (conv.groups, -1)), y.unflatten(1, (conv.groups, -1))
        self.w = w.unflatten(0, (conv.groups, -1))
        self.bias = None if bias is None else bias.reshape(conv.groups, -1, *[1] * len(conv.stride))

    def run(self) -> None:
        positions = (self.x if self.which is Pass.INPUT else self.y).shape[3:]
        extents: Tile = dict(enumerate((len(self.x), *positions, *self.w.shape)))
        n, places, group, k, c, taps = Loops.of({axis: axis for axis in extents})
        out, labels = {
            Pass.OUTPUT: (self.y, (n, group, k, *places)),
            Pass.INPUT: (self.x, (n, group, c, *places)),
            Pass.WEIGHT: (self.w, (group, k, c, *taps)),
        }[self.which]
        split(Axes(extents, [labels], self._part, self._elements, self.dtype, widens=True), out=[out])

    def _part(self, numbered: Box, kernel: Kernel) -> list[Tensor]:
        box, self.dtype = Loops.of(numbered), kernel.dtype or self.x.dtype
        if self.which is Pass.WEIGHT:
            return [self._weight_gradient(box)]
        forward = self.which is Pass.OUTPUT
        part = self._output(box) if forward else self._input_gradient(box)
        written, summed = (box.k, box.c) if forward else (box.c, box.k)
        if self.bias is not None and not any(piece.start for piece in (summed, *box.taps)):
            part += self.bias[box.group, written]  # with the first terms of the sum
        return [part]

    def _elements(self, numbered: Tile) -> list[int]:
        """Upper bounds on the slabs of x, y and w that torch sees for a tile."""
        tile = Loops.of(numbered)
        x_positions = y_positions = 1
        for dim, (count, taps) in enumerate(zip(tile.positions, tile.taps, strict=True)):
            stride, reach = self.conv.stride[dim], (taps - 1) * self.conv.dilation[dim]
            if self.which is Pass.INPUT:
                count = min((count + reach - 1) // stride + 1, self.y.shape[3 + dim])
            x_positions *= max((count - 1) * stride + reach + 1, tile.positions[dim])
            y_positions *= count
        filters = padded_channels(tile.group * tile.k)
        return [
            tile.batch * padded_channels(tile.group * tile.c) * x_positions,
            tile.batch * filters * y_positions,
            filters * padded_channels(tile.c) * math.prod(tile.taps),
        ]

    def _convolve(self, x: Tensor, w: Tensor, arguments: tuple[Any, ...]) -> Tensor:
        if not self.avoids_cudnn:
            return torch.convolution(x, w, None, *arguments)
        off = dict.fromkeys(("benchmark", "deterministic", "cudnn_enabled", "allow_tf32"), False)
        return torch.ops.aten._convolution(x, w, None, *arguments, **off)  # type: ignore[no-any-return]

    def _output(self, box: Loops) -> Tensor:
        y = self._convolve(self._x_slab(box), self._w_slab(box), self._arguments(box))
        return y.unflatten(1, (length(box.group), -1))

    def _weight_gradient(self, box: Loops) -> Tensor:
        if self.avoids_cudnn:
            return self._weight_gradient_by_taps(box)
        slabs = self._y_slab(box), self._x_slab(box), self._w_slab(box)
        found = torch.ops.aten.convolution_backward(*slabs, None, *self._arguments(box), MASKS["weight"])
        return found[1].unflatten(0, (length(box.group), -1))

    def _weight_gradient_by_taps(self, box: Loops) -> Tensor:
        """One matmul for each tap, since ``convolution_backward`` has no argument that turns cuDNN off."""
        slabs = self._x_slab(box), self._y_slab(box)  # viewed next as [group, channel, batch, *positions]
        x, y = (slab.unflatten(1, (length(box.group), -1)).movedim(0, 2) for slab in slabs)
        taps, rows, parts = [length(piece) for piece in box.taps], y.flatten(2), []
        for tap in itertools.product(*map(range, taps)):
            sides = zip(tap, self.conv.dilation, self.conv.stride, y.shape[3:], strict=True)
            read = [slice(at * gap, at * gap + (n - 1) * step + 1, step) for at, gap, step, n in sides]
            parts.append(rows @ x[(..., *read)].flatten(2).mT)
        return torch.stack(parts, -1).unflatten(-1, taps)

    def _input_gradient(self, box: Loops) -> Tensor:
        """Spread the positions of y that reach this box of x, and keep what lands in it."""
        sources = box._replace(positions=[self._reaching(box, dim) for dim in range(len(box.taps))])
        if any(length(piece) <= 0 for piece in sources.positions):
            shape = [length(piece) for piece in (box.batch, box.group, box.c, *box.positions)]
            return self.x.new_zeros(shape, dtype=self.dtype)
        arguments = self._arguments(box, transposed=True)
        spread = self._convolve(self._y_slab(sources), self._w_slab(box), arguments)
        pairs = zip(box.positions, self._read_by(sources), strict=True)
        inside, margins = clip(spread, [within(piece, landed) for piece, landed in pairs])
        part = torch.constant_pad_nd(inside, margins) if any(margins) else inside
        return part.unflatten(1, (length(box.group), -1))

    def _offsets(self, box: Loops, dim: int) -> tuple[int, int]:
        """Where the box's first and last tap read x, for position 0 of y."""
        dilation, padding = self.conv.dilation[dim], self.conv.padding[dim]
        return box.taps[dim].start * dilation - padding, (box.taps[dim].stop - 1) * dilation - padding

    def _read_by(self, box: Loops) -> list[slice]:
        """The positions of x that a box of y reads. They may lie in the padding."""
        windows = []
        for dim, (piece, stride) in enumerate(zip(box.positions, self.conv.stride, strict=True)):
            first, last = self._offsets(box, dim)
            windows.append(slice(piece.start * stride + first, (piece.stop - 1) * stride + last + 1))
        return windows

    def _reaching(self, box: Loops, dim: int) -> slice:
        """The positions of y that read a box of x."""
        (first, last), piece, stride = self._offsets(box, dim), box.positions[dim], self.conv.stride[dim]
        start, stop = -((last - piece.start) // stride), (piece.stop - 1 - first) // stride + 1
        return slice(max(start, 0), min(stop, self.y.shape[3 + dim]))

    def _arguments(self, box: Loops, transposed: bool = False) -> tuple[Any, ...]:
        zeros = (0,) * len(box.taps)
        return self.conv.stride, zeros, self.conv.dilation, transposed, zeros, length(box.group)

    def _x_slab(self, box: Loops) -> Tensor:
        inside, margins = clip(self.x[box.batch, box.group, box.c], self._read_by(box))
        if not any(margins):
            return self._dense(inside.flatten(1, 2))
        # torch's own padding would take a slice of a channels-last tensor for a contiguous one.
        sizes = [length(piece) for piece in self._read_by(box)]
        shape = (len(inside), inside.shape[1] * inside.shape[2], *sizes)
        slab = torch.empty(shape, dtype=self.dtype, device=inside.device, memory_format=self.memory_format)
        fronts = zip(margins[-2::-2], inside.shape[3:], strict=True)
        interior = [slice(front, front + size) for front, size in fronts]
        slab.zero_().unflatten(1, inside.shape[1:3])[(..., *interior)].copy_(inside)
        return slab

    def _y_slab(self, box: Loops) -> Tensor:
        return self._dense(self.y[(box.batch, box.group, box.k, *box.positions)].flatten(1, 2))

    def _w_slab(self, box: Loops) -> Tensor:
        return self._dense(self.w[(box.group, box.k, box.c, *box.taps)].flatten(0, 1))

    def _dense(self, slab: Tensor) -> Tensor:
        """A view's own strides may pass the limit, so torch gets only dense tensors."""
        slab = slab.to(self.dtype, memory_format=self.memory_format)
        return slab.contiguous(memory_format=self.memory_format)
