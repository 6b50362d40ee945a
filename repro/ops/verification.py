"""``repro.verify``: check a result, given the function and the arguments that made it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from repro.internals.compiler import uncompiled
from repro.internals.dispatcher import tree_leaves, tree_map_only
from repro.internals.threads import bypass, interrupt_safe
from repro.ops import subjects
from repro.oracle import CannotCheck, Check, checking
from repro.records import Call
from repro.records.contractions import CONV
from repro.runtime.library import readers
from repro.system.misuse import name_of


@interrupt_safe
def verify(op: Callable[..., Any], result: Any, /, *args: Any, **kwargs: Any) -> Check:
    """Is ``result`` what ``op(*args, **kwargs)`` should give, and if not, where is it wrong?

    ``op`` is one of repro's operations, or any of torch's. Its kernel is never run. For one that works in
    place, give its arguments as they were before. A call that cannot be judged raises a ValueError.
    """
    name = name_of(op := uncompiled(op))
    if not callable(op):
        raise TypeError(f"op is {name}; expected a function, its result and its arguments")
    if isinstance(op, torch.nn.Module) and subjects.has_layers(op) and list(op.parameters()):
        raise TypeError(
            f"verify takes one call or one layer, and {name} has layers of its own. "
            "For a whole model, run it inside `with repro.audit():`"
        )
    kwargs = {key: value for key, value in kwargs.items() if key not in ("backend", "out")}
    results = [x.detach() for x in tree_leaves(result) if isinstance(x, Tensor)]
    if not results:
        raise TypeError(f"result is {type(result).__name__}, expected a tensor")
    for x in (*results, *tree_leaves((args, kwargs))):
        if isinstance(x, Tensor) and x.is_meta:
            raise ValueError(f"cannot verify {name}: an input is a meta tensor, expected one with values")
    if isinstance(op, torch.nn.Module):  # as arguments, its weights too go to the reference in float64
        weights = dict((*op.named_parameters(), *op.named_buffers()))
        op, args, kwargs = functools.partial(torch.func.functional_call, op), (weights, args, kwargs), {}
    args, kwargs = tree_map_only(Tensor, Tensor.detach, (args, kwargs))
    try:
        with bypass():
            if op in readers:
                return _check(subjects.read(op, args, kwargs), results[0])
            return checking.check_function(op, results, args, kwargs)
    except (TypeError, RuntimeError, CannotCheck) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"cannot verify {name}: {error}") from error


def _check(call: Call, result: Tensor) -> Check:
    if call.op != CONV or result.dim() == call.args.input.dim():
        return checking.check(call, [result])
    check = checking.check(call, [result[None]])  # it was called with no batch
    first, last = (index and index[1:] for index in (check.first, check.last))
    return replace(check, shape=check.shape[1:], cell=check.cell[1:], first=first, last=last)
