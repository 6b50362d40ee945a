"""Gathers and scatters. torch's kernels are right at any size, so this module only gives them a reference.

Each call is a block of entries, and each entry names one element of a table, which it reads or writes.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from repro.oracle import Check, boxes, inputs
from repro.records import Args, TensorSpec
from repro.records.sketch import Sketch
from repro.runtime import signature
from repro.runtime.operation import Draw, Task, register
from repro.runtime.operator import Operator, family_of, small_sizes
from repro.runtime.slices import MarkedAxes, beside_boundaries
from repro.runtime.split import Axes, Box, Kernel, length

_EVIDENCE = "its CUDA source computes offsets in 64 bits; see docs/coverage.md"
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_REDUCE = {"add": "sum", "multiply": "prod"}
_JOIN: dict[str, Any] = {"sum": torch.add, "mean": torch.add, "prod": torch.mul}
_JOIN |= {"amax": torch.maximum, "amin": torch.minimum}
_TEMPORARIES = 8
_OVERLOADS = {"index": ".Tensor", "scatter": ".src", "scatter_reduce": ".two", "index_fill": ".int_Scalar"}


@dataclass
class Entries:
    """``places`` has, for each dimension of the table, indices that broadcast to ``shape``.

    A number there is the dimension of the entries that runs along it.
    """

    table: Tensor
    shape: Sequence[int]
    places: Sequence[int | Tensor]

    @classmethod
    def all_of(cls, x: Tensor, shape: Sequence[int]) -> Entries:
        return cls(x.expand(*shape), shape, range(len(shape)))

    def coordinates(self, box: boxes.Box) -> list[Tensor]:
        found, device = [], self.table.device
        for place, size in zip(self.places, self.table.shape, strict=True):
            if isinstance(place, int):
                steps = torch.arange(box[place].start, box[place].stop, device=device)
                found.append(steps.view(-1, *[1] * (len(box) - 1 - place)))
            else:
                index = _part(place, box).to(device, torch.int64)
                found.append(torch.where(index < 0, index + size, index))
        return found

    def beside_boundaries(self) -> list[tuple[int, ...]]:
        """The entries at which the indices, or the values that they stand for, pass a multiple of 2^31."""
        direct = all(isinstance(place, int) for place in self.places)
        values = self.table if direct else torch.empty(self.shape, dtype=self.table.dtype, device="meta")
        indices = [x for x in self.places if isinstance(x, Tensor)]
        return [at for x in (values, *indices) for at in beside_boundaries(x)]

    def read(self, box: boxes.Box, chosen: Tensor | None = None, by_take: bool = True) -> Tensor:
        """With ``chosen``, only those entries, as a vector."""
        table = self.table.resolve_conj().resolve_neg()
        offsets = _offsets(self.coordinates(box), table.stride(), box)
        offsets = offsets if chosen is None else offsets[chosen]
        memory = table.as_strided((TensorSpec.of(table).span,), (1,))
        memory = memory.view(_BITS.get(table.itemsize, table.dtype))  # numpy reads that without a copy
        return (memory.take(offsets) if by_take else memory[offsets]).view(table.dtype)


def _part(x: Tensor, box: boxes.Box) -> Tensor:
    return x[tuple(piece if size > 1 else slice(None) for piece, size in zip(box, x.shape, strict=True))]


def _offsets(coordinates: Sequence[Tensor], strides: Sequence[int], box: boxes.Box) -> Tensor:
    terms = [each * stride for each, stride in zip(coordinates, strides, strict=True)]
    return sum(terms[1:], terms[0]).expand(boxes.sizes_of(box))


def _ordered(box: Box) -> boxes.Box:
    return tuple(box[dim] for dim in range(len(box)))


def _axes(shape: Sequence[int], compute: Any, dtype: torch.dtype, points: Any = ()) -> Axes:
    return MarkedAxes(
        dict(enumerate(shape)),
        [range(len(shape))],
        compute,
        lambda tile: [_TEMPORARIES * math.prod(tile.values())],
        dtype,
        arrange=lambda results: [results[0].reshape(shape)],
        points=[dict(enumerate(point)) for point in points],
    )


def _farthest(entries: Entries) -> list[tuple[int, ...]]:
    """The entries with the largest indices, whose offsets are the first to overflow."""
    indices = [x for x in entries.places if isinstance(x, Tensor) and x.numel()]
    stored = [x[tuple(slice(None if step else 1) for step in x.stride())] for x in indices]
    return [tuple(map(int, np.unravel_index(int(x.argmax()), x.shape))) for x in stored]


@dataclass
class Scatter:
    """The table after ``values`` times ``weights`` are written to its entries, or reduced into them.

    An index past the table's end is skipped. Of several values for one element, any may be the last:
    ``result`` says which was.
    """

    target: Entries
    values: Entries
    reduce: str | None = "sum"
    include_self: bool = True
    weights: Tensor | None = None
    result: Tensor | None = None

    def axes(self) -> Axes:
        target = self.target
        ends = [tuple(size - 1 for size in target.shape), (0,) * len(target.shape), *_farthest(target)]
        ends += [*self.values.beside_boundaries(), *target.beside_boundaries()]
        boxed = [tuple(slice(at, at + 1) for at in end) for end in set(ends) if math.prod(target.shape)]
        points = [[int(each) for each in target.coordinates(box)] for box in boxed]
        return _axes(target.table.shape, self._compute, target.table.dtype, points)

    def _compute(self, box: Box, kernel: Kernel) -> Sequence[Tensor]:
        target, place = self.target, _ordered(box)
        base = kernel.load(target.table[place]).flatten()
        total, count = torch.zeros_like(base), torch.zeros_like(base, dtype=torch.int64)
        result = None if self.result is None else self.result.reshape(target.table.shape)[place].flatten()
        agrees = torch.zeros_like(base, dtype=torch.bool)
        near, strides = list(boxes.whole(target.shape)), TensorSpec.dense(boxes.sizes_of(place), "").strides
        for axis, piece in zip(target.places, place, strict=True):
            if isinstance(axis, int):
                near[axis] = slice(piece.start, min(piece.stop, target.shape[axis]))
        sizes = [max(length(piece), 0) for piece in near]
        run = next(boxes.runs(sizes, max(kernel.budget // 32, 1)), None)
        for chunk in boxes.cut(tuple(near), boxes.sizes_of(run)) if run else ():
            local = [x - piece.start for x, piece in zip(target.coordinates(chunk), place, strict=True)]
            inside = torch.ones((), dtype=torch.bool, device=target.table.device)
            for x, piece, axis in zip(local, place, target.places, strict=True):
                inside = inside if isinstance(axis, int) else inside & (x >= 0) & (x < length(piece))
            if not inside.any():
                continue
            chosen = inside.expand(boxes.sizes_of(chunk))
            offsets, stored = _offsets(local, strides, chunk)[chosen], self.values.read(chunk, chosen)
            if result is not None and not self.reduce:
                same = offsets[stored == result[offsets]].to(base.device)
                agrees.index_fill_(0, same, True)
            offsets, values = offsets.to(base.device), kernel.load(stored)
            if self.weights is not None:
                values = values * kernel.load(_part(self.weights, chunk).expand(chosen.shape)[chosen])
            total = self._merge(total, count, offsets, values)
            count.put_(offsets, torch.ones_like(offsets), accumulate=True)
        if self.reduce and self.include_self:
            total = _JOIN[self.reduce](base, total)
        if self.reduce == "mean":
            rounding = None if base.is_floating_point() else "floor"
            total = total.div((count + self.include_self).clamp(min=1), rounding_mode=rounding)
        if result is not None and not self.reduce:
            total = torch.where(agrees, kernel.load(result), total)
        return [torch.where(count > 0, total, base).view(boxes.sizes_of(place))]

    def _merge(self, total: Tensor, count: Tensor, offsets: Tensor, values: Tensor) -> Tensor:
        if self.reduce in (None, "sum", "mean"):
            return total.put_(offsets, values, accumulate=bool(self.reduce))
        assert self.reduce is not None
        new = total.scatter_reduce(0, offsets, values, self.reduce, include_self=False)
        return torch.where(count > 0, total.scatter_reduce(0, offsets, values, self.reduce), new)


def _advanced(x: Tensor, indices: Sequence[Tensor | None]) -> Entries:
    """Of ``x[indices]``. The indices' own dimensions come first, unless the indices are neighbours."""
    given: list[Tensor | None] = []
    for index in indices:
        masks = index is not None and index.dtype in (torch.bool, torch.uint8)
        given += index.nonzero().unbind(1) if index is not None and masks else [index]
    given += [None] * (x.dim() - len(given))
    used = {dim: index for dim, index in enumerate(given) if index is not None}
    inner = torch.broadcast_shapes(*(index.shape for index in used.values()))
    free = [dim for dim in range(x.dim()) if dim not in used]
    at = min(used) if max(used) - min(used) < len(used) else 0
    shape = [*(x.shape[dim] for dim in free[:at]), *inner, *(x.shape[dim] for dim in free[at:])] or [1]
    places: dict[int, Any] = {dim: i + len(inner) * (i >= at) for i, dim in enumerate(free)}
    for dim, index in used.items():
        before = at + len(inner) - index.dim()
        places[dim] = index[(None,) * before + (...,) + (None,) * (len(shape) - before - index.dim())]
    return Entries(x, shape, [places[dim] for dim in range(x.dim())])


