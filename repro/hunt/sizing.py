"""Sizing a call so that one of its tensors, or its grid, lands beside a boundary."""

from __future__ import annotations

import bisect
import random
from dataclasses import dataclass, replace

from repro.hunt.guide import Draw, Guide, Traits
from repro.hunt.sketches import call_of, draws_of, is_valid, operations_like, setup_of
from repro.records import FLOATS, ITEMSIZE, Call, Sketch
from repro.records.sketch import REPEATING

LARGE = 2**31 * 0.9  # bytes of one tensor or its padded copy, so "just under" counts too

_GRID_LIMIT = 65535
_TENSOR_SHARE = 0.6  # of the memory; the rest is for workspaces and the check
_GPU_WORK = {1: 6e11, 2: 6e11, 4: 2e11, 8: 5e10, 16: 5e10}  # multiply-adds, by the element's size
_CPU_WORK = {"large": 2e10, "other": 3e7}
_GPU_WARM_UP = 100  # small calls that open a hunt of one operation; only those get real values
_CPU_WARM_UP = 300  # small calls before the first large one, which takes as long as all of them
_PROGRAM_SCALES = {  # by whether there is a GPU
    True: {"large": 10, "grid": 0.5, "medium": 4, "small": 5},
    False: {"grid": 0.2, "medium": 1.5, "small": 8.0},
}
_STRIDES = {"": 2, **dict.fromkeys(REPEATING, 1)}
_MAGNITUDES = {1: 6, 64: 1.5, 2**14: 0.5}  # factors for the values; exp(128) overflows float32


@dataclass(frozen=True)
class Scope:
    """What may be drawn."""

    like: str
    gpu: bool
    memory: int
    dtypes: tuple[str, ...] = ()  # or else those that the operation chooses
    tensors: int = 0  # that a function takes which is like no operation
    compiled: bool = False  # programs


def aim(seed: int, index: int, guide: Guide, scope: Scope, allow_large: bool) -> tuple[Sketch, Traits]:
    """The call number ``index``, and its traits. It depends on nothing but the arguments."""
    rng = random.Random(f"{seed} {index}")
    if scope.gpu:
        scales = {"large": 17, "grid": 1.5, "medium": 0.5, "small": 1}
    else:
        scales = {"large": 0.06 * (index >= _CPU_WARM_UP), "grid": 0.5, "medium": 3.5, "small": 6}
    if scope.gpu and (scope.like or scope.tensors) and index < _GPU_WARM_UP:
        scales = {"medium": 1, "small": 3}
    if scope.compiled:
        scales = _PROGRAM_SCALES[scope.gpu].copy()
    scales["large"] = scales.get("large", 0) * allow_large
    (wanted,) = rng.choices(list(scales), list(scales.values()))
    for scale in [wanted] * 200 + ["small"] * 200:
        draw = guide.draw(rng)
        sketch = _made_unusual(replace(_draw_sketch(draw, scope), seed=rng.randrange(2**20)), draw)
        if scale != "small" and not is_valid(sketch):
            continue
        if scale == "grid":
            sketch = _at_grid_limit(sketch, draw, scope.gpu)
        elif scale != "small":
            sketch = _at_boundary(sketch, draw, scale == "large", scope)
        if scale in ("small", "medium") and _takes_real_values(sketch) and not scope.compiled:
            sketch = sketch.flagged(real=draw.pick("real values", {False: 2, True: 1}))
        if is_valid(sketch) and _fits(call_of(sketch), scope, scale):
            return sketch, {**draw.traits, "scale": scale}
    raise ValueError(f"no call fits in {scope.memory / 2**30:.3g} GiB of memory")


def _draw_sketch(draw: Draw, scope: Scope) -> Sketch:
    """Everything about a call but its size."""
    operations = operations_like(scope.like, scope.tensors, scope.compiled)
    drawn = {next(iter(each.draws.names), ""): each.draws for each in operations if each.draws}
    name = draw.pick("operation", {name: each.share or 1 for name, each in drawn.items()})
    sketch = drawn[name].draw(draw, scope.like, scope.gpu)
    sketch = sketch.with_options(tensors=scope.tensors) if scope.tensors else sketch
    dtype = draw.pick("dtype", dict.fromkeys(scope.dtypes, 1)) if scope.dtypes else sketch.dtype
    return replace(sketch, dtype=dtype)


