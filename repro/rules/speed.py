"""The kinds of call on which the native kernels beat torch. ``repro bench`` measures them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from repro.records import Call, Flags, Op
from repro.rules import shapes
from repro.system.loaded import Stack

# Below this a call is over in about the time that either side takes to launch it.
SMALL_BYTES = 4 * 2**20


@dataclass(frozen=True)
class Kind:
    description: str
    ops: tuple[Op, ...]
    matches: Callable[[Call, Stack, Flags], bool]


def is_tuned(kernel: str | None) -> bool:
    """The general kernels are there to be right on anything, and are slower than torch on slabs."""
    return kernel is not None and "general" not in kernel


def _on_hopper(stack: Stack) -> bool:
    """The matrix kernels were measured on no other generation."""
    return stack.has_gpu and stack.capability == (9, 0)


def _narrow_layer(call: Call, stack: Stack, _: Flags) -> bool:
    narrow = min(call.input.shape[1], call.output_shape[1]) <= 32
    return _on_hopper(stack) and narrow and shapes.largest_conv_bytes(call) >= SMALL_BYTES


def _unaligned_gemm(call: Call, stack: Stack, _: Flags) -> bool:
    assert call.weight is not None
    gemm = shapes.as_gemm(call)
    steps = [*shapes.matrix_strides(call.input), *shapes.matrix_strides(call.weight), gemm.n]
    unaligned = any(step > 1 and step % 8 for step in steps)
    large = min(gemm.m, gemm.n, gemm.k) >= 256 and gemm.m * gemm.n * gemm.k >= 2**32
    return _on_hopper(stack) and call.input.dtype in shapes.HALF and unaligned and large


def _reordering_copy(call: Call, _stack: Stack, _flags: Flags) -> bool:
    assert call.dims is not None
    steps = [call.input.strides[dim] for dim in call.dims if call.input.shape[dim] > 1]
    return steps != sorted(steps, reverse=True) and call.input.numel * call.input.itemsize >= SMALL_BYTES


KINDS = (
    Kind("a narrow layer", (Op.CONV, Op.CONV_GRAD_INPUT, Op.CONV_GRAD_WEIGHT), _narrow_layer),
    Kind("a large matmul whose rows are not 16-byte aligned", (Op.MATMUL,), _unaligned_gemm),
    Kind("a large copy that reorders memory", (Op.PERMUTE,), _reordering_copy),
)


def faster_kind(call: Call, stack: Stack, flags: Flags) -> Kind | None:
    """The kind of this call, if a tuned kernel of ours runs it faster than torch does."""
    return next((kind for kind in KINDS if call.op in kind.ops and kind.matches(call, stack, flags)), None)
