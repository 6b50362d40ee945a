"""A recipe says how the calls of one kind are deferred. The functions that write them are in ops/fusible."""

from __future__ import annotations

import math
import pickle
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from repro.fusion.graph import Form, Kind, Node, Pattern, Repeats
from repro.records import Call, TensorSpec, signature
from repro.records.arguments import broadcast

DTYPES = ("float16", "bfloat16", "float32")  # of the calls that are deferred; an operand may also be bool
_NAME = re.compile(r"\b(inverse\()?([a-z_]\w*)(?(1)\)|\b(?!\())")


@dataclass(frozen=True)
class Operand(TensorSpec):
    """A view of a slot. The slots are the call's tensors, and then the results of the steps."""

    slot: int = -1
    pattern: Pattern = ()  # of the slot's value

    def viewed(self, view: Callable[[torch.Tensor], torch.Tensor]) -> Operand:
        """By one of torch's view functions."""
        return replace(self, **vars(TensorSpec.of(view(signature.meta_tensor(self)))))

    def expanded(self, shape: Sequence[int]) -> Operand:
        strides = [stride if size > 1 else 0 for size, stride in zip(self.shape, self.strides, strict=True)]
        return replace(self, shape=tuple(shape), strides=(0,) * (len(shape) - len(strides)) + tuple(strides))

    def sliced(self, dim: int, start: int, length: int, step: int = 1) -> Operand:
        """The step may be 0 or negative."""
        shape, strides = list(self.shape), list(self.strides)
        shape[dim], strides[dim] = length, step * strides[dim]
        offset = self.offset + start * self.strides[dim]
        return replace(self, shape=tuple(shape), strides=tuple(strides), offset=offset)

    @property
    def spec(self) -> TensorSpec:
        return TensorSpec(self.shape, self.strides, self.dtype, self.offset)


class Number(NamedTuple):
    """A Python number in a tensor's place. Its value differs between the calls of a kind."""

    slot: int
    dtype: str


class Defer(NamedTuple):
    """Makes a pending value."""

    node: Node
    slots: list[int]  # of its operands
    numbers: list[tuple[int, float]]  # each the slot of a ``Number``, or -1 and a constant

    @property
    def pickled(self) -> bytes:
        return pickle.dumps(self.node)


class Compute(NamedTuple):
    """Launches the kernels for these values now."""

    slots: list[int]
    destinations: list[int]  # for each, the slot of the argument that it overwrites, or -1


class Run(NamedTuple):
    """Runs the operator itself. Its results get slots. After the last run, no earlier value can be read."""

    changes: list[tuple[int, Any]]  # by position, the arguments that it gets instead
    strides: list[Sequence[int]]  # with which users see each result, whatever its own; empty for no tensor