def _entries(task: Task) -> Entries:
    name, args = family_of(task), task.args
    if "indices" in args:
        return _advanced(args.input, args.indices)
    if name in ("take", "put"):
        return Entries(args.input.reshape(-1), [args.index.numel()], [args.index.reshape(-1)])
    x = torch.atleast_1d(args.input)
    dim, index = args.dim % x.dim(), torch.atleast_1d(args.index)
    shape = index.shape
    if name.startswith("index_"):
        shape = (*x.shape[:dim], len(index), *x.shape[dim + 1 :])
        index = index[(None,) * dim + (...,) + (None,) * (x.dim() - dim - 1)]
    return Entries(x, shape, [index if each == dim else each for each in range(x.dim())])


class _Indexing(Operator):
    safe = _EVIDENCE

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

    def formula(self, task: Task, kernel: Kernel) -> Axes:
        entries, by_take = _entries(task), family_of(task) != "take"

        def compute(box: Box, kernel: Kernel) -> Sequence[Tensor]:
            return [kernel.load(entries.read(_ordered(box), by_take=by_take))]

        return _axes(
            entries.shape, compute, entries.table.dtype, _farthest(entries) + entries.beside_boundaries()
        )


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

    def formula(self, task: Task, kernel: Kernel) -> Axes:
        name, args, target = family_of(task), task.args, _entries(task)
        x = target.table
        given = next(args[each] for each in ("src", "source", "values", "value") if each in args)
        values = torch.as_tensor(given, device=x.device, dtype=x.dtype)
        if name.startswith("scatter") and values.dim():
            values = values[boxes.whole(target.shape)]
        elif name == "put" or values.dim() > len(target.shape):
            values = (
                values.reshape(-1) if name == "put" else values[(0,) * (values.dim() - len(target.shape))]
            )
        adds = name.endswith("_add") or args.accumulate
        alpha = None if args.alpha in (None, 1) else x.new_full([1] * x.dim(), args.alpha)
        return Scatter(
            target,
            Entries.all_of(values, target.shape),
            "sum" if adds else _REDUCE.get(args.reduce, args.reduce),
            args.get("include_self", True),
            alpha,
            args.result,
        ).axes()

    def check(self, task: Task, outputs: Sequence[Any]) -> Check:
        return super().check(Task(task.name, task.args.but(result=outputs[0].detach())), outputs)

    def roundings(self, task: Task) -> float:
        """Atomic additions round each time."""
        return 8


register(Read())
register(Write())
