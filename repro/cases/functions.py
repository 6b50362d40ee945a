"""A described call as a function of its operands, and as Python source."""

from __future__ import annotations

import os
import pkgutil
import re
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch

import repro.ops  # noqa: F401 (it fills the table)
from repro.cases.target import Target
from repro.internals.dispatcher import ThreadMode
from repro.oracle import checking, samples
from repro.oracle.table import Reference
from repro.records import Args, Call, Setup, signature
from repro.records.case import Backend
from repro.records.codec import decode
from repro.reproducers.scripts import as_source
from repro.runtime.native import Declined
from repro.runtime.operation import by_overload, operation_for
from repro.runtime.planner import execute

Compute = Callable[[Args], Any]


def resolve(name: str) -> Callable[..., Any]:
    """Import "module:function", also from the current folder, as ``python -m`` would."""
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    function = pkgutil.resolve_name(name)
    if not callable(function):
        raise TypeError(f"{name} is {type(function).__name__}, expected a function")
    return function


def reference_of(call: Call, target: Target) -> Reference | None:
    """The user's own, if the target names one."""
    name = target.reference
    return checking.supplied(call, through(resolve(name), call, target.like)) if name else None


def computation(call: Call, target: Target) -> Compute:
    operation = operation_for(call.op)
    if target.function:
        return through(resolve(target.function), call, target.like)
    if target.backend in ("torch", "guard"):  # not past the hooks: a guard that is on must see the call
        return lambda args: operation.by_torch(Call(call.op, args))
    run = _by_operators if call.is_function else execute
    return lambda args: run(Call(call.op, args), target.backend)


def by_backend(setup: dict[str, Any], backend: Backend, /, **tensors: Any) -> Any:
    """For a script whose subject is one of our backends: the call of an encoded setup, on these tensors."""
    call = decode(Setup, setup).call
    device = next(iter(signature.tensors_of(list(tensors.values())))).device
    call = (
        signature.completed(call) if call.is_function else samples.with_constants(call.but(**tensors), device)
    )
    return computation(call, Target(backend))(call.args.but(**tensors))


def _by_operators(call: Call, backend: str) -> Any:
    with _OnBackend(backend) as mode:
        result = operation_for(call.op).by_torch(call)
    if not mode.used and backend != "auto":
        raise Declined(f"the {backend} backend has no part in {call.op.rpartition('.')[2]}")
    return result


class _OnBackend(ThreadMode):
    """Runs each operator that is in the table on one of our backends."""

    def __init__(self, backend: str) -> None:
        super().__init__()
        self._backend, self.used = backend, False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        own, operation, kwargs = signature.of(func.name()), by_overload.get(func.name()), kwargs or {}
        parts = operation.parts(Call(own.op, own.bind(args, kwargs))) if operation else None
        if not operation or not parts or parts.finish:
            return func(*args, **kwargs)
        try:
            results = tuple(call and execute(call, self._backend) for call in parts.calls)
        except Declined:
            if operation.rules:
                raise
            return func(*args, **kwargs)  # a step on the way, such as the sum of two gradients
        self.used = True
        return results if len(results) > 1 else results[0]


def spelled(call: Call, like: str = "") -> tuple[Sequence[Any], dict[str, Any]]:
    """The arguments for a function with the signature of ``like``, less the keywords that are None."""
    function = operation_for(call.op).function
    positional, keywords = function.arguments(call, like or function.named(call)[1])
    return positional, {name: value for name, value in keywords.items() if value is not None}


def through(function: Callable[..., Any], call: Call, like: str = "") -> Compute:
    """Call a function with the signature of ``like``. A gradient comes from autograd."""

    def forward(args: Args) -> Any:
        positional, keywords = spelled(Call(call.op, args), like)
        return function(*positional, **keywords)

    def compute(args: Args) -> Any:
        if not (name := operation_for(call.op).function.gradient(call)):
            return forward(args)
        leaf = args[name].detach().requires_grad_()
        try:
            result = forward(args.but(**{name: leaf}))
        except RuntimeError:
            result = forward(args)  # if this works, the function only lacks a gradient
        if not getattr(result, "requires_grad", False):
            raise NotImplementedError("the function has no gradient")
        try:
            return torch.autograd.grad(result, leaf, args.grad_output)[0]
        except RuntimeError as error:
            if re.search("no autograd formula|derivative for .* is not implemented", str(error)):
                raise NotImplementedError("the function has no gradient") from error
            raise

    return compute


def expression(call: Call, target: Target) -> tuple[str, str]:
    """The module to import, and the call. A tensor is a variable that has its argument's name."""
    function, ours = operation_for(call.op).function, target.backend in ("split", "native", "auto")
    module, name = target.function.split(":") if target.function else function.named(call)
    if ours and not function.script:
        tensors = ", ".join(f"{name}={name}" for name in dict(call.tensors()))
        return "repro.cases.functions", f"repro.cases.functions.by_backend(SETUP, TARGET, {tensors})"
    args = Args({key: as_source(call, key, x) for key, x in signature.completed(call).args.items()})
    positional, keywords = spelled(Call(call.op, args), target.like if target.function else "")
    module, keywords = ("repro", keywords | {"backend": target.backend}) if ours else (module, keywords)
    arguments = ", ".join([*map(repr, positional), *(f"{key}={value!r}" for key, value in keywords.items())])
    return module, f"{module}.{name}({arguments})"
