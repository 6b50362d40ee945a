"""``nonzero``, which also serves ``x[mask]`` and ``masked_select``. A first pass counts each slab's rows."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from repro.oracle import boxes
from repro.records import Call
from repro.runtime.draws import Draws, by_name
from repro.runtime.native import Declined
from repro.runtime.operation import Operation, add
from repro.runtime.rules import size_rule
from repro.runtime.split import Axes, Box, Kernel, per_element, split
from repro.runtime.splitter import Splitter, write

_LONGEST_RUN = 2**24


def _results(call: Call) -> int:
    """The elements of the largest possible result, where no input value is zero."""
    return math.prod(call.args.input.shape) * len(call.args.input.shape)


def _split(call: Call) -> Any:
    x = call.args.input
    if not x.dim():
        raise Declined("a scalar has no slabs")
    room = max(Kernel().budget // (32 * x.dim()), 1)
    runs = list(boxes.runs(x.shape, min(room * 4, _LONGEST_RUN)))
    counts = torch.stack([(x[run] != 0).sum() for run in runs]).tolist() if runs else []
    starts = [0, *itertools.accumulate(counts)]

    def compute(box: Box, kernel: Kernel) -> Sequence[Tensor]:
        first, stop, parts = box["row"].start, box["row"].stop, []
        for run, start, count in zip(runs, starts, counts, strict=False):
            if count and start < stop and start + count > first:
                found = kernel.load(x[run] != 0).nonzero()[max(first - start, 0) : stop - start]
                parts.append(found + found.new_tensor([piece.start for piece in run]))
        return [torch.cat(parts)]

    axes = Axes({"row": starts[-1]}, [("row", None)], compute, per_element(4 * x.dim()), torch.int64)
    blanks = [torch.empty(x.dim(), starts[-1], dtype=torch.int64, device="meta").t()]
    return write(call, blanks, lambda into: split(axes, out=into or Splitter().allocate(call, blanks)))


def _prepare(call: Call, seed: int) -> None:
    """Few values stay, so that the result is no larger than the input."""
    if (x := call.args.input).is_floating_point() and 0 not in x.stride():
        x.sub_(1.875).relu_()


_DRAWS = Draws(
    by_name("nonzero"),
    lambda draw: draw.sketch(draw.pick("rank", {1: 1, 2: 2, 3: 1})),
    accepts=lambda call: True,  # it has no meta kernel
    results=lambda call: 0,
)
add(Operation(["nonzero"], [size_rule("nonzero", _results)], _split, draws=_DRAWS, prepare=_prepare))
