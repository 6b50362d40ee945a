"""Attention in slabs. A slab is some batches, heads and queries.

It meets the keys in blocks, each of which is either wholly visible or a square on the causal diagonal.
Blocks are merged by the sums of their weights, and their gradients add up.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from repro.ops.attention import rules
from repro.ops.attention.dropout import RandomState
from repro.ops.attention.rules import CUDNN, EFFICIENT, FLASH, kernel_of
from repro.ops.attention.wide import LSE_ALIGNMENT
from repro.records import Args, Call, signature
from repro.runtime.rules import GRID
from repro.runtime.settings import overrides
from repro.runtime.split import Axes, Box, Kernel, Tile, length, place, unexpanded, within

MASK_ALIGNMENT = 16  # of a mask's rows, in elements
_HALF_TILE = 64

# The query's heads are viewed as (head, group): a group of them shares one head of the keys.
_ROWS = ("batch", "head", "group", "query")
_QUERIES, _KEYS, _SCORES = (*_ROWS, None), ("batch", "head", None, "key", None), (*_ROWS, "key")


class _Block(NamedTuple):
    queries: slice
    keys: slice
    causal: bool = False


def _visible(queries: slice, keys: slice, shift: int) -> Iterator[_Block]:
    """The visible part of a rectangle, where query i sees the keys up to i + ``shift``."""
    low, high = (min(max(at + shift, keys.start), keys.stop) for at in (queries.start, queries.stop))
    blocks = [
        _Block(queries, slice(keys.start, low)),
        _Block(slice(low - shift, high - shift), slice(low, high), causal=True),
        _Block(slice(high - shift, queries.stop), slice(low, high)),
    ]
    yield from (block for block in blocks if length(block.queries) > 0 and length(block.keys) > 0)


def _aligned(mask: Tensor) -> Tensor:
    stored = unexpanded(mask, but_last=1)
    steps = mask.storage_offset(), *mask.stride()[:-1]
    if mask.stride(-1) == 1 and not any(step % MASK_ALIGNMENT for step in steps):
        return mask
    width = mask.shape[-1]
    padded = mask.new_empty(*stored.shape[:-1], width + -width % MASK_ALIGNMENT)
    return padded[..., :width].copy_(stored).expand(mask.shape)


def _finite(logsumexp: Tensor) -> Tensor:
    """Kernels differ in what they store for a query that sees no key."""
    return logsumexp.nan_to_num(math.nan, 0, 0)


def unpadded(logsumexp: Any, queries: int) -> Any:
    """As (batch, head, query), or None if it was not asked for."""
    if logsumexp is None or not logsumexp.numel():
        return None
    return (logsumexp if logsumexp.dim() == 3 else logsumexp[..., 0])[..., :queries]


class Slabs:
    """One call, of either pass."""

    def __init__(self, call: Call, kernel: Kernel) -> None:
        self.name, self.args, self.kernel = call.op, call.args, kernel
        args, self.which = self.args, kernel_of(call.op)
        (batch, heads, self.queries, depth), (_, self.heads, self.keys, _) = args.query.shape, args.key.shape
        self.depths = depth + args.value.shape[-1]
        self.scale = depth**-0.5 if args.scale is None else args.scale
        # On a GPU, flash aligns the diagonal with the last key. All others align it with the first.
        self.shift = (self.keys - self.queries) * (self.which == FLASH) if args.is_causal else None
        self.mask_name = "attn_mask" if "attn_mask" in args else "attn_bias"
        self.backward = "grad_output" in args
        self.mask_gradient = rules.wants_mask_gradient(args)
        self.tensors: dict[str, tuple[Tensor, Sequence[str | None]]] = {
            name: (self.grouped(args[name]), _KEYS if name in ("key", "value") else _QUERIES)
            for name in ("query", "key", "value", *["out", "grad_output"] * self.backward)
        }
        if self.backward:
            self.tensors["logsumexp"] = self.grouped(unpadded(args.logsumexp, self.queries)), _ROWS
        if (mask := args.get(self.mask_name)) is not None:
            self.tensors["mask"] = self.grouped(mask.expand(batch, heads, self.queries, self.keys)), _SCORES
        self.room = kernel.budget // args.query.itemsize
        self.random = RandomState(self.name) if args.dropout_p else None
        most_keys = max(self.room // (2 * self.depths + 12), 1)
        self.key_step = self.keys if self.random else min(most_keys, self.keys)
        # A mask such as -1e9 makes a logsumexp too coarse to merge blocks by, and kernels give nothing else.
        self.by_formula = mask is not None and self.key_step < self.keys and not self.backward
        self.first_results: Sequence[Any] = ()  # which hold the random state

    def grouped(self, x: Tensor) -> Tensor:
        return x.unflatten(1, (self.heads, -1))

    def axes(self) -> Axes:
        extents: Tile = dict(zip(_ROWS, self.tensors["query"][0].shape, strict=False))
        results: list[Any] = [_QUERIES, _ROWS]
        if self.backward:
            extents["key"], results = self.keys, [_QUERIES, _KEYS, _KEYS, *[_SCORES] * self.mask_gradient]
        return Axes(
            extents,
            results,
            self._gradients if self.backward else self._attend,
            (lambda _: ()) if self.random else self._elements,
            self.args.query.dtype,
            arrange=lambda outputs: [x if x is None else self.grouped(x) for x in outputs[: len(results)]],
            most=self._tile_with_dropout(extents) if self.random else {},
        )

    def _elements(self, tile: Tile) -> list[float]:
        tile = {"key": self.key_step} | tile
        rows, heads = math.prod(tile[axis] for axis in _ROWS), tile["head"] * tile["group"]
        scores = rows * tile["key"] * (8 if self.by_formula else self.mask_gradient)
        scores += self._mask_elements(tile)
        keys = tile["batch"] * heads * tile["key"] * self.depths
        grid = max(tile["batch"], heads) > GRID and max(tile["batch"], heads) * self.room
        workspace = tile["batch"] * heads * rules.padded_head(self.name, tile["query"], self.depths // 2)
        return [rows * self.depths * (1 + self.backward) + scores, keys, grid, workspace * self.backward]

    def _mask_elements(self, tile: Tile) -> int:
        if "mask" not in self.tensors:
            return 0
        steps = zip(_SCORES, self.tensors["mask"][0].stride(), strict=True)
        folded = ("query", "key") if self.shift is not None else ()
        return math.prod(tile[axis] for axis, step in steps if step or axis in folded)

    def _tile_with_dropout(self, extents: Tile) -> Tile:
        """The same in both passes. An axis is cut only when those before it are down to 1.

        Slabs of whole heads then draw the random numbers that the whole call would.
        """
        tile, limit = {"key": self.keys} | extents, overrides().limit

        def is_too_large() -> bool:
            heads = tile["batch"] * tile["head"] * tile["group"]
            scores = tile["query"] * self.keys * (self.which == EFFICIENT)
            padded = rules.padded_head(self.name, tile["query"], self.depths // 2)
            per_head = max(max(tile["query"], self.keys) * self.depths, scores, padded)
            most = limit if heads == 1 else limit // 2  # a head stays whole for as long as it may
            sizes = heads * per_head, self._mask_elements(tile)
            return max(sizes) >= most or max(tile["batch"], tile["head"] * tile["group"]) > GRID

        whole_heads = (self.which == FLASH) and not rules.is_large(self.args, limit)
        axes = _ROWS[:3] if whole_heads else _ROWS
        for axis in axes if rules.needs_slabs(self.name, self.args, limit) else ():
            while tile[axis] > 1 and is_too_large():
                tile[axis] = (tile[axis] + 1) // 2
        return tile

    def _blocks(self, queries: slice, keys: slice) -> list[_Block]:
        if self.shift is None or (length(queries), length(keys)) == (self.queries, self.keys):
            return [_Block(queries, keys, self.shift is not None)]
        if "mask" in self.tensors:  # which then hides the later keys too, so that nothing is merged
            return [_Block(queries, keys)] * (keys.start < queries.stop + self.shift)
        return list(_visible(queries, keys, self.shift))

    def _slabs(self, box: Box, block: _Block) -> Args:
        box = box | {"query": block.queries, "key": block.keys}
        views = {name: x[place({}, labels, box)] for name, (x, labels) in self.tensors.items()}
        slabs = Args({name: self.kernel.load(x) for name, x in views.items()})
        if "mask" in slabs and self.shift is not None and not block.causal:
            slabs["mask"] = self._hidden(unexpanded(slabs.mask, but_last=2), block).expand(slabs.mask.shape)
        return slabs

    def _hidden(self, scores: Tensor, block: _Block) -> Tensor:
        queries, keys = (torch.arange(at.start, at.stop, device=scores.device) for at in block[:2])
        return scores.masked_fill(keys > queries[:, None] + (self.shift or 0), -math.inf)

    def _compute(self, slabs: Args, block: _Block) -> Sequence[Any]:
        """The gradients, or the result with its largest score and the sum of the weights relative to that."""
        refused = self.which == CUDNN and min(length(block.queries), length(block.keys)) == 1
        if self.random or not (self.by_formula or refused):
            return self._by_torch(slabs, block)
        wide = {name: x.to(torch.promote_types(x.dtype, torch.float32)) for name, x in slabs.items()}
        return self._by_formula(Args(wide), block)

    def _by_formula(self, slabs: Args, block: _Block) -> Sequence[Tensor]:
        scores = slabs.query @ slabs.key.mT * self.scale
        scores = scores + slabs.mask if "mask" in slabs else scores
        scores = self._hidden(scores, block) if block.causal else scores
        if not self.backward:
            top = scores.amax(-1, keepdim=True)
            weights = (scores - _finite(top)).exp()
            total = weights.sum(-1, keepdim=True).clamp_(min=1)  # only a query that sees no key has less
            return weights @ slabs.value / total, top[..., 0], total[..., 0]
        weights, grad = (scores - _finite(slabs.logsumexp)[..., None]).exp(), slabs.grad_output
        slopes = weights * (grad @ slabs.value.mT - (grad * slabs.out).sum(-1, keepdim=True))
        keys, values = (x.sum(2, keepdim=True) for x in (slopes.mT @ slabs.query, weights.mT @ grad))
        return slopes @ slabs.key * self.scale, keys * self.scale, values, slopes

    def _by_torch(self, slabs: Args, block: _Block) -> Sequence[Any]:
        flat = {name: x.flatten(1, 2) for name, x in slabs.items()}
        queries, keys = length(block.queries), length(block.keys)
        if "mask" in flat:
            given, mask = self.args[self.mask_name], flat.pop("mask")
            mask = mask if given.dim() == 4 and given.shape[1] > 1 else mask[:, :1]
            if (self.backward or self.random) and rules.has_half_tile(self.name, mask, keys):
                mask = pad(mask, (0, _HALF_TILE), value=-math.inf)
                flat |= {name: pad(flat[name], (0, 0, 0, _HALF_TILE)) for name in ("key", "value")}
            flat[self.mask_name] = _aligned(mask)
        if self.backward:
            spare = -queries % LSE_ALIGNMENT * (self.which == EFFICIENT)
            rows = pad(flat["logsumexp"], (0, spare), value=math.inf).contiguous()
            flat["logsumexp"] = rows if self.args.logsumexp.dim() == 3 else rows[..., None]
            if self.which == EFFICIENT:  # it takes the result to be laid out as its forward pass leaves it
                flat["out"] = flat["out"].transpose(1, 2).contiguous().transpose(1, 2)
        sizes = {"max_q": queries, "max_k": flat["key"].shape[2]}
        args = self.args.but(**flat, **sizes, is_causal=block.causal, compute_log_sumexp=True)
        results = list(self.random.run(args) if self.random else signature.of(self.name)(args))
        if self.backward:
            results[1:3] = [x if x is None else x[:, :, :keys] for x in results[1:3]]
        else:
            self.first_results = self.first_results or [None, None, *results[2:]]
            results = [results[0], unpadded(results[1], queries)]
        parts = [x if x is None else x.unflatten(1, (slabs.query.shape[1], -1)) for x in results]
        return parts if self.backward else [*parts, 1]

    def _zeros(self, box: Box, name: str) -> Tensor:
        """For the sum of blocks, in the shape of this tensor's slab."""
        x, labels = self.tensors[name]
        shape = [length(box[axis]) if axis in box else n for axis, n in zip(labels, x.shape, strict=True)]
        return x.new_zeros(shape, dtype=torch.promote_types(x.dtype, torch.float32))

    def _attend(self, box: Box, _: Kernel) -> Sequence[Tensor]:
        queries, step = box["query"], self.key_step
        pieces = (slice(at, min(at + step, self.keys)) for at in range(0, self.keys, step))
        blocks = [block for keys in pieces for block in self._blocks(queries, keys)]
        if [block.queries for block in blocks] == [queries]:
            out, top, total = self._compute(self._slabs(box, blocks[0]), blocks[0])
            return out, _finite(top + total.log()) if isinstance(total, Tensor) else top
        totals = self._zeros(box, "query")[..., 0].clone()
        tops, out = totals - math.inf, totals.new_zeros(*totals.shape, self.args.value.shape[-1])
        for block in blocks:
            rows = within(block.queries, queries)
            part, top, total = self._compute(self._slabs(box, block), block)
            highest = torch.maximum(tops[..., rows], top)
            earlier = totals[..., rows] * (tops[..., rows] - _finite(highest)).exp()
            own = total * (top - _finite(highest)).exp()
            tops[..., rows], totals[..., rows] = highest, earlier + own
            out[..., rows, :].lerp_(part.to(out.dtype), (own / (earlier + own).clamp(min=1))[..., None])
        return out, _finite(tops + totals.log())

    def _gradients(self, box: Box, _: Kernel) -> Sequence[Tensor]:
        blocks = self._blocks(box["query"], box["key"])
        if [block[:2] for block in blocks] == [(box["query"], box["key"])]:
            return self._compute(self._slabs(box, blocks[0]), blocks[0])
        names = "query", "key", "value", *["mask"] * self.mask_gradient
        totals = [self._zeros(box, name) for name in names]
        for block in blocks:
            rows, columns = within(block.queries, box["query"]), within(block.keys, box["key"])
            places = [(rows, slice(None)), *[(columns, slice(None))] * 2, (rows, columns)]
            parts = self._compute(self._slabs(box, block), block)
            for total, at, part in zip(totals, places, parts, strict=False):
                if part is not None:
                    total[(..., *at)].add_(part)
        return totals
