"""The two operators of ``SyncBatchNorm`` that lead to batch norm's sums in half precision."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from repro.ops.norm.rules import HALF_SUM
from repro.records import Call, TensorSpec
from repro.runtime import labels
from repro.runtime.labels import Cut
from repro.runtime.operation import Task, register
from repro.runtime.operator import Operator
from repro.runtime.split import Kernel, slab_bytes


class SyncBatchNorm(Operator):
    operators = ("aten::batch_norm_elemt", "aten::batch_norm_backward_reduce")
    small_rules = (HALF_SUM,)

    def cut(self, task: Task) -> Cut | None:
        dims = range(len(task.args.input.shape))
        return Cut(dims, input=dims, **{name: [1] for name in ("weight", "bias", "mean", "invstd")})

    def gradient_calls(self, call: Call) -> Sequence[Call]:
        if call.grad_output:
            return ()
        x, learns = call.input, call.weight is not None
        args = {
            "grad_output": TensorSpec.dense(x.shape, x.dtype),
            "input": x,
            "weight_g": learns,
            "bias_g": learns,
        }
        return [Call.of("aten.batch_norm_backward_reduce", **args)]

    def on_meta(self, task: Task) -> list[Any]:
        """Neither has a meta kernel."""
        return [torch.empty_like(task.args.input, device="meta")]

    def split(self, task: Task) -> Any:
        args, x = task.args, task.args.input
        if args.grad_output is None:
            return super().split(task)
        kernel = Kernel(dtype=torch.promote_types(x.dtype, torch.float32), budget=slab_bytes())
        others, mean = [0, *range(2, x.dim())], args.mean.view(-1, *[1] * (x.dim() - 2))
        plain = labels.reduced(kernel, lambda grad: grad, args.grad_output, over=others).flatten()
        centred = labels.reduced(
            kernel, lambda grad, x, mean: grad * (x - mean), args.grad_output, x, mean, over=others
        ).flatten()
        dtype = (args.mean if args.weight is None else args.weight).dtype
        return (
            *(each.to(args.mean.dtype) if args.input_g else None for each in (plain, centred)),
            (centred * args.invstd).to(dtype) if args.weight_g else None,
            plain.to(dtype, copy=True) if args.bias_g else None,
        )


register(SyncBatchNorm())
