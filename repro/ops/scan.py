"""Running sums, products and extremes. A row that is too long for a slab is cut, and carries its total on."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from repro.records import Args, Call, Cut, Sketch, signature
from repro.records.cut import all_but
from repro.runtime.draws import Draw, Draws, by_name
from repro.runtime.labels import axes_of, sliced
from repro.runtime.operation import Operation, add
from repro.runtime.rules import size_rule
from repro.runtime.split import Axes, Box, Kernel, Tile, per_element
from repro.runtime.splitter import Splitter, on_meta

# How a slab's scan is joined to the total of all before it, or when its value replaces their extreme.
_TOTALS: dict[str, Any] = {"cumsum": torch.add, "cumprod": torch.mul, "_logcumsumexp": torch.logaddexp}
_EXTREMES: dict[str, Any] = {"cummax": torch.ge, "cummin": torch.le}

Scanned = Sequence[Tensor]  # values, and for an extreme their indices


def _axes(call: Call) -> Axes | None:
    """None in half precision, where torch's running total rounds. The formula keeps it in float32."""
    x = call.args.input
    if x.dtype in (torch.float16, torch.bfloat16) and call.family in _TOTALS and x.dim():
        return None
    labels = all_but([call.args.dim], x.dim())
    return axes_of(Cut(*[labels] * (1 + (call.family in _EXTREMES)), input=labels), call.args)


def _joined(name: str, carry: Scanned, parts: Scanned) -> Scanned:
    if name in _TOTALS:
        return [_TOTALS[name](parts[0], carry[0])]
    later = _EXTREMES[name](parts[0], carry[0]) | parts[0].isnan()  # it wins a tie
    return [torch.where(later, new, old) for new, old in zip(parts, carry, strict=True)]


def _formula(call: Call, kernel: Kernel) -> Axes | None:
    name, x, dtype = call.family, call.args.input, call.args.get("dtype")
    if not x.dim():
        return None
    if dtype is torch.float64:
        kernel.dtype = torch.float64
    dim, results, labels = call.args.dim % x.dim(), 1 + (name in _EXTREMES), range(x.dim())
    carries: dict[Hashable, Scanned] = {}  # by where the next slab starts

    def compute(box: Box, kernel: Kernel) -> Scanned:
        piece, others = box[dim], [(box[axis].start, box[axis].stop) for axis in labels if axis != dim]
        slab = kernel.load(sliced(x, labels, box).to(dtype or x.dtype))
        found = signature.of(f"aten.{name}").operator(slab, dim)
        parts: Scanned = [found] if name in _TOTALS else [found[0], found[1] + piece.start]
        if carry := carries.pop((piece.start, *others), None):
            parts = _joined(name, carry, parts)
        if piece.stop < x.shape[dim]:
            carries[(piece.stop, *others)] = [part.narrow(dim, -1, 1).clone() for part in parts]
        return parts

    extents: Tile = {axis: x.shape[axis] for axis in sorted(labels, key=lambda axis: axis == dim)}
    return Axes(extents, [labels] * results, compute, per_element(4 * results**2), x.dtype)


def _blanks(call: Call) -> list[Any]:
    """Only the public form of ``_logcumsumexp`` has a meta kernel."""
    return on_meta(Call(call.op.replace("._", "."), call.args))


def _split(call: Call) -> Any:
    if "dtype" in call.args and "out" in call.args:
        call = call.but(dtype=call.args.dtype or call.args.out.dtype)
    return SPLITTER(call)


def _sketch(draw: Draw) -> Sketch:
    return draw.along_a_dimension({1: 1, 2: 3, 3: 2, 4: 1})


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
    size, row = call.args.input.numel, call.args.input.shape[call.args.dim]
    return size + 2e5 * row * (gpu and (row < size or call.family in _EXTREMES))


SPLITTER = Splitter(_axes, _formula, blanks=_blanks)
_DRAWS = Draws(by_name(*_TOTALS, *_EXTREMES), _sketch, _example, accepts=lambda call: True, cost=_cost)
add(Operation([*_TOTALS, *_EXTREMES], [size_rule("scan")], _split, draws=_DRAWS, prepare=_prepare))
