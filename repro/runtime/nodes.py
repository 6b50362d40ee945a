"""Reading and rewriting the nodes of Inductor's graphs."""

from __future__ import annotations

from typing import Any

from torch import Tensor, fx

from repro.internals.compiler import example_of, fake_mode_of, is_erased
from repro.internals.dispatcher import tree_leaves
from repro.records import TensorSpec
from repro.runtime.planner import stack_of
from repro.runtime.settings import overrides


def value_of(node: Any) -> Any:
    """The fake tensor that stands for a node's result."""
    return node.meta.get("val")


def is_static_on_gpu(node: Any) -> bool:
    x = value_of(node)
    return isinstance(x, Tensor) and all(type(n) is int for n in x.shape) and stack_of(x.device).has_gpu


def static_calls(graph: fx.Graph, operator: Any) -> list[Any]:
    """Those on a GPU whose first argument has a static shape."""
    return [node for node in graph.nodes if node.target is operator and is_static_on_gpu(node.args[0])]


def is_large(node: Any) -> bool:
    """Whether it has a tensor whose offsets pass 32 bits. Inductor compiles again once one does."""
    for x in [x for x in tree_leaves(value_of(node)) if isinstance(x, Tensor)]:
        spec = TensorSpec(tuple(map(example_of, x.shape)), tuple(map(example_of, x.stride())), "")
        if max(spec.numel, spec.span) >= overrides().limit - 1:
            return True
    return False


def call_function(graph: fx.Graph, operator: Any, *args: Any) -> fx.Node:
    node, values = graph.call_function(operator, args), fx.node.map_arg(args, value_of)
    with fake_mode_of(values):
        node.meta["val"] = operator(*values)
    return node


def erase_unused(node: fx.Node) -> None:
    if not node.users and node.op == "call_function" and not is_erased(node) and not node.is_impure():
        sources = node.all_input_nodes
        node.graph.erase_node(node)
        for source in sources:
            erase_unused(source)
