"""Gives the statistics of a group norm in a compiled graph to our kernel."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, fx

from repro.internals.threads import bypass
from repro.ops.norm.native import KERNEL
from repro.runtime import native
from repro.runtime.library import define
from repro.runtime.nodes import call_function, erase_unused, static_calls

aten = torch.ops.aten
VIEWS = (aten.view.default, aten.reshape.default, aten._unsafe_view.default)
CAST = torch.ops.prims.convert_element_type.default


def take_group_statistics(graph: fx.Graph) -> None:
    for node in static_calls(graph, aten.var_mean.correction):
        with graph.inserting_before(node):
            _take(node)


def _take(node: Any) -> None:
    """Inductor takes a group norm apart, and then its ``var_mean`` goes to our kernel.

    The rest stays Inductor's, which fuses it with the activation and the padding that follow.
    """
    rows, dims = node.args[0].meta["val"], list(node.args[1]) if len(node.args) > 1 else None
    options = dims, node.kwargs.get("correction"), node.kwargs.get("keepdim")
    if rows.dim() != 4 or rows.dtype is not torch.float32 or options != ([2, 3], 0, True):
        return
    source, viewed = node.args[0], False
    while source.target in VIEWS or (source.target is CAST and source.args[1] is torch.float32):
        source, viewed = source.args[0], viewed or source.target in VIEWS
    if source.target is aten.clone.default:  # torch makes the input contiguous, which ours need not be
        source = source.args[0]
    x, (batch, groups, members, _) = source.meta["val"], rows.shape
    if not viewed or x.dim() < 3 or x.shape[:2] != (batch, groups * members):
        return
    large = x.numel() * x.itemsize >= KERNEL.least_bytes
    if x.dtype in native.DTYPES[:3] and large and not native.refusal(x.device):
        node.replace_all_uses_with(call_function(node.graph, OPERATOR, source, groups))
        erase_unused(node)


def _blanks(x: Tensor, groups: int) -> tuple[Tensor, ...]:
    return tuple(x.new_empty(x.shape[0], groups, 1, 1, dtype=torch.float32) for _ in range(2))


def _group_statistics(x: Tensor, groups: int) -> tuple[Tensor, Tensor]:
    """The variance and the mean. With an eps of 0, the kernel's rstd is the variance to the power of -1/2."""
    rstd, mean = _blanks(x, groups)
    with bypass():
        native.operator("norm", x.device)(x, groups, None, None, None, None, True, 0.0, 0.0, None, mean, rstd)
        return rstd.pow_(-2), mean


_SCHEMA = "group_statistics(Tensor x, int groups) -> (Tensor, Tensor)"
OPERATOR = define(_SCHEMA, _group_statistics, _blanks, tag=torch.Tag.flexible_layout)
