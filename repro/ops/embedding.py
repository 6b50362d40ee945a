"""Embedding bags, and the gradients of embeddings and of bags. An embedding itself is an ``index_select``."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from repro.oracle import inputs
from repro.records import Args, Call, Flags, Sketch, TensorSpec, signature
from repro.records.calls import family
from repro.runtime.draws import Draw, Draws, by_name
from repro.runtime.operation import Operation, add, by_operator
from repro.runtime.rules import size_rule
from repro.runtime.split import Axes, Box, Kernel, Tile, length, per_element
from repro.runtime.splitter import Splitter

_SUM, _MEAN, _MAX = range(3)
_WARP = 32  # a gradient's kernel starts a whole number of warps for each index, and counts threads in 32 bits
_BAGS = ("_embedding_bag", "_embedding_bag_forward_only")
_SAMPLE_WEIGHTS = "_embedding_bag_per_sample_weights_backward"
_GRADIENTS = ("embedding_dense_backward", "_embedding_bag_dense_backward", _SAMPLE_WEIGHTS)


def _warped(features: int) -> int:
    return features + -features % _WARP


def _grad(args: Args) -> Any:
    return args.grad if "grad" in args else args.grad_output


def _table_elements(call: Call) -> int:
    return int(call.args.get("num_weights", 0) * _grad(call.args).shape[-1])


def _is_large(call: Call, flags: Flags, limit: int) -> bool:
    threads = call.args.indices.numel * _warped(_grad(call.args).shape[-1])
    return bool(max(threads, _table_elements(call), call.extent) >= limit - 1)


def _terms(args: Args) -> tuple[Tensor, Tensor, Tensor | None]:
    """The gradient as a matrix, the row of the table that each index adds to, and its factor."""
    grad, indices = _grad(args), args.indices.reshape(-1)
    factors = [] if args.get("per_sample_weights") is None else [args.per_sample_weights]
    if args.get("mode") == _MEAN:
        factors.append(1 / args.bag_size.clamp(min=1).double()[args.offset2bag])
    if args.scale_grad_by_freq:
        _, inverse, counts = indices.unique(return_inverse=True, return_counts=True)
        factors.append(1 / counts.double()[inverse])
    if args.padding_idx >= 0:  # its terms go to a row past the table
        indices = indices.masked_fill(indices == args.padding_idx, args.num_weights)
    factor = math.prod(factors[1:], start=factors[0]) if factors else None
    return grad.reshape(-1, grad.shape[-1]), indices, factor


def _axes(call: Call) -> Axes:
    """A slab is some rows of the table. torch's kernel adds up their terms, a piece at a time."""
    args = call.args
    if "num_weights" not in args:
        return _of_sample_weights(args)
    if args.get("mode") == _MAX:
        return _of_maxima(args)
    grad, rows, factors = _terms(args)
    wide = torch.promote_types(grad.dtype, torch.float32)

    def compute(box: Box, kernel: Kernel) -> Sequence[Tensor]:
        first, count, features = box["row"].start, length(box["row"]), length(box["feature"])
        step, total = max(kernel.budget // (8 * _warped(features) + 64), 1), None
        for start in range(0, len(rows), scan := max(kernel.budget // 32, 1)):
            near = rows[start : start + scan]
            found = ((near >= first) & (near < first + count)).nonzero()[:, 0] + start
            for chosen in found.split(step) if len(found) else ():
                sources = chosen if args.get("offset2bag") is None else args.offset2bag[chosen]
                terms = grad[:, box["feature"]][sources]
                terms = terms if factors is None else terms * factors[chosen, None].to(wide)
                part = torch.ops.aten.embedding_dense_backward(terms, rows[chosen] - first, count, -1, False)
                total = part if total is None else total.to(wide).add_(part)
        return [grad.new_zeros(count, features) if total is None else total.to(grad.dtype)]

    extents: Tile = {"row": args.num_weights, "feature": grad.shape[1]}
    return Axes(extents, [("row", "feature")], compute, per_element(4 / grad.itemsize), grad.dtype)


def _of_maxima(args: Args) -> Axes:
    """Each value of the gradient goes to the row that had its bag's maximum."""
    grad = args.grad

    def compute(box: Box, kernel: Kernel) -> Sequence[Tensor]:
        count, features = length(box["row"]), length(box["feature"])
        total = grad.new_zeros(count, features, dtype=torch.promote_types(grad.dtype, torch.float32))
        for start in range(0, len(grad), step := max(kernel.budget // (32 * features), 1)):
            bags = slice(start, min(start + step, len(grad)))
            rows = args.maximum_indices[bags, box["feature"]].long()
            used = (rows != args.padding_idx) & (args.bag_size[bags, None] > 0)
            used &= (rows >= box["row"].start) & (rows < box["row"].stop)
            terms = torch.where(used, grad[bags, box["feature"]], 0).to(total.dtype)
            total.scatter_add_(0, (rows - box["row"].start).clamp_(0, count - 1), terms)
        return [total.to(grad.dtype)]

    extents: Tile = {"feature": grad.shape[1], "row": args.num_weights}
    return Axes(extents, [("row", "feature")], compute, per_element(4), grad.dtype)


def _of_sample_weights(args: Args) -> Axes:
    grad, wide = args.grad, torch.promote_types(args.grad.dtype, torch.float32)
    starts = args.offsets[1:].long().contiguous()

    def compute(box: Box, kernel: Kernel) -> Sequence[Tensor]:
        rows, features = args.indices[box["index"]], box["feature"]
        places = torch.arange(box["index"].start, box["index"].stop, device=grad.device)
        bags = torch.searchsorted(starts, places, right=True).clamp_(max=len(grad) - 1)
        terms = grad[:, features][bags].to(wide) * args.weight[:, features][rows]
        return [terms.sum(1).masked_fill_(rows == args.padding_idx, 0)]

    extents: Tile = {"index": len(args.indices), "feature": grad.shape[1]}
    return Axes(extents, [("index",)], compute, per_element(8), grad.dtype)


def _sketch(draw: Draw) -> Sketch:
    sketch = draw.sketch(4)
    if family(sketch.op) == _SAMPLE_WEIGHTS and sketch.dtype == "bfloat16":
        sketch = replace(sketch, dtype="float16")  # torch has no bfloat16 kernel for a GPU
    return sketch.with_options(
        mode=draw.pick("mode", {_SUM: 2, _MEAN: 1, _MAX: 1}),
        index=draw.pick("index dtype", {"int64": 2, "int32": 1}),
        padding=draw.pick("padding", {-1: 2, 0: 1}),
        weighted=draw.pick("weighted", {False: 2, True: 1}),
    )


def _example(sketch: Sketch) -> Call:
    """Some of these kernels take only contiguous tensors."""
    (rows, features, bags, each), options = sketch.sizes, sketch.options
    # A long sum in half precision is inexact in some of torch's kernels.
    each = min(each, 32)
    count, rows = bags * each, max(rows, bags * each // 64)
    mode = _SUM if family(sketch.op) == _SAMPLE_WEIGHTS else options.mode
    index_dtype = options.index if rows < 2**31 else "int64"
    indices, offsets = (TensorSpec.dense((n,), index_dtype) for n in (count, bags))
    args = Args(weight=sketch.tensor(rows, features), indices=indices, offsets=offsets, mode=mode)
    args |= {"grad": sketch.tensor(bags, features), "grad_output": sketch.tensor(count, features)}
    args |= {"offset2bag": indices, "bag_size": offsets, "num_weights": rows}
    args["padding_idx"] = -1 if mode == _MAX and family(sketch.op) in _GRADIENTS else options.padding
    args["maximum_indices"] = TensorSpec.dense((bags, features) if mode == _MAX else (0,), indices.dtype)
    args["per_sample_weights"] = sketch.tensor(count) if options.weighted and mode == _SUM else None
    args["scale_grad_by_freq"] = options.weighted and family(sketch.op) == _GRADIENTS[0]
    return Call.of(sketch.op, **signature.taken_from(sketch.op, args))


def _prepare(call: Call, seed: int) -> None:
    """Indices reach over the whole table, and the bags are of one size."""
    args, count = call.args, call.args.indices.numel()
    for indices in (args.indices, args.get("maximum_indices")):
        if indices is not None:
            inputs.fill_integers(indices, seed, 0, args.get("num_weights") or len(args.weight))
    if "mode" not in args:
        return
    bags = len(args.grad) if "grad" in args else len(args.offsets) - args.include_last_offset
    each, device = max(count // max(bags, 1), 1), args.indices.device
    if args.get("offsets") is not None:
        args.offsets.copy_(torch.arange(len(args.offsets), device=device) * each).clamp_(max=count)
        args.offsets[bags:] = count
    if args.get("offset2bag") is not None:
        args.offset2bag.copy_(torch.arange(len(args.offset2bag), device=device) // each).clamp_(max=bags - 1)
    if args.get("bag_size") is not None:
        args.bag_size.fill_(each)


def _draws(operators: Sequence[str], results: Callable[[Call], int]) -> Draws:
    names = "rows", "features", "bags", "indices in a bag"
    return Draws(by_name(*operators), _sketch, _example, size_names=lambda _: names, results=results)


_BAG_DRAWS = _draws(_BAGS, lambda call: call.args.offsets.shape[0] * call.args.weight.shape[1])
add(Operation(_BAGS, split=by_operator, draws=_BAG_DRAWS, prepare=_prepare, hooked=False))
_RULE, _DRAWS = size_rule("embedding", matches=_is_large), _draws(_GRADIENTS, _table_elements)
add(Operation(_GRADIENTS, [_RULE], Splitter(_axes, meta_strides=True), draws=_DRAWS, prepare=_prepare))
