"""Folds what stands beside a convolution into it, in a compiled graph for inference under ``fast=True``.

Inductor adds a bias in a pass of its own, and writes a norm's result to memory for the convolution to read.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from repro.internals.compiler import force_stride_order
from repro.ops.fused import convolution, prologues, statistics
from repro.ops.fused.convolution import KERNEL, OP, in_steps, shared_padding
from repro.ops.fused.prologues import CAST, aten
from repro.ops.pad.native import padded_shape
from repro.records import TensorSpec
from repro.runtime import native
from repro.runtime.layouts import is_channels_last
from repro.runtime.nodes import call_function, erase_unused, is_static_on_gpu, value_of
from repro.runtime.operation import Compiled, Operation, add

LEAST_BYTES = native.SMALL_BYTES  # of the input or the result
_CHAIN = 4  # so many convolutions gain more from channels-last than the changes of layout at the ends cost


def _rewrite(graph: fx.Graph) -> None:
    """Nodes are folded away only where nothing else reads them."""

    def static(target: Any) -> list[Any]:
        return [node for node in graph.nodes if node.target is target and is_static_on_gpu(node.args[0])]

    for node in static(aten.var_mean.correction):
        with graph.inserting_before(node):
            statistics.take_group_statistics(node)
    convolutions = static(aten.convolution.default)
    # A training graph hands its weights on to the backward pass, which needs the convolutions' inputs too.
    trains = any(user.op == "output" for conv in convolutions for user in conv.args[1].users)
    for conv in convolutions:
        with graph.inserting_before(conv):
            if trains or not fold(conv, len(convolutions) >= _CHAIN):
                _fold_padding(conv)
    write_residuals(graph)


def _fold_padding(conv: Any) -> None:
    """The zeros that both ends of a dimension get become the convolution's own padding."""
    pad, transposed = conv.args[0], conv.args[6]
    source, pads = zero_padding(conv)
    shared, rest = shared_padding(pads)
    # The convolution must stay in its layout, which strides do not tell where sizes are 1.
    if source is pad or transposed or min(padded_shape(value_of(source).shape, rest)[-2:]) < 2:
        return
    padded = call_function(conv.graph, aten.constant_pad_nd.default, source, rest) if any(rest) else source
    conv.update_arg(0, padded)
    conv.update_arg(4, shared)
    conv.meta.pop("eager_input_vals", None)
    erase_unused(pad)


def zero_padding(conv: Any) -> tuple[Any, list[int]]:
    """Its input, less zero padding that nothing else reads, and all its pads as F.pad takes them."""
    source, own = conv.args[0], _each(conv, conv.args[4])
    pads = [amount for amount in own[::-1] for _ in range(2)]
    if source.target is not aten.constant_pad_nd.default or len(source.users) > 1 or source.kwargs:
        return source, pads
    args: tuple[Any, ...] = (*source.args, 0)
    inner, more, value = args[:3]
    if value != 0 or len(more) > len(pads) or not all(type(n) is int and n >= 0 for n in more):
        return source, pads
    if not is_static_on_gpu(inner) or not value_of(inner).numel():
        return source, pads
    return inner, [amount + (more[at] if at < len(more) else 0) for at, amount in enumerate(pads)]


def _each(conv: Any, values: Sequence[int]) -> list[int]:
    return list(values) * (value_of(conv).dim() - 2) if len(values) == 1 else list(values)


def fold(conv: Any, channels_last: bool) -> bool:
    """Replace a large 2-D or 3-D convolution of one group. With ``channels_last`` it takes that layout."""
    given, weight, bias, stride, _, dilation, transposed, _, groups = conv.args
    x, y = value_of(given), value_of(conv)
    if transposed or groups != 1 or x.dim() < 4 or x.dtype not in native.DTYPES[:3]:
        return False
    if native.refusal(x.device) or not is_static_on_gpu(weight) or not x.numel():
        return False
    if max(each.numel() * each.itemsize for each in (x, y)) < LEAST_BYTES:
        return False
    source, pads = zero_padding(conv)
    affine, activation = None, ("none", 0.0)
    takes_prologue = x.itemsize == 2 and x.shape[1] % 8 == 0
    if takes_prologue and (found := prologues.before(source, conv if source is given else given)):
        source, affine, activation = found
    last = (min(x.shape[1], y.shape[1]) >= 8 and channels_last) or is_channels_last(y)
    if x.shape[1] >= 8 and channels_last:
        source = _in_channels_last(source)
    geometry = _each(conv, stride), pads, _each(conv, dilation)
    operands = source, weight, bias, affine, *activation, *geometry, last
    node = call_function(conv.graph, convolution.OPERATOR, *operands)
    node.meta["val"] = y
    conv.replace_all_uses_with(node)
    erase_unused(conv)
    return True


def _in_channels_last(source: Any) -> fx.Node:
    """The tensor, written once in that layout. Its other readers take that too, where they take any."""
    force = force_stride_order()
    if "repro" in source.meta:
        return source  # type: ignore[no-any-return]
    if forced := next((user for user in source.users if user.target is force and "repro" in user.meta), None):
        return forced  # type: ignore[no-any-return]
    strides = list(TensorSpec.channels_last(value_of(source).shape, "").strides)
    first = next(node for node in source.graph.nodes if node.op != "placeholder")
    place = first if source.op == "placeholder" else source.next
    with source.graph.inserting_before(place):
        forced = call_function(source.graph, force, source, strides)
    forced.meta["repro"] = True
    source.replace_all_uses_with(forced, _takes_any_layout)
    return forced


def _takes_any_layout(user: Any) -> bool:
    computes = torch.Tag.pointwise in getattr(user.target, "tags", ()) and not user.is_impure()
    return computes or user.target in (CAST, statistics.OPERATOR)


def write_residuals(graph: fx.Graph) -> None:
    """Inductor would add up all earlier convolutions' results again for each reader of a residual sum."""
    for conv in graph.find_nodes(op="call_function", target=convolution.OPERATOR):
        for user in list(conv.users) if conv.args[-1] else ():
            shared_sum = user.target is aten.add.Tensor and len(user.users) > 1
            if shared_sum and value_of(user).shape == value_of(conv).shape:
                _in_channels_last(user)


_COMPILED = Compiled(rewrite=_rewrite, planned=True)
add(Operation([OP], native=KERNEL, compiled=_COMPILED, by_torch=in_steps, hooked=False))
