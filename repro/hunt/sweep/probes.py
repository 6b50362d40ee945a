"""The sweep's calls. Each probe is one form of an operator, in one layout, at a few sizes."""

from __future__ import annotations

import math
import random
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import partial

from repro.hunt.guide import Guide
from repro.hunt.sketches import call_of, is_valid, miniature, operations_like, setup_of
from repro.ops.safe import forms
from repro.ops.safe.forms import WIDTH, Variant
from repro.oracle import checking
from repro.records import ITEMSIZE, Args, Argument, Call, Setup, Sketch, TensorSpec, signature
from repro.records.calls import family
from repro.records.signature import Signature
from repro.runtime.draws import Draws
from repro.runtime.operation import Operation
from repro.runtime.rules import GRID, SizeRule

LAYOUTS = ("contiguous", "expanded", "strided")
_DTYPES = ("bfloat16", "float32", "int16", "bool")  # a probe takes the first that its operator has
_PERIOD = 14  # rows of the small call. No power of two is a multiple of it, so a wrapped offset shows.
_PAST = 33 / 32  # of a limit
_PAST_GRID = 8 * GRID + 17  # since some kernels take 8 rows with one block
_MOST_STRIDE = 4
_DRAWS = 40  # of random calls, from which an operator's options and dtypes are taken
_MOST_WORK = 2e12  # multiply-adds of one call

Dtypes = tuple[str, ...]
Choice = tuple[Setup, tuple[Setup, ...]]  # a small call, and the large ones, of which the largest comes first


@dataclass(frozen=True)
class Probe:
    name: str  # such as "flip rows expanded"
    choices: tuple[Choice, ...]  # one for each dtype to try
    periodic: bool = False  # the large calls' inputs may be the small call's, repeated
    required: bool = False  # the list of safe operators rests on it, so torch must take its small call

    @property
    def operator(self) -> str:
        """Without its form, such as "add"."""
        return _operator(self.name)


def _operator(title: str) -> str:
    return family(f"aten.{title.split()[0]}")


def probes(gpu: bool, limit: int, dtypes: Dtypes = (), names: Collection[str] = ()) -> list[Probe]:
    """Of the named operators, or of all. ``limit`` stands for 2^31."""
    found = [
        probe
        for form in forms.forms("CUDA" if gpu else "CPU")
        if not names or family(form.op) in names
        for variant in forms.variants(form)
        for layout in LAYOUTS
        if (probe := _of_safe_form(form, variant, layout, limit, dtypes or _DTYPES))
    ]
    for operation in operations_like(""):
        for like in operation.draws.names if operation.draws else ():
            if not names or _operator(like) in names:
                found += _of_table(operation, like, gpu, limit, dtypes)
    return found


def operators(gpu: bool) -> set[str]:
    """The names that ``probes`` knows. This is quick, as it makes no call."""
    drawn = (like for each in operations_like("") if each.draws for like in each.draws.names)
    return {family(form.op) for form in forms.forms("CUDA" if gpu else "CPU")} | set(map(_operator, drawn))


def _laid_out(layout: str, *shape: int, dtype: str) -> TensorSpec:
    dense = TensorSpec.dense(shape, dtype)
    if layout == "strided":
        return replace(dense, strides=tuple(2 * step for step in dense.strides))
    if layout == "expanded" and len(shape) > 1:  # along its rows, or along the shortest dimension
        dim = 0 if shape[0] == 2 else len(shape) - 1
        strides = TensorSpec.dense((*shape[:dim], 1, *shape[dim + 1 :]), dtype).strides
        return replace(dense, strides=(*strides[:dim], 0, *strides[dim + 1 :]))
    return dense


def _call(form: Signature, variant: Variant, layout: str, dtype: str, rows: int) -> Call:
    make = partial(_laid_out, layout, dtype=dtype)
    args = forms.completed(form, variant.arguments(rows, make), rows, make)
    if layout == "expanded":  # nothing may write to such a tensor
        dense = _call(form, variant, "contiguous", dtype, rows).args
        args = Args({name: dense[name] if name in form.updated else x for name, x in args.items()})
    outs = dict.fromkeys(form.outs, TensorSpec.dense((0,), dtype))
    return Call.of(form.op, **args, **outs)


