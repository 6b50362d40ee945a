"""The pass that keeps calls at risk from Inductor's own kernels, which never reach the dispatcher.

Under ``fast=True`` it also makes the rewrites of fusion.py.
"""

from __future__ import annotations

import functools
import re
from typing import Any

import torch
from torch import Tensor, fx
from torch._inductor import config
from torch._inductor.custom_graph_pass import CustomGraphModulePass

import repro
from repro.intercept import fusion, inductor
from repro.intercept.nodes import value_of
from repro.intercept.state import cannot_cover
from repro.internals.dispatcher import tree_leaves
from repro.records import Flags
from repro.runtime import signature
from repro.runtime.contractions import SumOfProducts
from repro.runtime.operation import Operation, by_overload, operation_for, operations
from repro.runtime.plan import describe, stack_of
from repro.runtime.settings import overrides
from repro.system import native

_REVISION = 7  # of this pass, for Inductor's cache
_CONV_BACKWARD = "aten::convolution_backward"
_library = torch.library.Library("repro", "FRAGMENT")


@functools.cache
def _opaque(overload: str) -> Any:
    """An operator that Inductor cannot see into, and that calls the given one through the dispatcher."""
    operator, name = signature.of(overload).operator, "dispatched_" + re.sub(r"\W+", "_", overload)

    def call(*args: Any, **kwargs: Any) -> Any:
        with torch.profiler.record_function("repro::dispatched"):
            return operator(*args, **kwargs)

    schema = str(operator._schema).partition("(")[2]
    if overload == _CONV_BACKWARD:  # Inductor's C++ wrapper cannot pass an optional list
        schema = schema.replace("[]? bias_sizes", "[] bias_sizes")
    _library.define(f"{name}({schema}")
    _library.impl(name, call, "CompositeExplicitAutograd")
    torch.library.register_fake(
        f"repro::{name}", lambda *args, **kwargs: operator(*args, **kwargs), lib=_library
    )
    return getattr(torch.ops.repro, name).default


def _opaque_operators() -> dict[str, Any]:
    """Code from a cache names these, so they are defined by the time that its key is known."""
    forms = {
        name: signature.of(name)
        for name, operation in by_overload.items()
        if operation.rules and _exists(name)
    }
    return {name: _opaque(name) for name, form in forms.items() if not form.operator._schema.is_mutable}


def _exists(overload: str) -> bool:
    return bool(torch._C._dispatch_has_kernel(overload))


def _at_risk(operation: Operation, overload: str, args: Any, kwargs: Any) -> bool:
    tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
    if not tensors or not (stack := stack_of(tensors[0].device)).has_gpu:
        return False
    numbers = [
        *tree_leaves((args, kwargs)),
        *(n for x in tensors for n in (*x.shape, *x.stride(), x.storage_offset())),
    ]
    if any(isinstance(n, torch.SymInt) for n in numbers):
        # A later size may be any. The C++ wrapper calls torch's kernels directly, and tuning writes its own.
        tunes = config.max_autotune or config.max_autotune_gemm or config.coordinate_descent_tuning
        return bool(config.cpp_wrapper or (tunes and isinstance(operation, SumOfProducts)))
    description = operation.describe(overload, signature.of(overload).bind(args, kwargs))
    calls = [describe(task) for task in description.tasks if task] if description else []
    rules = [
        (rule, call)
        for call in calls
        for rule in (*operation_for(call.op).rules, *operation_for(call.op).compiled_rules)
    ]
    return any(rule.applies(call, stack, Flags.current(), overrides().limit) for rule, call in rules)


def _must_hide(overload: str, args: Any, kwargs: Any) -> bool:
    """A call that cannot be judged here is left to the hook, which will see it with its real tensors."""
    try:
        return _at_risk(by_overload[overload], overload, args, kwargs)
    except Exception:
        return True


class GuardPass(CustomGraphModulePass):
    def __init__(self, earlier: CustomGraphModulePass | None) -> None:
        self.earlier = earlier

    def __call__(self, module: fx.GraphModule) -> None:
        if self.earlier:
            self.earlier(module)
        if not (mode := inductor.mode()):
            return
        if mode == "fast":
            fusion.fuse(module.graph)
        opaque = _opaque_operators()
        for node in module.graph.nodes:
            values = fx.node.map_arg((node.args, node.kwargs), value_of)
            overload = node.target.name() if isinstance(node.target, torch._ops.OpOverload) else ""
            if overload in opaque and _must_hide(overload, *values):
                node.target = opaque[overload]
                if overload == _CONV_BACKWARD and node.args[3] is None:
                    node.update_arg(3, [])
                    values = fx.node.map_arg((node.args, node.kwargs), value_of)
                node.meta["eager_input_vals"] = (
                    values  # so the operands keep the layouts that they were traced with
                )
            elif getattr(node.target, "_inductor_lowering_function", False) and _is_large(
                (values, value_of(node))
            ):
                cannot_cover(
                    f"Inductor has fused a large call into {node.target.__name__}, which is not covered"
                )

    def uuid(self) -> Any:
        """Part of the keys of Inductor's and AOTAutograd's caches: all that steers this pass."""
        theirs = self.earlier.uuid() if self.earlier else None
        if not (mode := inductor.mode()):
            return theirs  # as with no guard
        rules = [rule.name for each in operations for rule in (*each.rules, *each.compiled_rules)]
        machine = stack_of(torch.device("cpu"))  # the keys have the GPU already
        about = (
            (repro.__version__, _REVISION, mode, sorted(_opaque_operators()), rules),
            (inductor.settings(), machine.cudnn),
            mode == "fast" and (native.available(), native.architectures()),
            theirs,
        )
        return repr(about)


def _is_large(values: Any) -> bool:
    sizes = [x.numel() for x in tree_leaves(values) if isinstance(x, Tensor)]
    return any(isinstance(size, int) and size >= overrides().limit for size in sizes)
