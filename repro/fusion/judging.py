"""Has the oracle judge the results of a plan. It gets the graph as a program of torch's own operators."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from repro.fusion.graph import Form, Kind, Layout, Node, Pending, Request
from repro.oracle import programs
from repro.oracle.programs import Program, Result, Step
from repro.records import Args, Call, TensorSpec
from repro.reproducers.drafts import Draft
from repro.reproducers.programs import in_operators, of_program

_STEP = "fused"  # as a step's operator: one node of the graph
_AS_IN_TORCH = ("abs", "sqrt", "rsqrt", "exp", "expm1", "log", "log1p", "sin", "cos", "tanh", "erf", "pow")


def faults(
    request: Request, inputs: Mapping[int, Any], results: Sequence[tuple[int, Tensor, Layout]], mends: bool
) -> Iterator[tuple[str, Callable[[], Draft]]]:
    """``inputs`` has the bytes of each stored value, and the numbers of each pending one.

    Each fault comes with the draft of its script. With ``mends``, a wrong result is overwritten.
    Raises ``CannotCheck``.
    """
    program = _program(request, inputs)
    for index, memory, layout in results:
        value = request.values[index]
        if not isinstance(value, Pending) or value.node.kind is Kind.EMPTY or _reads_empty(request, index):
            continue
        stored = _in_order(memory, value.node.spec.dtype, layout, value.node.spec.numel)
        own, got = program.only_for(index), stored.flatten()
        if programs.differing(own, {index: got}, True) and not (check := programs.check(own, index, got)).ok:
            if mends:
                stored.copy_(own.results([index])[index].view(stored.shape))
            yield check.summary(), functools.partial(_draft, own, index)


def _draft(program: Program, index: int) -> Draft:
    listed, last = in_operators(program, index)
    return of_program(listed, [last], is_fused=True, is_dynamic=False)


def _reads_empty(request: Request, index: int) -> bool:
    value = request.values[index]
    return isinstance(value, Pending) and (
        value.node.kind is Kind.EMPTY
        or any(_reads_empty(request, source) for source in {x for x, _ in value.reads})
    )


def _in_order(memory: Tensor, dtype: str, layout: Layout, numel: int | None = None) -> Tensor:
    """A view of a stored value, whose ``flatten()`` has its elements by their addresses."""
    itemsize = getattr(torch, dtype).itemsize
    values = memory[: len(memory) // itemsize * itemsize].view(getattr(torch, dtype))
    axes = sorted(layout, key=lambda axis: -axis.stride)
    return (
        values.as_strided([x.size for x in axes], [x.stored_stride for x in axes]) if axes else values[:numel]
    )


def _program(request: Request, inputs: Mapping[int, Any]) -> Program:
    steps, stored = {}, {}
    for index, value in enumerate(request.values):
        if not isinstance(value, Pending):
            continue
        for view, (source, _) in zip(value.node.operands, value.reads, strict=True):
            if not isinstance(read := request.values[source], Pending):
                stored[source] = _in_order(inputs[source], view.dtype, read.layout).flatten()
        dtype, sources = getattr(torch, value.node.spec.dtype), [Result(source) for source, _ in value.reads]
        steps[index] = Step(_STEP, Args(index=index, sources=sources, dtype=dtype), dtype)

    def execute(call: Call) -> Tensor:
        value, sources = request.values[call.args["index"]], call.args.sources
        assert isinstance(value, Pending)
        offsets = [offset for _, offset in value.reads]
        operands = list(map(_viewed, sources, value.node.operands, offsets))
        device, spec = torch.device("cpu" if request.gpu is None else request.gpu), value.node.spec
        device = sources[0].device if sources else device
        result = _evaluated(value.node, operands, inputs[call.args["index"]], call.args.dtype, device)
        return result.to(call.args.dtype).expand(spec.shape).permute(spec.order).flatten()

    return Program(steps, stored, execute)


def _viewed(values: Tensor, view: TensorSpec, offset: int) -> Tensor:
    backwards = [dim for dim, stride in enumerate(view.strides) if stride < 0]
    offset += view.offset + sum(view.strides[dim] * (view.shape[dim] - 1) for dim in backwards)
    found = values.contiguous()[offset:].as_strided(view.shape, [abs(stride) for stride in view.strides])
    return found.flip(backwards) if backwards else found


def _evaluated(
    node: Node, operands: list[Tensor], numbers: Sequence[float], dtype: torch.dtype, device: torch.device
) -> Tensor:
    wide = torch.float64 if torch.float64 in (dtype, *(x.dtype for x in operands)) else torch.float32
    if node.kind is Kind.CAT:
        return torch.cat(operands, node.dims[0])
    operands = [x.to(wide) for x in operands]
    if node.kind in (Kind.SUMS, Kind.MOMENTS):
        terms = operands if node.kind is Kind.SUMS else [operands[0], operands[0].square()]
        return torch.stack([x.sum(node.dims) if node.dims else x for x in terms])

    def tensor(x: Tensor | float) -> Tensor:
        return torch.as_tensor(x, dtype=wide, device=device)

    def rounding(name: str) -> Callable[[Tensor], Tensor]:
        return lambda x: tensor(x).to(getattr(torch, name)).to(wide)

    names: dict[str, Any] = {name: getattr(torch, name) for name in _AS_IN_TORCH}
    names |= {name: rounding(name) for name in ("float16", "bfloat16", "float32")}
    names |= {"boolean": rounding("bool"), "quick_exp": torch.exp, "quick_inverse": torch.reciprocal}
    names["fma"] = lambda x, y, z: x * y + z
    names["fmax"], names["fmin"] = (
        lambda x, y: torch.fmax(x, tensor(y)),
        lambda x, y: torch.fmin(x, tensor(y)),
    )
    names["where"] = lambda test, x, y: torch.where(test != 0, tensor(x), tensor(y))
    given = [
        tensor(x).reciprocal() if form is Form.RECIPROCAL else tensor(x)
        for x, form in zip(numbers, node.numbers, strict=True)
    ]
    names["x"] = values = [*operands, *given]
    # The formula is our own text, from a recipe.
    return tensor(eval(node.formula.format(*(f"x[{n}]" for n in range(len(values)))), names))
