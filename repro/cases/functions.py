"""A described call as a function of its operands."""

from __future__ import annotations

import os
import pkgutil
import sys
from collections.abc import Callable
from typing import Any

import torch

import repro.ops  # noqa: F401 (it fills the table)
from repro.cases.target import Target
from repro.records import Args, Call
from repro.runtime.operation import Task, operation_for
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


def computation(call: Call, target: Target) -> Compute:
    operation = operation_for(call.op)
    if target.function:
        return through(resolve(target.function), call, target.like or operation.function_of(call)[1])
    if target.backend in ("torch", "guard"):  # not past the hooks: a guard that is on must see the call
        return lambda args: operation.by_torch(Task(call.op, args))
    return lambda args: execute(Task(call.op, args), target.backend)


def through(function: Callable[..., Any], call: Call, like: str) -> Compute:
    """Call a function with the signature of ``like``. A gradient comes from autograd."""
    operation = operation_for(call.op)

    def compute(args: Args) -> Any:
        if leaf := operation.gradient_of(Task(call.op, args)):
            args = args.but(**{leaf: args[leaf].detach().requires_grad_()})
        positional, keywords = operation.arguments_like(Task(call.op, args), like)
        result = function(*positional, **keywords)
        return torch.autograd.grad(result, args[leaf], args.grad_output)[0] if leaf else result

    return compute
