"""Fused attention and its gradient."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from repro.oracle.lazy import Evaluation, Lazy, apply, product
from repro.oracle.table import Results, defines
from repro.records import Args, Call

_FORWARD = [
    *(f"_scaled_dot_product_{kernel}_attention" for kernel in ("flash", "efficient", "cudnn")),
    "_scaled_dot_product_flash_attention_for_cpu",
]
_GROUP, _KEYS = 2, 4  # of the dimensions (batch, head of the keys, group of query heads, query, key)


def grouped(args: Args, ev: Evaluation, x: Tensor) -> Lazy:
    return ev.array(x.unflatten(1, (args.key.shape[1], -1)))  # type: ignore[no-any-return]


def _scale(args: Args) -> float:
    return args.query.shape[-1] ** -0.5 if args.scale is None else args.scale  # type: ignore[no-any-return]


def _scores(name: str, args: Args, ev: Evaluation) -> Lazy:
    query = apply(torch.mul, grouped(args, ev, args.query), _scale(args))
    scores = product(query, grouped(args, ev, args.key).mT)
    queries, keys = scores.shape[-2:]
    if (mask := args.get("attn_mask", args.get("attn_bias"))) is not None:
        scores = apply(torch.add, scores, grouped(args, ev, mask.expand(*args.query.shape[:3], keys)))
    if not args.is_causal:
        return scores
    # On a GPU, flash aligns the diagonal with the last key. All others align it with the first.
    shift = (keys - queries) * (name.removesuffix("_backward") == _FORWARD[0])
    hidden = apply(lambda query, key: key > query + shift, *ev.coordinates((queries, keys)))
    return apply(Tensor.masked_fill, scores, hidden, -math.inf)


def _logsumexp(scores: Lazy) -> tuple[Lazy, Lazy]:
    """In two parts: the largest score, and the rest. Adding them would round the rest away."""
    top = apply(_finite, scores.reduced([_KEYS], "amax"))
    powers = apply(lambda scores, top: (scores - top).exp(), scores, top)
    return top, apply(torch.log, powers.reduced([_KEYS]))


def _finite(x: Tensor) -> Tensor:
    """For a query that sees no key."""
    return x.masked_fill(x.isinf(), 0)


def _weights(scores: Lazy, top: Lazy, rest: Any = None) -> Lazy:
    if rest is None:
        return apply(lambda scores, top: (scores - _finite(top)).exp(), scores, top)
    return apply(lambda scores, top, rest: (scores - top - _finite(rest)).exp(), scores, top, rest)


def _ragged(call: Call) -> str | None:
    return None if call.args.query.dim() == 4 else "its sequences are ragged"


def _result_and_logsumexp(call: Call, outputs: Sequence[Any]) -> Sequence[Any]:
    """The first two outputs, without the padding that kernels add to the rows of the logsumexp."""
    rows: Any = outputs[1] if call.args.get("compute_log_sumexp", True) else None
    saved = rows is not None and rows.numel()
    return [outputs[0], rows.flatten(2)[..., : call.args.query.shape[2]] if saved else None]


@defines(*_FORWARD, roundings=4, unchecked=_ragged, comparable=_result_and_logsumexp)
def attention(name: str, args: Args, ev: Evaluation) -> Results:
    """Kernels differ in the logsumexp that they store for a query that sees no key."""
    scores = _scores(name, args, ev)
    top, rest = _logsumexp(scores)
    out = product(_weights(scores, top, rest), grouped(args, ev, args.value))
    return [out, apply(lambda top, rest: (top + rest).masked_fill(rest.isinf(), math.nan), top, rest)]


@defines(*(f"{name}_backward" for name in _FORWARD), roundings=4, unchecked=_ragged)
def attention_gradients(name: str, args: Args, ev: Evaluation) -> Results:
    scores, saved = _scores(name, args, ev), args.logsumexp
    names = "query", "key", "value", "out", "grad_output"
    query, key, value, out, grad = (grouped(args, ev, args[each]) for each in names)
    if saved.numel():  # whose rows may be padded
        weights = _weights(scores, grouped(args, ev, saved.flatten(2)[..., : scores.shape[-2], None]))
    else:
        weights = _weights(scores, *_logsumexp(scores))
    averages = apply(torch.mul, grad, out).reduced([_KEYS])
    slopes = apply(torch.mul, weights, apply(torch.sub, product(grad, value.mT), averages))
    of_query = apply(torch.mul, product(slopes, key), _scale(args))
    of_key = apply(torch.mul, product(slopes.mT, query).reduced([_GROUP]), _scale(args))
    return [of_query, of_key, product(weights.mT, grad).reduced([_GROUP]), slopes]
