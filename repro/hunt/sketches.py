"""From a sketch to its call, through the table of operations."""

from __future__ import annotations

import importlib
from dataclasses import replace
from types import ModuleType
from typing import TYPE_CHECKING

from repro.records import Call, Flags, RecordError, Setup
from repro.records.functions import op_named
from repro.records.sketch import Sketch

if TYPE_CHECKING:
    from repro.runtime.operation import Operation


def table() -> ModuleType:
    """It is imported late, so that a hunt can say that torch does not import."""
    importlib.import_module("repro.ops")
    return importlib.import_module("repro.runtime.operation")


def operation_of(each: Sketch | Call) -> Operation:
    return importlib.import_module("repro.cases.functions").operation_of(each.op)  # type: ignore[no-any-return]


def operations_like(like: str, tensors: int = 0) -> list[Operation]:
    """Those to draw from. ``tensors`` is for a function that is like none, and takes so many."""
    functional = importlib.import_module("repro.cases.functional")
    if tensors:
        return [functional.AnyFunction(tensors)]
    if op_named(like) in functional.BY_OP:
        return [functional.BY_OP[op_named(like)]]
    return [each for each in table().operations if each.signatures and like in ("", *each.signatures)]


def call_of(sketch: Sketch) -> Call:
    return operation_of(sketch).build(with_real_values(sketch, False))


def setup_of(sketch: Sketch, memory: int | None = None) -> Setup:
    """On real values TF32 is off, since its rounding would hide that of bfloat16."""
    real = bool(sketch.options.real)
    flags = Flags(benchmark=sketch.benchmark, conv_tf32=not (real and sketch.kernel))
    return Setup(
        call_of(sketch),
        flags,
        seed=sketch.seed,
        memory=memory,
        real=real,
        scale=sketch.options.magnitude or 1,
    )


def with_real_values(sketch: Sketch, real: bool) -> Sketch:
    exact = replace(sketch, others=tuple(each for each in sketch.others if each.name != "real"))
    return exact.with_options(real=True) if real else exact


def is_valid(sketch: Sketch) -> bool:
    try:
        return operation_of(sketch).accepts(setup_of(sketch).call)
    except RecordError:
        return False


def miniature(sketch: Sketch) -> Sketch:
    """With sizes of 4 at most, or as few more as its options need."""
    for axis, size in enumerate(sketch.sizes):
        smaller = (sketch.resized(axis, n) for n in (4, 8, 16, 32) if n < size)
        sketch = next(filter(is_valid, smaller), sketch)
    return sketch
