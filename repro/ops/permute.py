"""Permuting copies: ``repro.permute`` and ``repro.transpose``. The guard hooks nothing for them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from repro.records import Args, Call, Flags, Sketch
from repro.records.contractions import PERMUTE
from repro.runtime import native, overlap
from repro.runtime.arguments import check_alike, check_tensors, dimension
from repro.runtime.draws import Draw, Draws
from repro.runtime.library import Gradients, Needs, define, is_plain, needs_grad, readers, route
from repro.runtime.native import Fit, Native
from repro.runtime.operation import Function, Operation, Spread, add
from repro.runtime.plan import Plan
from repro.runtime.planner import execute
from repro.runtime.replays import not_again, repeated
from repro.runtime.rows import formula
from repro.runtime.settings import check_backend
from repro.runtime.split import split
from repro.system.loaded import Stack


def _ends(call: Call) -> tuple[Tensor, Tensor]:
    source, out = call.args["input"].permute(call.args["dims"]), call.args.get("out")
    if out is None:
        return source, source.new_empty(source.shape)
    if overlap.overlaps_itself(out):
        raise ValueError(f"out {tuple(out.shape)} has strides {out.stride()}; expected no shared elements")
    if overlap.overlaps(source, out):
        raise ValueError("out overlaps x; expected separate memory")
    return source, out


def _by_torch(call: Call) -> Any:
    source, out = _ends(call)
    return out.copy_(source)


def _split(call: Call) -> Any:
    source, out = _ends(call)
    return split(formula(lambda x: x, [source]), out=[out])[0] if out.numel() else out


def _natively(call: Call, plan: Plan) -> Any:
    source, out = _ends(call)
    native.copy(source, out)
    return out


def _faster_on(call: Call, stack: Stack, flags: Flags) -> str | None:
    steps = [call.args.input.strides[dim] for dim in call.args.dims if call.args.input.shape[dim] > 1]
    large = call.args.input.numel * call.args.input.itemsize >= native.SMALL_BYTES
    return "a large copy that reorders memory" if large and steps != sorted(steps, reverse=True) else None


def _arguments(call: Call, like: str) -> Spread:
    x, dims = call.args.input, call.args.dims
    moved = [dim for dim, source in enumerate(dims) if dim != source] or [0, 0]
    if like == "transpose" and len(moved) != 2:
        raise ValueError(f"dims {dims} is not a transpose; expected two dimensions to change places")
    return (x, *moved) if like == "transpose" else (x, dims), {}


def _sketch(draw: Draw) -> Sketch:
    rank = draw.pick("dimensions", {2: 3, 3: 3, 4: 2, 5: 1})
    dims = list(range(rank))
    first, second = draw.rng.sample(dims, 2)
    dims[first], dims[second] = second, first
    if draw.like != "transpose" and rank > 2:
        draw.rng.shuffle(dims)
    dtype = draw.pick("dtype", {"uint8": 2, "bfloat16": 3, "float32": 3, "float64": 1, "complex128": 1})
    sizes = draw.sizes(rank)
    layout = draw.pick("layout", {"contiguous": 5, "odd offset": 1, "gaps": 1})
    return Sketch(PERMUTE, dtype, sizes, layout).with_options(dims=tuple(dims))


@repeated
def permute(x: Tensor, dims: Sequence[int], *, out: Tensor | None = None, backend: str = "auto") -> Tensor:
    """``x.permute(dims).contiguous()``, and always a copy. ``out`` may have any strides."""
    return _copy(x, _permutation(x, dims, out), out, backend)


@repeated
def transpose(x: Tensor, dim0: int, dim1: int, *, out: Tensor | None = None, backend: str = "auto") -> Tensor:
    """``x.transpose(dim0, dim1).contiguous()``, and always a copy. ``out`` may have any strides."""
    return _copy(x, _swap(x, dim0, dim1, out), out, backend)


def _permutation(x: Tensor, dims: Sequence[int], out: Tensor | None = None) -> tuple[int, ...]:
    check_tensors(x=x, out=out)
    if not isinstance(dims, (tuple, list, range)):
        raise TypeError(f"dims must be a sequence of integers, got {dims!r}")
    if len(dims) != x.dim():
        raise ValueError(f"dims is {tuple(dims)}; expected {x.dim()} of them, one for each dimension")
    order = tuple([dimension(dim, x.dim()) for dim in dims])
    if len(set(order)) != x.dim():
        raise ValueError(f"dims is {tuple(dims)}, which repeats a dimension; expected each once")
    return order


def _swap(x: Tensor, dim0: int, dim1: int, out: Tensor | None = None) -> tuple[int, ...]:
    check_tensors(x=x, out=out)
    first, second = dimension(dim0, x.dim()), dimension(dim1, x.dim())
    return tuple([second if dim == first else first if dim == second else dim for dim in range(x.dim())])


def _copy(x: Tensor, dims: tuple[int, ...], out: Tensor | None, backend: str) -> Tensor:
    check_backend(backend)
    if out is None:
        return _operator(x, dims, backend)  # type: ignore[no-any-return]
    not_again()  # whether the two overlap is no part of a kind
    check_alike(x=x, out=out)
    if tuple(out.shape) != (shape := tuple([x.shape[dim] for dim in dims])):
        raise ValueError(f"out is {tuple(out.shape)}; expected {shape}")
    if needs_grad(x, out):
        raise ValueError("x or out requires a gradient, which out= cannot give; expected no out")
    if is_plain(x, out):
        _copy_into(x, dims, out, backend)
        torch.autograd.graph.increment_version(out)
    else:
        _operator_into(x, dims, out, backend)
    return out


def _copy_into(x: Tensor, dims: Sequence[int], out: Tensor, backend: str) -> None:
    execute(Call(f"{PERMUTE}.out", Args(input=x, dims=tuple(dims), out=out)), backend)


def _read(order: Callable[..., tuple[int, ...]], *args: Any, **kwargs: Any) -> Call:
    """torch's functions name ``x`` ``input``."""
    args = args or (kwargs.pop("x", kwargs.pop("input", None)),)
    return Call(PERMUTE, Args(input=args[0], dims=order(*args, **kwargs)))


