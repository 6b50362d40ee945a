"""The pass that keeps calls at risk from Inductor's own kernels, which never reach the dispatcher."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx
from torch._inductor import config
from torch._inductor.custom_graph_pass import CustomGraphPass

import repro
from repro import rules
from repro.intercept.convolutions import conv_args
from repro.intercept.watching import cannot_cover, state
from repro.ops import choice, describe, overrides
from repro.records import Call, Flags, Op

aten = torch.ops.aten
_SETTING = "post_grad_custom_pre_pass"
_PLAIN = (aten.mm.default, aten.bmm.default)
_ADDING = (aten.addmm.default, aten.baddbmm.default)


def _value(node: Any) -> Any:
    return node.meta["val"] if isinstance(node, fx.Node) else node


def _at_risk(op: Op, nodes: tuple[Any, Any], conv_rest: tuple[Any, ...] = ()) -> bool:
    a, b = tensors = [_value(node) for node in nodes]
    stack = choice.stack_of(a.device)
    if not stack.has_gpu:
        return False
    if any(isinstance(n, torch.SymInt) for x in tensors for n in (*x.shape, *x.stride(), x.storage_offset())):
        # A later size may be any. Inductor has kernels of its own for these calls only when it tunes.
        return bool(config.max_autotune or config.max_autotune_gemm or config.coordinate_descent_tuning)
    call: Call = describe.call_of(op, tensors, conv_args(b, conv_rest) if conv_rest else None)
    about = call, stack, Flags.current(), overrides().limit
    return rules.INDUCTOR_MATMUL.applies(*about) or rules.forbidding(*about) is not None


def _replacement(node: fx.Node) -> Any:
    """A function of the node's arguments that reaches the dispatcher, if the node needs one."""
    if node.target in _PLAIN and _at_risk(Op.MATMUL, node.args[:2]):  # type: ignore[arg-type]
        return torch.ops.repro.dispatched.default, (str(node.target), list(node.args), 1.0, 1.0)
    if node.target in _ADDING and _at_risk(Op.MATMUL, node.args[1:3]):  # type: ignore[arg-type]
        scales = (node.kwargs.get(name, 1.0) for name in ("beta", "alpha"))
        return torch.ops.repro.dispatched.default, (str(node.target), list(node.args), *scales)
    if node.target is aten.convolution.default and _at_risk(Op.CONV, node.args[:2], node.args[3:]):  # type: ignore[arg-type]
        return torch.ops.repro.dispatched_convolution.default, node.args
    return None


def _product(name: str, tensors: list[torch.Tensor], beta: Any, alpha: Any) -> torch.Tensor:
    scales = {"beta": beta, "alpha": alpha} if len(tensors) == 3 else {}
    return getattr(aten, name.split(".")[1])(*tensors, **scales)


@functools.cache
def _operators() -> torch.library.Library:
    """Operators that Inductor cannot see into, and that call aten's."""
    library = torch.library.Library("repro", "FRAGMENT")
    library.define("dispatched(str name, Tensor[] tensors, Scalar beta, Scalar alpha) -> Tensor")
    library.define(
        "dispatched_convolution" + str(aten.convolution.default._schema).removeprefix("aten::convolution")
    )
    for name, function in (("dispatched", _product), ("dispatched_convolution", torch.convolution)):
        library.impl(name, function, "CompositeExplicitAutograd")
        torch.library.register_fake(
            f"repro::{name}", lambda *args, function=function: function(*args), lib=library
        )
    return library


class _Pass(CustomGraphPass):
    def __init__(self, earlier: Any) -> None:
        self.earlier = earlier  # the user's own pass, or several, or None

    def _others(self) -> Iterator[Any]:
        yield from self.earlier if isinstance(self.earlier, list | tuple) else filter(None, [self.earlier])

    def __call__(self, graph: fx.Graph) -> None:
        for other in self._others():
            other(graph)
        for node in graph.nodes:
            if found := _replacement(node):
                node.target, node.args = found
                node.kwargs = {}
                # Inductor then hands over the operands in the layouts that they were traced with.
                node.meta["eager_input_vals"] = fx.node.map_arg(node.args, _value), {}

    def uuid(self) -> Any:
        """Part of the key of Inductor's cache. None turns that off, as a pass without one does."""
        others = [other.uuid() if isinstance(other, CustomGraphPass) else None for other in self._others()]
        return (
            all(others) and repr(("repro", repro.__version__, overrides().limit, overrides().stack, others))
        ) or None


_graphs_when_removed = 0


def _graphs() -> int:
    utils = sys.modules.get("torch._dynamo.utils")
    return utils.counters["stats"]["unique_graphs"] if utils else 0


def _set(value: Any) -> None:
    # An assignment reaches only this thread in a recent torch, and backward passes compile on their own.
    config._config[_SETTING].default = value if isinstance(value, _Pass) else None  # type: ignore[attr-defined]
    setattr(config, _SETTING, value)


def install() -> None:
    _operators()
    if not isinstance(current := getattr(config, _SETTING), _Pass):
        _set(_Pass(current))
        if _graphs() != _graphs_when_removed:  # compiled without the pass
            torch.compiler.reset()


def uninstall() -> None:
    global _graphs_when_removed
    if isinstance(current := getattr(config, _SETTING), _Pass):
        _set(current.earlier)
        _graphs_when_removed = _graphs()


def check_in_place() -> None:
    if state.guards and not isinstance(getattr(config, _SETTING), _Pass):
        cannot_cover(
            f"Inductor's {_SETTING} was replaced, so its own kernels are not covered; set it before the guard"
        )
