"""The two operators of ``SyncBatchNorm`` that lead to batch norm's sums in half precision."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from repro.ops.norm.rules import HALF_SUM
from repro.records import Args, Call, Cut, TensorSpec
from repro.runtime.labels import labelled
from repro.runtime.operation import Operation, add
from repro.runtime.rows import formula
from repro.runtime.rules import size_rule
from repro.runtime.split import Kernel, slab_bytes, split
from repro.runtime.splitter import Splitter


def _cut(call: Call) -> Cut | None:
    dims = range(len(call.args.input.shape))
    return Cut(dims, input=dims, **{name: [1] for name in ("weight", "bias", "mean", "invstd")})


def _gradients(call: Call) -> Sequence[Call]:
    x, learns = call.args.input, call.args.weight is not None
    args = Args(grad_output=TensorSpec.dense(x.shape, x.dtype), input=x, weight_g=learns, bias_g=learns)
    return () if call.is_backward else [Call("aten.batch_norm_backward_reduce", args)]


def _split(call: Call) -> Any:
    args, x = call.args, call.args.input
    if not call.is_backward:  # it has no meta kernel
        return Splitter(labelled(_cut), blanks=lambda _: [torch.empty_like(x, device="meta")])(call)
    kernel = Kernel(dtype=torch.promote_types(x.dtype, torch.float32), budget=slab_bytes())
    others, mean = [0, *range(2, x.dim())], args.mean.view(-1, *[1] * (x.dim() - 2))
    plain = split(formula(lambda grad: grad, [args.grad_output], others), kernel)[0].flatten()
    products = formula(lambda grad, x, mean: grad * (x - mean), [args.grad_output, x, mean], others)
    centred = split(products, kernel)[0].flatten()
    dtype = (args.mean if args.weight is None else args.weight).dtype
    return (
        *(each.to(args.mean.dtype) if args.input_g else None for each in (plain, centred)),
        (centred * args.invstd).to(dtype) if args.weight_g else None,
        plain.to(dtype, copy=True) if args.bias_g else None,
    )


_OPERATORS = ("batch_norm_elemt", "batch_norm_backward_reduce")
add(Operation(_OPERATORS, [HALF_SUM, size_rule("syncbatchnorm")], _split, gradients=_gradients))
