"""The attention operators in the table."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx

from repro.ops.attention import rules
from repro.ops.attention.rules import CPU, CUDNN, EFFICIENT, FLASH, kernel_of
from repro.ops.attention.slabs import MASK_ALIGNMENT, Slabs, unpadded
from repro.ops.attention.wide import KERNEL, LSE_ALIGNMENT
from repro.oracle import checking
from repro.records import Args, Call, Flags, Sketch, TensorSpec, signature
from repro.runtime.draws import Draw, Draws, by_name
from repro.runtime.native import Declined
from repro.runtime.nodes import is_large
from repro.runtime.operation import Compiled, Operation, Run, add
from repro.runtime.rules import size_rule
from repro.runtime.split import Kernel, split
from repro.runtime.splitter import Splitter, on_meta


def _forward(call: Call, **changes: Any) -> Call:
    """The call that a backward call is the gradient of."""
    op = call.op.removesuffix("_backward")
    return Call(op, signature.taken_from(op, call.args.but(compute_log_sumexp=True, **changes)))


def _is_large(call: Call, flags: Flags, limit: int) -> bool:
    if len(call.args.query.shape) != 4:
        return any(spec.span >= limit - 1 for _, spec in call.tensors())
    return rules.is_large(call.args, limit)


def _gradients(call: Call) -> Sequence[Call]:
    args = call.args
    if call.is_backward or len(args.query.shape) != 4:
        return ()
    saved = TensorSpec.dense((int(args.get("compute_log_sumexp", True)),), "float32")
    wanted = (True,) * 4 if kernel_of(call.op) == EFFICIENT else None
    return [Call.of(f"{call.op}_backward", **args.but(logsumexp=saved, grad_input_mask=wanted))]


def _split(call: Call) -> Any:
    args = call.args
    if args.get("return_debug_mask") or args.get("cum_seq_q") is not None or args.query.dim() != 4:
        raise Declined("attention with a debug mask or ragged sequences cannot be split")
    if args.dropout_p and kernel_of(call.op) == CPU:
        raise Declined
    if args.query.is_cpu and rules.has_two_inner_dimensions(TensorSpec.of(args.query)):
        call = call.but(query=args.query.contiguous())
    if call.is_backward and not args.logsumexp.numel():  # dropout has no part in it
        call = call.but(logsumexp=_split(_forward(call, dropout_p=0.0))[1])
    blanks, slabs = on_meta(call), Slabs(call, Kernel())
    results = Splitter().allocate(call, blanks)
    if slabs.backward:
        if slabs.mask_gradient:  # its rows are padded
            results[3] = args.query.new_empty_strided(blanks[3].shape, blanks[3].stride())
        split(slabs.axes(), slabs.kernel, results)
        return tuple(results)
    results[1] = results[1].to(torch.promote_types(args.query.dtype, torch.float32)).fill_(math.inf)
    logsumexp = unpadded(results[1], slabs.queries) if args.get("compute_log_sumexp", True) else None
    split(slabs.axes(), slabs.kernel, [results[0], logsumexp])
    # The random state is the kernel's to place, on the host or the device.
    pairs = zip(results, slabs.first_results or results, strict=True)
    return tuple(own if isinstance(own, Tensor) else result for result, own in pairs)


def _sketch(draw: Draw) -> Sketch:
    sketch, gpu = draw.sketch(4), draw.gpu
    if kernel_of(sketch.op) != CPU:
        floats = {"bfloat16": 1, "float16": 1, "float32": kernel_of(sketch.op) == EFFICIENT}
        sketch = replace(sketch, dtype=draw.pick("attention dtype", floats))
    masks = kernel_of(sketch.op) != FLASH
    layout = sketch.layout if sketch.layout == "channels-last" else "contiguous"  # kernels want alignment
    return replace(sketch, layout=layout).with_options(
        depth=draw.pick("depth", {8: 1, 32: 1, 64: 2 * gpu, 128: gpu}),
        group=draw.pick("group", {1: 2, 2: gpu and kernel_of(sketch.op) != EFFICIENT}),
        mask=draw.pick("mask", {"none": 2, "causal": 2, "shared": masks, "full": masks}),
        scale=draw.pick("scale", {None: 3, 0.25: 1}),
    )


def _example(sketch: Sketch) -> Args:
    (batch, shared, queries, keys), options, kernel = sketch.sizes, sketch.options, kernel_of(sketch.op)
    heads, queries, keys = shared * options.group, queries + 1, keys + 1
    order = (0, 2, 1, 3) if sketch.layout == "channels-last" else None
    query = TensorSpec.dense((batch, heads, queries, options.depth), sketch.dtype, order)
    key = TensorSpec.dense((batch, shared, keys, options.depth), sketch.dtype, order)
    mask = None
    if options.mask in ("shared", "full"):
        steps = TensorSpec.dense((batch, heads, queries, keys + -keys % MASK_ALIGNMENT), "").strides
        steps = steps if options.mask == "full" else (0, 0, *steps[2:])
        mask = TensorSpec((batch, heads, queries, keys), steps, sketch.dtype)
    padded = queries + -queries % LSE_ALIGNMENT * (kernel == EFFICIENT)
    rows = (batch, heads, padded, 1) if kernel == CUDNN else (batch, heads, padded)
    # The efficient kernel takes the saved result to be laid out as its forward pass leaves it.
    out = TensorSpec.dense(query.shape, sketch.dtype, (0, 2, 1, 3)) if kernel == EFFICIENT else query
    state = TensorSpec.dense((2,), "uint64") if kernel in (FLASH, CPU) else TensorSpec.dense((), "int64")
    args = Args(grad_output=query, query=query, key=key, value=key, out=out, scale=options.scale)
    args = args.but(attn_mask=mask, attn_bias=mask, is_causal=options.mask == "causal", dropout_p=0.0)
    args |= {"logsumexp": TensorSpec.dense(rows, "float64" if sketch.dtype == "float64" else "float32")}
    args |= {"philox_seed": state, "philox_offset": state, "max_q": queries, "max_k": keys}
    args |= {"compute_log_sumexp": True, "grad_input_mask": (True, True, True, options.mask == "full")}
    return signature.taken_from(sketch.op, args)


def _after_forward(call: Call, run: Run) -> Call:
    if not call.is_backward or not call.args.dropout_p:
        return call
    out, logsumexp, *rest = run(_forward(call))
    seed, offset = rest[:2] if kernel_of(call.op) == EFFICIENT else rest[4:6]
    return call.but(out=out, logsumexp=logsumexp, philox_seed=seed, philox_offset=offset)


def _cost(call: Call, gpu: bool) -> float:
    return 4.0 * call.args.query.numel * call.args.key.shape[2] * max(64 / call.args.query.shape[3], 1)


def _prepare(call: Call, seed: int) -> None:
    if call.is_backward and not call.args.dropout_p:
        checking.overwrite(_forward(call), [call.args.out, call.args.logsumexp.fill_(math.inf)])


def _avoid_flex_decoding(graph: fx.Graph) -> None:
    """``flex_attention``'s template for few queries does not compile with 64-bit offsets."""
    for node in graph.nodes:
        if str(node.target) == "flex_attention" and any(map(is_large, node.args[:3])):
            node.update_arg(_FLEX_OPTIONS, {**node.args[_FLEX_OPTIONS], "FORCE_USE_FLEX_ATTENTION": True})


_FLEX_OPTIONS = 6  # the place of its argument `kernel_options`
_OPERATORS = [f"{name}{way}" for name in (FLASH, EFFICIENT, CUDNN, CPU) for way in ("", "_backward")]
_DRAWS = Draws(
    by_name(*_OPERATORS),
    _sketch,
    _example,
    size_names=lambda _: ("batch", "key heads", "queries - 1", "keys - 1"),
    results=lambda call: rules.result_elements(call.args),
    cost=_cost,
)
_FORMS = [op for op in signature.forms(*_OPERATORS) if not op.endswith(".quantized")]
_RULES = [*rules.RULES, size_rule("attention", matches=_is_large)]
_COMPILED = Compiled(mend=_avoid_flex_decoding)
add(
    Operation(
        _FORMS, _RULES, _split, KERNEL, _DRAWS, _gradients, _prepare, _after_forward, compiled=_COMPILED
    )
)
