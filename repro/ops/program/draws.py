"""Random programs.

A sketch's steps suit any sizes. In the place of an input they have its form and dtype, such as "row:int32",
and the step's main operand always comes first.
"""

from __future__ import annotations

import functools
import itertools
import random
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F

from repro.ops.program.steps import INTEGERS, KINDS, Step, fields, inputs, source
from repro.oracle.inputs import fill_integers
from repro.records import FLOATS, Call, Sketch, TensorSpec, signature
from repro.records.functions import PROGRAM
from repro.records.sketch import REPEATING
from repro.runtime.draws import Draw, Draws
from repro.runtime.operation import Function, Operation, add

_SHARES = {"arithmetic": 4, "pointwise": 3, "view": 2, "reduction": 2.5, "norm": 1.5, "lookup": 1.5}  # else 1
_DTYPES = {"float32": 5, "bfloat16": 2, "float16": 2, "float64": 1, "int64": 1, "int32": 1, "uint8": 0.5}
_LITERALS: dict[str, tuple[Any, ...]] = {
    "dim": (0, 1, 2, -1, -1),
    "n": (1, 2, 3),
    "size": (1, 2, 3, 5, 7),
    "flag": (False, True),
    "factor": (0.5, 1.5, 2.0, 3.0),
    "number": (2, 3, -3, 7, 0.5, -1.25, 1000, 65537, 10**9 + 7, 2**31 - 1),
    "floating": FLOATS,
    "integer": ("int64", "int32", *INTEGERS),
}
# For each field that is an operand: where it may come from. The forms of a new input are in ``_shape``.
_NEW = {"full": 1, "row": 1, "column": 1, "scalar": 0.5}
_TENSOR = {**_NEW, "earlier": 2, "chunk": 2, "arange": 1, "constant": 1}
_OPERANDS: dict[str, dict[str, float]] = {
    "new": _NEW,
    "tensor": _TENSOR,
    "y": {**_TENSOR, "number": 1},
    "same": {"full": 2, "main": 1, "earlier": 0.5},
    "table": {"table": 1},
}
_INDICES = ("index", "line", "places")
# Their meta kernels take any dtype.
_ON_FLOATS = {"gelu", "silu", "softplus", "hardswish", "var", "logcumsumexp"}
_ON_FLOATS |= {*KINDS["norm"], *KINDS["window"]}
_ON_INTEGERS = {"bitwise_and", "bitwise_xor", "shift", "wrap"}
_LOOKUPS = 37  # the length of an index
_WORK = 50  # for each element of each value. It keeps a large program, with its checks, within the memory.


def _shape(form: str, x: tuple[int, ...], dim: int) -> tuple[int, ...]:
    """Of a new input, beside a main operand of the shape ``x``."""
    shapes = {"row": x[-1:], "column": (*x[:-1], 1), "scalar": (), "table": (4, *x[-1:])}
    return (shapes | {"index": (_LOOKUPS,), "line": x[dim : dim + 1]}).get(form, x)


class _Builder:
    """Runs a sketch's steps on meta tensors, to learn the shapes of the inputs that they need."""

    def __init__(self, sketch: Sketch) -> None:
        first = sketch.laid_out(sketch.tensor(*sketch.sizes))
        self.inputs, self.below, self.steps = {"x0": first}, [0], list[Step]()
        self.values: dict[str, Any] = {"x0": signature.meta_tensor(first)}
        self._skipped: dict[str, str] = {}  # the main operand of each such step, which stands for its result

    def _known(self, word: str) -> str:
        return self._skipped.get(word.partition("[")[0], word)

    def skip(self, step: Step) -> None:
        self._skipped[step.result] = self._known(step.words[0])

    def take(self, step: Step) -> bool:
        """Add the step, unless torch refuses it."""
        main, *others = map(self._known, step.words)
        x, new, below = self.values[main], dict[str, TensorSpec](), []
        words = dict(zip([name for name in fields(step.name) if name != "x"], others, strict=True), x=main)
        dim = int(words.get("dim", 0)) % max(x.dim(), 1)
        for name, word in (words | {"dim": str(dim)} if "dim" in words else words).items():
            form, _, dtype = word.partition(":")
            words[name] = f"x{len(self.inputs) + len(new)}" if dtype else word
            if dtype:  # a new input
                new[words[name]] = TensorSpec.dense(_shape(form, tuple(x.shape), dim), dtype)
                below.append((*x.shape, 1)[dim] if form in _INDICES else 0)
        step = step._replace(words=[words[name] for name in fields(step.name)])
        try:
            values = self.values | {name: signature.meta_tensor(spec) for name, spec in new.items()}
            values[step.result] = result = eval(step.expression(), {"torch": torch, "F": F}, values)
        except Exception:  # meta kernels raise errors of every type
            return False
        unfit = _ON_INTEGERS if x.is_floating_point() else _ON_FLOATS
        if step.name in unfit or 0 in getattr(result, "shape", ()):
            return False
        self.values, self.inputs, self.below = values, self.inputs | new, self.below + below
        self.steps.append(step)
        return True


@functools.lru_cache(maxsize=256)
def _example(sketch: Sketch) -> Call:
    """A step is left out if the shrinker has dropped it, or if it does not suit these sizes."""
    built, options = _Builder(sketch), sketch.options
    for step in map(Step.parse, options.steps):
        if step.result in options.dropped or not built.take(step):
            built.skip(step)
    flags = {name: True for name in ("backward", "dynamic") if name in options}
    below = {"below": built.below} if any(built.below) else {}
    return Call.of(PROGRAM, **built.inputs, steps=[*map(str, built.steps)], **below, **flags)


