"""The gradients of ``amin`` and ``amax`` under torch.compile. torch's own kernels need nothing."""

from __future__ import annotations

import torch
from torch import fx

from repro.runtime.nodes import call_function, value_of
from repro.runtime.operation import Compiled, Operation, add

aten = torch.ops.aten


def _round_before_comparing(graph: fx.Graph) -> None:
    """The gradient is divided by the count of inputs that equal the result, which is in half precision.

    Inductor computes those inputs again and leaves them in float32, so that none is equal and the gradient is
    NaN. Reading their bits forces the rounding.
    """
    for node in graph.find_nodes(op="call_function", target=aten.eq.Tensor):
        is_counted = any(user.target in (aten.sum.dim_IntList, aten.sum.default) for user in node.users)
        for source in node.all_input_nodes if is_counted else ():
            dtype = getattr(value_of(source), "dtype", None)
            if dtype in (torch.float16, torch.bfloat16) and torch.Tag.pointwise in getattr(
                source.target, "tags", ()
            ):
                with graph.inserting_before(node):
                    bits = call_function(graph, aten.view.dtype, source, torch.int16)
                    kept = call_function(
                        graph, aten.bitwise_or.Scalar, bits, 0
                    )  # two views alone would cancel
                    node.replace_input_with(source, call_function(graph, aten.view.dtype, kept, dtype))


add(Operation([], compiled=Compiled(mend=_round_before_comparing)))
