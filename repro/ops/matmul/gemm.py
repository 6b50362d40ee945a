"""A matmul of any batch dimensions as launches of the native GEMM, which takes one."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from repro.runtime import native

# Batch dimensions that do not merge cost a launch each; past this many, copying small operands is cheaper.
_MAX_LAUNCHES = 8
_MAX_COPIED_BYTES = 8 * 2**20


class _Axis(NamedTuple):
    size: int
    steps: tuple[int, ...]  # in a, b, out and the bias


def _continues(outer: _Axis, inner: _Axis) -> bool:
    return all(step == inner.size * theirs for step, theirs in zip(outer.steps, inner.steps, strict=True))


def operands(a: Tensor, b: Tensor, bias: Tensor | None, out: Tensor) -> tuple[list[Any], list[_Axis]]:
    """3-D views of a, b, out and the bias for one launch, and the batch axes that need more launches."""
    batch = out.shape[:-2]
    tensors = [a.expand(*batch, -1, -1), b.expand(*batch, -1, -1), out, *([] if bias is None else [bias])]
    axes: list[_Axis] = []
    for dim, size in enumerate(batch):
        if size > 1:
            axis = _Axis(size, tuple(x.stride(dim) for x in tensors))
            merges = axes and _continues(axes[-1], axis)
            axes.append(axis._replace(size=axes.pop().size * size) if merges else axis)
    rows = _Axis(out.shape[-2], tuple(0 if which == 1 else x.stride(-2) for which, x in enumerate(tensors)))
    if axes and axes[-1].steps[1] == 0 and rows.size == 1:
        rows = axes.pop()
    elif axes and _continues(axes[-1], rows):  # one b for all, as in a linear layer: a taller matrix
        rows = rows._replace(size=axes.pop().size * rows.size)
    axes.sort()
    inner = axes.pop() if axes else _Axis(1, (0,) * len(tensors))
    views: list[Any] = []
    for which, x in enumerate(tensors):
        height, step = (x.shape[-2], x.stride(-2)) if which == 1 else (rows.size, rows.steps[which])
        shape, strides = (inner.size, height, x.shape[-1]), (inner.steps[which], step, x.stride(-1))
        views.append(x.as_strided(shape, strides))
    return [*views, None][:4], axes


def multiply(a: Tensor, b: Tensor, bias: Tensor | None, out: Tensor, settings: tuple[bool, int]) -> None:
    """Write ``a @ b + bias``. All have two dimensions or more, and the bias has the shape of ``out``."""
    views, outer = operands(a, b, bias, out)
    if math.prod(axis.size for axis in outer) > _MAX_LAUNCHES:
        views, outer = operands(_merged(a, out), _merged(b, out), bias, out)
    for index in itertools.product(*(range(axis.size) for axis in outer)):
        left, right, result, added = (_moved(x, i, index, outer) for i, x in enumerate(views))
        native.operator("gemm", a.device)(left, right, added, result, *settings)


def _merged(operand: Tensor, out: Tensor) -> Tensor:
    """A small operand, copied so that its batch dimensions merge."""
    expanded = operand.expand(*out.shape[:-2], -1, -1)
    return expanded.contiguous() if expanded.nbytes <= _MAX_COPIED_BYTES else operand


def _moved(view: Any, which: int, index: Sequence[int], axes: Sequence[_Axis]) -> Tensor | None:
    offset = 0 if view is None else sum(at * axis.steps[which] for at, axis in zip(index, axes, strict=True))
    return view.as_strided(view.shape, view.stride(), view.storage_offset() + offset) if offset else view
