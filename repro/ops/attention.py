"""Fused attention and its gradient: flash, efficient and cuDNN on a GPU, and flash on a CPU.

A slab is some batches, heads and queries. It meets the keys in blocks, each of which is either wholly
visible or a square on the causal diagonal. Blocks are merged by their logsumexp, and their gradients add up.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from repro.ops.wide_attention import LSE_ALIGNMENT, WideAttention
from repro.records import Args, Call, Flags, TensorSpec
from repro.records.sketch import Sketch
from repro.runtime import signature
from repro.runtime.operation import Declined, Draw, Task, register
from repro.runtime.rules import Rule, Window
from repro.runtime.split import Axes, Box, Kernel, Tile, length, split

_FLASH, _EFFICIENT, _CUDNN = (f"_scaled_dot_product_{x}_attention" for x in ("flash", "efficient", "cudnn"))
_CPU = f"{_FLASH}_for_cpu"
_GRID = 65535  # batches or heads in one launch
_MASK_ALIGNMENT = 16  # of a mask's rows, in elements

# The query's heads are viewed as (head, group): a group of them shares one head of the keys.
_ROWS = ("batch", "head", "group", "query")
_QUERIES, _KEYS, _SCORES = (*_ROWS, None), ("batch", "head", None, "key", None), (*_ROWS, "key")


class _Block(NamedTuple):
    queries: slice
    keys: slice
    causal: bool = False


def _blocks(queries: slice, keys: slice, shift: int | None) -> Iterator[_Block]:
    """The visible part of a rectangle, where query i sees the keys up to i + ``shift``."""
    if shift is None:
        yield _Block(queries, keys)
        return
    low, high = (min(max(at + shift, keys.start), keys.stop) for at in (queries.start, queries.stop))
    blocks = [
        _Block(queries, slice(keys.start, low)),
        _Block(slice(low - shift, high - shift), slice(low, high), causal=True),
        _Block(slice(high - shift, queries.stop), slice(low, high)),
    ]
    yield from (block for block in blocks if length(block.queries) > 0 and length(block.keys) > 0)


def _half_tile(keys: int) -> bool:
    """cuDNN's gradient with a mask scores the missing half of its last tile of keys as 0, not as -inf."""
    return keys % 128 == 64


def _within(piece: slice, whole: slice) -> slice:
    return slice(piece.start - whole.start, piece.stop - whole.start)


def _aligned(mask: Tensor) -> Tensor:
    stored = mask[tuple(slice(None if step else 1) for step in mask.stride()[:-1])]
    if mask.stride(-1) == 1 and not any(x % _MASK_ALIGNMENT for x in (mask.data_ptr(), *mask.stride()[:-1])):
        return mask
    width = mask.shape[-1]
    padded = mask.new_empty(*stored.shape[:-1], width + -width % _MASK_ALIGNMENT)
    return padded[..., :width].copy_(stored).expand(mask.shape)


def _hidden(scores: Tensor, causal: bool) -> Tensor:
    if not causal:
        return scores
    places = torch.arange(scores.shape[-1], device=scores.device)
    return scores.masked_fill(places > places[:, None], -math.inf)


def _finite(logsumexp: Tensor) -> Tensor:
    """Kernels differ in what they store for a query that sees no key."""
    return logsumexp.nan_to_num(math.nan, 0, 0)


