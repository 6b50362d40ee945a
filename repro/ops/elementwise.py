"""Copies, casts, ``cat``, arithmetic and vector norms, in layouts where torch is far from a copy's speed.

torch is right on them at any size, so only ``fast=True`` hooks them. It moves 16 bytes at a time only if all
operands are dense in one order and of one dtype. Copies and arithmetic give torch's own bits.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from repro.internals.dispatcher import is_alias_of
from repro.ops import generic
from repro.records import HALF, Call, TensorSpec, signature
from repro.records.arguments import broadcast
from repro.runtime import layouts, native, overlap
from repro.runtime.layouts import empty, is_channels_last, strides_in
from repro.runtime.native import NOT_FLOATS, Native, holds_floats, memory_bound
from repro.runtime.operation import Operation, Parts, add, by_operator
from repro.runtime.plan import Plan

_SHORTEST_ROW = 32  # elements; in shorter rows, the native kernels spend their time on addresses
_MOST_DIMENSIONS = 12
_MOST_PARTS = 8  # of a cat, each of which is a launch
_SHARED_ELEMENTS = "elements of its result may share memory"  # torch refuses that, or writes in its own order


def result_of(shape: tuple[int, ...], a: TensorSpec, b: TensorSpec) -> TensorSpec:
    dtype = str(torch.promote_types(getattr(torch, a.dtype), getattr(torch, b.dtype))).removeprefix("torch.")
    return layouts.pointwise_result(shape, (a, b), dtype)


def _row(out: TensorSpec, spec: TensorSpec) -> int:
    """Elements in the result's innermost run of memory along which an operand is dense or constant."""
    strides, length = strides_in(spec, out.shape), 1
    dims = [dim for dim in out.order[::-1] if out.shape[dim] > 1]
    for dim in dims:
        if out.strides[dim] != length or strides[dim] != (length if strides[dims[0]] else 0):
            break
        length *= out.shape[dim]
    return length


def _transposes(out: TensorSpec, spec: TensorSpec) -> bool:
    across = spec.shape == out.shape and _row(out, out) >= _SHORTEST_ROW and _row(out, spec) == 1
    return across and spec.is_dense


def _slow_layout(out: TensorSpec, *operands: TensorSpec) -> str | None:
    rows = [_row(out, spec) for spec in operands if not _transposes(out, spec)]
    if min(rows, default=_SHORTEST_ROW) < _SHORTEST_ROW:
        return None
    if len(rows) < len(operands):
        return "operands in different layouts"
    if any(0 in strides_in(spec, out.shape) and spec.span < out.numel for spec in operands):
        return "a broadcast operand"
    if min(rows) < out.numel:
        return "an operand with gaps"
    return "operands of different dtypes" if any(spec.dtype != out.dtype for spec in operands) else None


def _copy_parts(call: Call) -> Parts:
    """A described call has no devices, so a copy between devices is renamed to keep it from our kernel."""
    local = isinstance(call.args.src, Tensor) and call.args.src.device == call.args.input.device
    return Parts([call if local else Call("aten.copy_.default", call.args)])


def _copy_refusal(call: Call) -> str | None:
    out, source = call.args.input, call.args.src
    if not holds_floats(out, source):
        return NOT_FLOATS
    if broadcast(out.shape, source.shape) != out.shape or len(out.shape) > _MOST_DIMENSIONS:
        return f"the source does not broadcast to the result, in up to {_MOST_DIMENSIONS} dimensions"
    return _SHARED_ELEMENTS if overlap.repeats_addresses(out.shape, out.strides) else None


def _slow_copy(call: Call) -> str | None:
    out, source = call.args.input, call.args.src
    if broadcast(out.shape, source.shape) != out.shape:
        return None
    if source.dtype == "float32" and out.dtype in HALF and _row(out, source) == out.numel:
        return None  # torch has a kernel for just this
    kind, alike = _slow_layout(out, source), (out.shape, out.dtype) == (source.shape, source.dtype)
    if not kind and alike and _row(out, out) >= _SHORTEST_ROW:
        kind = "operands in different layouts" if _row(out, source) == 1 and 1 in source.strides else None
    return kind and f"a large copy with {kind}"


def _copy(call: Call, plan: Plan) -> Any:
    out, source = call.args.input, call.args.src
    if out.is_neg() or source.is_neg() or is_alias_of(out, source):
        return by_operator(call)
    native.operator("cast", out.device)(source, out)
    return out


def _is_in_place(call: Call) -> bool:
    return bool(signature.of(call.op).updated)


def _arithmetic_result(call: Call) -> TensorSpec | None:
    """None unless both operands are floating-point tensors with dimensions, which broadcast."""
    a, b = call.args.input, call.args.other
    if not (holds_floats(a, b) and a.shape and b.shape and (shape := broadcast(a.shape, b.shape))):
        return None
    return (a if a.shape == shape else None) if _is_in_place(call) else result_of(shape, a, b)


