"""Attention with a head too wide for flash attention and cuDNN, as in an image decoder.

torch's remaining kernel uses a fraction of the tensor cores. Here a block of queries and keys is plain
matmuls, with a running softmax between them. As in torch's kernel, the scores and all sums are float32, and
the weights are rounded to 16 bits.
"""

from __future__ import annotations

import itertools
import math
from typing import Any

import torch
from torch import Tensor

from repro.ops.attention.rules import EFFICIENT, kernel_of, wants_mask_gradient
from repro.records import HALF, Args, Call, signature
from repro.runtime import native
from repro.runtime.native import MB, holds_floats, memory_bound
from repro.runtime.plan import Plan

_WIDEST_FUSED = 256
_BLOCK = 8192  # queries or keys; the softmax kernel takes no longer rows
_SHORTEST = 2048  # queries or keys; with fewer, the launches cost more than is gained
LSE_ALIGNMENT = 32  # of the efficient kernel's rows of logsumexp, in elements


def _blocks(count: int) -> list[slice]:
    """Of about one size. The last few come alone, since a matmul is slow on sizes that 8 does not divide."""
    whole = count - count % 8
    size = 8 * math.ceil(whole / 8 / math.ceil(count / _BLOCK))
    starts = sorted({*range(0, whole, size or 1), whole, count})
    return [slice(*pair) for pair in itertools.pairwise(starts)]


def _add_product(out: Tensor, a: Tensor, b: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    """Of 16-bit operands, into float32. torch has that on a GPU only."""
    if out.is_cuda:
        return torch.addmm(out, a, b, out_dtype=torch.float32, beta=beta, alpha=alpha, out=out)
    return out.addmm_(a.float(), b.float(), beta=beta, alpha=alpha)


def attend(head: Args, out: Tensor) -> Tensor:
    """For one head, whose tensors are matrices. It returns each query's logsumexp."""
    query, mask, step = head.query, head.get("attn_bias"), native.operator("softmax_step", out.device)
    sums = out.new_zeros(out.shape, dtype=torch.float32)
    totals, peaks = sums.new_zeros(len(out)), sums.new_full([len(out)], -math.inf)
    for rows, keys in itertools.product(_blocks(len(query)), _blocks(len(head.key))):
        count = keys.stop - keys.start
        scores = sums.new_empty(rows.stop - rows.start, count + -count % 8)
        weights = out.new_empty(scores.shape)
        _add_product(scores[:, :count], query[rows], head.key[keys].T, 0, head.scale)
        bias = mask if mask is None else mask[rows, keys]
        step(scores, count, bias, weights, peaks[rows], totals[rows], sums[rows])
        _add_product(sums[rows], weights[:, :count], head.value[keys])
        del scores, weights
    totals.clamp_min_(1)  # only a query that sees no key has less, and its result is 0
    torch.div(sums, totals[:, None], out=out)
    return peaks.masked_fill_(peaks == -math.inf, 0) + totals.log()


def gradients(head: Args) -> list[Tensor]:
    """Of one head's query, key and value, in float32."""
    query, key, value, grad = head.query, head.key, head.value, head.grad_output.contiguous()
    found = [x.new_zeros(x.shape, dtype=torch.float32) for x in (query, key, value)]
    averages = (grad.float() * head.out).sum(1, True)
    for rows, keys in itertools.product(_blocks(len(query)), _blocks(len(key))):
        weights, slopes = found[0].new_empty(2, rows.stop - rows.start, keys.stop - keys.start)
        _add_product(weights, query[rows], key[keys].T, 0, head.scale)
        if head.get("attn_bias") is not None:
            weights += head.attn_bias[rows, keys]
        rounded = weights.sub_(head.logsumexp[rows, None]).exp_().to(query.dtype)
        _add_product(found[2][keys], rounded.T, grad[rows])
        rounded.copy_(_add_product(slopes, grad[rows], value[keys].T, 0).sub_(averages[rows]).mul_(weights))
        _add_product(found[0][rows], rounded, key[keys], 1, head.scale)
        _add_product(found[1][keys], rounded.T, query[rows], 1, head.scale)
        del weights, slopes, rounded
    return found


def _heads_inside(like: Tensor, depth: int) -> Tensor:
    """In the layout of torch's results."""
    batch, heads, length, _ = like.shape
    return like.new_empty(batch, length, heads, depth).transpose(1, 2)


def _refusal(call: Call) -> str | None:
    args, mask = call.args, call.args.get("attn_bias")
    if kernel_of(call.op) != EFFICIENT:
        return "only attention that torch gives to its efficient kernel is taken"
    if args.is_causal or args.dropout_p or wants_mask_gradient(args):
        return "it is causal, has dropout, or has a mask that needs a gradient"
    query, key, value = specs = args.query, args.key, args.value
    if not holds_floats(*specs) or {x.dtype for x in specs} not in [{dtype} for dtype in HALF]:
        return "it is not in float16 or bfloat16"
    fits = all(len(x.shape) == 4 and x.shape[:2] == query.shape[:2] and x.strides[3] == 1 for x in specs)
    if not fits or key.shape[2:] != (value.shape[2], query.shape[3]):
        return "its shapes do not fit, or a head is not dense"
    if query.shape[3] <= _WIDEST_FUSED or min(query.shape[2], key.shape[2]) < _SHORTEST:
        return "its heads are narrow or short"
    if mask and (
        (mask.shape, mask.dtype, mask.strides[-1]) != ((*query.shape[:3], key.shape[2]), query.dtype, 1)
        or any(step % 8 for step in (mask.offset, *mask.strides[:-1]))
    ):
        return "its mask is not aligned rows in the query's dtype"
    return None


def _slow_kind(call: Call) -> str | None:
    return "attention with a wide head" if call.args.query.shape[-1] > _WIDEST_FUSED else None


def _launch(call: Call, plan: Plan) -> Any:
    args = call.args
    inputs, (batch, heads, queries, depth) = (args.query, args.key, args.value), args.query.shape
    places = list(itertools.product(range(batch), range(heads)))

    def head(at: tuple[int, int]) -> Args:
        own = {name: x[at] for name, x in args.items() if isinstance(x, Tensor) and x.dim() > 2}
        return Args(own, scale=depth**-0.5 if args.scale is None else args.scale)

    if call.is_backward:
        results = [_heads_inside(x, x.shape[3]) for x in inputs]
        for at in places:
            for result, found in zip(results, gradients(head(at)), strict=True):
                result[at] = found
        return *results, None
    out = _heads_inside(args.query, args.value.shape[3])
    kept = (queries + -queries % LSE_ALIGNMENT) * args.compute_log_sumexp
    logsumexp = out.new_full((batch, heads, kept), math.inf, dtype=torch.float32)
    for at in places:
        found = attend(head(at), out[at])
        if kept:
            logsumexp[at][:queries] = found
    # The random state is unused, and where it lives is the kernel's choice.
    corner = {name: args[name][:, :, :1] for name in ("query", "key", "value")}
    return out, logsumexp, *signature.of(call.op)(args.but(**corner, attn_bias=None))[2:]


KERNEL = memory_bound("blocks of matmul and softmax", _refusal, _launch, _slow_kind, least_bytes=1 * MB)