def _sizes(limit: int, itemsizes: set[int]) -> list[int]:
    """The counts of elements at which their offsets, or those of their bytes, reach 2^31 and 2^32."""
    return sorted({edge // size for edge in (limit, 2 * limit) for size in {1, *itemsizes}}, reverse=True)


def _of_safe_form(form: Signature, variant: Variant, layout: str, limit: int, dtypes: Dtypes) -> Probe | None:
    name = family(form.op)
    near = forms.NEAR | forms.NEAR_BY_FAMILY.get(name.removesuffix("_backward"), {})
    choices = []
    for dtype in dtypes:
        small = _call(form, variant, layout, dtype, _PERIOD)
        if layout != "contiguous" and small == _call(form, variant, "contiguous", dtype, _PERIOD):
            return None
        itemsizes = {ITEMSIZE[dtype]} | {x.itemsize for _, x in small.tensors() if x.numel > 2 * WIDTH}
        per_period = _PERIOD * WIDTH * (2 if layout == "strided" else 1)  # the gaps count
        counts = [_PERIOD * math.ceil(size * _PAST / per_period) for size in _sizes(limit, itemsizes)]
        values = tuple(Argument(*each) for each in near.items() if each[0] in dict(small.tensors()))
        large = (Setup(_call(form, variant, layout, dtype, n), near=values) for n in dict.fromkeys(counts))
        choices.append((Setup(small, near=values), tuple(large)))
    random_draws = checking.is_random(small)
    title = " ".join(filter(None, [small.stored.function, variant.name, layout]))
    return Probe(title, tuple(choices), variant.periodic and not random_draws, layout == "contiguous")


def _of_table(operation: Operation, like: str, gpu: bool, limit: int, dtypes: Dtypes) -> Iterator[Probe]:
    """Each size in turn past a launch's grid, and the first size past each limit that no size rule covers.

    float32 comes first, since it passes 2^32 bytes before it has the 2^31 elements of such a rule.
    """
    draws, rule = operation.draws, next((x for x in operation.rules if isinstance(x, SizeRule)), None)
    assert draws is not None
    for layout in ("contiguous", "channels-last"):
        if not (drawn := _small_sketch(draws, like, gpu, layout)):
            continue
        if layout != "contiguous" and setup_of(drawn) == setup_of(replace(drawn, layout="contiguous")):
            continue
        # Not every kernel refuses a dtype that it lacks: cuDNN's attention reads float32 as half precision.
        wide = {each.dtype for each in _draws(draws, like, gpu, layout)} & {"float32"}
        sketches = [replace(drawn, dtype=each) for each in dtypes or dict.fromkeys((*wide, drawn.dtype))]
        for axis, name in enumerate(draws.size_names(drawn)):
            pairs = [(each, _past_grid(draws, miniature(each, (2, 3)), axis, limit)) for each in sketches]
            if long := tuple((setup_of(a), (setup_of(b),)) for a, b in pairs if _can_run(draws, gpu, b)):
                yield Probe(f"{like} long {name} {layout}", long)
        if rule:
            found = (_under_size_rule(draws, rule, each, gpu, limit) for each in sketches)
            if choices := [(small, large) for small, large in filter(None, found) if large]:
                yield Probe(f"{like} {layout}", tuple(choices), periodic=True)


def _past_grid(draws: Draws, sketch: Sketch, axis: int, limit: int) -> Sketch:
    """The result's size passes it too, where a stride makes that the smaller."""
    size = min(_PAST_GRID, limit // 8)
    large = sketch.resized(axis, size)
    if draws.strided_sizes and is_valid(large):
        outputs = draws.strided_sizes(call_of(large))[axis]
        large = sketch.resized(axis, size * min(math.ceil(size / outputs), _MOST_STRIDE))
    return large


def _under_size_rule(draws: Draws, rule: SizeRule, sketch: Sketch, gpu: bool, limit: int) -> Choice | None:
    if not (wide := _widened(draws, sketch, limit)):
        return None
    period = _largest(draws, wide)
    counts = (math.ceil(size * _PAST / period) for size in _sizes(limit, {ITEMSIZE[sketch.dtype]}))
    sketches = (wide.resized(0, wide.sizes[0] * count) for count in counts)
    setups = (setup_of(each) for each in sketches if _can_run(draws, gpu, each))
    uncovered = (x for x in setups if not rule.matches(signature.completed(x.call), x.flags, limit))
    return setup_of(wide), tuple(uncovered)


def _draws(draws: Draws, like: str, gpu: bool, layout: str) -> Iterator[Sketch]:
    for seed in range(_DRAWS):
        yield draws.draw(Guide().draw(random.Random(f"{like} {layout} {seed}")), like, gpu)


def _small_sketch(draws: Draws, like: str, gpu: bool, layout: str) -> Sketch | None:
    for drawn in _draws(draws, like, gpu, layout):
        sketch = replace(drawn, layout=layout, sizes=tuple(range(3, 3 + len(drawn.sizes))), benchmark=False)
        if is_valid(sketch) and sketch.dtype != "float64":
            return sketch
    return None


def _largest(draws: Draws, sketch: Sketch) -> int:
    return max(draws.measures(call_of(sketch)).values())


def _widened(draws: Draws, sketch: Sketch, limit: int) -> Sketch | None:
    """With larger samples, so that a large call does not need more of them than a grid holds."""
    if len(sketch.sizes) == 1:
        return sketch
    axes = range(1, len(sketch.sizes))
    for step in range(64):
        if _largest(draws, sketch) * GRID > 4 * limit * sketch.sizes[0]:
            break
        axis = axes[-1 - step % len(axes)]
        sketch = sketch.resized(axis, 2 * sketch.sizes[axis])
    return sketch if is_valid(sketch) else None


def _can_run(draws: Draws, gpu: bool, sketch: Sketch) -> bool:
    return is_valid(sketch) and draws.cost(call_of(sketch), gpu) <= _MOST_WORK
