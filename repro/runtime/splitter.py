"""Runs an operator on slabs, and gives its results as torch would: in its layouts, and in ``out=``."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from repro.internals.dispatcher import tree_leaves, tree_map_only
from repro.oracle.effects import without_outs
from repro.records import Args, Call, TensorSpec, signature
from repro.records.signature import tensors_of
from repro.runtime import overlap
from repro.runtime.native import Declined
from repro.runtime.settings import overrides
from repro.runtime.split import SLAB_BYTES, Axes, Kernel, slab_bytes, split


def on_meta(call: Call) -> list[Any]:
    """The results' shapes, dtypes and strides. The meta kernel also checks the arguments."""
    try:
        return tree_leaves(signature.of(call.op)(signature.on_meta(call.args)))
    except (RuntimeError, ValueError, IndexError, TypeError, AssertionError):
        if call.op.startswith("aten."):
            raise Declined from None
        return []  # somebody's own operator need not have a meta kernel


@dataclass
class Splitter:
    axes: Callable[[Call], Axes | None] = lambda call: None  # along which its own kernel can run on slabs
    # The same in plain arithmetic, which can be cut anywhere. It is for rows that are too long for a slab.
    formula: Callable[[Call, Kernel], Axes | None] = lambda call, kernel: None
    # A tiny call that shows the dtypes and layouts of torch's results, where its meta kernel may not.
    miniature: Callable[[Call], Args] | None = None
    meta_strides: bool = False  # its meta kernel gives the very strides of torch's results
    blanks: Callable[[Call], list[Any]] = on_meta
    also_writes: Callable[[Call], Sequence[Tensor]] = lambda call: ()  # arguments that follow the results

    def __call__(self, call: Call) -> Any:
        blanks, reading, limit = self.blanks(call), without_outs(call), overrides().limit
        kernel = Kernel(lambda args, into: _on_slabs(call, args, into), budget=slab_bytes())
        axes, allocates = self.axes(reading), self.meta_strides or self.miniature is not None
        slab = max(axes.elements(axes.tile(kernel.budget / axes.dtype.itemsize))) if axes else math.inf
        if not axes or slab >= min(limit, 2 * SLAB_BYTES / axes.dtype.itemsize):
            doubles = any(x.dtype is torch.float64 for x in tensors_of(call.args))
            wide = torch.float64 if doubles else torch.float32
            # A formula's budget counts its temporaries, so each of its slabs stays under the limit.
            plain = Kernel(dtype=wide, budget=min(16 * limit, SLAB_BYTES))
            if formula := self.formula(reading, plain):
                axes, kernel, allocates = formula, plain, True
            elif not axes or slab >= limit:
                raise Declined("it cannot be cut into slabs that are small enough")
        assert axes is not None

        def compute(into: Sequence[Tensor] | None) -> list[Any]:
            if not (results := into or (self.allocate(call, blanks) if allocates else None)):
                return split(axes, kernel)
            return split(axes, kernel, [*results, *self.also_writes(call)])[: len(results)]

        return write(call, blanks, compute)

    def allocate(self, call: Call, blanks: Sequence[Any]) -> list[Any]:
        device = tensors_of(call.args)[0].device
        if self.meta_strides:
            return [torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=device) for x in blanks]
        models = _on_slabs(call, self.miniature(without_outs(call)), ()) if self.miniature else blanks
        return [
            None if like is None else _empty(blank, like, device) if isinstance(blank, Tensor) else blank
            for blank, like in zip(blanks, models, strict=False)
        ]


def write(call: Call, blanks: Sequence[Any], compute: Callable[[Any], Sequence[Any]]) -> Any:
    """Return as the operator does. ``compute`` gets the caller's ``out=`` tensors, if it may write them."""
    own = signature.of(call.op)
    targets = [call.args[name] for name in own.outs or (own.updated if own.functional is not own else ())]
    if not targets:
        results = compute(None)
    else:
        for target, blank in zip(targets, blanks, strict=False):
            if target.shape != blank.shape:
                target.resize_(blank.shape).as_strided_(blank.shape, blank.stride())
        if any(map(overlap.overlaps_itself, targets)):
            raise Declined("it writes to a tensor whose elements may share memory")
        read = [x for x in tensors_of(without_outs(call).args) if own.outs or x is not targets[0]]
        shared = any(overlap.overlaps(x, target) for x in read for target in targets)
        computed = compute(None if shared else targets)
        results = [x if x is y else x.copy_(y) for x, y in zip(targets, computed, strict=True)]
    return results[0] if len(results) == 1 else tuple(results)


def _on_slabs(call: Call, args: Args, into: Sequence[Tensor | None]) -> Sequence[Any]:
    own = signature.of(call.op)
    if own.outs:
        return tree_leaves(own(args.but(**{name: call.args[name].new_empty(0) for name in own.outs})))
    # A complex out= tensor may come back as a lazy conjugate, which the result around it would not be.
    real = not any(x is not None and x.is_complex() for x in into)
    if into and real and not own.updated and (form := own.with_outs):
        layouts = {x is not None and TensorSpec.of(x).layout for x in (tensors_of(args)[0], *into)}
        if len(layouts) == 1 and "strided" not in layouts:
            return tree_leaves(form(args.but(**dict(zip(form.outs, into, strict=True)))))
    return tree_leaves((own.functional or own)(args))


def shrunk(args: Args, full: int = 0) -> Args:
    """With zeros of the same layouts for its tensors, of size 2 at most. The last ``full`` sizes are 2."""

    def small(x: Tensor) -> Tensor:
        shape = [2 if dim >= x.dim() - full else min(size, 2) for dim, size in enumerate(x.shape)]
        stored = [size if step else 1 for size, step in zip(shape, x.stride(), strict=True)]
        zeros = torch.empty_permuted(stored, TensorSpec.of(x).order, dtype=x.dtype, device=x.device).zero_()
        steps = [own if step else 0 for own, step in zip(zeros.stride(), x.stride(), strict=True)]
        return (zeros.conj() if x.is_conj() else zeros).as_strided(shape, steps)

    return Args(tree_map_only(Tensor, small, dict(args)))


def _empty(blank: Tensor, like: Tensor, device: torch.device) -> Tensor:
    """Of the blank's shape, and otherwise like the miniature's result, which may be left empty."""
    shape = like.shape if like.shape == (0,) else blank.shape
    order = TensorSpec.of(like if like.dim() == len(shape) else blank).order
    return torch.empty_permuted(shape, order, dtype=like.dtype, device=device)
