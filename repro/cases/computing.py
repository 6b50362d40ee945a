"""A described call as a function of its operands."""

from __future__ import annotations

import dataclasses
import functools
import os
import pkgutil
import sys
from collections.abc import Callable
from typing import Any

import torch

from repro.cases.target import Target, signature_of, trailing_arguments
from repro.oracle import Operands
from repro.records import Call, Op

Compute = Callable[[Operands], torch.Tensor]


def resolve(name: str) -> Callable[..., Any]:
    """Import "module:function", also from the current folder, as ``python -m`` would."""
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    function = pkgutil.resolve_name(name)
    if not callable(function):
        raise TypeError(f"{name} is {type(function).__name__}, expected a function")
    return function


def computation(call: Call, target: Target) -> Compute:
    if target.function:
        return through(resolve(target.function), call, target.like or signature_of(call))
    if target.backend in ("torch", "guard"):
        return functools.partial(_by_torch, call)
    from repro import ops

    return lambda operands: ops.run(call, **vars(operands), backend=target.backend)


def through(function: Callable[..., Any], call: Call, like: str) -> Compute:
    """Call a function with the signature of ``like``. A gradient comes from autograd."""
    trailing = trailing_arguments(call, like)

    def compute(operands: Operands) -> Any:
        x, w, bias = operands.input, operands.weight, operands.bias
        if w is None:
            return function(x, *trailing)
        if call.conv is None:
            return function(x, w.t(), bias) if like == "linear" else function(x, w)
        if call.op is Op.CONV:
            return function(x, w, bias, *trailing)
        x = x.detach().requires_grad_(call.op is Op.CONV_GRAD_INPUT)
        w = w.detach().requires_grad_(call.op is Op.CONV_GRAD_WEIGHT)
        output = function(x, w, bias, *trailing)
        return torch.autograd.grad(output, x if x.requires_grad else w, operands.grad_output)[0]

    return compute


def _by_torch(call: Call, operands: Operands) -> torch.Tensor:
    """Not through ``repro.vendor``: a guard that is on must see these calls."""
    x, w, bias = operands.input, operands.weight, operands.bias
    if call.dims is not None:
        return x.permute(call.dims).clone(memory_format=torch.contiguous_format)
    assert w is not None
    if call.conv is None:
        if bias is not None and (w.dim(), bias.dim()) == (2, 1):
            return torch.nn.functional.linear(x, w.t(), bias)
        return x @ w if bias is None else x @ w + bias
    arguments = dataclasses.astuple(call.conv)
    if call.op is Op.CONV:
        return torch.convolution(x, w, bias, *arguments)
    mask = [call.op is Op.CONV_GRAD_INPUT, call.op is Op.CONV_GRAD_WEIGHT, False]
    gradients = torch.ops.aten.convolution_backward(operands.grad_output, x, w, None, *arguments, mask)
    return gradients[mask.index(True)]
