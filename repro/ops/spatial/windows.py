"""Which inputs each output is made from, along one spatial dimension."""

from __future__ import annotations

import bisect
import math
import re
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor


def rank_of(op: str) -> int:
    """How many spatial dimensions an operator has, by its name."""
    return int(re.findall(r"(\d)d", op)[0])


class Period(NamedTuple):
    """The windows repeat after so many inputs and outputs, so torch's kernel can run on whole periods.

    Within ``halo`` periods of a slab's edge its results are wrong, since it takes that edge for the tensor's.
    """

    inputs: int
    outputs: int
    halo: int = 0


class Links(NamedTuple):
    """Each pair of an output and an input in its window. No weights means that all are 1."""

    outputs: Tensor
    inputs: Tensor
    weights: Tensor | None


@dataclass(frozen=True)
class Windows:
    inputs: int
    outputs: int

    folds = False  # a window is short, and where it leaves the input, ``weigh`` folds it back in

    def bounds(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        """Where the windows of these outputs start and stop. Neither may decrease."""
        raise NotImplementedError

    def weigh(self, outputs: Tensor, inputs: Tensor) -> tuple[Tensor, Tensor | None]:
        """For places in the windows: the input that is read there, or -1 for none, and its float64 weight."""
        return inputs, None

    def period(self) -> Period | None:
        return None

    @property
    def margin(self) -> int:
        """How far from an end the inputs lie that windows are folded onto."""
        return 0

    @property
    def is_valid(self) -> bool:
        return self.outputs > 0

    def inputs_of(self, outputs: slice) -> slice:
        """A range that holds all inputs of these outputs."""
        first, stop = self._bounds_of(outputs.start)[0], self._bounds_of(outputs.stop - 1)[1]
        start = min(first, 2 * self.inputs - 1 - stop) if self.margin else first
        stop = max(stop, 1 - first) if self.margin else stop
        return slice(min(max(start, 0), self.inputs - 1), max(min(stop, self.inputs), 1))

    def outputs_of(self, inputs: slice) -> slice:
        """A range that holds all outputs which read these inputs."""
        every, start, stop = range(self.outputs), 0, self.outputs
        if inputs.start > self.margin:
            start = bisect.bisect_right(every, inputs.start, key=lambda at: self._bounds_of(at)[1])
        if inputs.stop < self.inputs - self.margin:
            stop = bisect.bisect_left(every, inputs.stop, key=lambda at: self._bounds_of(at)[0])
        start = min(start, self.outputs - 1)
        return slice(start, max(stop, start + 1))

    def _bounds_of(self, output: int) -> tuple[int, int]:
        first, stop = self.bounds(torch.tensor(output, device="cpu"))
        return int(first), int(stop)

    def links(self, outputs: slice, inputs: slice, device: torch.device) -> Links:
        """Those between the two ranges, counted from their starts."""
        first, stop = self.bounds(torch.arange(outputs.start, outputs.stop, device=device))
        if not self.folds:
            first, stop = first.clamp(inputs.start, inputs.stop), stop.clamp(inputs.start, inputs.stop)
        counts = stop - first
        rows = torch.repeat_interleave(counts)
        places = torch.arange(len(rows), device=device) + (stop - counts.cumsum(0))[rows]
        read, weights = self.weigh(rows + outputs.start, places)
        kept = ((read >= inputs.start) & (read < inputs.stop)).nonzero()[:, 0]
        return Links(rows[kept], read[kept] - inputs.start, None if weights is None else weights[kept])

    def common_period(self, reach: float = 0) -> Period:
        """Of windows that are spread evenly over the input, and reach so many inputs past their share."""
        count = math.gcd(self.inputs, self.outputs)
        return period_of(self.inputs // count, self.outputs // count, reach)


def period_of(inputs: int, outputs: int, reach: float) -> Period:
    return Period(inputs, outputs, math.ceil(reach / inputs))
