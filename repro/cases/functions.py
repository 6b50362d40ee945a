"""A described call as a function of its operands."""

from __future__ import annotations

import os
import pkgutil
import re
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch

import repro.ops  # noqa: F401 (it fills the table)
from repro.cases import functional
from repro.cases.references import Referenced
from repro.cases.target import Target
from repro.records import Args, Call
from repro.runtime.operation import Operation, Task, operation_for
from repro.runtime.plan import execute

Compute = Callable[[Args], Any]


def resolve(name: str) -> Callable[..., Any]:
    """Import "module:function", also from the current folder, as ``python -m`` would."""
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    function = pkgutil.resolve_name(name)
    if not callable(function):
        raise TypeError(f"{name} is {type(function).__name__}, expected a function")
    return function


def operation_of(op: str) -> Operation:
    """One of the table, or one of torch's functions."""
    return functional.BY_OP.get(op) or operation_for(op)


def judge_of(call: Call, target: Target) -> Operation:
    """The operation whose ``check`` says what is right."""
    operation = operation_of(call.op)
    if not target.reference:
        return operation
    return Referenced(operation, through(resolve(target.reference), call, _like(call, target)))


def _like(call: Call, target: Target) -> str:
    return target.like or operation_of(call.op).function_of(call)[1]


def computation(call: Call, target: Target) -> Compute:
    operation = operation_of(call.op)
    if target.function:
        return through(resolve(target.function), call, _like(call, target))
    if target.backend in ("torch", "guard"):  # not past the hooks: a guard that is on must see the call
        return lambda args: operation.by_torch(Task(call.op, args))
    if isinstance(operation, functional.Function):
        return lambda args: operation.by_backend(Task(call.op, args), target.backend)
    return lambda args: execute(Task(call.op, args), target.backend)


def spelled(operation: Operation, task: Task, like: str) -> tuple[Sequence[Any], dict[str, Any]]:
    """The arguments of a user's function, which need not take the keywords that are None."""
    positional, keywords = operation.arguments_like(task, like)
    return positional, {name: value for name, value in keywords.items() if value is not None}


def through(function: Callable[..., Any], call: Call, like: str) -> Compute:
    """Call a function with the signature of ``like``. A gradient comes from autograd."""
    operation = operation_of(call.op)

    def forward(args: Args) -> Any:
        positional, keywords = spelled(operation, Task(call.op, args), like)
        return function(*positional, **keywords)

    def compute(args: Args) -> Any:
        if not (name := operation.gradient_of(Task(call.op, args))):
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
