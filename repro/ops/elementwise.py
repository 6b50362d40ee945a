"""Copies, casts, ``cat``, arithmetic and vector norms, in layouts where torch is far from a copy's speed.

torch is right on them at any size, so only ``fast=True`` hooks them. It moves 16 bytes at a time only if all
operands are dense in one order and of one dtype. Copies and arithmetic give torch's own bits.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from repro.ops.bandwidth import MB, NOT_FLOATS, MemoryBound, empty, holds_floats, is_channels_last
from repro.ops.generic import AnyOperator
from repro.records import Args, Call, TensorSpec
from repro.records.calls import HALF
from repro.runtime import native, overlap, signature
from repro.runtime.operation import Description, Task, register
from repro.runtime.plan import Plan

_SHORTEST_ROW = 32  # elements; in shorter rows, the native kernels spend their time on addresses
_MOST_DIMENSIONS = 12
_MOST_PARTS = 8  # of a cat, each of which is a launch
_SHARED_ELEMENTS = (
    "elements of its result may share memory"  # which torch refuses, or writes in its own order
)
_is_alias_of = torch._C._is_alias_of  # type: ignore[attr-defined]


def broadcast(*specs: TensorSpec) -> tuple[int, ...] | None:
    rank = max(len(spec.shape) for spec in specs)
    shapes = [(1,) * (rank - len(spec.shape)) + spec.shape for spec in specs]
    sizes = [set(each) - {1} for each in zip(*shapes, strict=True)]
    return None if any(len(each) > 1 for each in sizes) else tuple(max(each, default=1) for each in sizes)


def _strides_in(spec: TensorSpec, shape: Sequence[int]) -> list[int]:
    """Once it is broadcast to that shape."""
    missing = len(shape) - len(spec.shape)
    pairs = zip(spec.shape, spec.strides, shape[missing:], strict=True)
    return [0] * missing + [step if own == size else 0 for own, step, size in pairs]


def _is_dense(spec: TensorSpec) -> bool:
    dense = TensorSpec.dense(spec.shape, "", spec.order).strides
    return all(n == 1 or a == b for n, a, b in zip(spec.shape, spec.strides, dense, strict=True))


def result_of(shape: tuple[int, ...], a: TensorSpec, b: TensorSpec) -> TensorSpec:
    """The result that torch's TensorIterator allocates for two operands."""
    dtype = str(torch.promote_types(getattr(torch, a.dtype), getattr(torch, b.dtype))).removeprefix("torch.")
    if a.shape == b.shape:
        if a.layout == b.layout == "contiguous":
            return TensorSpec.dense(shape, dtype)
        last = TensorSpec.channels_last(shape, dtype) if len(shape) == 4 else None
        if last and a._is_laid_out_like(last) and b._is_laid_out_like(last):
            return last
        if a.strides == b.strides and _is_dense(a):
            return TensorSpec(shape, a.strides, dtype)

    def compare(first: int, second: int) -> int:
        """Positive if the first dimension belongs outside the second, and 0 if no operand tells."""
        for strides in (_strides_in(a, shape), _strides_in(b, shape)):
            gap = strides[first] - strides[second]
            if strides[first] and strides[second] and (gap or shape[first] > shape[second]):
                return gap or 1
        return 0

    order = list(range(len(shape)))[::-1]  # the innermost first
    for moving in range(1, len(shape)):
        for other in range(moving - 1, -1, -1):
            if (sign := compare(order[other], order[moving])) < 0:
                break
            if sign:
                order[other], order[moving], moving = order[moving], order[other], other
    return TensorSpec.dense(shape, dtype, order[::-1])


def _row(out: TensorSpec, spec: TensorSpec) -> int:
    """Elements in the result's innermost run of memory along which an operand is dense or constant."""
    strides, length = _strides_in(spec, out.shape), 1
    dims = [dim for dim in out.order[::-1] if out.shape[dim] > 1]
    for dim in dims:
        if out.strides[dim] != length or strides[dim] != (length if strides[dims[0]] else 0):
            break
        length *= out.shape[dim]
    return length


