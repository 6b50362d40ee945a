"""Sorts, and the operators that pick from a sorted row. Rows are split from one another, but never cut."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from repro.records import Args, Call, Cut, Sketch, TensorSpec, signature
from repro.records.cut import all_but
from repro.runtime.draws import Draw, Draws, by_name
from repro.runtime.labels import axes_of
from repro.runtime.operation import Operation, add
from repro.runtime.rules import Rule, size_rule
from repro.runtime.split import Axes
from repro.runtime.splitter import Splitter

_OPERATORS = ("sort", "topk", "kthvalue", "median", "nanmedian", "mode")
_WORKSPACE = 16  # bytes for each element: indices, and the second buffers of a radix sort


def _axes(call: Call) -> Axes | None:
    args, x = call.args, call.args.input
    if "dim" not in args or not x.dim():
        return None
    labels = all_but([args.dim], x.dim())
    result = [axis for axis in labels if axis is not None or args.get("keepdim", True)]
    axes, factor = axes_of(Cut(result, result, input=labels), args), 1 + _WORKSPACE / x.itemsize / 2
    return replace(axes, elements=lambda tile: [factor * size for size in axes.elements(tile)])


def _is_median_of_copies(call: Call, *_: object) -> bool:
    return call.family in ("median", "nanmedian") and _repeats_along_its_rows(call.args)


def _repeats_along_its_rows(args: Args) -> bool:
    x = args.input if isinstance(args.input, TensorSpec) else TensorSpec.of(args.input)
    return bool("dim" in args and x.shape and x.shape[args.dim] > 1 and x.strides[args.dim] == 0)


def _split(call: Call) -> Any:
    is_expanded = call.args.input.is_cpu and _is_median_of_copies(call)
    return Splitter(_axes)(call.but(input=call.args.input.contiguous()) if is_expanded else call)


def _sketch(draw: Draw) -> Sketch:
    return draw.along_a_dimension({2: 2, 3: 1})


def _example(sketch: Sketch) -> Args:
    sizes, (dim,) = list(sketch.sizes), sketch.options.dims
    sizes[dim] = min(sizes[dim], 2**20)  # a longer row can be neither split nor checked
    known = Args(input=sketch.tensor(*sizes), dim=dim, k=min(sizes[dim] // 2 + 1, 50))
    return signature.taken_from(sketch.op, known)


def _cost(call: Call, gpu: bool) -> float:
    """On a GPU, the mode of long rows is found one row after the other, in about a millisecond each."""
    length = call.args.input.shape[call.args.dim]
    one_by_one = gpu and call.family == "mode" and length > 1024
    return 200.0 * call.args.input.numel + 1e8 * one_by_one * (call.args.input.numel // length)


_REASON = "along an expanded dimension, the CPU's median reads the memory after each value"
_EXPANDED = Rule("median-expanded", _REASON, _is_median_of_copies, devices=("cpu",))
_NAMES = by_name(*_OPERATORS, median=".dim", nanmedian=".dim")
_DRAWS = Draws(_NAMES, _sketch, _example, results=lambda call: 0, cost=_cost)
add(Operation(_OPERATORS, [_EXPANDED, size_rule("sorting")], _split, draws=_DRAWS))
