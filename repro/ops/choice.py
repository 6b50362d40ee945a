"""The pure selection of ``repro.rules``, fed with this process's stack, flags and kernels."""

from __future__ import annotations

import math
from typing import TypeVar

import torch

from repro import rules
from repro.ops import describe, native
from repro.ops.settings import BEST_TIER, TIERS, overrides
from repro.records import Call, Flags, Op
from repro.records.calls import ITEMSIZE
from repro.rules import Decision
from repro.rules.shapes import FLOATS, runs_channels_last
from repro.rules.speed import faster_kind
from repro.system import native as binding
from repro.system.loaded import Stack, stack

T = TypeVar("T")

_SWAPPED = {Op.CONV: Op.CONV_GRAD_INPUT, Op.CONV_GRAD_INPUT: Op.CONV}


def untransposed(op: Op, input: T, output: T, transposed: bool) -> tuple[Op, T, T]:
    """The pass, x and y of y = conv(x, w): a transposed convolution is the same with the roles swapped."""
    return (_SWAPPED.get(op, op), output, input) if transposed else (op, input, output)


def stack_of(device: torch.device) -> Stack:
    return overrides().stack or stack(device if device.type in ("cuda", "meta") else "cpu")


def decide(call: Call, stack: Stack, flags: Flags, device: torch.device, fast: bool = True) -> Decision:
    """What ``backend="auto"`` does with a call. Without ``fast``, torch keeps all that no rule forbids."""
    if call.input.dtype not in ITEMSIZE:
        return Decision("torch", None, f"only torch has kernels for {call.input.dtype}")
    limit = overrides().limit
    # Loading the kernels may mean building their binding, so do it only if they could be chosen.
    wanted = rules.forbidding(call, stack, flags, limit) or (fast and faster_kind(call, stack, flags))
    kernel = kernel_for(call, stack, flags, device) if wanted else None
    return rules.select(call, stack, flags, kernel, fast, limit)


def kernel_for(call: Call, stack: Stack, flags: Flags, device: torch.device) -> str | None:
    """The name of the native kernel that would run a call. A meta device stands for the stack's GPU."""
    if not binding.available("cpu" if device.type == "meta" else device):
        return None
    if call.op is Op.PERMUTE:
        return "copy"
    if call.input.dtype not in FLOATS or 0 in (call.input.numel, math.prod(call.output_shape)):
        return None
    if device.type == "cpu" or not binding.architectures() or stack.capability is None:
        return "general"
    tier = _tier(stack.capability, device)
    if call.op is Op.MATMUL:
        return _gemm_kernel(call, flags.matmul_tf32, tier)
    return _conv_kernel(call, flags.conv_tf32, tier)


def _tier(capability: tuple[int, int], device: torch.device) -> int:
    if overrides().tier != BEST_TIER:
        return overrides().tier
    if device.type == "cuda":
        return int(
            binding.load().best_tier(torch.cuda.current_device() if device.index is None else device.index)
        )
    return TIERS["sm90" if capability == (9, 0) else "sm80" if capability >= (8, 0) else "general"]


def _conv_kernel(call: Call, tf32: bool, tier: int) -> str:
    assert call.weight is not None and call.conv is not None
    dense = call.input.channels_last if runs_channels_last(call) else call.input.dense
    result = dense(call.result_shape, call.input.dtype)
    specs = (
        result if call.op is Op.CONV_GRAD_INPUT else call.input,
        result if call.op is Op.CONV_GRAD_WEIGHT else call.weight,
        call.grad_output or result,
    )
    input, w, output = map(describe.meta_tensor, specs)
    bias = describe.meta_tensor(call.bias) if call.bias and call.op is Op.CONV else None
    op, x, y = untransposed(call.op, input, output, call.conv.transposed)
    return str(
        binding.load().conv_kernel(*native.conv_arguments(op, x, w, y, bias, call.conv), tf32, tier)[0]
    )


def _gemm_kernel(call: Call, tf32: bool, tier: int) -> str:
    assert call.weight is not None
    a, b = describe.as_matrices(describe.meta_tensor(call.input), describe.meta_tensor(call.weight))
    (a, b, out), _ = native.gemm_operands(a, b, a.new_empty(describe.output_shape(a.shape, b.shape)))
    return str(binding.load().gemm_kernel(a, b, None, out, tf32, tier)[0])
