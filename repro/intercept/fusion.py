"""What the graph pass changes for speed, under ``fast=True``. It rewrites only what has no other reader."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, fx

from repro.ops.pad.native import padded_shape
from repro.runtime import native
from repro.runtime.bypass import bypass
from repro.runtime.library import LIBRARY
from repro.runtime.operation import by_name
from repro.runtime.plan import stack_of

aten = torch.ops.aten
_VIEWS = (aten.view.default, aten.reshape.default, aten._unsafe_view.default)


def fuse(graph: fx.Graph) -> None:
    rewrites = {aten.convolution.default: _fold_padding, aten.var_mean.correction: _take_group_statistics}
    for node in list(graph.nodes):
        if node.target in rewrites and _is_static_on_gpu(node.args[0]):
            with graph.inserting_before(node):
                rewrites[node.target](node)


def _is_static_on_gpu(node: Any) -> bool:
    x = node.meta.get("val")
    return isinstance(x, Tensor) and all(type(n) is int for n in x.shape) and stack_of(x.device).has_gpu


def _call(graph: fx.Graph, operator: Any, *args: Any) -> fx.Node:
    node, values = graph.call_function(operator, args), fx.node.map_arg(args, lambda x: x.meta["val"])
    with torch._guards.detect_fake_mode(values):  # type: ignore[union-attr]
        node.meta["val"] = operator(*values)
    return node


def _erase_unused(node: fx.Node) -> None:
    if not node.users and node.op == "call_function" and not node.is_impure():
        sources = node.all_input_nodes
        node.graph.erase_node(node)
        for source in sources:
            _erase_unused(source)


def _fold_padding(conv: Any) -> None:
    """The zeros that both ends of a dimension get become the convolution's own padding."""
    pad, padding, transposed = conv.args[0], conv.args[4], conv.args[6]
    if pad.target is not aten.constant_pad_nd.default or len(pad.users) > 1 or transposed or pad.kwargs:
        return
    args: tuple[Any, ...] = (*pad.args, 0)
    source, pads, value = args[:3]
    rank, x = pad.meta["val"].dim() - 2, source.meta["val"]
    if value != 0 or len(pads) > 2 * rank or not all(type(n) is int and n >= 0 for n in (*pads, *padding)):
        return
    pads = [*pads, *[0] * (2 * rank - len(pads))]
    shared = [min(pair) for pair in zip(pads[::2], pads[1::2], strict=True)]
    rest = [amount - shared[at // 2] for at, amount in enumerate(pads)]
    # The convolution must stay in its layout, which strides do not tell where sizes are 1.
    if (
        not any(shared)
        or not _is_static_on_gpu(source)
        or min(padded_shape(x.shape, rest)[-2:]) < 2
        or not x.numel()
    ):
        return
    conv.update_arg(0, _call(conv.graph, aten.constant_pad_nd.default, source, rest) if any(rest) else source)
    own = padding * rank if len(padding) == 1 else padding
    conv.update_arg(4, [a + b for a, b in zip(own, shared[::-1], strict=True)])
    conv.meta.pop("eager_input_vals", None)
    _erase_unused(pad)


def _take_group_statistics(node: Any) -> None:
    """Inductor takes a group norm apart, and then its ``var_mean`` goes to our kernel.

    The rest stays Inductor's, which fuses it with the activation and the padding that follow.
    """
    rows = node.args[0].meta["val"]
    options = (
        list(node.args[1]) if len(node.args) > 1 else None,
        node.kwargs.get("correction"),
        node.kwargs.get("keepdim"),
    )
    if rows.dim() != 4 or rows.dtype is not torch.float32 or options != ([2, 3], 0, True):
        return
    source, viewed = node.args[0], False
    while source.target in _VIEWS or (
        source.target is torch.ops.prims.convert_element_type.default and source.args[1] is torch.float32
    ):
        source, viewed = source.args[0], viewed or source.target in _VIEWS
    if source.target is aten.clone.default:  # torch makes the input contiguous, which ours need not be
        source = source.args[0]
    x, (batch, groups, members, _) = source.meta["val"], rows.shape
    if (
        not viewed
        or x.dim() < 3
        or x.shape[:2] != (batch, groups * members)
        or x.dtype not in native.DTYPES[:3]
    ):
        return
    large = x.numel() * x.itemsize >= by_name["aten.native_group_norm"].least_bytes  # type: ignore[attr-defined]
    if large and not native.refusal(x.device):
        node.replace_all_uses_with(
            _call(node.graph, torch.ops.repro.group_statistics.default, source, groups)
        )
        _erase_unused(node)


def _blanks(x: Tensor, groups: int) -> tuple[Tensor, ...]:
    return tuple(x.new_empty(x.shape[0], groups, 1, 1, dtype=torch.float32) for _ in range(2))


def _group_statistics(x: Tensor, groups: int) -> tuple[Tensor, Tensor]:
    """The variance and the mean. With an eps of 0, the kernel's rstd is the variance to the power of -1/2."""
    rstd, mean = _blanks(x, groups)
    with bypass():
        native.operator("norm", x.device)(x, groups, None, None, None, None, True, 0.0, 0.0, None, mean, rstd)
        return rstd.pow_(-2), mean


LIBRARY.define(
    "group_statistics(Tensor x, int groups) -> (Tensor, Tensor)", tags=(torch.Tag.flexible_layout,)
)
LIBRARY.impl("group_statistics", _group_statistics, "CompositeExplicitAutograd")
torch.library.register_fake("repro::group_statistics", _blanks, lib=LIBRARY)
