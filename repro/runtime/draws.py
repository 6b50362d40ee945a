"""The part of an operation that draws random calls, for hunts, the sweep and property tests."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from repro.internals.dispatcher import has_kernel
from repro.records import Args, Call, Sketch, TensorSpec, signature
from repro.records.sketch import CPU_DTYPES, GPU_DTYPES, REPEATING, SIZES

T = TypeVar("T")


class Draw:
    """The random choices for one call. A hunt steers ``pick`` towards those that reach new kernels."""

    def __init__(self, source: Any, names: Mapping[str, str], like: str, gpu: bool) -> None:
        self._source, self._names, self.rng = source, names, source.rng
        self.like, self.gpu = like, gpu  # the form that was asked for, if any, and the kind of device

    def pick(self, name: str, priors: Mapping[T, float]) -> T:
        return self._source.pick(name, priors)  # type: ignore[no-any-return]

    def dtype(self) -> str:
        return self.pick("dtype", GPU_DTYPES if self.gpu else CPU_DTYPES)

    def sizes(self, rank: int) -> tuple[int, ...]:
        return tuple(self.rng.choice(SIZES[: max(23 - 3 * rank, 5)]) for _ in range(rank))

    def sketch(self, rank: int = 0) -> Sketch:
        """One of the operators, a floating-point dtype, a layout, and so many small sizes."""
        keys = "CUDA" if self.gpu else "CPU", "CompositeExplicitAutograd"
        overloads = {name: signature.of(op).operator.name() for name, op in self._names.items()}
        runs = [name for name, overload in overloads.items() if has_kernel(overload, *keys)]
        name, dtype = self.like or self.pick("operator", dict.fromkeys(runs or self._names, 1)), self.dtype()
        layout = self.pick("layout", {"contiguous": 5, "channels-last": 4, "gaps": 1, "odd offset": 1})
        return Sketch(self._names[name], dtype, self.sizes(rank), layout)

    def along_a_dimension(self, ranks: Mapping[int, float]) -> Sketch:
        """A sketch of one of these ranks, whose option ``dims`` holds one of its dimensions."""
        sketch = self.sketch(self.pick("rank", ranks))
        return sketch.with_options(dims=(self.rng.randrange(len(sketch.sizes)),))


def by_name(*packets: str, **overloads: str) -> dict[str, str]:
    """For ``Draws.names``: those of these operators that this torch has. Some need an overload's name."""
    ops = {name: signature.qualified(name) for name in packets if signature.forms_of(name)}
    return {signature.name_of(name): op + overloads.get(name, "") for name, op in ops.items()}


def passes_meta(call: Call) -> bool:
    """Whether the operator's meta kernel takes the described call. Somebody's own need not have one."""
    own, args = signature.of(call.op), signature.on_meta(call.args)
    args |= {name: getattr(torch, x) for name, x in args.items() if "ScalarType" in own.types[name] and x}
    try:
        own(args)
    except (RuntimeError, ValueError, IndexError, TypeError, AssertionError):
        return not call.op.startswith("aten.")
    return True


def one_tensor(sketch: Sketch) -> Args:
    """The usual example: an input of the sketch's sizes, with its options as the other arguments."""
    return Args(input=sketch.tensor(*sketch.sizes), **sketch.options)


def numbered(sketch: Sketch) -> list[str]:
    return [f"dimension {axis}" for axis in range(len(sketch.sizes))]


@dataclass(frozen=True)
class Draws:
    """The functions of a call get its description, with every argument."""

    names: Mapping[str, str]  # what ``repro hunt --like`` calls each form, and its operator
    sketch: Callable[[Draw], Sketch]  # small random sizes, and options
    # The call of a sketch. If it gives only the arguments, the first tensor then gets the sketch's layout.
    example: Callable[[Sketch], Args | Call] = one_tensor
    share: float = 1.0  # of a hunt's calls, relative to other operations. With 0 it must be asked for.
    accepts: Callable[[Call], bool] = passes_meta  # whether the sizes suit the options
    size_names: Callable[[Sketch], Sequence[str]] = numbered
    results: Callable[[Call], int] = lambda call: max((x.numel for _, x in call.tensors()), default=0)
    # The elements of each tensor that a hunt may aim at a boundary, if not the arguments' and the results'.
    aims: Callable[[Call], dict[str, int]] | None = None
    # The sizes that a hunt may enlarge to get there.
    growing: Callable[[Sketch, str], Sequence[int]] = lambda sketch, aim: range(len(sketch.sizes))
    cost: Callable[[Call, bool], float] = lambda call, gpu: call.stored.work  # its time, in multiply-adds
    simpler: Callable[[Sketch], Iterable[tuple[str, Sketch]]] = lambda sketch: ()  # each with one option less
    strided_sizes: Callable[[Call], Sequence[int]] | None = None  # the sketch's sizes after the stride
    ingredients: Callable[[Call], Iterable[str]] = lambda call: ()  # the names of a program's steps

    def draw(self, source: Any, like: str, gpu: bool) -> Sketch:
        return self.sketch(Draw(source, self.names, like, gpu))

    def build(self, sketch: Sketch) -> Call:
        made = self.example(sketch)
        if isinstance(made, Call) and sketch.layout not in REPEATING:
            return made
        op, args = (made.op, made.args) if isinstance(made, Call) else (sketch.op, made)
        first = next((name for name, x in args.items() if isinstance(x, TensorSpec) and x.numel), None)
        return Call.of(op, **(args | {first: sketch.laid_out(args[first])} if first else args))

    def measures(self, call: Call) -> dict[str, int]:
        if self.aims:
            return self.aims(call)
        sizes = {name: max(spec.span, spec.numel) for name, spec in call.tensors()}
        sizes["result"] = self.results(call)
        return {name: size for name, size in sizes.items() if size}
