"""Convolutions in compiled graphs under ``fast=True``: how long they take, and their zero padding."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from repro.internals.compiler import example_of
from repro.ops.pad.native import padded_shape
from repro.runtime.nodes import call_function, erase_unused, is_static_on_gpu, static_calls, value_of
from repro.runtime.planner import stack_of

aten = torch.ops.aten
_PLAIN = (torch.conv1d, torch.conv2d, torch.conv3d)
_TRANSPOSED = (torch.conv_transpose1d, torch.conv_transpose2d, torch.conv_transpose3d)
_BYTES_A_SECOND, _PRODUCTS_A_SECOND = 3e12, 4e14  # of an H100, in 16 bits; other GPUs take longer


def least_seconds(node: Any) -> float:
    """For a node of Dynamo's graph. It is 0 unless that is a convolution on a GPU."""
    if node.op != "call_function" or node.target not in (*_PLAIN, *_TRANSPOSED):
        return 0.0
    named = dict(zip(("input", "weight"), node.args, strict=False)) | node.kwargs
    x, w, y = (each.meta["example_value"] for each in (named["input"], named["weight"], node))
    inputs, outputs, taps = (math.prod(map(example_of, shape)) for shape in (x.shape, y.shape, w.shape[1:]))
    products = taps * (outputs if node.target in _PLAIN else inputs)
    seconds = max((inputs + outputs) / _BYTES_A_SECOND, products / _PRODUCTS_A_SECOND / 2) * y.itemsize
    return float(seconds) if stack_of(x.device).has_gpu else 0.0


def fold_padding(graph: fx.Graph) -> None:
    """The zeros that both ends of a dimension get become the convolution's own padding."""
    for conv in static_calls(graph, aten.convolution.default):
        pad, transposed = conv.args[0], conv.args[6]
        source, pads = _zero_padding(conv)
        shared = [min(pair) for pair in zip(pads[::2], pads[1::2], strict=True)]
        rest = [amount - shared[at // 2] for at, amount in enumerate(pads)]
        # The convolution must stay in its layout, which strides do not tell where sizes are 1.
        if source is pad or transposed or min(padded_shape(value_of(source).shape, rest)[-2:]) < 2:
            continue
        with graph.inserting_before(conv):
            padded = call_function(graph, aten.constant_pad_nd.default, source, rest) if any(rest) else source
        conv.update_arg(0, padded)
        conv.update_arg(4, shared[::-1])
        conv.meta.pop("eager_input_vals", None)
        erase_unused(pad)


def _zero_padding(conv: Any) -> tuple[Any, list[int]]:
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
