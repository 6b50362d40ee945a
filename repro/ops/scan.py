"""Running sums, products and extremes. A row that is too long for a slab is cut, and carries its total on."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from repro.records import Args, Call, Cut, Sketch, signature
from repro.records.cut import all_but
from repro.runtime.draws import Draw, Draws, by_name
from repro.runtime.labels import axes_of
from repro.runtime.operation import Operation, add
from repro.runtime.rules import size_rule
from repro.runtime.split import Axes, Box, Kernel, Tile, length
from repro.runtime.splitter import Splitter, on_meta

# How a slab's scan is joined to the total of all before it, or when its value replaces their extreme.
_TOTALS: dict[str, Any] = {"cumsum": torch.add, "cumprod": torch.mul, "_logcumsumexp": torch.logaddexp}
_EXTREMES: dict[str, Any] = {"cummax": torch.ge, "cummin": torch.le}

Scanned = Sequence[Tensor]  # values, and for an extreme their indices


class _Carried:
    def __init__(self, call: Call, kernel: Kernel) -> None:
        self.name, self.x, self.kernel = call.family, call.args.input, kernel
        self.dim, self.dtype = call.args.dim % self.x.dim(), call.args.get("dtype")
        self._carries: dict[Hashable, Scanned] = {}  # by where the next slab starts

    def _load(self, box: Box) -> Tensor:
        slab = self.x[tuple(box[dim] for dim in range(self.x.dim()))]
        return self.kernel.load(slab.to(self.dtype or slab.dtype))

    def _join(self, carry: Scanned | None, parts: Scanned) -> Scanned:
        if carry is None:
            return parts
        if self.name in _TOTALS:
            return [_TOTALS[self.name](parts[0], carry[0])]
        later = _EXTREMES[self.name](parts[0], carry[0]) | parts[0].isnan()  # it wins a tie
        return [torch.where(later, new, old) for new, old in zip(parts, carry, strict=True)]

    def compute(self, box: Box, kernel: Kernel) -> Scanned:
        dim, piece = self.dim, box[self.dim]
        others = {axis: (each.start, each.stop) for axis, each in box.items() if axis != dim}
        carry = self._carries.pop((piece.start, *sorted(others.items())), None)
        found = signature.of(f"aten.{self.name}").operator(self._load(box), dim)
        parts = self._join(carry, [found] if self.name in _TOTALS else [found[0], found[1] + piece.start])
        if piece.stop < self.x.shape[dim]:
            last = [x.narrow(dim, length(piece) - 1, 1).clone() for x in parts]
            self._carries[(piece.stop, *sorted(others.items()))] = last
        return parts


def _axes(call: Call) -> Axes | None:
    """torch keeps a running total in the tensor's own dtype, and the formula in float32."""
    x = call.args.input
    if x.dtype in (torch.float16, torch.bfloat16) and call.family in _TOTALS and x.dim():
        return None
    labels = all_but([call.args.dim], x.dim())
    return axes_of(Cut(*[labels] * (1 + (call.family in _EXTREMES)), input=labels), call.args)


def _formula(call: Call, kernel: Kernel) -> Axes | None:
    x = call.args.input
    if not x.dim():
        return None
    if call.args.get("dtype") is torch.float64:
        kernel.dtype = torch.float64
    scan, results, labels = _Carried(call, kernel), 1 + (call.family in _EXTREMES), range(x.dim())
    extents: Tile = {dim: x.shape[dim] for dim in sorted(labels, key=lambda dim: dim == scan.dim)}
    return Axes(
        extents,
        [labels] * results,
        scan.compute,
        lambda tile: [4 * results**2 * math.prod(tile.values())],
        x.dtype,
    )


def _blanks(call: Call) -> list[Any]:
    """Only the public form of ``_logcumsumexp`` has a meta kernel."""
    return on_meta(Call(call.op.replace("._", "."), call.args))


def _split(call: Call) -> Any:
    if "dtype" in call.args and "out" in call.args:
        call = call.but(dtype=call.args.dtype or call.args.out.dtype)
    return SPLITTER(call)


def _sketch(draw: Draw) -> Sketch:
    sketch = draw.sketch(draw.pick("rank", {1: 1, 2: 3, 3: 2, 4: 1}))
    return sketch.with_options(dims=(draw.rng.randrange(len(sketch.sizes)),))


def _example(sketch: Sketch) -> Args:
    return Args(input=sketch.tensor(*sketch.sizes), dim=sketch.options.dims[0])


def _prepare(call: Call, seed: int) -> None:
    """Keep running totals small, so that rounding does not build up in a row of any length."""
    x, name = call.args.input, call.family
    if not x.dim() or not x.is_floating_point() or 0 in x.stride():
        return
    rows = x.movedim(call.args.dim, 0)
    if name == "cumsum":
        rows.mul_(8).round_()
        torch.neg(rows[1:-1:2], out=rows[2::2])
    elif name == "cumprod":
        rows.add_(2.0**-7).sign_()
    elif name == "_logcumsumexp":
        rows.sub_(60)[:: max(len(rows) // 16, 1)].add_(60)


def _cost(call: Call, gpu: bool) -> float:
    """On a GPU one thread or block walks a row, unless it is the only one."""
    row = call.args.input.shape[call.args.dim]
    return call.args.input.numel + 2e5 * row * (
        gpu and (row < call.args.input.numel or call.family in _EXTREMES)
    )


SPLITTER = Splitter(_axes, _formula, blanks=_blanks)
_DRAWS = Draws(by_name(*_TOTALS, *_EXTREMES), _sketch, _example, accepts=lambda call: True, cost=_cost)
add(
    Operation(
        signature.forms(*_TOTALS, *_EXTREMES), [size_rule("scan")], _split, draws=_DRAWS, prepare=_prepare
    )
)
