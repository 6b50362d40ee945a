"""What the graph pass changes for speed, under ``fast=True``. It rewrites only what has no other reader."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, fx

from repro.intercept import folding
from repro.intercept.nodes import CAST, VIEWS, call_function, erase_unused, is_static_on_gpu, value_of
from repro.internals.threads import bypass
from repro.ops.conv.fused import shared_padding
from repro.ops.pad.native import padded_shape
from repro.runtime import native
from repro.runtime.library import LIBRARY
from repro.runtime.operation import by_name

aten = torch.ops.aten
_CHAIN = (
    4  # so many convolutions gain more from channels-last than the changes of layout at the graph's ends cost
)


def fuse(graph: fx.Graph) -> None:
    def static(target: Any) -> list[Any]:
        return [node for node in graph.nodes if node.target is target and is_static_on_gpu(node.args[0])]

    for node in static(aten.var_mean.correction):
        with graph.inserting_before(node):
            _take_group_statistics(node)
    convolutions = static(aten.convolution.default)
    # A training graph hands its weights on to the backward pass, which needs the convolutions' inputs too.
    trains = any(user.op == "output" for conv in convolutions for user in conv.args[1].users)
    for conv in convolutions:
        with graph.inserting_before(conv):
            if trains or not folding.fold(conv, len(convolutions) >= _CHAIN):
                _fold_padding(conv)
    folding.write_residuals(graph)


def _fold_padding(conv: Any) -> None:
    """The zeros that both ends of a dimension get become the convolution's own padding."""
    pad, transposed = conv.args[0], conv.args[6]
    source, pads = folding.zero_padding(conv)
    shared, rest = shared_padding(pads)
    # The convolution must stay in its layout, which strides do not tell where sizes are 1.
    if source is pad or transposed or min(padded_shape(value_of(source).shape, rest)[-2:]) < 2:
        return
    conv.update_arg(
        0, call_function(conv.graph, aten.constant_pad_nd.default, source, rest) if any(rest) else source
    )
    conv.update_arg(4, shared)
    conv.meta.pop("eager_input_vals", None)
    erase_unused(pad)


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
    while source.target in VIEWS or (source.target is CAST and source.args[1] is torch.float32):
        source, viewed = source.args[0], viewed or source.target in VIEWS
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
            call_function(node.graph, torch.ops.repro.group_statistics.default, source, groups)
        )
        erase_unused(node)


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
