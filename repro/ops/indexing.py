"""Gathers and scatters. torch's own kernels are right at any size, but Inductor's are not."""

from __future__ import annotations

import math
from dataclasses import replace

import torch
from torch import fx

from repro.internals.dispatcher import OpOverload, tree_leaves
from repro.oracle import inputs
from repro.records import Args, Call, Sketch, TensorSpec, signature
from repro.records.calls import family
from repro.runtime.draws import Draw, Draws, by_name, numbered
from repro.runtime.nodes import call_function, is_large, value_of
from repro.runtime.operation import Compiled, Operation, add, by_operator

_READS = ["gather", "index", "index_select", "take"]
_WRITES = ["scatter", "scatter_add", "scatter_reduce", "index_put", "_index_put_impl", "put"]
_WRITES += ["index_add", "index_copy", "index_fill", "index_reduce"]
_BY_ELEMENTS = ("gather", *_WRITES[:3])  # these have an index for each value
_OVERLOADS = {"index": ".Tensor", "scatter": ".src", "scatter_reduce": ".two", "index_fill": ".int_Scalar"}
_CAST = torch.ops.prims.convert_element_type.default


def _sketch(draw: Draw) -> Sketch:
    sketch, rank = draw.sketch(), draw.pick("rank", {1: 1, 2: 3, 3: 2})
    sketch = replace(sketch, sizes=draw.sizes(rank + 1)).with_options(dims=(draw.rng.randrange(rank),))
    return sketch.with_options(reduce=draw.pick("reduce", {"amax": 1, "amin": 1, "mean": 1}))


def _example(sketch: Sketch) -> Args:
    (*shape, count), (dim,), name = sketch.sizes, sketch.options.dims, family(sketch.op)
    if name in _WRITES:  # a long sum in half precision is inexact in any kernel
        count = min(count, 4 * shape[dim])
    picked = (count,) if name in ("take", "put") else (*shape[:dim], count, *shape[dim + 1 :])
    index = TensorSpec.dense(picked if name in _BY_ELEMENTS else (count,), "int64")
    values = sketch.tensor(*picked)
    args = Args(input=sketch.tensor(*shape), dim=dim, index=index, indices=(*[None] * dim, index))
    args |= {"src": values, "source": values, "values": values, "value": 3.0}
    args |= {"reduce": sketch.options.reduce, "accumulate": sketch.options.reduce == "mean"}
    return signature.taken_from(sketch.op, args)


def _prepare(call: Call, seed: int) -> None:
    """Indices reach over all of their dimension."""
    args, x = call.args, torch.atleast_1d(call.args.input)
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


def _results(call: Call) -> int:
    args, shape = call.args, call.args.input.shape
    if call.family in _WRITES:
        return 0
    count = max(math.prod(x.shape) for x in args.get("indices") or [args.index] if x is not None)
    if call.family in ("gather", "take") or not math.prod(shape) or not shape:
        return count
    dims = [dim for dim, x in enumerate(args.indices) if x is not None] if "indices" in args else [args.dim]
    return count * math.prod(shape) // math.prod(shape[dim] for dim in dims)


def _size_names(sketch: Sketch) -> list[str]:
    return [*numbered(sketch)[:-1], "indices"]


def _widen_indices(graph: fx.Graph) -> None:
    """Inductor multiplies an int32 index by a stride in 32 bits, and so reads or writes foreign memory."""
    for node in [each for each in graph.nodes if isinstance(each.target, OpOverload)]:
        name = family(node.target.name()).removeprefix("_unsafe_").removeprefix("masked_")
        if name in ("embedding", "index_put_accumulate", *_READS, *_WRITES) and is_large(node.args[0]):
            args = signature.of(node.target.name()).bind(node.args, node.kwargs)
            for index in filter(None, dict.fromkeys(tree_leaves([args.get("index"), args.get("indices")]))):
                if value_of(index).dtype is torch.int32:
                    with graph.inserting_before(node):
                        node.replace_input_with(index, call_function(graph, _CAST, index, torch.int64))


for _operators in (_READS, _WRITES):
    _names = by_name(*_operators, **_OVERLOADS)
    _draws = Draws(_names, _sketch, _example, size_names=_size_names, results=_results)
    _compiled = Compiled(mend=_widen_indices if _operators is _READS else None)
    add(
        Operation(
            _operators, split=by_operator, draws=_draws, prepare=_prepare, compiled=_compiled, hooked=False
        )
    )
