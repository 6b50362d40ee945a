"""A matmul on the native GEMM, or on slabs."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from repro.ops.matmul import gemm, shapes
from repro.records import FLOATS, HALF, Call, Flags, signature
from repro.records.contractions import Product
from repro.runtime import native, overlap
from repro.runtime.native import NOT_FLOATS, Declined, Fit, Native, Target
from repro.runtime.plan import Plan
from repro.runtime.split import Axes, Box, Kernel, Tile, split
from repro.system.loaded import Stack

_SCALED = "the native GEMM has no alpha, beta, activation or sum over the batch"


def _matrices(a: Tensor, b: Tensor, bias: Tensor | None, out: Tensor) -> tuple[Any, ...]:
    added = None if bias is None else shapes.like_matrices(bias.expand_as(out), a, b)
    return *shapes.as_matrices(a, b), added, shapes.like_matrices(out, a, b)


def _deliver(product: Product, multiply: Callable[..., None]) -> Tensor:
    """Let ``multiply`` write matrices: those of ``out``, unless that is an operand too."""
    (a, b, bias, *_, out), shape = product, product.shape
    if out is not None and out.shape != shape:
        out.resize_(shape)
    shared = out is None or any(x is not None and overlap.overlaps(x, out) for x in (a, b, bias))
    result = a.new_empty(shape) if shared else out
    if a.numel() and b.numel():
        multiply(*_matrices(a, b, bias, result))
    else:
        added = a.new_zeros(()) if bias is None else bias * product.beta
        result.copy_(shapes.activate(added, product.activation))
    return result if out is None or out is result else out.copy_(result)


def _multiply_slabs(product: Product, a: Tensor, b: Tensor, bias: Tensor | None, out: Tensor) -> None:
    batch = a.shape[:-2] if product.summed else out.shape[:-2]
    a, b, batches = a.expand(*batch, -1, -1), b.expand(*batch, -1, -1), range(len(batch))

    def part(box: Box, kernel: Kernel) -> list[Tensor]:
        outer, m, n, k = [box[axis] for axis in batches], box["m"], box["n"], box["k"]
        left, right = kernel.load(a[(*outer, m, k)]), kernel.load(b[(*outer, k, n)])
        if product.summed:
            left, right = left.transpose(0, 1).flatten(1), right.flatten(0, 1)
        first = bias is not None and not any(piece.start for piece in (k, *(outer if product.summed else ())))
        if not first and product.alpha == 1:
            return [left @ right]
        # One kernel scales and adds before it rounds.
        shape = (*left.shape[:-1], right.shape[-1])
        if first and bias is not None:
            added = kernel.load(bias[(*outer[product.summed :], m, n)])
        else:
            added = left.new_zeros(()).expand(shape)
        stacks = (x.reshape(-1, *x.shape[-2:]) for x in (added, left, right))
        return [torch.baddbmm(*stacks, alpha=product.alpha, beta=product.beta if first else 0).view(shape)]

    def elements(tile: Tile) -> list[int]:
        m, n, k = tile["m"], tile["n"], tile["k"]
        return [math.prod(tile[axis] for axis in batches) * size for size in (m * k, k * n, m * n)]

    extents: Tile = {**dict(enumerate(batch)), "m": out.shape[-2], "n": out.shape[-1], "k": a.shape[-1]}
    labels = (*batches[product.summed :], "m", "n")
    split(Axes(extents, [labels], part, elements, out.dtype, widens=True), out=[out])
    if product.activation:
        for rows in out.split(max(Kernel().budget // out.itemsize // out.shape[-1], 1)):
            rows.copy_(shapes.activate(rows, product.activation))


def by_slabs(call: Call) -> Tensor:
    product = shapes.product_of(call)
    return _deliver(product, functools.partial(_multiply_slabs, product))


def _fit(call: Call, flags: Flags, target: Target | None) -> Fit:
    product = shapes.product_of(call)
    if call.dtype not in FLOATS or 0 in (product.a.numel, math.prod(product.shape)):
        return Fit(refusal=NOT_FLOATS)
    if product.is_scaled:
        return Fit(refusal=_SCALED)
    if target is None:
        return Fit("general", "only the kernel for the CPU runs there")
    a, b, bias = (x and signature.meta_tensor(x) for x in product[:3])
    (a, b, out, bias), _ = gemm.operands(*_matrices(a, b, bias, a.new_empty(product.shape)))
    kernel, _, refusal = native.load().gemm_plan(a, b, bias, out, flags.matmul_tf32, target.tier)
    return Fit(kernel, refusal, () if refusal else (0,))


def _run(call: Call, plan: Plan) -> Tensor:
    product = shapes.product_of(call)
    native.require(product.a, "matmul")
    if product.is_scaled:
        raise Declined(_SCALED)
    (a, b, bias, *_), settings = product, native.settings(product.a, "matmul", plan)[:2]
    if product.out is None and a.dim() == b.dim() == 2 and a.numel() and b.numel():  # it needs no views
        native.operator("gemm", a.device)(a, b, bias, out := a.new_empty(product.shape), *settings)
        return out  # type: ignore[no-any-return]
    return _deliver(product, lambda a, b, bias, out: gemm.multiply(a, b, bias, out, settings))


def _is_full_float32(call: Call, flags: Flags) -> bool:
    return call.dtype == "float32" and not flags.matmul_tf32


def _is_unaligned(call: Call) -> bool:
    a, b, *_ = shapes.product_of(call)
    steps = [*shapes.matrix_strides(a), *shapes.matrix_strides(b), shapes.as_gemm(call).n]
    return any(step > 1 and step * a.itemsize % 16 for step in steps)


def _faster_on(call: Call, stack: Stack, flags: Flags) -> str | None:
    _, m, n, k, _ = shapes.as_gemm(call)
    if not native.on_hopper(stack) or min(m, n, k) < 256 or m * n * k < 2**32:
        return None
    if _is_full_float32(call, flags):
        return "a large float32 matmul with TF32 off" if min(m, n) >= 1024 else None
    unaligned = call.dtype in HALF and _is_unaligned(call)
    return "a large matmul whose rows are not 16-byte aligned" if unaligned else None


def _is_worth_timing(call: Call, flags: Flags) -> bool:
    """On all other calls, cuBLAS already runs at the tensor cores' limit."""
    large = (
        math.prod(shapes.as_gemm(call)[:4]) >= 2**30 or native.largest_bytes(call) >= 2 * native.SMALL_BYTES
    )
    return large and (_is_full_float32(call, flags) or _is_unaligned(call))


KERNEL = Native(_fit, _run, _faster_on, _is_worth_timing, replays=True)