def _made_unusual(sketch: Sketch, draw: Draw) -> Sketch:
    """Now and then the first tensor gets large values, or elements that share memory if it is only read."""
    if not (is_valid(sketch) and any((setup := setup_of(sketch)).call.tensors())):
        return sketch
    name, first = next(setup.call.tensors())
    is_written = name == "out" or setup.call.op.split(".")[1].endswith("_")
    # An operation that has drawn gaps or an offset takes any strides. A program draws its own.
    if (first.offset or not first.is_dense) and not (is_written or setup.is_program):
        sketch = replace(sketch, layout=draw.pick("strides", _STRIDES) or sketch.layout)
    if _takes_real_values(sketch) and first.dtype in FLOATS and not setup.is_exact:
        magnitude = draw.pick("magnitude", _MAGNITUDES | ({2**14: 0} if first.dtype == "float16" else {}))
        return sketch.with_options(magnitude=magnitude) if magnitude != 1 else sketch
    return sketch


def largest_bytes(call: Call) -> int:
    """Of one tensor, or of its padded copy."""
    return max(draws_of(call).measures(call).values(), default=0) * _itemsize(call)


def _itemsize(call: Call) -> int:
    """A call with no tensor may name its result's dtype."""
    return ITEMSIZE.get(call.dtype or call.args.get("dtype", ""), 4)


def _takes_real_values(sketch: Sketch) -> bool:
    """A backward operator does not: what it reads of its forward pass would no longer fit."""
    backward = "gradient" not in sketch.options and sketch.op.endswith(("_backward", "_backward_data"))
    return sketch.dtype in FLOATS and not backward


def _fits(call: Call, scope: Scope, scale: str) -> bool:
    draws = draws_of(call)
    most = _GPU_WORK[_itemsize(call)] if scope.gpu else _CPU_WORK.get(scale, _CPU_WORK["other"])
    needed = call.stored.bytes + draws.measures(call).get("result", 0) * _itemsize(call)
    return needed <= _TENSOR_SHARE * scope.memory and draws.cost(call, scope.gpu) <= most


def _at_boundary(sketch: Sketch, draw: Draw, large: bool, scope: Scope) -> Sketch:
    rng, call, gpu = draw.rng, call_of(sketch), scope.gpu
    draws = draws_of(call)
    operands = draws.measures(call)
    operand = draw.pick("operand", {name: 1 if "padded" in name else 3 for name in operands})
    # Inductor splits and mixes reductions only from some millions of elements.
    medium = {15: 2, 16: 4, 20: 1, 24: gpu * (8 if scope.compiled else 1)}
    power = draw.pick("boundary", {31: 3, 32: 2 * gpu} if large else medium)
    unit = draw.pick("unit", {"bytes": 1, "elements": 2 if gpu or not large else 0})
    side = draw.pick("side", {"under": 2, "over": 3, "well over": 3})
    goal = 2**power // (_itemsize(call) if unit == "bytes" else 1)
    if side == "well over":
        goal = int(goal * rng.uniform(1.02, 1.4))

    def measure(candidate: Sketch) -> int:
        return draws.measures(call_of(candidate)).get(operand, 0)

    # All the growing axes but one take a random share; that one then finds the boundary.
    *others, last = rng.sample(axes := draws.growing(sketch, operand), len(axes))
    shares = {axis: rng.uniform(0.4, 1) ** 2 for axis in axes}
    shares[last] = max(shares.values())
    growth = max(goal / max(measure(sketch), 1), 1)
    aligned = draw.pick("aligned", {False: 2, True: 1})
    for axis in others:
        size = int(sketch.sizes[axis] * growth ** (shares[axis] / sum(shares.values())))
        sketch = sketch.resized(axis, -(-size // 8) * 8 if aligned else size)
    end = next((16**n for n in range(1, 9) if measure(sketch.resized(last, 16**n)) > goal), 2**36)
    first_over = bisect.bisect_right(range(end), goal, lo=1, key=lambda n: measure(sketch.resized(last, n)))
    return sketch.resized(last, max(first_over - (side == "under"), 1))


def _at_grid_limit(sketch: Sketch, draw: Draw, gpu: bool) -> Sketch:
    """One size is 65,535 blocks of a usual width, or just more."""
    block = draw.pick("block", {1: 4, 8: gpu, 16: gpu, 32: gpu, 64: gpu, 128: gpu})
    size = _GRID_LIMIT * block + draw.rng.choice((0, 1, 1, 2, block + 1))
    if not gpu:
        sketch = replace(sketch, sizes=tuple(min(n, 5) for n in sketch.sizes))
    # A CPU takes groups one by one, which looks like a hang.
    if gpu and sketch.options.get("groups", 1) > 1 and block == 1:
        return sketch.with_options(groups=size)
    return sketch.resized(draw.rng.randrange(len(sketch.sizes)), size)
