"""From a sketch to its call, through the table of operations."""

from __future__ import annotations

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from repro.records import Args, Call, Flags, RecordError, Setup, Sketch
from repro.records.functions import ANY_FUNCTION, PROGRAM

if TYPE_CHECKING:
    from repro.runtime.draws import Draws
    from repro.runtime.operation import Operation

_OF_VALUES = ("real", "magnitude")  # options that are no part of the call


def table() -> ModuleType:
    """The table of operations. It is imported late, so that a hunt can say that torch does not import."""
    importlib.import_module("repro.ops")
    return importlib.import_module("repro.runtime.operation")


def draws_of(each: Sketch | Call) -> Draws:
    return table().operation_for(each.op).draws  # type: ignore[no-any-return]


def operations_like(like: str, tensors: int = 0, compiled: bool = False) -> list[Operation]:
    """The operations to draw from. ``tensors`` counts the arguments of a function that is like none."""
    if tensors or compiled:
        return [table().operation_for(PROGRAM if compiled else ANY_FUNCTION)]
    drawn = [each for each in table().operations if each.draws and (like in each.draws.names or not like)]
    if like:  # where a function and an operator have one name, it stands for the function
        return [min(drawn, key=lambda each: each.draws.share)]
    return [each for each in drawn if each.draws.share]


def parameters(like: str) -> tuple[list[str], list[str]]:
    """The names of what a function ``like`` this is given: positional arguments, and keywords unless None."""
    from repro.records import signature

    [operation] = operations_like(like)
    if like in operation.function.parameters:
        return operation.function.parameters[like].split(), []
    own = signature.of(operation.draws.names[like])  # type: ignore[union-attr]
    positional, keywords = own.spread(Args({name: name for name in own.names}))
    return positional, list(keywords)


def call_of(sketch: Sketch) -> Call:
    """With every argument of its operator."""
    from repro.records.signature import completed

    return completed(draws_of(sketch).build(sketch.without(*_OF_VALUES)))


def setup_of(sketch: Sketch, memory: int | None = None) -> Setup:
    """On real values TF32 is off, since its rounding would hide that of bfloat16."""
    real, call = "real" in sketch.options, draws_of(sketch).build(sketch.without(*_OF_VALUES))
    flags = Flags(benchmark=sketch.benchmark, conv_tf32=not (real and "kernel" in sketch.options))
    scale = sketch.options.get("magnitude", 1)
    return Setup(call, flags, seed=sketch.seed, memory=memory, real=real, scale=scale)


def is_valid(sketch: Sketch) -> bool:
    try:
        return bool(setup_of(sketch)) and draws_of(sketch).accepts(call_of(sketch))
    except RecordError:
        return False


def miniature(sketch: Sketch, sizes: tuple[int, ...]) -> Sketch:
    """With each size reduced to the first of ``sizes`` that its options allow."""
    for axis, size in enumerate(sketch.sizes):
        smaller = (sketch.resized(axis, n) for n in sizes if n < size)
        sketch = next(filter(is_valid, smaller), sketch)
    return sketch
