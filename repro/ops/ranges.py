"""``arange``, ``linspace`` and ``logspace``. They reach the guard in their ``out=`` form."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from repro.records import Args, TensorSpec
from repro.records.sketch import Sketch
from repro.runtime import signature
from repro.runtime.operation import Declined, Draw, Task, register
from repro.runtime.operator import Operator
from repro.runtime.split import Axes, Box, Kernel, length, split

_TEMPORARIES = 8
_FORMS = {"arange": "start_out", "linspace": "out", "logspace": "out"}


def _numbers(args: Args) -> list[Any]:
    """The start, the end and the step."""
    return [
        x.item() if isinstance(x, Tensor) else complex(x) if isinstance(x, str) else x
        for x in (args.get("start", 0), args.end, args.get("step", 1))
    ]


def _progression(args: Args) -> tuple[Any, Any, int]:
    """The first value, the step and the count. A logspace has these as exponents."""
    start, end, step = _numbers(args)
    if "steps" in args:
        return start, (end - start) / max(args.steps - 1, 1), args.steps
    if _dtype(args) is torch.int64:  # only this dtype drops the fractions before it counts
        start, end, step = int(start), int(end), int(step)
    count = -((start - end) // step) if _whole(start, end, step) else math.ceil((end - start) / step)
    return start, step, max(int(count), 0)


def _whole(*numbers: Any) -> bool:
    return all(isinstance(x, int) for x in numbers)


def _dtype(args: Args) -> Any:
    return args.dtype if args.out is None else args.out.dtype


def _truncates(args: Args) -> bool:
    dtype = _dtype(args)
    fractions = "steps" in args or any(x % 1 for x in _numbers(args))
    return bool(dtype) and not (dtype.is_floating_point or dtype.is_complex) and fractions


def _axes(count: int, compute: Callable[[Box, Kernel], Sequence[Tensor]], dtype: torch.dtype) -> Axes:
    return Axes({"place": count}, [["place"]], compute, lambda tile: [tile["place"]], dtype)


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

    return Axes(
        {"place": count}, [["place"]], compute, lambda tile: [_TEMPORARIES * tile["place"]], torch.float64
    )


class Range(Operator):
    operators = tuple(f"aten::{name}" for name in _FORMS)

    def __init__(self) -> None:
        super().__init__()
        self.overloads = [f"aten::{name}.{form}" for name, form in _FORMS.items()]  # all others call these

    def result_elements(self, task: Task) -> int:
        try:
            return _progression(task.args)[2]
        except (ArithmeticError, ValueError, TypeError):  # torch refuses it
            return 0

    def split(self, task: Task) -> Any:
        args, blanks = task.args, self.on_meta(task)
        if args.out.dim() > 1 and args.out.numel():
            raise Declined("only a range in a vector can be split")
        start, step, count = _progression(args)
        dtype = args.out.dtype
        if "steps" in args and not (dtype.is_floating_point or dtype.is_complex):
            self.by_torch(
                Task(task.name, args.but(steps=2, out=args.out.new_empty(2)))
            )  # which may refuse it
            return self.write(task, blanks, lambda into: split(_spaced_integers(args), out=into))
        if "steps" in args and dtype not in (torch.float32, torch.complex64, torch.complex128):
            dtype = torch.float64  # the kernel counts its steps in the result's dtype
        elif not dtype.is_floating_point and "step" in args:
            start, step = int(start), int(step)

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
            signature.of(task.name)(args.but(start=first, end=end, steps=size, out=part))
            return [part]

        return self.write(task, blanks, lambda into: split(_axes(count, compute, dtype), out=into))

    def why_unchecked(self, task: Task) -> str | None:
        return "it truncates fractions, which may round either way" if _truncates(task.args) else None

    def draw(self, draw: Draw, like: str, gpu: bool) -> Sketch:
        sketch = self.sketch(draw, like, gpu, rank=1)
        name = sketch.op.removeprefix("aten.")
        dtypes = {"float32": 3, "float64": 1, "int64": 2 * (name == "arange")}
        sketch = replace(sketch, op=f"{sketch.op}.{_FORMS[name]}", dtype=draw.pick("range dtype", dtypes))
        return sketch.with_options(start=draw.rng.randint(-3, 3), step=draw.rng.choice((1, 1, 2, -1)))

    def example(self, sketch: Sketch) -> Args:
        (count,), start, step = sketch.sizes, sketch.options.start, sketch.options.step
        out = TensorSpec.dense((count,), sketch.dtype)
        if "arange" in sketch.op:
            return Args(start=start, end=start + step * count, step=step, out=out)
        return Args(start=start, end=start + step, steps=count, out=out)


register(Range())
