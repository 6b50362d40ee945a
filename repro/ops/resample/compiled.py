"""torch.compile writes an interpolation as index arithmetic, with the kernel's float32 positions."""

from __future__ import annotations

import torch
from torch import Tensor, fx

from repro.ops.resample.filters import FLOAT32_POSITIONS

aten, prims = torch.ops.aten, torch.ops.prims
_CONVERT = prims.convert_element_type.default
_INDEXING = (aten._unsafe_index.Tensor, aten._unsafe_index_put.default, aten.index_put.default)


def widen_positions(graph: fx.Graph) -> None:
    """Compute the positions along a long dimension in float64."""
    from torch.fx.experimental.symbolic_shapes import guard_or_false  # it imports sympy, which is slow

    ranges: dict[fx.Node, set[fx.Node]] = {}  # for a node that is made from ranges alone, those ranges
    long: set[fx.Node] = set()
    for node in graph.nodes:
        tensors = [each for each in node.all_input_nodes if isinstance(each.meta.get("val"), Tensor)]
        if node.target is prims.iota.default:
            ranges[node] = {node}
        elif node.op == "call_function" and tensors and all(each in ranges for each in tensors):
            ranges[node] = set().union(*(ranges[each] for each in tensors))
        elif node.target in _INDEXING:
            for size, index in zip(node.args[0].meta["val"].shape, node.args[1], strict=False):
                if index in ranges and guard_or_false(
                    torch.sym_max(2 * size, index.meta["val"].numel()) > 2 * FLOAT32_POSITIONS
                ):
                    long |= ranges[index]
    positions = [node for node, roots in ranges.items() if roots & long]
    for node in positions:
        narrow = node.meta.get("val")
        if not isinstance(narrow, torch.Tensor) or narrow.dtype is not torch.float32:
            continue
        if node.target is _CONVERT:
            node.update_arg(1, torch.float64)
        node.meta["val"] = narrow.double()
        for user in [each for each in node.users if each not in ranges]:
            with graph.inserting_before(user):
                rounded = graph.call_function(_CONVERT, (node, torch.float32))
            rounded.meta["val"] = narrow
            user.replace_input_with(node, rounded)