class _Attention:
    """One call. With ``plain`` its blocks are computed by a formula, and otherwise by torch's kernel."""

    def __init__(self, task: Task, kernel: Kernel, plain: bool) -> None:
        self.name, self.args, self.kernel, self.plain = task.name, task.args, kernel, plain
        args = self.args
        (batch, heads, self.queries, depth), (_, self.heads, self.keys, _) = args.query.shape, args.key.shape
        self.depths = depth + args.value.shape[-1]
        self.scale = depth**-0.5 if args.scale is None else args.scale
        # On a GPU, flash aligns the diagonal with the last key. All others align it with the first.
        last = _FLASH in self.name and _CPU not in self.name
        self.shift = (self.keys - self.queries) * last if args.is_causal else None
        self.mask_name = "attn_mask" if "attn_mask" in args else "attn_bias"
        self.backward = "grad_output" in args
        self.mask_gradient = bool(args.grad_input_mask and args.grad_input_mask[3])
        self.mask_gradient &= args.attn_bias is not None
        self.tensors: dict[str, tuple[Tensor, Sequence[str | None]]] = {
            name: (self.grouped(args[name]), _KEYS if name in ("key", "value") else _QUERIES)
            for name in ("query", "key", "value", *["out", "grad_output"] * self.backward)
        }
        if self.backward:
            self.tensors["logsumexp"] = self.grouped(_unpadded(args.logsumexp, self.queries)), _ROWS
        if (mask := args.get(self.mask_name)) is not None:
            self.tensors["mask"] = self.grouped(mask.expand(batch, heads, self.queries, self.keys)), _SCORES
        self.room = kernel.budget // (kernel.dtype or args.query.dtype).itemsize
        self.key_step = min(max(self.room // (2 * self.depths + 12), 1), self.keys)
        self.last_results: Sequence[Any] = ()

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
            self._elements,
            self.args.query.dtype,
            list(self.tensors.values()),
            arrange=lambda outputs: [x if x is None else self.grouped(x) for x in outputs[: len(results)]],
        )

    def _elements(self, tile: Tile) -> list[float]:
        tile = {"key": self.key_step} | tile
        rows, heads = math.prod(tile[axis] for axis in _ROWS), tile["head"] * tile["group"]
        scores = rows * tile["key"] * (4 if self.plain else self.mask_gradient)
        if "mask" in self.tensors:
            steps = zip(_SCORES, self.tensors["mask"][0].stride(), strict=True)
            scores += math.prod(tile[axis] for axis, step in steps if step)
        keys = tile["batch"] * tile["head"] * tile["key"]
        grid = (
            0 if self.plain else max(tile["batch"], heads) > _GRID and max(tile["batch"], heads) * self.room
        )
        return [rows * self.depths * (1 + self.backward) + scores, keys * self.depths, grid]

    def _slabs(self, box: Box, block: _Block) -> Args:
        box = box | {"query": block.queries, "key": block.keys}
        return Args(
            {
                name: self.kernel.load(x[tuple(box.get(axis, slice(None)) for axis in labels)])
                for name, (x, labels) in self.tensors.items()
            }
        )

    def _compute(self, slabs: Args, block: _Block) -> Sequence[Tensor]:
        # cuDNN refuses a single query or key.
        if self.plain or min(length(block.queries), length(block.keys)) == 1:
            wide = {name: x.to(torch.promote_types(x.dtype, torch.float32)) for name, x in slabs.items()}
            return self._by_formula(Args(wide), block.causal)
        return self._by_torch(slabs, block)

    def _by_formula(self, slabs: Args, causal: bool) -> Sequence[Tensor]:
        scores = slabs.query @ slabs.key.mT * self.scale
        scores = _hidden(scores if slabs.mask is None else scores + slabs.mask, causal)
        if not self.backward:
            top = _finite(scores.amax(-1, keepdim=True))
            weights = (scores - top).exp()
            total = weights.sum(-1, keepdim=True)
            total = total.masked_fill(total == 0, 1)
            return weights @ slabs.value / total, (top + total.log())[..., 0]
        weights, grad = (scores - _finite(slabs.logsumexp)[..., None]).exp(), slabs.grad_output
        slopes = weights * (grad @ slabs.value.mT - (grad * slabs.out).sum(-1, keepdim=True))
        keys, values = (x.sum(2, keepdim=True) for x in (slopes.mT @ slabs.query, weights.mT @ grad))
        return slopes @ slabs.key * self.scale, keys * self.scale, values, slopes

    def _by_torch(self, slabs: Args, block: _Block) -> Sequence[Tensor]:
        flat = {name: x.flatten(1, 2) for name, x in slabs.items()}
        if "mask" in flat:
            given, mask = self.args[self.mask_name], flat.pop("mask")
            flat[self.mask_name] = _aligned(mask if given.dim() == 4 and given.shape[1] > 1 else mask[:, :1])
        if self.backward:
            spare = -length(block.queries) % LSE_ALIGNMENT * (_EFFICIENT in self.name)
            rows = pad(flat["logsumexp"], (0, spare), value=math.inf).contiguous()
            flat["logsumexp"] = rows if self.args.logsumexp.dim() == 3 else rows[..., None]
        sizes = {"max_q": length(block.queries), "max_k": length(block.keys)}
        args = self.args.but(**flat, **sizes, is_causal=block.causal, compute_log_sumexp=True)
        results = list(signature.of(self.name)(args))
        self.last_results = [None, None, *results[2:]] if not self.backward else ()
        if not self.backward:
            results = [results[0], _unpadded(results[1], length(block.queries))]
        return [x.unflatten(1, (slabs.query.shape[1], -1)) for x in results if x is not None]

    def _zeros(self, box: Box, name: str) -> Tensor:
        """For the sum of blocks, in the shape of this tensor's slab."""
        x, labels = self.tensors[name]
        shape = [length(box[axis]) if axis in box else n for axis, n in zip(labels, x.shape, strict=True)]
        like = self.kernel.load(x[..., :0])
        return like.new_zeros(shape, dtype=torch.promote_types(like.dtype, torch.float32))

    def _attend(self, box: Box, _: Kernel) -> Sequence[Tensor]:
        queries, step = box["query"], self.key_step
        pieces = (slice(at, min(at + step, self.keys)) for at in range(0, self.keys, step))
        blocks = [block for keys in pieces for block in _blocks(queries, keys, self.shift)]
        if [block.queries for block in blocks] == [queries]:
            return self._compute(self._slabs(box, blocks[0]), blocks[0])
        logsumexp = self._zeros(box, "query")[..., 0] - math.inf
        out = logsumexp.new_zeros(*logsumexp.shape, self.args.value.shape[-1])
        for block in blocks:
            slabs, rows = self._slabs(box, block), _within(block.queries, queries)
            part, own = self._compute(slabs, block)
            if slabs.mask is not None:
                blind = _hidden(slabs.mask, block.causal).amax(-1) == -math.inf
                part, own = part.masked_fill(blind[..., None], 0), own.masked_fill(blind, -math.inf)
            share = (own - logsumexp[..., rows]).sigmoid().nan_to_num(0)
            out[..., rows, :].lerp_(part.to(out.dtype), share[..., None])
            logsumexp[..., rows] = torch.logaddexp(logsumexp[..., rows], own)
        return out, _finite(logsumexp)

    def _gradient_blocks(self, queries: slice, keys: slice, shift: int | None) -> Iterator[_Block]:
        for block in _blocks(queries, keys, shift):
            if (
                self.plain
                or _CUDNN not in self.name
                or "mask" not in self.tensors
                or not _half_tile(length(block.keys))
            ):
                yield block
                continue
            start, stop = block.keys.start, block.keys.stop
            for part in (slice(start, stop - 32), slice(stop - 32, stop)):
                yield from _blocks(block.queries, part, shift if block.causal else None)

    def _gradients(self, box: Box, _: Kernel) -> Sequence[Tensor]:
        blocks = list(self._gradient_blocks(box["query"], box["key"], self.shift))
        if [block[:2] for block in blocks] == [(box["query"], box["key"])]:
            return self._compute(self._slabs(box, blocks[0]), blocks[0])
        totals = [
            self._zeros(box, name) for name in ("query", "key", "value", *["mask"] * self.mask_gradient)
        ]
        for block in blocks:
            rows, columns, all_ = (
                _within(block.queries, box["query"]),
                _within(block.keys, box["key"]),
                slice(None),
            )
            places = [(rows, all_), (columns, all_), (columns, all_), (rows, columns)]
            parts = self._compute(self._slabs(box, block), block)
            for total, place, part in zip(totals, places, parts, strict=False):
                total[(..., *place)].add_(part)
        return totals


def _unpadded(logsumexp: Any, queries: int) -> Any:
    """As (batch, head, query), or None if it was not asked for."""
    if logsumexp is None or not logsumexp.numel():
        return None
    return (logsumexp if logsumexp.dim() == 3 else logsumexp[..., 0])[..., :queries]


def _defined(task: Task, outputs: Sequence[Any]) -> list[Any]:
    """The results that a slab has a part of."""
    if "grad_output" in task.args:
        return list(outputs)
    wanted = task.args.get("compute_log_sumexp", True)
    return [outputs[0], _unpadded(outputs[1], task.args.query.shape[2]) if wanted else None]


class Attention(WideAttention):
    operators = tuple(
        f"aten::{name}{way}" for name in (_FLASH, _EFFICIENT, _CUDNN, _CPU) for way in ("", "_backward")
    )
    small_rules = (
        Rule(
            "attention-grid",
            "attention launches one block for each batch and each head, and a grid holds 65,535",
            lambda call, *_: max(call.args.query.shape[:2]) > _GRID and not call.args.dropout_p,
        ),
        Rule(
            "attention-half-tile",
            "with a mask and 128 n + 64 keys, cuDNN's gradient is NaN where all logits are below -88",
            lambda call, *_: (
                call.op == f"aten.{_CUDNN}_backward"
                and call.args.attn_bias is not None
                and _half_tile(call.args.key.shape[2])
                and not call.args.dropout_p
            ),
            Window("torch", (2, 11), (3,)),
            "https://github.com/pytorch/pytorch/issues/196678",
        ),
    )

    def __init__(self) -> None:
        super().__init__()
        self.overloads, self.names = (
            [name for name in names if "quantized" not in name] for names in (self.overloads, self.names)
        )

    def is_large(self, call: Call, flags: Flags, limit: int) -> bool:
        """A broadcast mask counts for as much as it stores."""
        spans = (spec.span for _, spec in call.tensors())
        return max(self.result_elements(Task(call.op, call.args)), *spans) >= limit - 1

    def result_elements(self, task: Task) -> int:
        args = task.args
        mask = args.attn_bias if args.grad_input_mask and args.grad_input_mask[3] else None
        shapes = [
            (*args.query.shape[:-1], args.value.shape[-1]),
            *(x.shape for x in (args.key, mask) if x is not None),
        ]
        return max(map(math.prod, shapes))

    def formula(self, task: Task, kernel: Kernel) -> Axes:
        return _Attention(task, kernel, plain=True).axes()

    def split(self, task: Task) -> Any:
        args = task.args
        if args.dropout_p or args.return_debug_mask or args.cum_seq_q is not None or args.query.dim() != 4:
            raise Declined("attention with dropout, a debug mask or ragged sequences cannot be split")
        blanks = self.on_meta(task)
        attention = _Attention(task, Kernel(), plain=False)
        results = self.allocate(task, blanks)
        if attention.backward:
            if attention.mask_gradient:  # its rows are padded
                results[3] = args.query.new_empty_strided(blanks[3].shape, blanks[3].stride())
            split(attention.axes(), attention.kernel, results)
            return tuple(results)
        results[1] = results[1].to(torch.promote_types(args.query.dtype, torch.float32)).fill_(math.inf)
        split(attention.axes(), attention.kernel, _defined(task, results))
        # The random state is the kernel's to place, on the host or the device.
        pairs = zip(results, attention.last_results or results, strict=True)
        return tuple(own if isinstance(own, Tensor) else result for result, own in pairs)

    def by_reference(self, task: Task) -> Any:
        results, kernel = self.by_torch(task), Kernel(dtype=torch.float64)
        split(self.formula(task, kernel), kernel, _defined(task, results))
        return results

    def why_unchecked(self, task: Task) -> str | None:
        if task.args.dropout_p:
            return "its result is random"
        return None if task.args.query.dim() == 4 else "its sequences are ragged"

    def comparable(self, task: Task, outputs: Sequence[Any]) -> Sequence[Any]:
        defined = _defined(task, outputs)
        return (
            defined
            if "grad_output" in task.args
            else [defined[0], *(_finite(x) for x in defined[1:] if x is not None)]
        )

    def roundings(self, task: Task) -> float:
        return 4

    def draw(self, draw: Draw, like: str, gpu: bool) -> Sketch:
        sketch = self.sketch(draw, like, gpu, rank=4)
        if _CPU not in sketch.op:
            floats = {"bfloat16": 1, "float16": 1, "float32": _EFFICIENT in sketch.op}
            sketch = replace(sketch, dtype=draw.pick("attention dtype", floats))
        masks = _FLASH not in sketch.op or _CPU in sketch.op
        layout = sketch.layout if sketch.layout == "channels-last" else "contiguous"  # kernels want alignment
        return replace(sketch, layout=layout).with_options(
            depth=draw.pick("depth", {8: 1, 32: 1, 64: 2 * gpu, 128: gpu}),
            group=draw.pick("group", {1: 2, 2: gpu and _EFFICIENT not in sketch.op}),
            mask=draw.pick("mask", {"none": 2, "causal": 2, "shared": masks, "full": masks}),
            scale=draw.pick("scale", {None: 3, 0.25: 1}),
        )

    def size_names(self, sketch: Sketch) -> Sequence[str]:
        return "batch", "key heads", "queries - 1", "keys - 1"

    def example(self, sketch: Sketch) -> Args:
        (batch, shared, queries, keys), options, name = sketch.sizes, sketch.options, sketch.op
        heads, queries, keys = shared * options.group, queries + 1, keys + 1
        order = (0, 2, 1, 3) if sketch.layout == "channels-last" else None
        query, key = (
            TensorSpec.dense((batch, *sizes, options.depth), sketch.dtype, order)
            for sizes in ((heads, queries), (shared, keys))
        )
        mask = None
        if options.mask in ("shared", "full"):
            steps = TensorSpec.dense((batch, heads, queries, keys + -keys % _MASK_ALIGNMENT), "").strides
            steps = steps if options.mask == "full" else (0, 0, *steps[2:])
            mask = TensorSpec((batch, heads, queries, keys), steps, sketch.dtype)
        rows: tuple[int, ...] = (batch, heads, queries + -queries % LSE_ALIGNMENT * (_EFFICIENT in name))
        rows += (1,) * (_CUDNN in name)
        # The efficient kernel takes the saved result to be laid out as its forward pass leaves it.
        out = TensorSpec.dense(query.shape, sketch.dtype, (0, 2, 1, 3)) if _EFFICIENT in name else query
        state = TensorSpec.dense((2,), "uint64") if _FLASH in name else TensorSpec.dense((), "int64")
        args = Args(grad_output=query, query=query, key=key, value=key, out=out, scale=options.scale)
        args |= {
            "attn_mask": mask,
            "attn_bias": mask,
            "is_causal": options.mask == "causal",
            "dropout_p": 0.0,
        }
        args |= {"logsumexp": TensorSpec.dense(rows, "float64" if sketch.dtype == "float64" else "float32")}
        args |= {"philox_seed": state, "philox_offset": state, "max_q": queries, "max_k": keys}
        args |= {"compute_log_sumexp": True, "grad_input_mask": (True, True, True, options.mask == "full")}
        return Args({each: args[each] for each in signature.of(name).names if each in args})

    def prepare(self, task: Task, seed: int) -> None:
        if "grad_output" in (args := task.args):
            forward = Task(task.name, Args({name: x for name, x in args.items() if "grad" not in name}))
            kernel = Kernel(dtype=torch.promote_types(args.query.dtype, torch.float32))
            saved = [args.out, _unpadded(args.logsumexp.fill_(math.inf), args.query.shape[2])]
            split(self.formula(forward, kernel), kernel, saved)

    def cost(self, call: Call, gpu: bool) -> float:
        return 4.0 * call.args.query.numel * call.args.key.shape[2] * max(64 / call.args.query.shape[3], 1)


register(Attention())