def _drawn_steps(name: str, built: _Builder, rng: random.Random, number: int) -> list[Step]:
    """A step of this name, after any that make its operands. Results count from ``number``."""
    tensors = [each for each, x in built.values.items() if torch.is_tensor(x) and each[0] == "t"]
    main = rng.choice(["x0", *tensors][-1 if rng.random() < 0.85 else 0 :])
    own, steps = str(built.values[main].dtype).removeprefix("torch."), list[Step]()

    def added(name: str) -> str:
        words = [main, *(word(field) for field in fields(name) if field != "x")]
        steps.append(Step(f"t{number + len(steps)}", name, words))
        return steps[-1].result

    def word(field: str) -> str:
        if field in _LITERALS:
            return str(rng.choice(_LITERALS[field]))
        if field in _INDICES:
            return f"{field}:{rng.choice(('int32', 'int64'))}"
        dtype = own if rng.random() < 0.7 else rng.choice([*_DTYPES, "int8", "bool"])
        (way,) = rng.choices(list(_OPERANDS[field]), list(_OPERANDS[field].values()))
        if way == "chunk":  # steps share one table, as the blocks of a diffusion transformer do
            table = next((x.result for x in (*built.steps, *steps) if x.name == way), None)
            return f"{table or added(way)}[{rng.randrange(4)}]"
        if way == "earlier":
            return rng.choice(["x0", *tensors])
        if way == "main":
            return main
        return added(way) if way in KINDS["source"] else word(way) if way == "number" else f"{way}:{dtype}"

    added(name)
    return steps


def _sketch(draw: Draw) -> Sketch:
    rng, dtype, rank = draw.rng, draw.pick("dtype", _DTYPES), draw.pick("rank", {1: 1, 2: 3, 3: 3, 4: 4})
    layouts = {"contiguous": 8, "channels-last": 2, "gaps": 1, "odd offset": 1, **dict.fromkeys(REPEATING, 1)}
    sketch = Sketch(PROGRAM, dtype, draw.sizes(rank), draw.pick("layout", layouts)).flagged(
        backward=dtype in FLOATS and draw.pick("backward", {False: 3, True: 2}),
        dynamic=draw.pick("dynamic", {False: 3, True: 1}),
    )
    shares = {kind: _SHARES.get(kind, 1) for kind in KINDS}
    shares["write"] *= not ("backward" in sketch.options or sketch.layout in REPEATING)
    built, steps, length = _Builder(sketch), list[Step](), rng.randint(2, 8)
    while len(steps) < length:
        shares["source"] = 3 * (not steps)  # later it would leave the earlier steps with no reader
        (kind,) = rng.choices(list(shares), list(shares.values()))
        name = rng.choice([name for name in KINDS[kind] if name != "chunk"])
        if len(steps) + len(drawn := _drawn_steps(name, built, rng, len(steps) + 1)) <= 8:
            steps += itertools.takewhile(built.take, drawn)
    return sketch.with_options(steps=tuple(map(str, steps)), dropped=())


def _simpler(sketch: Sketch) -> Iterator[tuple[str, Sketch]]:
    for step in map(Step.parse, reversed(sketch.options.steps)):
        dropped = tuple(sorted({*sketch.options.dropped, step.result}))
        yield f"no {step.name}", sketch.with_options(dropped=dropped)
    yield "no gradients", sketch.without("backward")
    yield "static shapes", sketch.without("dynamic")


@functools.lru_cache(maxsize=256)
def _elements(call: Call) -> list[int]:
    """Of each input and each step's result."""
    values = dict(signature.on_meta(call.args))
    for step in map(Step.parse, call.args.steps):
        values[step.result] = eval(step.expression(), {"torch": torch, "F": F}, values)
    return [x.numel() for x in values.values() if torch.is_tensor(x)]


def _prepare(call: Call, seed: int) -> None:
    """``below`` has a bound for each input that holds indices. The last index is the largest."""
    for at, name in enumerate(inputs(call)):
        x, bound = call.args[name], (call.args.get("below") or [0] * (at + 1))[at]
        if bound:
            fill_integers(x, seed + 2 * at, 0, bound)
            x[(-1,) * x.dim()] = bound - 1
        elif not x.is_floating_point() and x.dtype is not torch.bool:
            fill_integers(x, seed + 2 * at, -100 * x.is_signed(), 100)


_DRAWS = Draws(
    {},
    _sketch,
    _example,
    share=0,
    accepts=lambda call: any(Step.parse(step).name != "chunk" for step in call.args.steps),
    aims=lambda call: {"input": max(call.args.x0.span, call.args.x0.numel), "result": max(_elements(call))},
    cost=lambda call, gpu: _WORK * sum(_elements(call)) * (2 if call.args.get("backward") else 1),
    simpler=_simpler,
    ingredients=lambda call: [Step.parse(step).name for step in call.args.steps],
)
_FUNCTION = Function(
    lambda call: ("torch", "compile(program)"),
    lambda call, like: ([call.args[name] for name in inputs(call)], {}),
    script="program/reproducer.py.jinja",
    source=source,
)
add(Operation([PROGRAM], draws=_DRAWS, function=_FUNCTION, prepare=_prepare, hooked=False))
