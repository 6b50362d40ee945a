"""Permuting copies: ``repro.permute`` and ``repro.transpose``. The guard hooks nothing for them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from repro.oracle import Check, checks, inputs
from repro.records import Args, Call, Flags, Op
from repro.records.sketch import SIZES, Sketch
from repro.runtime import native, overlap
from repro.runtime.arguments import check_alike, check_tensors, dimension
from repro.runtime.labels import formula
from repro.runtime.library import define, is_plain, needs_grad
from repro.runtime.operation import Draw, Fit, Operation, Target, Task, register
from repro.runtime.plan import Plan, execute
from repro.runtime.settings import check_backend
from repro.runtime.split import split
from repro.system.loaded import Stack


class Permute(Operation):
    names = (Op.PERMUTE.value,)
    signatures = ("permute", "transpose")
    share = 0.8

    def fit(self, call: Call, flags: Flags, target: Target | None) -> Fit:
        return Fit("copy")

    def faster_on(self, call: Call, stack: Stack, flags: Flags) -> str | None:
        steps = [call.input.strides[dim] for dim in call.dims or () if call.input.shape[dim] > 1]
        large = call.input.numel * call.input.itemsize >= native.SMALL_BYTES
        return "a large copy that reorders memory" if large and steps != sorted(steps, reverse=True) else None

    def by_torch(self, task: Task) -> Any:
        source, out = _ends(task)
        return out.copy_(source)

    def split(self, task: Task) -> Any:
        source, out = _ends(task)
        return split(formula(lambda x: x, source), out=[out])[0] if out.numel() else out

    def native(self, task: Task, plan: Plan) -> Any:
        source, out = _ends(task)
        native.copy(source, out)
        return out

    def check(self, task: Task, outputs: Sequence[Any]) -> Check:
        return checks.check_copy(task.args.input.permute(task.args.dims), outputs[0])

    def inputs(self, call: Call, device: torch.device, seed: int, near: Mapping[str, Any]) -> Args:
        inputs.fill_any(x := inputs.allocate(call.input, device), 8 * seed)
        return Args(input=x, dims=call.dims)

    def function_of(self, call: Call) -> tuple[str, str]:
        return "torch", "permute"

    def arguments_like(self, task: Task, like: str) -> tuple[Sequence[Any], dict[str, Any]]:
        x, dims = task.args.input, task.args.dims
        moved = [dim for dim, source in enumerate(dims) if dim != source] or [0, 0]
        if like == "transpose" and len(moved) != 2:
            raise ValueError(f"dims {dims} is not a transpose; expected two dimensions to change places")
        return (x, *moved) if like == "transpose" else (x, dims), {}

    def draw(self, draw: Draw, like: str, gpu: bool) -> Sketch:
        rank = draw.pick("dimensions", {2: 3, 3: 3, 4: 2, 5: 1})
        dims = list(range(rank))
        first, second = draw.rng.sample(dims, 2)
        dims[first], dims[second] = second, first
        if like != "transpose" and rank > 2:
            draw.rng.shuffle(dims)
        dtype = draw.pick("dtype", {"uint8": 2, "bfloat16": 3, "float32": 3, "float64": 1, "complex128": 1})
        sizes = tuple(draw.rng.choice(SIZES[: 23 - 3 * rank]) for _ in range(rank))
        layout = draw.pick("layout", {"contiguous": 5, "odd offset": 1, "gaps": 1})
        return Sketch(Op.PERMUTE, dtype, sizes, layout, dims=tuple(dims))

    def build(self, sketch: Sketch) -> Call:
        return Call(Op.PERMUTE, sketch.laid_out(sketch.tensor(*sketch.sizes)), dims=sketch.dims)


def _ends(task: Task) -> tuple[Tensor, Tensor]:
    source, out = task.args.input.permute(task.args.dims), task.args.out
    if out is None:
        return source, source.new_empty(source.shape)
    if overlap.overlaps_itself(out):
        raise ValueError(f"out {tuple(out.shape)} has strides {out.stride()}; expected no shared elements")
    if overlap.overlaps(source, out):
        raise ValueError("out overlaps x; expected separate memory")
    return source, out


def permute(x: Tensor, dims: Sequence[int], *, out: Tensor | None = None, backend: str = "auto") -> Tensor:
    """``x.permute(dims).contiguous()``, and always a copy. ``out`` may have any strides."""
    return _copy(x, _permutation(x, dims, out), out, backend)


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
    plain, recorded = is_plain(x, out), needs_grad(x, out)
    if out is None:
        return _permuted(x, dims, backend) if plain and not recorded else _operator(x, dims, backend)
    check_alike(x=x, out=out)
    if tuple(out.shape) != (shape := tuple([x.shape[dim] for dim in dims])):
        raise ValueError(f"out is {tuple(out.shape)}; expected {shape}")
    if recorded:
        raise ValueError("x or out requires a gradient, which out= cannot give; expected no out")
    if plain:
        torch.autograd.graph.increment_version(_permuted(x, dims, backend, out))
    else:
        _operator_into(x, dims, out, backend)
    return out


def _permuted(x: Tensor, dims: Sequence[int], backend: str, out: Tensor | None = None) -> Tensor:
    return execute(Task(Op.PERMUTE, Args(input=x, dims=tuple(dims), out=out)), backend)  # type: ignore[no-any-return]


def _permute_into(x: Tensor, dims: Sequence[int], out: Tensor, backend: str) -> None:
    _permuted(x, dims, backend, out)


def as_task(name: str, *args: Any, **kwargs: Any) -> Task:
    """The task of a call of one of the public functions, or of torch's, which names ``x`` ``input``."""
    if not args:
        args = (kwargs.pop("x", kwargs.pop("input", None)),)
    return Task(
        Op.PERMUTE,
        Args(input=args[0], dims=(_swap if name == "transpose" else _permutation)(*args, **kwargs)),
    )


_operator: Any = define(
    "permute(Tensor x, int[] dims, str backend) -> Tensor",
    _permuted,
    lambda x, dims, backend: x.new_empty([x.shape[dim] for dim in dims]),
    lambda grad, needs, x, dims, backend: [
        _operator(grad, [dims.index(d) for d in range(len(dims))], backend)
    ],
    batched=lambda mapped, x, dims, backend: _operator(x, [0, *(dim + 1 for dim in dims)], backend),
)
_operator_into = define(
    "permute_into(Tensor x, int[] dims, Tensor(a!) out, str backend) -> ()", _permute_into, lambda *_: None
)
register(Permute())
