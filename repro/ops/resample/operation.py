"""aten's interpolation operators in the table, and the calls that they get wrong at a small size."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from repro.ops.resample.compiled import DECOMPOSITIONS
from repro.ops.resample.filters import FLOAT32_POSITIONS, OPERATORS, SCALES, Filter, form_of, is_nearest
from repro.ops.resample.native import KERNEL
from repro.ops.spatial.operation import Spatial, input_shape
from repro.ops.spatial.windows import rank_of
from repro.records import HALF, Args, Call, Flags, Sketch, TensorSpec, signature
from repro.runtime.draws import Draw
from repro.runtime.layouts import is_channels_last, laid_out
from repro.runtime.operation import Compiled, add
from repro.runtime.rules import GRID, HALF_TERMS, Rule
from repro.runtime.split import Axes, Kernel

_PROBE = 130  # elements along a dimension; the CPU chooses another kernel for fewer
_ISSUES = "https://github.com/pytorch/pytorch/issues/"


def filters(call: Call) -> list[Filter]:
    args, (mode, rank, antialias) = call.args, form_of(call.op)
    taps = 1 if is_nearest(call.op) else 4 if mode == "bicubic" else 2
    kind = taps, mode != "nearest", antialias, bool(args.get("align_corners"))
    sides = zip(input_shape(args)[-rank:], args.output_size, SCALES[rank], strict=True)
    return [Filter(inputs, outputs, *kind, args.get(scale)) for inputs, outputs, scale in sides]


def _loses_positions(call: Call, flags: Flags, limit: int) -> bool:
    """Nearest needs whole positions, or halves if it is exact. Only it has float32 ones in float64 too."""
    found = filters(call)
    if call.dtype == "float64" and found[0].taps > 1:
        return False
    most = FLOAT32_POSITIONS * (1 if found[0].taps > 1 else 2 if found[0].centres else 4)
    return any(each.inputs > most or each.outputs > max(most, 2 * FLOAT32_POSITIONS) for each in found)


def _sums_in_half(call: Call, dtype: str) -> bool:
    terms = math.prod(max(each.outputs / max(each.inputs, 1), 1) for each in filters(call))
    return call.is_backward and not is_nearest(call.op) and dtype in HALF and terms >= HALF_TERMS[dtype]


def _passes_grid(call: Call, *_: object) -> bool:
    """A block of the antialiased kernels takes 1 to 8 rows of the result, as its shared memory allows."""
    return form_of(call.op)[2] and call.args.output_size[0] > GRID


def _doubtful_scales(call: Call) -> list[str]:
    """Where a size stays or doubles though the scale is not quite 1 or 2, some kernels go by the size."""
    pairs = zip(SCALES[rank_of(call.op)], filters(call), strict=True)
    near = [(name, each) for name, each in pairs if each.outputs in (each.inputs, 2 * each.inputs)]
    return [name for name, each in near if each.scale and each.scale * each.inputs != each.outputs]


def _ignores_scale(call: Call, name: str) -> bool:
    """Asks torch, with a small call of the same kind: does another scale change the result?"""
    args, found = call.args, filters(call)
    source = args.grad_output if call.is_backward else args.input
    inputs = [min(each.inputs, _PROBE) for each in found]
    outputs = [max(-(-each.outputs * n // each.inputs), 1) for each, n in zip(found, inputs, strict=True)]
    lead = [1, min(source.shape[1], 4)]
    shape = [*lead, *(outputs if call.is_backward else inputs)]
    values = torch.arange(math.prod(shape), device=source.device).remainder_(61).view(shape).to(source.dtype)
    values = laid_out(values, is_channels_last(source))
    small = args.but(input=values, grad_output=values, output_size=outputs, input_size=[*lead, *inputs])
    own = signature.of(call.op).functional
    assert own is not None
    return torch.equal(own(small.but(**{name: 1.5 * args[name]})), own(small.but(**{name: None})))


def _axes(call: Call) -> Axes | None:
    """A slab may go to another of torch's kernels than the whole call, and that may ignore the scale."""
    return None if _doubtful_scales(call) and not _SPATIAL.rounds_to_integers(call) else _SPATIAL.axes(call)


def _split(call: Call) -> Any:
    for name in _doubtful_scales(call):
        if _ignores_scale(call, name):
            call = call.but(**{name: None})
    return SPLITTER(call)


def _run(call: Call, slab: Args, kernel: Kernel, in_place: bool) -> Sequence[Any]:
    if call.is_backward and _sums_in_half(call, TensorSpec.of(slab.grad_output).dtype):
        return kernel.run(slab.but(grad_output=slab.grad_output.float()))
    return kernel.run(slab, in_place)


def _options(draw: Draw, op: str) -> dict[str, Any]:
    scale = draw.pick("scale", {2.0: 6, 0.5: 2, 1.5: 1, 3.0: 1, 0.7: 1, 8.0: 0.3})
    corners = {} if is_nearest(op) else {"align_corners": draw.pick("corners", {False: 3, True: 1})}
    return {"scale": scale, "by_size": draw.pick("by size", {False: 1, True: 1}), **corners}


def _forward_args(sketch: Sketch) -> Args:
    args = Args(sketch.options)
    scale, by_size = args.pop("scale"), args.pop("by_size")
    scales = dict.fromkeys(SCALES[rank_of(sketch.op)], None if by_size else scale)
    return Args(output_size=tuple(int(size * scale) for size in sketch.sizes[2:]), **args, **scales)


_RULES = (
    Rule(
        "resample-positions",
        "torch holds the positions of an interpolation in float32, which is too coarse for this length",
        _loses_positions,
        url=_ISSUES + "144643",
    ),
    Rule(
        "resample-half-gradient",
        "torch adds up the gradient of this interpolation in half precision, and loses most terms",
        lambda call, *_: _sums_in_half(call, call.dtype),
        url=_ISSUES + "104157",
    ),
    Rule(
        "resample-grid",
        "antialiased interpolation leaves out the rows that a grid of 65,535 blocks does not reach",
        _passes_grid,
    ),
)
_SPATIAL = Spatial(
    filters,
    _options,
    _forward_args,
    _run,
    longest=lambda call: GRID if _passes_grid(call) else FLOAT32_POSITIONS / 2,
    weighs=lambda call: not is_nearest(call.op),
)
SPLITTER = replace(_SPATIAL.splitter(), axes=_axes)
_OPERATION = _SPATIAL.operation("resample", list(OPERATORS.values()), _RULES, KERNEL, share=1.2)
add(replace(_OPERATION, split=_split, compiled=Compiled(decompositions=DECOMPOSITIONS)))
