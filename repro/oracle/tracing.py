"""From a Python function to its operators: to list their calls, or to run them by their definitions."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from repro.internals.dispatcher import ThreadMode, has_kernel, tree_leaves, tree_map_only
from repro.oracle import definitions, effects  # noqa: F401 (the definitions fill the table)
from repro.oracle.boxes import Sizes
from repro.oracle.interpreter import Interpreter
from repro.oracle.lazy import Evaluation
from repro.oracle.primitives import PRIMITIVES
from repro.oracle.table import references
from repro.oracle.twins import TWINS
from repro.records import Call, signature


class OnKernels(ThreadMode):
    """Takes apart the operators that are made of others, and gives each remaining call to ``run``."""

    def run(self, call: Call, kernel: Callable[[], Any]) -> Any:
        raise NotImplementedError

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        own, kwargs = signature.of(func.name()), kwargs or {}
        if has_kernel(func.name(), "CompositeImplicitAutograd"):
            with self:
                return func.decompose(*args, **kwargs)
        return self.run(Call(own.op, own.bind(args, kwargs)), lambda: func(*args, **kwargs))


class Recorder(OnKernels):
    """Views are real. Every other operator is noted, and gives meta tensors."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self.last: list[Any] = []  # the results of the last one

    def run(self, call: Call, kernel: Callable[[], Any]) -> Any:
        own = signature.of(call.op)
        if not signature.computes(own.operator.name()):
            return kernel()
        self.calls.append(call)
        args = signature.on_meta(call.args)
        result = own(args.but(device="meta") if "device" in args else args)
        self.last = tree_leaves(result)
        return result


def traced(op: Callable[..., Any], args: Any, kwargs: Any) -> tuple[list[Call], list[tuple[int, Sizes]]]:
    """The calls, and for each result of the last one that the function returns as it is, its place and shape.

    A tensor that an earlier call computes is a meta tensor in the later ones. Tracing ends at an operator
    whose results' shapes depend on values.
    """
    returned = []
    with contextlib.suppress(NotImplementedError), torch.no_grad(), Recorder() as recorder:
        returned = tree_leaves(op(*args, **kwargs))
    places = [(i, tuple(x.shape)) for x in returned for i, y in enumerate(recorder.last) if x is y]
    return recorder.calls, places


class ByDefinition(OnKernels):
    """Runs an operator by its definition, unless the interpreter has a quicker stand-in for it."""

    def run(self, call: Call, kernel: Callable[[], Any]) -> Any:
        own, found = signature.of(call.op), references.get(call.family)
        plain = call.family in TWINS or call.family in PRIMITIVES or own.schema.is_mutable
        plain = plain or not signature.tensors_of(call.args)
        if plain or not (found and found.definition and found.where(call.args)):
            return kernel()
        try:
            blanks = own(signature.on_meta(call.args))
        except NotImplementedError:  # its result's size depends on values
            return kernel()
        device = signature.tensors_of(call.args)[0].device
        results = tree_map_only(Tensor, lambda x: torch.zeros_like(x, device=device), blanks)
        outputs = found.comparable(call, effects.outputs(call, results))
        evaluation = Evaluation(device, Interpreter(), outputs)
        pairs = zip(outputs, found.definition(call.family, call.args, evaluation), strict=False)
        computed = [(x, array.whole()) for x, array in pairs if array and x is not None and x.numel()]
        for result, values in computed:
            result.copy_(values.reshape(result.shape))
        return results


def by_definitions(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call the function, with the oracle's definitions in place of torch's kernels."""
    with ByDefinition():
        return function(*args, **kwargs)
