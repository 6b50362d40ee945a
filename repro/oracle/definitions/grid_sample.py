"""``grid_sample`` and its gradients."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from repro.oracle.addressing import read, scattered
from repro.oracle.boxes import Box
from repro.oracle.definitions.taps import cubic
from repro.oracle.interpreter import without_rounding
from repro.oracle.lazy import Evaluation, Lazy, apply
from repro.oracle.table import Results, defines
from repro.records import Args

_LINEAR, _NEAREST, _CUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)
_FAR = 2.0**40  # a position beyond any image, which an integer still holds


class _Taps(NamedTuple):
    """Along one dimension of the image. Each array has one dimension for the taps of each of the image's."""

    place: Lazy  # -1 outside the image
    weight: Lazy
    slope: Lazy  # of the weight, by the grid's value


class _Axis:
    def __init__(self, args: Args, ev: Evaluation, dim: int) -> None:
        self._args, self._ev, self._dim, self._rank = args, ev, dim, args.input.dim() - 2
        self._size, self._mode = args.input.shape[2 + dim], args.interpolation_mode
        self._scale = (self._size - args.align_corners) / 2
        # Kernels compute a position in the tensors' own dtype.
        self._doubt = 2 * torch.finfo(args.input.dtype).eps * self._size

    def taps(self, doubtful: bool) -> _Taps:
        """``doubtful`` gives the most that the size of each weight and slope can be in a fair kernel."""
        ev, grid = self._ev, self._args.grid[..., self._rank - 1 - self._dim].unsqueeze(1)
        count = (2, 1, 4)[self._mode] + 2 * doubtful
        own = [count if dim == self._dim else 1 for dim in range(self._rank)]

        def compute(box: Box) -> Sequence[Tensor]:
            with without_rounding():
                values = grid[box[: grid.dim()]].to(ev.device, torch.float64)
                steps = torch.arange(count, device=ev.device).view(own)[box[grid.dim() :]] - int(doubtful)
                return self._at(values[(..., *[None] * self._rank)], steps, doubtful)

        all_three = Lazy(ev, (*grid.shape, *own), compute)
        return _Taps(*(Lazy(ev, all_three.shape, lambda box, i=i: all_three.at(box)[i]) for i in range(3)))  # type: ignore[misc]

    def _inside(self, position: Tensor) -> tuple[Tensor, Any]:
        """The position after the padding mode has moved it, and the slope of that."""
        sign: Any = 1
        if self._args.padding_mode == _ZEROS:
            return position, sign
        if self._args.padding_mode == _REFLECTION:
            low, span = (0, self._size - 1) if self._args.align_corners else (-0.5, self._size)
            folded = (position - low) % (2 * span or 1)
            position, sign = low + span - (folded - span).abs(), torch.where(folded <= span, 1, -1)
        return position.clamp(0, self._size - 1), sign * ((position > 0) & (position < self._size - 1))

    def _at(self, grid: Tensor, steps: Tensor, doubtful: bool) -> Sequence[Tensor]:
        raw = grid * self._scale + (self._size - 1) / 2
        position, sign = (raw, 1) if self._mode == _CUBIC else self._inside(raw)
        first = position.round() if self._mode == _NEAREST else position.floor() - (self._mode == _CUBIC) * 1
        index = first.nan_to_num(0).clamp(-_FAR, _FAR) + steps
        weight, slope = self._kernel(position - index, steps)
        if doubtful:
            doubt = self._doubt * grid.abs().clamp(min=1)
            near = (position - index).abs() <= (1, 0.5, 2)[self._mode] + doubt
            tied = ((position - index).abs() - 0.5).abs() <= doubt
            weight = weight.abs() + (tied if self._mode == _NEAREST else 2 * doubt * near)
            # At the border of a cell, a linear weight's slope jumps.
            jumps = ((raw * 2 - (raw * 2).round()).abs() <= 2 * doubt) * 2
            slope, sign = (slope.abs() + (5 * doubt if self._mode == _CUBIC else jumps)) * near, 1
        index = (self._inside(index)[0] if self._mode == _CUBIC or doubtful else index).round().long()
        index = torch.where((index >= 0) & (index < self._size), index, -1)
        unknown = position * 0  # NaN where the grid holds NaN or an infinity, for which kernels differ
        return index, weight + unknown, slope * sign * self._scale + unknown

    def _kernel(self, offset: Tensor, steps: Tensor) -> tuple[Tensor, Tensor]:
        distance = offset.abs()
        if self._mode == _NEAREST:
            return (steps == 0) + 0 * offset, 0 * offset
        if self._mode == _LINEAR:
            return (1 - distance).clamp(min=0), (steps == 1).double() - (steps == 0).double() + 0 * offset
        inner, outer = distance <= 1, distance.clamp(max=2)
        slope = torch.where(inner, (3.75 * distance - 4.5) * distance, -0.75 * (outer - 2) * (3 * outer - 4))
        return cubic(distance, -0.75), slope * offset.sign()


def _sampling(args: Args, ev: Evaluation, doubtful: bool, sizes: bool) -> list[Lazy]:
    """With ``sizes``, of the absolute values of all that is multiplied."""
    x, rank = args.input, args.input.dim() - 2
    taps = [_Axis(args, ev, dim).taps(doubtful) for dim in range(rank)]
    tap_dims, result_dims = range(rank + 2, 2 * rank + 2), range(rank + 2)

    def multiplied(*factors: Lazy) -> Lazy:
        return apply(lambda *each: math.prod(x.abs() if sizes else x for x in each), *factors)  # type: ignore[arg-type]

    indices, lead = [each.place for each in taps], ev.coordinates([*x.shape[:2], *[1] * 2 * rank])[:2]
    inside = apply(lambda *indices: functools.reduce(torch.minimum, indices) >= 0, *indices)
    clamped = [apply(lambda index: index.clamp(min=0), each) for each in indices]
    values = apply(torch.where, inside, read(x, *lead, *clamped), 0)
    weights = [each.weight for each in taps]
    if "grad_output" not in args:
        return [multiplied(*weights, values).reduced(tap_dims).arranged(*result_dims)]
    grad = ev.array(args.grad_output[(..., *[None] * rank)])
    of_image = scattered(ev.full(x.shape, 0), [0, 1, *indices], multiplied(*weights, grad))
    columns, at = [], ev.positions(rank)
    for column, dim in enumerate(reversed(range(rank))):  # the grid lists the last dimension first
        terms = multiplied(*weights[:dim], taps[dim].slope, *weights[dim + 1 :], grad, values)
        slope = terms.reduced([1, *tap_dims]).arranged(0, *result_dims[2:], None)
        columns.append(apply(torch.where, apply(torch.eq, at, column), slope, 0))
    return [of_image, apply(lambda *each: functools.reduce(torch.add, each), *columns)]


@defines(
    *(f"grid_sampler_{rank}d{way}" for rank in (2, 3) for way in ("", "_backward")),
    where=lambda args: bool(args.input.numel() and args.grid.numel()),
    roundings=16,  # atomic additions round each time
)
def grid_sample(name: str, args: Args, ev: Evaluation) -> Results:
    results = _sampling(args, ev, doubtful=False, sizes=False)
    bounds = (_sampling(args, ev, doubtful, sizes=True) for doubtful in (True, False))
    for result, most, exact in zip(results, *bounds, strict=True):
        result.slack = apply(lambda most, exact: (most - exact).abs(), most, exact)
    return results if args.get("output_mask", [True])[0] else [None, results[1]]