def _arithmetic_refusal(call: Call) -> str | None:
    if not (out := _arithmetic_result(call)) or len(out.shape) > _MOST_DIMENSIONS:
        return f"its operands are not floating-point tensors of 1 to {_MOST_DIMENSIONS} dimensions"
    if out.dtype != result_of(out.shape, call.args.input, call.args.other).dtype:
        return "it rounds its result to a narrower dtype"
    if overlap.repeats_addresses(out.shape, out.strides):
        return _SHARED_ELEMENTS
    return None if call.args.get("alpha", 1) == 1 else "alpha is not 1"


def _slow_arithmetic(call: Call) -> str | None:
    out = _arithmetic_result(call)
    kind = _slow_layout(out, call.args.input, call.args.other) if out else None
    return kind and f"large arithmetic with {kind}"


def _arithmetic(call: Call, plan: Plan) -> Any:
    a, b, cache = call.args.input, call.args.other, plan.launch_cache
    if "result" not in cache:
        spec, other = _arithmetic_result(plan.call), plan.call.args.other
        assert spec is not None
        cache["result"] = spec, other.dtype == spec.dtype and _transposes(spec, other), _is_in_place(call)
    spec, transposes, in_place = cache["result"]
    if a.device != b.device or (in_place and is_alias_of(a, b)):
        return by_operator(call)
    out = a if in_place else a.new_empty_strided(spec.shape, spec.strides, dtype=getattr(torch, spec.dtype))
    if transposes and not in_place:  # through the result, to need no temporary
        native.operator("copy", a.device)(b, b := out)
    native.operator("arithmetic", a.device)(call.family, a, b, out)
    return out


def cat_refusal(call: Call) -> str | None:
    parts, dim = call.args.tensors, call.args.dim
    if not parts or not holds_floats(*parts):
        return NOT_FLOATS
    rank = len(parts[0].shape)
    if not -rank <= dim < rank or any(len(part.shape) != rank for part in parts):
        return "its tensors have no such dimension"
    others = {(part.shape[:dim], part.shape[dim:][1:], part.dtype) for part in parts}
    return "its tensors differ in dtype, or in another dimension" if len(others) > 1 else None


def _slow_cat(call: Call) -> str | None:
    parts, dim = call.args.tensors, call.args.dim
    if len(parts) > _MOST_PARTS or cat_refusal(call):
        return None
    out = layouts.dense(_joined(parts, dim), call.dtype, all(map(is_channels_last, parts)))
    places = [TensorSpec(part.shape, out.strides, out.dtype) for part in parts]
    if min(_row(place, place) for place in places) < _SHORTEST_ROW:
        return None
    return "a large cat of a few tensors"


def _cat(call: Call, plan: Plan) -> Any:
    parts, dim = call.args.tensors, call.args.dim
    if any(part.device != plan.device for part in parts):
        return by_operator(call)
    if "channels_last" not in plan.launch_cache:
        plan.launch_cache["channels_last"] = all(map(is_channels_last, parts))
    out = empty(parts[0], _joined(parts, dim), plan.launch_cache["channels_last"])
    places = out.split_with_sizes([part.shape[dim] for part in parts], dim)
    for part, place in zip(parts, places, strict=True):
        native.operator("copy", out.device)(part, place)
    return out


def _joined(parts: Sequence[Any], dim: int) -> list[int]:
    shape = list(parts[0].shape)
    shape[dim] = sum(part.shape[dim] for part in parts)
    return shape


def _length_refusal(call: Call) -> str | None:
    x, args = call.args.input, call.args
    if not holds_floats(x):
        return NOT_FLOATS
    if args.ord != 2 or len(args.dim or ()) != 1 or not -len(x.shape) <= args.dim[0] < len(x.shape):
        return "it is not the L2 norm along one dimension"
    if args.dtype not in (None, x.dtype, "float32" if x.dtype in HALF else None):
        return f"it adds in {args.dtype}"
    return None


def _slow_length(call: Call) -> str | None:
    return "a large vector norm" if call.args.input.is_dense and len(call.args.dim or ()) == 1 else None


def _length(call: Call, plan: Plan) -> Any:
    """Along one dimension, as ``torch.nn.functional.normalize`` takes it."""
    x, (dim,) = call.args.input, call.args.dim
    shape = list(x.shape)
    del shape[dim]
    out = x.new_empty(shape, dtype=call.args.dtype)
    kept = out.unsqueeze(dim)
    native.operator("vector_norm", x.device)(x, dim, False, kept)
    return kept if call.args.keepdim else out


def _add(operators: Sequence[str], kernel: Native, **parts: Any) -> None:
    add(Operation(operators, split=generic.SPLITTER, native=kernel, prepare=generic.prepare, **parts))


_ARITHMETIC = [f"aten.{name}{form}.Tensor" for name in ("add", "sub", "mul", "div") for form in ("", "_")]
_add(["aten.copy_"], memory_bound("copy", _copy_refusal, _copy, _slow_copy), parts=_copy_parts)
_add(_ARITHMETIC, memory_bound("elementwise", _arithmetic_refusal, _arithmetic, _slow_arithmetic))
_add(["aten.cat"], memory_bound("copy", cat_refusal, _cat, _slow_cat))
_add(["aten.linalg_vector_norm"], memory_bound("norm", _length_refusal, _length, _slow_length))
