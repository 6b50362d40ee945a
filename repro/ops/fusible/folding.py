"""Convolutions that multiply less, since parts of their input are known to be zero or to equal others.

Each way gives the arguments of one or more convolutions, whose results follow each other along the frames.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from repro.fusion.graph import Repeats
from repro.fusion.recipes import Operand, Recipe
from repro.records import Call, TensorSpec
from repro.runtime.settings import overrides

_FOLDED_FROM = 8  # times the least fused size; summing the taps takes nine small launches
_LEAST_SAVED = 2048  # multiply-adds for each byte of the least fused size; they pay for one more convolution
_PASS = 1000  # multiply-adds for each element of a result that has to be joined in a pass over memory


class Part(NamedTuple):
    changes: dict[str, Any]
    result: TensorSpec


def parts_of(call: Call, recipe: Recipe, output: TensorSpec) -> list[Part]:
    x, args = call.args.input, call.args
    is_plain = set(args.stride) == set(args.dilation) == {1} and args.groups == 1 and not args.transposed
    if is_plain and _follows_upsampling(call, output):
        return [Part(_folded(recipe, x, args.weight), output)]
    if is_plain and _gains_on_first_frames(call, output):
        return _without_first_frames(recipe, x, args.weight, output)
    return [Part({"input": channels_last(recipe, x)}, output)]


def channels_last(recipe: Recipe, x: Operand) -> Operand:
    return recipe.laid_out(x, TensorSpec.channels_last(x.shape, x.dtype))


def _follows_upsampling(call: Call, output: TensorSpec) -> bool:
    """Whether it is a large 3×3 convolution of an input whose elements are equal in blocks of 2×2."""
    x, args = call.args.input, call.args
    is_doubled = x.pattern == (Repeats.DOUBLED, *x.strides[2:]) and x.layout == "contiguous"
    is_even = not (x.shape[-1] % 2 or x.shape[-2] % 2)
    is_large = output.numel * output.itemsize >= _FOLDED_FROM * overrides().fused_bytes
    return bool(
        is_doubled and is_even and is_large and (args.padding, args.weight.shape[2:]) == ((1, 1), (3, 3))
    )


def _folded(recipe: Recipe, x: Operand, weight: Operand) -> dict[str, Any]:
    """The same as a transposed convolution of one element of each block, with 4 products in place of 9."""
    taps = recipe.copy(
        weight.viewed(lambda w: w.transpose(0, 1)),
        TensorSpec.channels_last((*weight.shape[1::-1], 3, 3), "float32"),
    )
    for dim in (2, 3):
        pairs = recipe.map("a + b", "float32", a=taps.sliced(dim, 1, 2, -1), b=taps.sliced(dim, 2, 2, -1))
        taps = recipe.cat([taps.sliced(dim, 2, 1), pairs, taps.sliced(dim, 0, 1)], dim, taps.order)
        x = x.sliced(dim, 0, x.shape[dim] // 2, 2)
    weight = recipe.copy(taps, TensorSpec.channels_last(taps.shape, weight.dtype))
    return {
        "input": channels_last(recipe, x),
        "weight": weight,
        "stride": [2, 2],
        "transposed": True,
        "output_padding": [0, 0],
    }


def _gains_on_first_frames(call: Call, output: TensorSpec) -> bool:
    """Whether its input has causal padding, and the taps on that are worth skipping."""
    x, weight = call.args.input, call.args.weight
    if len(x.shape) != 5 or x.pattern[2:] != (x.shape[2], x.strides[2]) or not x.is_dense:
        return False
    padded, frames = x.pattern[1], output.shape[2]
    if call.args.padding[0] or padded >= weight.shape[2]:
        return False
    skipped = sum(padded - frame for frame in range(min(padded, frames)))
    saved = skipped * output.numel // frames * math.prod(weight.shape[1:]) // weight.shape[2]
    launches = min(padded + 1, frames) * _LEAST_SAVED * overrides().fused_bytes
    return bool(saved >= launches + _PASS * output.numel * (frames > 1))


def _without_first_frames(recipe: Recipe, x: Operand, weight: Operand, output: TensorSpec) -> list[Part]:
    """Each frame of the result that reads the padding gets a shorter filter, and all others the whole one."""
    (kind, padded, *_), taps, frames, parts = x.pattern, weight.shape[2], output.shape[2], []
    x = channels_last(recipe, x.sliced(2, padded, x.shape[2] - padded))
    for frame in range(min(padded + 1, frames)):
        skipped, count = padded - frame, frames - frame if frame == padded else 1
        changes = {"input": x.sliced(2, 0, count + taps - skipped - 1)}
        if skipped:
            changes["weight"] = _shortened(recipe, weight, skipped, kind == Repeats.COPIED_FRAMES)
        parts.append(Part(changes, TensorSpec.dense((*output.shape[:2], count, *output.shape[3:]), x.dtype)))
    return parts


def _shortened(recipe: Recipe, weight: Operand, skipped: int, adds: bool) -> Operand:
    """Without its first taps along the frames. With ``adds``, those are added to the next one."""
    kept = weight.sliced(2, skipped, weight.shape[2] - skipped)
    if adds:
        terms = {f"tap{n}": weight.sliced(2, n, 1) for n in range(skipped + 1)}
        first = recipe.map(" + ".join(terms), weight.dtype, **terms)
        kept = recipe.cat([first, kept.sliced(2, 1, kept.shape[2] - 1)], 2, range(5))
    return recipe.copy(kept, TensorSpec.channels_last(kept.shape, weight.dtype))
