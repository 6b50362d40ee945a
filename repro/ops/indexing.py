"""Gathers and scatters. torch's kernels are right at any size, so this module only draws their calls."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import torch

from repro.oracle import inputs
from repro.records import Args, TensorSpec
from repro.records.sketch import Sketch
from repro.runtime import signature
from repro.runtime.operation import Draw, Task, register
from repro.runtime.operator import Operator, family_of, small_sizes

_OVERLOADS = {"index": ".Tensor", "scatter": ".src", "scatter_reduce": ".two", "index_fill": ".int_Scalar"}


class _Indexing(Operator):
    safe = True

    def __init__(self) -> None:
        super().__init__()
        self._drawn = {like: op + _OVERLOADS.get(like, "") for like, op in self._drawn.items()}

    def draw(self, draw: Draw, like: str, gpu: bool) -> Sketch:
        sketch, rank = self.sketch(draw, like, gpu), draw.pick("rank", {1: 1, 2: 3, 3: 2})
        sketch = replace(sketch, sizes=small_sizes(draw, rank + 1), dims=(draw.rng.randrange(rank),))
        return sketch.with_options(reduce=draw.pick("reduce", {"amax": 1, "amin": 1, "mean": 1}))

    def size_names(self, sketch: Sketch) -> Sequence[str]:
        return [*super().size_names(sketch)[:-1], "indices"]

    def example(self, sketch: Sketch) -> Args:
        (*shape, count), (dim,), name = sketch.sizes, sketch.dims, sketch.op.split(".")[1]
        if isinstance(self, Write):  # a long sum in half precision is inexact in any kernel
            count = min(count, 4 * shape[dim])
        picked = (count,) if name in ("take", "put") else (*shape[:dim], count, *shape[dim + 1 :])
        index = TensorSpec.dense(picked if name.startswith(("gather", "scatter")) else (count,), "int64")
        values = sketch.tensor(*picked)
        args = Args(input=sketch.tensor(*shape), dim=dim, index=index, indices=(*[None] * dim, index))
        args |= {"src": values, "source": values, "values": values, "value": 3.0}
        args |= {"reduce": sketch.options.reduce, "accumulate": sketch.options.reduce == "mean"}
        return Args({each: args[each] for each in signature.of(sketch.op).names if each in args})

    def prepare(self, task: Task, seed: int) -> None:
        """Indices reach over all of their dimension."""
        args, x = task.args, torch.atleast_1d(task.args.input)
        if "indices" not in args:
            inputs.fill_integers(args.index, seed, 0, x.shape[args.dim] if "dim" in args else x.numel())
            return
        dim = 0
        for index in args.indices:
            masks = index is not None and index.dtype in (torch.bool, torch.uint8)
            if masks and "values" in args and args["values"].numel() > 1:
                index.zero_().view(-1)[: args["values"].shape[dim]].fill_(1)
            elif index is not None and not masks:
                inputs.fill_integers(index, seed + dim, 0, x.shape[dim])
            dim += index.dim() if masks else 1


class Read(_Indexing):
    operators = ("aten::gather", "aten::index", "aten::index_select", "aten::take")

    def result_elements(self, task: Task) -> int:
        args, shape = task.args, task.args.input.shape
        count = max(math.prod(x.shape) for x in args.indices or [args.index] if x is not None)
        if family_of(task) in ("gather", "take") or not math.prod(shape) or not shape:
            return count
        dims = [dim for dim, x in enumerate(args.indices) if x is not None] if args.indices else [args.dim]
        return count * math.prod(shape) // math.prod(shape[dim] for dim in dims)

    def roundings(self, task: Task) -> float:
        return 0


class Write(_Indexing):
    operators = tuple(
        f"aten::{name}"
        for name in (
            *("scatter", "scatter_add", "scatter_reduce", "index_put", "_index_put_impl", "put"),
            *("index_add", "index_copy", "index_fill", "index_reduce"),
        )
    )

    def __init__(self) -> None:
        super().__init__()
        # The others call these.
        self.overloads = [name for name in self.overloads if signature.has_kernel(name, "CPU")]

    def roundings(self, task: Task) -> float:
        """Atomic additions round each time."""
        return 8


register(Read())
register(Write())
