"""Finds ``activation(x * scale + shift)`` in a graph, with a scale and a shift for each sample's channel.

Inductor has taken the norms apart by then. Group, instance and batch norm, and modulations after them, all
end as such arithmetic, between casts and views.
"""

from __future__ import annotations

import itertools
import math
import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from repro.runtime import native
from repro.runtime.nodes import call_function, is_static_on_gpu, value_of

aten = torch.ops.aten
VIEWS = (aten.view.default, aten.reshape.default, aten._unsafe_view.default)
CAST = torch.ops.prims.convert_element_type.default
_ARITHMETIC = (aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor)


class Prologue(NamedTuple):
    source: fx.Node
    affine: fx.Node  # float32 [2, batch, channels]
    activation: tuple[str, float]  # its name and its negative slope


def _is(node: Any, target: Any) -> bool:
    return isinstance(node, fx.Node) and node.target is target and not node.kwargs


def _keeps_values(node: Any) -> bool:
    """Up to rounding, which Inductor leaves out too."""
    if node.target is CAST:
        return all(value_of(each).dtype in native.DTYPES[:3] for each in (node, node.args[0]))
    return node.target in VIEWS or node.target is aten.clone.default


def _activation(node: Any) -> tuple[tuple[str, float], Any, list[Any]]:
    """Its name and slope, its input, and its nodes."""
    operands: tuple[Any, ...] = (*node.args, None, None, None)
    a, b, c = operands[:3]
    if _is(node, aten.relu.default):
        return ("relu", 0.0), a, [node]
    if _is(node, aten.mul.Tensor) and _is(b, aten.sigmoid.default) and b.args[0] is a:
        return ("silu", 0.0), a, [node, b]
    if _is(node, aten.div.Tensor) and _is(b, aten.add.Tensor) and b.args[1] == 1:
        power = b.args[0]
        negated = power.args[0] if _is(power, aten.exp.default) else None
        if negated and _is(negated, aten.neg.default) and negated.args[0] is a:
            return ("silu", 0.0), a, [node, b, power, negated]
    selects = _is(node, aten.where.self) and _is(a, aten.gt.Scalar) and a.args == (b, 0)
    if selects and _is(c, aten.mul.Tensor) and c.args[0] is b and isinstance(c.args[1], int | float):
        return ("leaky_relu", float(c.args[1])), b, [node, a, c]
    return ("none", 0.0), node, []


def _leading(node: Any, count: int) -> tuple[int, ...] | None:
    """The node's shape with ones after the dimensions that make its ``count`` channels of all samples."""
    shape = tuple(value_of(node).shape)
    products = [1, *itertools.accumulate(shape, operator.mul)]
    rank = products.index(count) if count in products else None
    return None if rank is None else (*shape[:rank], *[1] * (len(shape) - rank))


def _is_per_channel(node: Any, count: int) -> bool:
    """Whether it is arithmetic of its first operand with one value for each channel."""
    if node.target not in _ARITHMETIC or node.kwargs or not isinstance(node.args[0], fx.Node):
        return False
    first, other, leading = value_of(node.args[0]), node.args[1], _leading(node, count)
    keeps_shape = isinstance(first, Tensor) and first.shape == value_of(node).shape
    if not (keeps_shape and first.is_floating_point() and leading):
        return False
    if not isinstance(other, fx.Node):
        return isinstance(other, int | float)
    if not is_static_on_gpu(other) or value_of(other).device != first.device:
        return False
    sizes = zip(value_of(other).shape[::-1], leading[::-1], strict=False)
    return all(size in (1, full) for size, full in sizes)


def before(given: Any, reader: fx.Node) -> Prologue | None:
    """The longest such chain that only ``reader`` reads, from a tensor that is in memory anyway."""
    x, node, chain = value_of(given), given, [reader]
    count = x.shape[0] * x.shape[1]
    while _keeps_values(node):
        chain.append(node)
        node = node.args[0]
    activation, node, inside = _activation(node)
    chain += inside
    steps: list[Any] = []
    private = len(chain) if inside else 0  # so many of the chain hold new values, which nobody else may read
    best = None
    while True:
        readers = {user for each in chain[1:private] for user in each.users}
        if not readers <= set(chain):
            break
        shared = any(len(each.users.keys() - chain) for each in (node, *chain[max(private, 1) :]))
        stored = node.op == "placeholder" or "convolution" in str(node.target) or shared
        if private and stored and value_of(node).dtype == x.dtype:
            best = node, list(steps)
        if is_step := _is_per_channel(node, count):
            steps.append(node)
        elif not _keeps_values(node):
            break
        chain.append(node)
        private = len(chain) if is_step else private
        node = node.args[0]
    if best is None:
        return None
    source, steps = best
    if value_of(source).shape != x.shape:
        source = call_function(given.graph, aten.reshape.default, source, list(x.shape))
    return Prologue(source, _affine(source, steps[::-1]), activation)


def _affine(source: Any, steps: list[Any]) -> fx.Node:
    """New nodes for the scale and the shift that these steps come to."""
    graph, x = source.graph, value_of(source)
    shape = list(x.shape[:2])

    def filled(value: float) -> fx.Node:
        options = {"dtype": torch.float32, "device": x.device}
        node = graph.call_function(aten.full.default, (shape, value), options)
        node.meta["val"] = x.new_empty(shape, dtype=torch.float32)
        return node

    scale, shift = filled(1.0), filled(0.0)
    for step in steps:
        other = step.args[1]
        if isinstance(other, fx.Node):
            other = call_function(graph, CAST, other, torch.float32)
            other = call_function(graph, aten.expand.default, other, _leading(step, math.prod(shape)))
            other = call_function(graph, aten.reshape.default, other, shape)
        shift = call_function(graph, step.target, shift, other)
        if step.target in (aten.mul.Tensor, aten.div.Tensor):
            scale = call_function(graph, step.target, scale, other)
    both = call_function(graph, aten.cat.default, [scale, shift])
    return call_function(graph, aten.reshape.default, both, [2, *shape])
