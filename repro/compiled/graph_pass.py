"""The pass that keeps calls at risk from Inductor's own kernels, which never reach the dispatcher.

Under ``fast=True`` it also makes the operations' rewrites.
"""

from __future__ import annotations

import functools
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx

from repro.compiled import modes
from repro.intercept.state import cannot_cover
from repro.internals import compiler, hooks
from repro.internals.dispatcher import tree_leaves
from repro.records import Call, Flags, signature
from repro.runtime.nodes import value_of
from repro.runtime.operation import Operation, by_overload, operation_for, operations
from repro.runtime.planner import describe, stack_of
from repro.runtime.settings import overrides
from repro.system import native

_library = torch.library.Library("repro", "FRAGMENT")


def _optional_lists(overload: str) -> dict[int, str]:
    """Inductor's C++ wrapper cannot pass those, so an empty list stands for None."""
    own = signature.of(overload)
    return {at: name for at, name in enumerate(own.names) if f"[]? {name}," in str(own.schema)}


@functools.cache
def _opaque(overload: str) -> Any:
    """An operator that Inductor cannot see into, and that calls the given one through the dispatcher."""
    operator, name = signature.of(overload).operator, "dispatched_" + re.sub(r"\W+", "_", overload)

    def call(*args: Any, **kwargs: Any) -> Any:
        with torch.profiler.record_function("repro::dispatched"):
            return operator(*args, **kwargs)

    schema = str(signature.of(overload).schema).partition("(")[2]
    for argument in _optional_lists(overload).values():
        schema = schema.replace(f"[]? {argument}", f"[] {argument}")
    _library.define(f"{name}({schema}")
    _library.impl(name, call, "CompositeExplicitAutograd")
    torch.library.register_fake(
        f"repro::{name}", lambda *args, **kwargs: operator(*args, **kwargs), lib=_library
    )
    return getattr(torch.ops.repro, name).default


def _opaque_operators() -> dict[str, Any]:
    """Code from a cache names these, so they are defined by the time that its key is known."""
    ruled = [name for name, operation in by_overload.items() if operation.rules]
    return {name: _opaque(name) for name in ruled if not signature.of(name).schema.is_mutable}


def _at_risk(operation: Operation, overload: str, args: Any, kwargs: Any) -> bool:
    tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
    if not tensors or not (stack := stack_of(tensors[0].device)).has_gpu:
        return False
    numbers = [
        *tree_leaves((args, kwargs)),
        *(n for x in tensors for n in (*x.shape, *x.stride(), x.storage_offset())),
    ]
    if any(isinstance(n, torch.SymInt) for n in numbers):
        # A later size may be any, so the call is hidden if the hook would not see it otherwise.
        return compiler.skips_the_dispatcher(for_products=operation.compiled.has_templates)
    own = signature.of(overload)
    parts = operation.parts(Call(own.op, own.bind(args, kwargs)))
    calls = [describe(call) for call in parts.calls if call] if parts else []
    rules = [
        (rule, call)
        for call in calls
        for rule in (*operation_for(call.op).rules, *operation_for(call.op).compiled.rules)
    ]
    return any(rule.applies(call, stack, Flags.current(), overrides().limit) for rule, call in rules)


def _must_hide(overload: str, args: Any, kwargs: Any) -> bool:
    """A call that cannot be judged here is left to the hook, which will see it with its real tensors."""
    try:
        return _at_risk(by_overload[overload], overload, args, kwargs)
    except Exception:
        return True


def run(graph: fx.Graph) -> None:
    if not modes.is_guarded():
        return
    for operation in operations:
        if operation.compiled.mend:
            operation.compiled.mend(graph)
        if modes.mode() == "fast" and operation.compiled.rewrite:
            operation.compiled.rewrite(graph)
    opaque = _opaque_operators()
    for node in graph.nodes:
        overload, values = hooks.overload_of(node.target), fx.node.map_arg((node.args, node.kwargs), value_of)
        if overload in opaque and _must_hide(overload, *values):
            node.target = opaque[overload]
            for index in _optional_lists(overload):
                node.update_arg(index, node.args[index] or [])
            # With these, Inductor gives the operands the layouts that they were traced with.
            node.meta["eager_input_vals"] = fx.node.map_arg((node.args, node.kwargs), value_of)
        elif compiler.is_fused_pattern(node.target) and _is_large((values, value_of(node))):
            cannot_cover(f"Inductor has fused a large call into {node.target.__name__}, which is not covered")


def cache_key() -> str | None:
    """All that steers this pass, for the keys of the compiler's caches. None with no watcher."""
    if not (mode := modes.mode()):
        return None
    rules = [rule.name for each in operations for rule in (*each.rules, *each.compiled.rules)]
    cudnn = stack_of(torch.device("cpu")).cudnn  # the keys have the GPU already
    kernels = mode == "fast" and (native.available(), native.architectures())
    return repr(
        (_hash_of_repro(), mode, sorted(_opaque_operators()), rules, modes.settings(), cudnn, kernels)
    )


@functools.cache
def _hash_of_repro() -> str:
    return compiler.hash_of_files(Path(__file__).parents[1].rglob("*.py"))


def _is_large(values: Any) -> bool:
    sizes = [x.numel() for x in tree_leaves(values) if isinstance(x, Tensor)]
    return any(isinstance(size, int) and size >= overrides().limit for size in sizes)
