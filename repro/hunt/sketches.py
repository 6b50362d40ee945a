"""From a sketch to its call, through the table of operations."""

from __future__ import annotations

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from repro.records import Call, Flags, RecordError, Setup
from repro.records.sketch import Sketch

if TYPE_CHECKING:
    from repro.runtime.operation import Operation


def table() -> ModuleType:
    """It is imported late, so that a hunt can say that torch does not import."""
    importlib.import_module("repro.ops")
    return importlib.import_module("repro.runtime.operation")


def operation_of(each: Sketch | Call) -> Operation:
    return table().operation_for(each.op)  # type: ignore[no-any-return]


def call_of(sketch: Sketch) -> Call:
    return operation_of(sketch).build(sketch)


def setup_of(sketch: Sketch, memory: int | None = None) -> Setup:
    return Setup(call_of(sketch), Flags(benchmark=sketch.benchmark), seed=sketch.seed, memory=memory)


def is_valid(sketch: Sketch) -> bool:
    try:
        return operation_of(sketch).accepts(setup_of(sketch).call)
    except RecordError:
        return False