@dataclass
class Recipe:
    call: str  # the operator, for the summary
    device: torch.device
    slots: int  # so far
    steps: list[Defer | Compute | Run] = field(default_factory=list)
    results: list[Operand | None] = field(default_factory=list)  # each a view of a whole value
    in_place: bool = False  # the result becomes the value of the first argument
    needs_pending: bool = False  # it gains only if an operand is pending, or not in torch's layout
    covers_backward: bool = False  # its backward pass stays guarded after remove()
    largest_number: float = math.inf  # a call with a larger ``Number`` runs at once

    def map(self, formula: str, result: TensorSpec | str, **named: Operand | Number | float) -> Operand:
        """A formula of broadcast operands. kernel.h has its functions, but for ``inverse(number)``.

        The result is rounded to its dtype. Given only that dtype, it is contiguous.
        """
        tensors = {name: x for name, x in named.items() if isinstance(x, Operand)}
        if isinstance(result, str):
            result = TensorSpec.dense(broadcast(*(x.shape for x in tensors.values())) or (), result)
        is_wide = "float64" in (result.dtype, *(x.dtype for x in tensors.values()))
        used = dict.fromkeys(match.groups() for match in _NAME.finditer(formula))
        operands = [name for _, name in used if name in tensors]
        numbers = [(inverse, name) for inverse, name in used if name not in tensors]
        places = [*((None, name) for name in operands), *numbers]
        text = _NAME.sub(lambda match: f"{{{places.index(match.groups())}}}", formula)  # type: ignore[arg-type]
        forms = [
            Form.RECIPROCAL if inverse else Form.DOUBLE if is_wide else Form.FLOAT for inverse, _ in numbers
        ]
        node = Node(Kind.MAP, "", result, formula=text, numbers=tuple(forms))
        views = [tensors[name].expanded(result.shape) for name in operands]
        if len(views) == 1 and views[0].is_laid_out_like(result) and not views[0].offset:
            loses_zeros = views[0].pattern[:1] == (Repeats.ZERO_FRAMES,) and text != "{0}"
            node = node._replace(pattern=() if loses_zeros else views[0].pattern)
        return self._defer(node, views, [named[name] for _, name in numbers])

    def copy(self, x: Operand, result: TensorSpec, pattern: Pattern = ()) -> Operand:
        if not pattern:
            return self.map("x", result, x=x)
        return self._defer(Node(Kind.MAP, "", result, formula="{0}", pattern=pattern), [x])

    def cat(self, parts: Sequence[Operand], dim: int, order: Sequence[int], pattern: Pattern = ()) -> Operand:
        """``order`` is that of the result's dimensions in memory."""
        shape = list(parts[0].shape)
        shape[dim] = sum(part.shape[dim] for part in parts)
        node = Node(
            Kind.CAT, "", TensorSpec.dense(shape, parts[0].dtype, order), dims=(dim,), pattern=pattern
        )
        return self._defer(node, [part for part in parts if part.numel])

    def sums(
        self, terms: Sequence[Operand], dims: Sequence[int], dtype: str, kind: Kind = Kind.SUMS
    ) -> list[Operand]:
        """Of operands of one shape, in float32 or float64. The summed dimensions stay, with size 1."""
        shape, dims = terms[0].shape, sorted(dim for dim in dims if terms[0].shape[dim] > 1)
        if not dims and kind is Kind.SUMS:
            return list(terms)
        count, kept = (
            len(terms) * (1 + (kind is Kind.MOMENTS)),
            [n for dim, n in enumerate(shape) if dim not in dims],
        )
        both = self._defer(Node(kind, "", TensorSpec.dense((count, *kept), dtype), dims=tuple(dims)), terms)
        first = TensorSpec.dense([1 if dim in dims else n for dim, n in enumerate(shape)], dtype)
        return [Operand(first.shape, first.strides, dtype, n * first.numel, both.slot) for n in range(count)]

    def empty(self, spec: TensorSpec) -> Operand:
        return self._defer(Node(Kind.EMPTY, "", spec), [])

    def compute(self, *values: Operand | None, into: Sequence[tuple[Operand, Operand]] = ()) -> None:
        """``into`` has further values, each with a contiguous argument to write it to."""
        slots = [x.slot for x in values if x]
        destinations = [-1] * len(slots) + [argument.slot for _, argument in into]
        self.steps.append(Compute(slots + [x.slot for x, _ in into], destinations))

    def laid_out(self, x: Operand, spec: TensorSpec) -> Operand:
        """For ``run``."""
        return self._defer(Node(Kind.ALIAS, "", spec, formula="{0}"), [x])

    def run(self, call: Call, changes: Mapping[str, Any], results: Sequence[TensorSpec | None]) -> list[Any]:
        names, first = signature.of(call.op).names, self.slots
        self.slots += len(results)
        strides: list[Sequence[int]] = [each.strides if each else () for each in results]
        self.steps.append(Run([(names.index(name), x) for name, x in changes.items()], strides))
        return [each and Operand(**vars(each), slot=slot) for slot, each in enumerate(results, first)]

    def returning(self, *results: Operand | None, reductions: Sequence[Operand] = ()) -> Recipe:
        """``reductions`` are those of the results that are worth storing whenever they are computed."""
        self.results, slot = list(results), self.slots
        for at, step in reversed(list(enumerate(self.steps))):
            slot -= isinstance(step, Defer) + (len(step.strides) if isinstance(step, Run) else 0)
            if isinstance(step, Defer):
                call = self.call if results[0] and slot == results[0].slot else ""
                reduces = any(slot == each.slot for each in reductions)
                self.steps[at] = step._replace(node=step.node._replace(call=call, reduces=reduces))
        return self

    def _defer(self, node: Node, operands: Sequence[Operand], numbers: Sequence[Any] = ()) -> Operand:
        sources = [(x.slot, 0.0) if isinstance(x, Number) else (-1, float(x)) for x in numbers]
        node = node._replace(operands=tuple(x.spec for x in operands))
        self.steps.append(Defer(node, [x.slot for x in operands], sources))
        self.slots += 1
        return Operand(**vars(node.spec), slot=self.slots - 1, pattern=node.pattern)


# It gets a described call, and an empty recipe to fill. It returns None for a call that must run at once, as
# any must that torch refuses.
Writer = Callable[[Call, Recipe], Recipe | None]
writers: dict[str, Writer] = {}


def writes_recipes(*operators: str) -> Callable[[Writer], Writer]:
    def register(writer: Writer) -> Writer:
        writers.update(dict.fromkeys(operators, writer))
        return writer

    return register
