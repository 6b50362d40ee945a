"""``arange``, ``linspace`` and ``logspace``. They reach the guard in their ``out=`` form."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from repro.records import Args, Call, Sketch, TensorSpec, signature
from repro.records.calls import family
from repro.runtime.draws import Draw, Draws, by_name
from repro.runtime.native import Declined
from repro.runtime.operation import Operation, add, by_operator
from repro.runtime.rules import size_rule
from repro.runtime.split import Axes, Box, Kernel, length, per_element, split
from repro.runtime.splitter import on_meta, write

_TEMPORARIES = 8
_FORMS = {"arange": ".start_out", "linspace": ".out", "logspace": ".out"}  # all others call these


def _numbers(args: Args) -> list[Any]:
    """The start, the end and the step."""
    values = args.get("start", 0), args.end, args.get("step", 1)
    return [x.item() if isinstance(x, Tensor) else complex(x) if isinstance(x, str) else x for x in values]


def _progression(args: Args) -> tuple[Any, Any]:
    """The first value and the step. A logspace has these as exponents."""
    start, end, step = _numbers(args)
    return start, (end - start) / max(args.steps - 1, 1) if "steps" in args else step


def _count(start: Any, end: Any, step: Any) -> int:
    return int(-((start - end) // step) if _whole(start, end, step) else math.ceil((end - start) / step))


def _whole(*numbers: Any) -> bool:
    return all(isinstance(x, int) for x in numbers)


def _spaced_integers(args: Args) -> Axes:
    """As torch's kernels make them: from whole ends towards the middle, on a GPU in float32."""
    out, count = args.out, args.steps
    start, end = int(args.start), int(args.end)
    dtype = torch.float32 if out.is_cuda else torch.float64

    def rounded(x: Any) -> Tensor:
        return torch.as_tensor(x, dtype=torch.float64, device=out.device).to(dtype).double()

    step = rounded(rounded(end - start) / rounded(max(count - 1, 1)))

    def compute(box: Box, _: Kernel) -> Sequence[Tensor]:
        places = torch.arange(box["place"].start, box["place"].stop, device=out.device)
        front = places < max(count // 2, 1)
        distances = rounded(torch.where(front, places, places + 1 - count))
        values = torch.addcmul(torch.where(front, rounded(start), rounded(end)), step, distances).to(dtype)
        return [torch.pow(values.new_tensor(args.base), values) if "base" in args else values]

    return Axes({"place": count}, [["place"]], compute, per_element(_TEMPORARIES), torch.float64)


def _results(call: Call) -> int:
    """The largest count of any torch. An older one drops an int64 range's fractions before it counts."""
    if "steps" in (args := call.args):
        return int(args.steps)
    try:
        start, end, step = _numbers(args)
        drops = str(args.out.dtype).endswith("int64") and int(step)
        return max(0, _count(start, end, step), _count(int(start), int(end), int(step)) if drops else 0)
    except (ArithmeticError, ValueError, TypeError):  # torch refuses it
        return 0


def _split(call: Call) -> Any:
    args, blanks = call.args, on_meta(call)
    if args.out.dim() > 1 and args.out.numel():
        raise Declined("only a range in a vector can be split")
    (start, step), count, dtype = _progression(args), blanks[0].numel(), args.out.dtype
    if "steps" in args and not (dtype.is_floating_point or dtype.is_complex):
        by_operator(call.but(steps=2, out=args.out.new_empty(2)))  # which may refuse it
        return write(call, blanks, lambda into: split(_spaced_integers(args), out=into))
    if "steps" in args and dtype not in (torch.float32, torch.complex64, torch.complex128):
        dtype = torch.float64  # the kernel counts its steps in the result's dtype
    elif not dtype.is_floating_point and "step" in args:
        start, step = int(start), int(step)
        if not step:
            raise Declined("a range of integers whose step is under 1 cannot be split")

    def compute(box: Box, kernel: Kernel) -> Sequence[Tensor]:
        size, first, target = length(box["place"]), start + step * box["place"].start, kernel.into[0]
        assert target is not None
        if "steps" in args:
            end = args.end if box["place"].stop == count > 1 else first + step * (size - 1)
            first = end if size == 1 else first
        else:
            end = first + step * (size if _whole(first, step) else size - 0.5)
        direct = target.dtype == dtype and target.is_contiguous()
        part = target if direct else target.new_empty(size, dtype=dtype)
        signature.of(call.op)(args.but(start=first, end=end, steps=size, out=part))
        return [part]

    axes = Axes({"place": count}, [["place"]], compute, per_element(1), dtype)
    return write(call, blanks, lambda into: split(axes, out=into))


def _sketch(draw: Draw) -> Sketch:
    sketch = draw.sketch(1)
    dtypes = {"float32": 3, "float64": 1, "int64": 2 * (family(sketch.op) == "arange")}
    sketch = replace(sketch, dtype=draw.pick("range dtype", dtypes))
    return sketch.with_options(start=draw.rng.randint(-3, 3), step=draw.rng.choice((1, 1, 2, -1)))


def _example(sketch: Sketch) -> Args:
    (count,), start, step = sketch.sizes, sketch.options.start, sketch.options.step
    out = TensorSpec.dense((count,), sketch.dtype)
    if family(sketch.op) == "arange":
        return Args(start=start, end=start + step * count, step=step, out=out)
    return Args(start=start, end=start + step, steps=count, out=out)


_DRAWS = Draws(by_name(*_FORMS, **_FORMS), _sketch, _example, results=_results)
add(Operation(list(_DRAWS.names.values()), [size_rule("range", _results)], _split, draws=_DRAWS))
