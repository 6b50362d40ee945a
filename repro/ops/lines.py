"""Softmax, layer norm and RMS norm on the kernel of csrc/lines, which takes them where torch's must not run.

Splitting has to copy these layers' slabs, which takes as long as the layer itself.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from repro.ops.bandwidth import MemoryBound
from repro.records import Call, TensorSpec
from repro.records.calls import HALF
from repro.runtime import native
from repro.runtime.operation import Task
from repro.runtime.plan import Plan

LONGEST = 2**18  # one block adds up a line
DTYPES = (*HALF, "float32")


def as_lines(x: Tensor, dim: int, count: int = 1) -> Tensor:
    """A contiguous tensor as [outer, length, inner], where ``count`` dimensions from ``dim`` make a line."""
    return x.view(math.prod(x.shape[:dim]), math.prod(x.shape[dim : dim + count]), -1)


def _unsuited(length: int, *specs: TensorSpec | None) -> str | None:
    first, *others = (spec for spec in specs if spec is not None)
    if first.dtype not in DTYPES or not first.numel:
        return "it is empty, or not in float16, bfloat16 or float32"
    if any(spec.layout != "contiguous" or spec.dtype != first.dtype for spec in (first, *others)):
        return "its tensors are not contiguous and of one dtype"
    return "a line has more than 2^18 elements" if length > LONGEST else None


class _OnLines(MemoryBound):
    kernel = "lines"

    def slow_kind(self, call: Call) -> None:
        return None


class NativeSoftmax(_OnLines):
    def refusal(self, call: Call) -> str | None:
        args = call.args
        x = args.input or args.output
        if not -len(x.shape) <= args.dim < len(x.shape) or (args.grad_output or x).shape != x.shape:
            return "its tensors have no such dimension, or differ in shape"
        if args.half_to_float or args.input_dtype not in (None, x.dtype):
            return "it changes the dtype"
        return _unsuited(x.shape[args.dim], x, args.grad_output)

    def launch(self, task: Task, plan: Plan) -> Any:
        args = task.args
        x = args.input if "input" in args else args.output
        out, dim = x.new_empty(x.shape), args.dim % x.dim()
        kind = "log_softmax" if "log" in task.name else "softmax"
        native.operator("lines", x.device)(
            kind, as_lines(x, dim), args.grad_output, None, None, None, None, 0.0, out
        )
        return out


class NativeLayerNorm(_OnLines):
    def refusal(self, call: Call) -> str | None:
        x, args = call.input, call.args
        line = args.normalized_shape
        if (
            not line
            or x.shape[-len(line) :] != line
            or (args.grad_output or x).shape != x.shape
            or any(each and each.shape != line for each in (args.weight, args.bias))
        ):
            return "its shapes do not fit"
        if refusal := _unsuited(math.prod(line), x, args.grad_output, args.weight, args.bias):
            return refusal
        saved = {
            (each.dtype, each.numel * math.prod(line), each.layout) for each in (args.mean, args.rstd) if each
        }
        return None if saved <= {("float32", x.numel, "contiguous")} else "its statistics are not in float32"

    def launch(self, task: Task, plan: Plan) -> Any:
        args, x = task.args, task.args.input
        kind, count = "rms_norm" if "rms" in task.name else "layer_norm", len(args.normalized_shape)
        lines, run = as_lines(x, x.dim() - count, count), native.operator("lines", x.device)
        if "grad_output" in args:
            first, *others = args.output_mask
            out = x.new_empty(x.shape) if first else None
            if first:
                run(kind, lines, args.grad_output, args.weight, None, args.mean, args.rstd, 0.0, out)
            if not any(others):
                return out, *[None] * len(others)
            # These are sums over the lines, so their slabs need no copy.
            return out, *self.split(Task(task.name, args.but(output_mask=[False, *others])))[1:]
        out, shape = x.new_empty(x.shape), (*x.shape[:-count], *[1] * count)
        saved = [x.new_empty(shape, dtype=torch.float32) for _ in range(1 + (kind == "layer_norm"))]
        eps = torch.finfo(torch.float32).eps if args.eps is None else args.eps
        run(kind, lines, None, args.weight, args.bias, *[None, *saved][-2:], eps, out)
        return out, *(each.to(x.dtype) if x.is_cpu and kind == "layer_norm" else each for each in saved)
