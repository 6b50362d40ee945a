"""From a sketch to its call, through the table of operations."""

from __future__ import annotations

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from repro.records import Call, Flags, RecordError, Setup, Sketch
from repro.records.functions import ANY_FUNCTION

if TYPE_CHECKING:
    from repro.runtime.draws import Draws
    from repro.runtime.operation import Operation


def table() -> ModuleType:
    """It is imported late, so that a hunt can say that torch does not import."""
    importlib.import_module("repro.ops")
    return importlib.import_module("repro.runtime.operation")


def draws_of(each: Sketch | Call) -> Draws:
    return table().operation_for(each.op).draws  # type: ignore[no-any-return]


def operations_like(like: str, tensors: int = 0) -> list[Operation]:
    """Those to draw from. ``tensors`` is for a function that is like none, and takes so many."""
    if tensors:
        return [table().operation_for(ANY_FUNCTION)]
    drawn = [each for each in table().operations if each.draws and (like in each.draws.names or not like)]
    # Where a function and an operator have one name, it stands for the function.
    return (
        [min(drawn, key=lambda each: each.draws.share)]
        if like
        else [each for each in drawn if each.draws.share]
    )


def call_of(sketch: Sketch) -> Call:
    """With every argument of its operator."""
    from repro.records.signature import completed

    return completed(draws_of(sketch).build(sketch.without("real")))


def setup_of(sketch: Sketch, memory: int | None = None) -> Setup:
    """On real values TF32 is off, since its rounding would hide that of bfloat16."""
    real, call = "real" in sketch.options, draws_of(sketch).build(sketch.without("real"))
    flags = Flags(benchmark=sketch.benchmark, conv_tf32=not (real and "kernel" in sketch.options))
    return Setup(
        call, flags, seed=sketch.seed, memory=memory, real=real, scale=sketch.options.get("magnitude", 1)
    )


def is_valid(sketch: Sketch) -> bool:
    try:
        return bool(setup_of(sketch)) and draws_of(sketch).accepts(call_of(sketch))
    except RecordError:
        return False


def miniature(sketch: Sketch) -> Sketch:
    """With sizes of 4 at most, or as few more as its options need."""
    for axis, size in enumerate(sketch.sizes):
        smaller = (sketch.resized(axis, n) for n in (4, 8, 16, 32) if n < size)
        sketch = next(filter(is_valid, smaller), sketch)
    return sketch
