"""A call of one of torch's functions, such as "F.softmax", and the slabs on which it can be checked."""

from __future__ import annotations

import functools
import pkgutil
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from repro.oracle.table import Reference
from repro.oracle.tracing import by_definitions
from repro.records import Args, Call, Cut, signature
from repro.records.functions import ANY_FUNCTION, FUNCTIONS, POINTWISE, function_name, module_of


def function_of(call: Call) -> Callable[..., Any]:
    if call.op == ANY_FUNCTION:
        raise NotImplementedError("torch has no such function; expected --op and --reference")
    return pkgutil.resolve_name(f"{module_of(call.op)}:{function_name(call.op)}")  # type: ignore[no-any-return]


def arguments(call: Call) -> Sequence[Any]:
    """In the function's order."""
    if call.op == ANY_FUNCTION:
        return [x for name, x in call.args.items() if name.startswith("input")]
    values = [call.args.get(name, default) for name, default in FUNCTIONS[function_name(call.op)].items()]
    return [values[:2], values[2]] if call.op == "torch.cat" else values


def run(call: Call) -> Any:
    """Its result, or the gradient of the argument that ``gradient`` names."""
    if not (leaf := call.args.get("gradient")):
        return function_of(call)(*arguments(call))
    call = call.but(**{leaf: call.args[leaf].detach().requires_grad_()})
    with torch.enable_grad():
        result = function_of(call)(*arguments(call))
        return torch.autograd.grad(result, call.args[leaf], call.args.grad_output)[0]


def forward_on_meta(call: Call) -> Tensor:
    return run(Call(call.op, signature.on_meta(call.args.but(gradient=None))))  # type: ignore[no-any-return]


def first(args: Args) -> Any:
    return args.query if "query" in args else args.input


def free_dimensions(call: Call) -> list[int]:
    """Those of the first tensor along which the function treats each slice by itself."""
    args, name, rank = call.args, function_name(call.op), len(first(call.args).shape)
    if name in POINTWISE or call.op == ANY_FUNCTION:
        return list(range(rank))
    if "dim" in args:
        return [dim for dim in range(rank) if dim != args.dim % rank]
    if "target" in args:
        return [0, *range(2, rank)] if rank > 1 else []
    if line := args.get("normalized_shape"):
        return list(range(rank - (1 if isinstance(line, int) else len(line))))
    if "kernel_size" in args or "output_size" in args:
        return list(range(rank - int(name[-2])))
    if "pad" in args or "query" in args:
        return list(range(rank - (len(args.pad) // 2 if "pad" in args else 2)))
    return {"group_norm": [0], "grid_sample": [0], "batch_norm": [1]}.get(name, [0, 1])


def cut(call: Call) -> Cut:
    args, free, is_loss = call.args, free_dimensions(call), "target" in call.args
    own: list[Hashable] = [dim if dim in free else None for dim in range(len(first(args).shape))]
    labels: dict[str, Sequence[Hashable]] = {}
    for name, x in args.items():
        if isinstance(x, Tensor):
            by_channel, shared = "running_mean" in args and x.dim() == 1, name in ("weight", "bias")
            labels[name] = [1] if by_channel else [None] * x.dim() if shared else own[len(own) - x.dim() :]
    if is_loss and args.target.dim() < len(own):
        labels["target"] = [*own[:1], *own[2:]][: args.target.dim()]
    return Cut(labels[args.gradient] if args.gradient else [] if is_loss else own, averaged=is_loss, **labels)


def reference(call: Call) -> Reference:
    """torch's own function in float64, with the oracle's definitions for its operators."""
    args = call.args
    scores = min(args.query.shape[-2], args.key.shape[-2]) / args.key.shape[-1] if "query" in args else 1
    function = functools.partial(by_definitions, run)
    return Reference(function=function, cut=cut, temporaries=max(scores, 1), judged=(), roundings=8)