def _transposes(out: TensorSpec, spec: TensorSpec) -> bool:
    return (
        spec.shape == out.shape
        and _row(out, out) >= _SHORTEST_ROW
        and _row(out, spec) == 1
        and _is_dense(spec)
    )


def _slow_layout(out: TensorSpec, *operands: TensorSpec) -> str | None:
    rows = [_row(out, spec) for spec in operands if not _transposes(out, spec)]
    if min(rows, default=_SHORTEST_ROW) < _SHORTEST_ROW:
        return None
    if len(rows) < len(operands):
        return "operands in different layouts"
    if any(0 in _strides_in(spec, out.shape) and spec.span < out.numel for spec in operands):
        return "a broadcast operand"
    if min(rows) < out.numel:
        return "an operand with gaps"
    return "operands of different dtypes" if any(spec.dtype != out.dtype for spec in operands) else None


class _OnlyForSpeed(MemoryBound, AnyOperator):
    least_bytes = 16 * MB

    def __init__(self) -> None:
        self.names = [signature.name_of(overload) for overload in self.overloads]


class Copy(_OnlyForSpeed):
    overloads = ("aten::copy_",)
    kernel = "copy"

    def describe(self, overload: str, args: Args) -> Description | None:
        """A ``Call`` names no devices, so a transfer gets the operator's long name, which we never take."""
        local = isinstance(args.src, Tensor) and args.src.device == args.input.device
        return Description([Task("aten.copy_" if local else "aten.copy_.default", args)])

    def refusal(self, call: Call) -> str | None:
        out, source = call.input, call.args.src
        if not holds_floats(out, source):
            return NOT_FLOATS
        if broadcast(out, source) != out.shape or len(out.shape) > _MOST_DIMENSIONS:
            return f"the source does not broadcast to the result, in up to {_MOST_DIMENSIONS} dimensions"
        return _SHARED_ELEMENTS if overlap.repeats_addresses(out.shape, out.strides) else None

    def slow_kind(self, call: Call) -> str | None:
        out, source = call.input, call.args.src
        if broadcast(out, source) != out.shape:
            return None
        if source.dtype == "float32" and out.dtype in HALF and _row(out, source) == out.numel:
            return None  # torch has a kernel for just this
        kind = _slow_layout(out, source)
        if (
            not kind
            and (out.shape, out.dtype) == (source.shape, source.dtype)
            and _row(out, out) >= _SHORTEST_ROW
        ):
            kind = "operands in different layouts" if _row(out, source) == 1 and 1 in source.strides else None
        return kind and f"a large copy with {kind}"

    def launch(self, task: Task, plan: Plan) -> Any:
        out, source = task.args.input, task.args.src
        if out.is_neg() or source.is_neg() or _is_alias_of(out, source):
            return self.by_torch(task)
        native.operator("cast", out.device)(source, out)
        return out


class Arithmetic(_OnlyForSpeed):
    overloads = tuple(
        f"aten::{name}{form}.Tensor" for name in ("add", "sub", "mul", "div") for form in ("", "_")
    )
    kernel = "elementwise"

    def _result(self, call: Call) -> TensorSpec | None:
        """None unless both operands are floating-point tensors with dimensions, which broadcast."""
        a, b = call.input, call.args.other
        if not (holds_floats(a, b) and a.shape and b.shape and (shape := broadcast(a, b))):
            return None
        return (a if a.shape == shape else None) if "_." in call.op else result_of(shape, a, b)

    def refusal(self, call: Call) -> str | None:
        if not (out := self._result(call)) or len(out.shape) > _MOST_DIMENSIONS:
            return f"its operands are not floating-point tensors of 1 to {_MOST_DIMENSIONS} dimensions"
        if out.dtype != result_of(out.shape, call.input, call.args.other).dtype:
            return "it rounds its result to a narrower dtype"
        if overlap.repeats_addresses(out.shape, out.strides):
            return _SHARED_ELEMENTS
        return None if call.args.get("alpha", 1) == 1 else "alpha is not 1"

    def slow_kind(self, call: Call) -> str | None:
        out = self._result(call)
        kind = _slow_layout(out, call.input, call.args.other) if out else None
        return kind and f"large arithmetic with {kind}"

    def launch(self, task: Task, plan: Plan) -> Any:
        a, b, prepared = task.args.input, task.args.other, plan.prepared
        if "result" not in prepared:
            spec, other = self._result(plan.call), plan.call.args.other
            assert spec is not None
            prepared["result"] = spec, other.dtype == spec.dtype and _transposes(spec, other)
        spec, transposes = prepared["result"]
        in_place = "_." in task.name
        if a.device != b.device or (in_place and _is_alias_of(a, b)):
            return self.by_torch(task)
        out = (
            a if in_place else a.new_empty_strided(spec.shape, spec.strides, dtype=getattr(torch, spec.dtype))
        )
        if transposes and not in_place:  # through the result, to need no temporary
            native.operator("copy", a.device)(b, b := out)
        native.operator("arithmetic", a.device)(task.name[5:8], a, b, out)
        return out


