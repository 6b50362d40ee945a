"""Attention with a head too wide for flash attention and cuDNN, as in an image decoder.

torch's remaining kernel uses a fraction of the tensor cores. Here each chunk of queries is two matmuls with a
softmax between. As in torch's kernel, the scores are float32 and the weights are rounded to 16 bits.
"""

from __future__ import annotations

import itertools
from typing import Any

import torch
from torch import Tensor

from repro.ops.bandwidth import MB, MemoryBound, holds_floats
from repro.records import Call
from repro.records.calls import HALF
from repro.runtime import signature
from repro.runtime.operation import Task
from repro.runtime.plan import Plan

_WIDEST_FUSED = 256
_MOST_SCORES = 2**27  # of a chunk, which takes 6 bytes for each
_FEWEST_SCORES = 2**24  # of a head; with fewer, the launches cost more than is gained


def attend(query: Tensor, key: Tensor, value: Tensor, scale: float, out: Tensor) -> None:
    """For one head, whose tensors are matrices."""
    rows = min(max(_MOST_SCORES // len(key) // 128, 1) * 128, len(query))
    scores, weights = query.new_empty(rows, len(key), dtype=torch.float32), query.new_empty(rows, len(key))
    for part, result in zip(query.split(rows), out.split(rows), strict=True):
        chunk = scores[: len(part)]
        if part.is_cuda:
            torch.addmm(chunk, part, key.T, out_dtype=torch.float32, beta=0, alpha=scale, out=chunk)
        else:
            torch.addmm(chunk, part.float(), key.T.float(), beta=0, alpha=scale, out=chunk)
        torch.softmax(chunk, 1, out=chunk)
        torch.mm(weights[: len(part)].copy_(chunk), value, out=result)


class WideAttention(MemoryBound):
    kernel = "chunks of matmul and softmax"
    least_bytes = 2 * MB

    def refusal(self, call: Call) -> str | None:
        args = call.args
        if call.op != "aten._scaled_dot_product_efficient_attention" or args.compute_log_sumexp:
            return "only the efficient kernel's forward pass is taken, and only without gradients"
        if args.attn_bias or args.is_causal or args.dropout_p:
            return "it has a mask or dropout"
        query, key, value = specs = args.query, args.key, args.value
        if not holds_floats(*specs) or {x.dtype for x in specs} not in [{dtype} for dtype in HALF]:
            return "it is not in float16 or bfloat16"
        fits = all(len(x.shape) == 4 and x.shape[:2] == query.shape[:2] and x.strides[3] == 1 for x in specs)
        if not fits or key.shape[2:] != (value.shape[2], query.shape[3]):
            return "its shapes do not fit, or a head is not dense"
        if query.shape[3] <= _WIDEST_FUSED or query.shape[2] * key.shape[2] < _FEWEST_SCORES:
            return "its heads are narrow or short"
        if key.shape[2] % 8 or key.shape[2] > 2**20:
            return "the number of keys is no multiple of 8, or over 2^20"
        return None

    def slow_kind(self, call: Call) -> str | None:
        return "attention with a wide head" if call.args.query.shape[-1] > _WIDEST_FUSED else None

    def launch(self, task: Task, plan: Plan) -> Any:
        query, key, value, scale = (task.args[name] for name in ("query", "key", "value", "scale"))
        batch, heads, queries, depth = query.shape
        out = query.new_empty(batch, queries, heads, value.shape[3]).transpose(1, 2)
        for at in itertools.product(range(batch), range(heads)):
            attend(query[at], key[at], value[at], depth**-0.5 if scale is None else scale, out[at])
        # The other results are empty, and where they live is the kernel's choice.
        corner = {name: task.args[name][:, :, :1] for name in ("query", "key", "value")}
        return out, *signature.of(task.name)(task.args.but(**corner))[1:]
