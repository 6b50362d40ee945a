"""Calls into the kernels of csrc/. Most write a tensor that the caller has made."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from repro.ops.settings import overrides
from repro.records import ConvArgs, Op
from repro.records.flags import tf32
from repro.system import native as binding

DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
PASSES = {Op.CONV: 0, Op.CONV_GRAD_INPUT: 1, Op.CONV_GRAD_WEIGHT: 2}

# Batch dimensions that do not merge cost a launch each; past this many, copying small operands is cheaper.
_MAX_LAUNCHES = 8
_MAX_COPIED_BYTES = 8 * 2**20


_load = functools.cache(binding.load)


@functools.cache
def _operator(name: str, device: torch.device) -> Callable[..., None]:
    _load(device)
    return getattr(torch.ops.repro_native, name).default


def require(like: Tensor, operation: str | None = None) -> None:
    """Raise with the reason unless the kernels run on this device and, for arithmetic, in this dtype."""
    if operation and like.dtype not in DTYPES:
        raise TypeError(
            f"the native {operation} takes float16, bfloat16, float32 or float64, got {like.dtype}; "
            "backend='auto' sends other dtypes to torch"
        )
    _load(like.device)


def _allows_tf32(like: Tensor, operation: str) -> bool:
    return like.dtype is torch.float32 and like.is_cuda and tf32(operation)


def conv_arguments(op: Op, x: Tensor, w: Tensor, y: Tensor, bias: Tensor | None, conv: ConvArgs) -> tuple:
    return x, w, y, bias, PASSES[op], conv.stride, conv.padding, conv.dilation, conv.groups


def convolve(op: Op, x: Tensor, w: Tensor, y: Tensor, bias: Tensor | None, conv: ConvArgs) -> None:
    """Write the tensor of y = conv(x, w) that ``op`` names."""
    arguments = conv_arguments(op, x.resolve_neg(), w.resolve_neg(), y.resolve_neg(), bias, conv)
    _operator("conv", x.device)(*arguments, _allows_tf32(x, "conv"), overrides().tier)


def copy(source: Tensor, out: Tensor) -> None:
    """The kernel moves bits, so a pending conjugation or negation is then made in place."""
    moved = _stored(out)
    _operator("copy", out.device)(_stored(source), moved)
    if source.is_conj() != out.is_conj():
        moved.conj_physical_()
    if source.is_neg() != out.is_neg():
        moved.neg_()


def _stored(tensor: Tensor) -> Tensor:
    tensor = tensor.conj() if tensor.is_conj() else tensor
    return torch._neg_view(tensor) if tensor.is_neg() else tensor


class _Axis(NamedTuple):
    size: int
    steps: tuple[int, ...]  # in a, b and out


def _batch_axes(a: Tensor, b: Tensor, out: Tensor) -> list[_Axis]:
    """The batch dimensions, merged wherever all three tensors allow it."""
    axes: list[_Axis] = []
    for dim, size in enumerate(out.shape[:-2]):
        if size > 1:
            axis = _Axis(size, (a.stride(dim), b.stride(dim), out.stride(dim)))
            if axes and _continues(axes[-1], axis):
                axis = axis._replace(size=axes.pop().size * size)
            axes.append(axis)
    return axes


def _continues(outer: _Axis, inner: _Axis) -> bool:
    return all(step == inner.size * theirs for step, theirs in zip(outer.steps, inner.steps, strict=True))


def gemm_operands(a: Tensor, b: Tensor, out: Tensor) -> tuple[list[Tensor], list[_Axis]]:
    """3-D views of a, b and out for one launch, and the batch axes that further launches must walk."""
    batch = out.shape[:-2]
    a, b = a.expand(*batch, -1, -1), b.expand(*batch, -1, -1)
    axes = _batch_axes(a, b, out)
    rows = _Axis(out.shape[-2], (a.stride(-2), 0, out.stride(-2)))
    if axes and axes[-1].steps[1] == 0 and rows.size == 1:
        rows = axes.pop()
    elif axes and _continues(axes[-1], rows):  # one b for all, as in a linear layer: a taller matrix
        rows = rows._replace(size=axes.pop().size * rows.size)
    axes.sort()
    inner = axes.pop() if axes else _Axis(1, (0, 0, 0))
    k, n = b.shape[-2:]
    views = [
        a.as_strided((inner.size, rows.size, k), (inner.steps[0], rows.steps[0], a.stride(-1))),
        b.as_strided((inner.size, k, n), (inner.steps[1], *b.stride()[-2:])),
        out.as_strided((inner.size, rows.size, n), (inner.steps[2], rows.steps[2], out.stride(-1))),
    ]
    return views, axes


def simple_product(a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor | None:
    """``a @ b + bias`` with the least host time, if it is a valid call of one launch. Else None."""
    if a.dtype not in DTYPES:
        return None
    return _load(a.device).simple_product(a, b, bias, _allows_tf32(a, "matmul"), overrides().tier)


def multiply(a: Tensor, b: Tensor, bias: Tensor | None, out: Tensor) -> None:
    """Write ``a @ b + bias``. All have two dimensions or more."""
    fused = bias if bias is not None and bias.shape == out.shape[-1:] else None
    gemm, settings = _operator("gemm", a.device), (_allows_tf32(a, "matmul"), overrides().tier)
    if out.dim() == 2:
        gemm(a, b, fused, out, *settings)
    else:
        views, outer = gemm_operands(a, b, out)
        if math.prod(axis.size for axis in outer) > _MAX_LAUNCHES:
            views, outer = gemm_operands(_merged(a, out), _merged(b, out), out)
        for index in itertools.product(*(range(axis.size) for axis in outer)):
            left, right, result = (_moved(view, which, index, outer) for which, view in enumerate(views))
            gemm(left, right, fused, result, *settings)
    if bias is not None and fused is None:
        out += bias


def _merged(operand: Tensor, out: Tensor) -> Tensor:
    """A small operand, copied so that its batch dimensions merge."""
    expanded = operand.expand(*out.shape[:-2], -1, -1)
    return expanded.contiguous() if expanded.nbytes <= _MAX_COPIED_BYTES else operand


def _moved(view: Tensor, which: int, index: Sequence[int], axes: Sequence[_Axis]) -> Tensor:
    offset: Any = sum(at * axis.steps[which] for at, axis in zip(index, axes, strict=True))
    return view.as_strided(view.shape, view.stride(), view.storage_offset() + offset) if offset else view
