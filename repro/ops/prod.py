"""``prod``, which torch gets wrong in half precision once it has to cut the call."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from repro.ops.generic import Generic
from repro.records import Args, Call, Flags
from repro.records.calls import HALF
from repro.runtime.labels import Cut
from repro.runtime.operation import Task, register
from repro.runtime.rules import Rule
from repro.runtime.split import Axes, Box, Kernel


def _keeps_floats_in_halves(call: Call, _: Flags, limit: int) -> bool:
    x, result = call.input, call.args.dtype or (call.args.out or call.input).dtype
    return result in (*HALF, "complex32") and max(x.span, x.numel) * max(x.itemsize, 2) >= limit - 1


class Prod(Generic):
    operators = ("aten::prod",)
    safe = meta_strides = True
    small_rules = (
        Rule(
            "prod-half",
            "past 2^31 bytes, a half-precision prod keeps its float32 partial results in the narrower result",
            _keeps_floats_in_halves,
            url="https://github.com/pytorch/pytorch/issues/190964",
        ),
    )

    def cut(self, task: Task) -> Cut:
        args, rank = task.args, len(task.args.input.shape)
        reduced = range(rank) if args.dim is None else [args.dim % max(rank, 1)]
        result = [
            None if dim in reduced else dim for dim in range(rank) if args.keepdim or dim not in reduced
        ]
        return Cut(result, combine=torch.mul, input=range(rank))

    def axes(self, task: Task) -> Axes:
        """Partial results stay in float32, where they neither overflow nor round."""
        cut, dtype = self.cut(task), task.args.dtype or task.args.input.dtype
        wide = (
            torch.promote_types(dtype, torch.float32) if dtype.is_floating_point or dtype.is_complex else None
        )
        axes = cut.axes(task.args)

        def compute(box: Box, kernel: Kernel) -> Sequence[Any]:
            slab = kernel.load(task.args.input[tuple(box[dim] for dim in range(task.args.input.dim()))])
            return kernel.run(Args(task.args, input=slab.to(dtype), dtype=wide or task.args.dtype))

        return replace(axes, compute=compute)

    def split(self, task: Task) -> Any:
        out = task.args.out
        if not task.args.input.numel():
            return self.by_torch(task)
        return super().split(task if out is None else Task(task.name, task.args.but(dtype=out.dtype)))


register(Prod())