class Cat(_OnlyForSpeed):
    overloads = ("aten::cat",)
    kernel = "copy"

    def refusal(self, call: Call) -> str | None:
        parts, dim = call.args.tensors, call.args.dim
        if not parts or not holds_floats(*parts):
            return NOT_FLOATS
        rank = len(parts[0].shape)
        if not -rank <= dim < rank or any(len(part.shape) != rank for part in parts):
            return "its tensors have no such dimension"
        others = {(part.shape[:dim], part.shape[dim:][1:], part.dtype) for part in parts}
        return "its tensors differ in dtype, or in another dimension" if len(others) > 1 else None

    def slow_kind(self, call: Call) -> str | None:
        parts, dim = call.args.tensors, call.args.dim
        if len(parts) > _MOST_PARTS or self.refusal(call):
            return None
        dense = TensorSpec.channels_last if all(map(is_channels_last, parts)) else TensorSpec.dense
        out = dense(_joined(parts, dim), call.dtype)
        places = [TensorSpec(part.shape, out.strides, out.dtype) for part in parts]
        if min(_row(place, place) for place in places) < _SHORTEST_ROW:
            return None
        return "a large cat of a few tensors"

    def launch(self, task: Task, plan: Plan) -> Any:
        parts, dim = task.args.tensors, task.args.dim
        if any(part.device != plan.device for part in parts):
            return self.by_torch(task)
        if "channels_last" not in plan.prepared:
            plan.prepared["channels_last"] = all(map(is_channels_last, parts))
        out = empty(parts[0], _joined(parts, dim), plan.prepared["channels_last"])
        for part, place in zip(
            parts, out.split_with_sizes([part.shape[dim] for part in parts], dim), strict=True
        ):
            native.operator("copy", out.device)(part, place)
        return out


def _joined(parts: Sequence[Any], dim: int) -> list[int]:
    shape = list(parts[0].shape)
    shape[dim] = sum(part.shape[dim] for part in parts)
    return shape


class VectorNorm(_OnlyForSpeed):
    """The length along one dimension, as ``torch.nn.functional.normalize`` takes it."""

    overloads = ("aten::linalg_vector_norm",)
    kernel = "norm"

    def deciding(self, task: Task) -> Iterable[Any]:
        return task.args.values()

    def refusal(self, call: Call) -> str | None:
        x, args = call.input, call.args
        if not holds_floats(x):
            return NOT_FLOATS
        if args.ord != 2 or len(args.dim or ()) != 1 or not -len(x.shape) <= args.dim[0] < len(x.shape):
            return "it is not the L2 norm along one dimension"
        if args.dtype not in (None, x.dtype, "float32" if x.dtype in HALF else None):
            return f"it adds in {args.dtype}"
        return None

    def slow_kind(self, call: Call) -> str | None:
        return "a large vector norm" if _is_dense(call.input) and len(call.args.dim or ()) == 1 else None

    def launch(self, task: Task, plan: Plan) -> Any:
        x, (dim,) = task.args.input, task.args.dim
        shape = list(x.shape)
        del shape[dim]
        out = x.new_empty(shape, dtype=task.args.dtype)
        kept = out.unsqueeze(dim)
        native.operator("vector_norm", x.device)(x, dim, False, kept)
        return kept if task.args.keepdim else out


for _operation in (Copy(), Arithmetic(), Cat(), VectorNorm()):
    register(_operation)
