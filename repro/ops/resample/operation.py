"""aten's interpolation operators in the table, and the calls that they get wrong at a small size."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch._prims_common import suggest_memory_format

from repro.ops.resample.compiled import DECOMPOSITIONS
from repro.ops.resample.filters import FLOAT32_POSITIONS, Filter
from repro.ops.resample.native import SCALES, NativeResample
from repro.ops.spatial.operation import Spatial, input_shape, is_backward, rank_of, with_backward
from repro.records import Args, Call, Flags
from repro.records.calls import HALF
from repro.records.sketch import Sketch
from repro.runtime import signature
from repro.runtime.operation import Draw, Task, register
from repro.runtime.rules import GRID, HALF_TERMS, Rule
from repro.runtime.split import Axes, Kernel

_PROBE = 130  # elements along a dimension; the CPU chooses another kernel for fewer
_ISSUES = "https://github.com/pytorch/pytorch/issues/"


def filters(task: Task) -> list[Filter]:
    name, args, rank = task.name, task.args, rank_of(task.name)
    taps = 1 if "nearest" in name else 4 if "cubic" in name else 2
    kind = taps, taps > 1 or "exact" in name, "_aa" in name, bool(args.align_corners)
    sides = zip(input_shape(args)[-rank:], args.output_size, SCALES[rank], strict=True)
    return [Filter(inputs, outputs, *kind, args.get(scale)) for inputs, outputs, scale in sides]


def _loses_positions(call: Call, flags: Flags, limit: int) -> bool:
    """Nearest needs whole positions, or halves if it is exact. Only it has float32 ones in float64 too."""
    found = filters(Task(call.op, call.args))
    if call.dtype == "float64" and found[0].taps > 1:
        return False
    most = FLOAT32_POSITIONS * (1 if found[0].taps > 1 else 2 if found[0].centres else 4)
    return any(each.inputs > most or each.outputs > max(most, 2 * FLOAT32_POSITIONS) for each in found)


def _sums_in_half(name: str, dtype: str, found: Sequence[Filter]) -> bool:
    terms = math.prod(max(each.outputs / max(each.inputs, 1), 1) for each in found)
    return is_backward(name) and found[0].taps > 1 and dtype in HALF and terms >= HALF_TERMS[dtype]


def _passes_grid(task: Task) -> bool:
    """A block of the antialiased kernels takes 1 to 8 rows of the result, as its shared memory allows."""
    return "_aa" in task.name and task.args.output_size[0] > GRID


def _doubtful_scales(task: Task) -> list[str]:
    """Where a size stays or doubles though the scale is not quite 1 or 2, some kernels go by the size."""
    pairs = zip(SCALES[rank_of(task.name)], filters(task), strict=True)
    return [
        name
        for name, each in pairs
        if each.scale
        and each.outputs in (each.inputs, 2 * each.inputs)
        and each.scale * each.inputs != each.outputs
    ]


def _ignores_scale(task: Task, name: str) -> bool:
    """Asks torch, with a small call of the same kind: does another scale change the result?"""
    args, found = task.args, filters(task)
    source = args.input if args.grad_output is None else args.grad_output
    inputs = [min(each.inputs, _PROBE) for each in found]
    outputs = [
        max(-(-each.outputs * size // each.inputs), 1) for each, size in zip(found, inputs, strict=True)
    ]
    lead = [1, min(source.shape[1], 4)]
    shape = [*lead, *(inputs if args.grad_output is None else outputs)]
    values = torch.arange(math.prod(shape), device=source.device).remainder_(61).view(shape).to(source.dtype)
    values = values.contiguous(memory_format=suggest_memory_format(source))
    small = args.but(input=values, grad_output=values, output_size=outputs, input_size=[*lead, *inputs])
    own = signature.of(task.name).functional
    assert own is not None
    return torch.equal(own(small.but(**{name: 1.5 * args[name]})), own(small.but(**{name: None})))


class Resample(NativeResample, Spatial):
    operators = with_backward(
        *(f"{kind}{rank}d" for kind in ("upsample_nearest", "_upsample_nearest_exact") for rank in (1, 2, 3)),
        *("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d", "upsample_bicubic2d"),
        *("_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"),
    )
    small_rules = (
        Rule(
            "resample-positions",
            "torch holds the positions of an interpolation in float32, which is too coarse for this length",
            _loses_positions,
            url=_ISSUES + "144643",
        ),
        Rule(
            "resample-half-gradient",
            "torch adds up the gradient of this interpolation in half precision, and loses most terms",
            lambda call, *_: _sums_in_half(call.op, call.dtype, filters(Task(call.op, call.args))),
            url=_ISSUES + "104157",
        ),
        Rule(
            "resample-grid",
            "antialiased interpolation leaves out the rows that a grid of 65,535 blocks does not reach",
            lambda call, *_: _passes_grid(Task(call.op, call.args)),
        ),
    )
    decompositions = DECOMPOSITIONS
    share = 1.2

    def windows(self, task: Task) -> Sequence[Filter]:
        return filters(task)

    def split(self, task: Task) -> Any:
        for name in _doubtful_scales(task):
            if _ignores_scale(task, name):
                task = Task(task.name, task.args.but(**{name: None}))
        return super().split(task)

    def axes(self, task: Task) -> Axes | None:
        """A slab may go to another of torch's kernels than the whole call, and that may ignore the scale."""
        return None if _doubtful_scales(task) and not self.rounds_to_integers(task) else super().axes(task)

    def longest(self, task: Task) -> float:
        return GRID if _passes_grid(task) else FLOAT32_POSITIONS / 2

    def run(self, task: Task, slab: Args, kernel: Kernel, in_place: bool) -> Sequence[Any]:
        grad = slab.grad_output
        if grad is None or not _sums_in_half(
            task.name, str(grad.dtype).removeprefix("torch."), filters(task)
        ):
            return kernel.run(slab, in_place)
        return kernel.run(slab.but(grad_output=grad.float()))

    def why_unchecked(self, task: Task) -> str | None:
        rounds = self.rounds_to_integers(task)
        return "it rounds to whole numbers between its passes" if rounds else None

    def options(self, draw: Draw, name: str, rank: int) -> dict[str, Any]:
        scale = draw.pick("scale", {2.0: 6, 0.5: 2, 1.5: 1, 3.0: 1, 0.7: 1, 8.0: 0.3})
        corners = {} if "nearest" in name else {"align_corners": draw.pick("corners", {False: 3, True: 1})}
        return {"scale": scale, "by_size": draw.pick("by size", {False: 1, True: 1}), **corners}

    def forward_args(self, sketch: Sketch) -> Args:
        args = sketch.options
        scale, by_size = args.pop("scale"), args.pop("by_size")
        scales = dict.fromkeys(SCALES[rank_of(sketch.op)], None if by_size else scale)
        return Args(output_size=tuple(int(size * scale) for size in sketch.sizes[2:]), **args, **scales)


register(Resample())