def _gradient(grad: Tensor, needs: Needs, x: Any, dims: Sequence[int], backend: str) -> Gradients:
    return [_operator(grad, [dims.index(dim) for dim in range(len(dims))], backend)]


_operator: Any = route(
    "permute(Tensor x, int[] dims, str backend) -> Tensor",
    lambda x, dims, backend: Call(PERMUTE, Args(input=x, dims=tuple(dims))),
    lambda x, dims, backend: ([x.shape[dim] for dim in dims], False),
    backward=_gradient,
    batched=lambda mapped, x, dims, backend: _operator(x, [0, *(dim + 1 for dim in dims)], backend),
)
_operator_into = define(
    "permute_into(Tensor x, int[] dims, Tensor(a!) out, str backend) -> ()", _copy_into, lambda *_: None
)
readers[permute] = readers[torch.permute] = readers[Tensor.permute] = partial(_read, _permutation)
readers[transpose] = readers[torch.transpose] = readers[Tensor.transpose] = partial(_read, _swap)

_PARAMETERS = {"permute": "input dims", "transpose": "input dim0 dim1"}
_NAMES, _OPERATORS = dict.fromkeys(_PARAMETERS, PERMUTE), [PERMUTE, f"{PERMUTE}.out"]
_DRAWS = Draws(_NAMES, _sketch, share=0.8, accepts=lambda call: True, results=lambda call: 0)
_FUNCTION = Function(lambda call: ("torch", "permute"), _arguments, _PARAMETERS, script="permute.py.jinja")
_KERNEL = Native(lambda *_: Fit("copy"), _natively, _faster_on)
add(Operation(_OPERATORS, (), _split, _KERNEL, _DRAWS, function=_FUNCTION, by_torch=_by_torch, hooked=False))
