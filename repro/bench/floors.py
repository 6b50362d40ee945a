"""The least time that a call can take: its bytes at the speed of a copy, or its arithmetic at the peak."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import torch

from repro.records import Call
from repro.runtime.operation import operation_for
from repro.system.timing import sample


def moved_bytes(calls: Sequence[Call]) -> int:
    """Each operand read once, and each result written once."""
    call = calls[0].stored
    operands = call.input.numel + (call.weight.numel if call.weight else 0)
    leaves = (operation_for(each.op).function.gradient(each) for each in calls)
    gradients = sum(calls[0].args[name].numel for name in leaves if name)
    return (operands + math.prod(call.output_shape) + gradients) * call.input.itemsize


def operations(calls: Sequence[Call]) -> int:
    return sum(2 * call.stored.work for call in calls if call.stored.weight)


def floor(calls: Sequence[Call], device: torch.device) -> float:
    """In milliseconds."""
    arithmetic = operations(calls) / _operations_per_ms(device, calls[0].dtype) if operations(calls) else 0
    return max(moved_bytes(calls) / bytes_per_ms(device), arithmetic)


def _best(function: Callable[[], object], device: torch.device) -> float:
    return min(sample(function, device, 2) for _ in range(3))


@functools.cache
def bytes_per_ms(device: torch.device) -> float:
    source = torch.empty(2**28 if device.type == "cuda" else 2**24, device=device).normal_()
    target = torch.empty_like(source)
    return 2 * source.nbytes / _best(lambda: target.copy_(source), device)


@functools.cache
def _operations_per_ms(device: torch.device, dtype: str) -> float:
    n = 8192 if device.type == "cuda" else 256
    a, b = torch.randn(2, n, n, dtype=getattr(torch, dtype), device=device)
    return 2 * n**3 / _best(lambda: a @ b.T, device)
