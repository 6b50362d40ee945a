"""The least time that a call can take: its bytes at the speed of a copy, or its arithmetic at the peak."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import torch

from repro.bench.workloads import multiply_adds, output_shape
from repro.records import Call, Flags
from repro.runtime.operation import operation_for
from repro.system.timing import sample


def moved_bytes(calls: Sequence[Call]) -> int:
    """Each operand read once, and each result written once. A norm reads its large operands twice."""
    first, result = calls[0], math.prod(output_shape(calls[0]))
    x = first.args.input
    if first.op.endswith("_norm"):
        return (5 if first.is_backward else 3) * x.numel * x.itemsize
    if first.is_function:
        return (x.numel * (1 + ("other" in first.args)) + result) * x.itemsize
    operands = first.stored.input.numel + (first.stored.weight.numel if first.stored.weight else 0)
    leaves = (operation_for(each.op).function.gradient(each) for each in calls)
    gradients = sum(first.args[name].numel for name in leaves if name)
    return (operands + result + gradients) * x.itemsize


def operations(calls: Sequence[Call]) -> int:
    return 2 * sum(map(multiply_adds, calls))


def floor(calls: Sequence[Call], device: torch.device) -> float:
    """In milliseconds."""
    tf32, count = Flags.current().matmul_tf32, operations(calls)
    arithmetic = count / _operations_per_ms(device, calls[0].dtype, tf32) if count else 0
    return max(moved_bytes(calls) / bytes_per_ms(device), arithmetic)


def _best(function: Callable[[], object], device: torch.device) -> float:
    return min(sample(function, device, 2) for _ in range(3))


@functools.cache
def bytes_per_ms(device: torch.device) -> float:
    source = torch.empty(2**28 if device.type == "cuda" else 2**24, device=device).normal_()
    target = torch.empty_like(source)
    return 2 * source.nbytes / _best(lambda: target.copy_(source), device)


@functools.cache
def _operations_per_ms(device: torch.device, dtype: str, tf32: bool) -> float:
    """torch's flags must allow TF32 as it says."""
    n = 256 if device.type == "cpu" else 4096 if dtype == "float32" and not tf32 else 8192
    a, b = torch.randn(2, n, n, dtype=getattr(torch, dtype), device=device)
    return 2 * n**3 / _best(lambda: a @ b.T, device)
