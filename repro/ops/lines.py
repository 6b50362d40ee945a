"""Softmax, layer norm and RMS norm on the kernel of csrc/lines, which takes them where torch's must not run.

Splitting has to copy these layers' slabs, which takes as long as the layer itself.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from repro.records import HALF, Call, TensorSpec
from repro.runtime import native
from repro.runtime.native import memory_bound
from repro.runtime.plan import Plan
from repro.runtime.planner import execute

LONGEST = 2**18  # one block adds up a line
_DTYPES = (*HALF, "float32")
LOG_SOFTMAX = ("_log_softmax", "_log_softmax_backward_data")
RMS_NORM = ("_fused_rms_norm", "_fused_rms_norm_backward")


def as_lines(x: Tensor, dim: int, count: int = 1) -> Tensor:
    """A contiguous tensor as [outer, length, inner], where ``count`` dimensions from ``dim`` make a line."""
    return x.view(math.prod(x.shape[:dim]), math.prod(x.shape[dim : dim + count]), -1)


def _unsuited(length: int, *specs: TensorSpec | None) -> str | None:
    first, *others = (spec for spec in specs if spec is not None)
    if first.dtype not in _DTYPES or not first.numel:
        return "it is empty, or not in float16, bfloat16 or float32"
    if any(spec.layout != "contiguous" or spec.dtype != first.dtype for spec in (first, *others)):
        return "its tensors are not contiguous and of one dtype"
    return "a line has more than 2^18 elements" if length > LONGEST else None


def _softmax_refusal(call: Call) -> str | None:
    args, grad = call.args, call.args.get("grad_output")
    x = args.output if grad else args.input
    if not -len(x.shape) <= args.dim < len(x.shape) or (grad or x).shape != x.shape:
        return "its tensors have no such dimension, or differ in shape"
    if args.input_dtype != x.dtype if grad else args.half_to_float:
        return "it changes the dtype"
    return _unsuited(x.shape[args.dim], x, grad)


def _softmax(call: Call, plan: Plan) -> Tensor:
    args, kind = call.args, "log_softmax" if call.family in LOG_SOFTMAX else "softmax"
    x = args.output if call.is_backward else args.input
    lines, out = as_lines(x, args.dim % x.dim()), x.new_empty(x.shape)
    native.operator("lines", x.device)(kind, lines, args.get("grad_output"), None, None, None, None, 0.0, out)
    return out


def _norm_refusal(call: Call) -> str | None:
    x, line = call.args.input, call.args.normalized_shape
    grad, weight, bias, *saved = map(call.args.get, ("grad_output", "weight", "bias", "mean", "rstd"))
    fits = line and x.shape[-len(line) :] == line and (grad or x).shape == x.shape
    if not fits or any(each and each.shape != line for each in (weight, bias)):
        return "its shapes do not fit"
    if refusal := _unsuited(math.prod(line), x, grad, weight, bias):
        return refusal
    found = {(each.dtype, each.numel * math.prod(line), each.layout) for each in saved if each}
    return None if found <= {("float32", x.numel, "contiguous")} else "its statistics are not in float32"


def _norm(call: Call, plan: Plan) -> Any:
    args, x = call.args, call.args.input
    kind, count = "rms_norm" if call.family in RMS_NORM else "layer_norm", len(args.normalized_shape)
    lines, run = as_lines(x, x.dim() - count, count), native.operator("lines", x.device)
    if "grad_output" in args:
        first, *others = args.output_mask
        out = x.new_empty(x.shape) if first else None
        if first:
            run(kind, lines, args.grad_output, args.weight, None, args.get("mean"), args.rstd, 0.0, out)
        if not any(others):
            return out, *[None] * len(others)
        # These are sums over the lines, so their slabs need no copy.
        return out, *execute(call.but(output_mask=[False, *others]), "split", plan)[1:]
    out, shape = x.new_empty(x.shape), (*x.shape[:-count], *[1] * count)
    saved = [x.new_empty(shape, dtype=torch.float32) for _ in range(1 + (kind == "layer_norm"))]
    eps = torch.finfo(torch.float32).eps if args.eps is None else args.eps
    run(kind, lines, None, args.weight, args.get("bias"), *[None, *saved][-2:], eps, out)
    return out, *(each.to(x.dtype) if x.is_cpu and kind == "layer_norm" else each for each in saved)


SOFTMAX = memory_bound("lines", _softmax_refusal, _softmax)
NORM = memory_bound("lines", _norm_refusal, _norm)
