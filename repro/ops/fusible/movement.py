"""Operators that only move values: copies, casts, ``cat``, ``repeat``, padding and nearest upsampling."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import replace

import torch

from repro.fusion.graph import Pattern, Repeats
from repro.fusion.recipes import DTYPES, Operand, Recipe, writes_recipes
from repro.ops.elementwise import cat_refusal
from repro.ops.pad import native as pad
from repro.ops.resample import filters
from repro.ops.resample.native import KERNEL as RESAMPLE
from repro.records import Call, TensorSpec, signature
from repro.records.arguments import broadcast
from repro.records.flags import Flags
from repro.runtime.layouts import is_channels_last
from repro.runtime.settings import overrides

_MOST_PARTS = 16  # of a cat
_NEAREST = [f"aten.{name}" for (mode, _, _), name in filters.OPERATORS.items() if "nearest" in mode]


@writes_recipes("aten.clone", "aten._to_copy")
def _cast(call: Call, recipe: Recipe) -> Recipe | None:
    x, args = call.args.input, call.args
    stays = (
        args.get("device") in (None, recipe.device)
        and args.get("layout") in (None, 0)
        and not args.get("pin_memory")
    )
    # The hook gives a memory format as its number.
    layout = (torch.contiguous_format, torch.preserve_format, torch.channels_last, torch.channels_last_3d)[
        1 if args.memory_format is None else args.memory_format
    ]
    if not stays or {torch.channels_last: 4, torch.channels_last_3d: 5}.get(layout, len(x.shape)) != len(
        x.shape
    ):
        return None
    result = TensorSpec.of(
        signature.meta_tensor(x).to(
            args.get("dtype") or getattr(torch, x.dtype), memory_format=layout, copy=True
        )
    )
    if x.dtype not in (*DTYPES, "bool") or result.dtype not in DTYPES:
        return None
    return recipe.returning(recipe.copy(x, result))


@writes_recipes("aten.copy_")
def _copy(call: Call, recipe: Recipe) -> Recipe | None:
    x, source = call.args.input, call.args.src
    if not isinstance(source, Operand) or not (x.dtype in DTYPES and source.dtype in DTYPES and x.is_dense):
        return None
    recipe.in_place = True
    return (
        recipe.returning(recipe.copy(source, x.spec)) if broadcast(x.shape, source.shape) == x.shape else None
    )


@writes_recipes("aten.new_empty_strided", "aten.new_zeros")
def _new(call: Call, recipe: Recipe) -> Recipe | None:
    """Autograd copies a gradient into these wherever a view was changed in place."""
    x, args, is_empty = call.args.input, call.args, "stride" in call.args
    spec = TensorSpec(args.size, args.stride, x.dtype) if is_empty else TensorSpec.dense(args.size, x.dtype)
    is_alike = args.dtype in (None, getattr(torch, x.dtype)) and args.device in (None, recipe.device)
    if not is_alike or args.layout not in (None, 0) or args.pin_memory or x.dtype not in DTYPES:
        return None
    if (
        len(spec.shape) != len(spec.strides)
        or min((*spec.shape, *spec.strides), default=0) < 1
        or not spec.is_dense
    ):
        return None
    if spec.numel != x.numel or spec.numel * spec.itemsize < overrides().fused_bytes:
        return None
    fills = torch.are_deterministic_algorithms_enabled()  # torch then writes NaN to new memory
    return (
        recipe.returning(recipe.map("0.0", spec))
        if not is_empty
        else None
        if fills
        else recipe.returning(recipe.empty(spec))
    )


@writes_recipes("aten.cat")
def _cat(call: Call, recipe: Recipe) -> Recipe | None:
    parts, dim = call.args.tensors, call.args.dim
    # For the check, a part that is empty along that dimension gets one element there.
    filled = [
        replace(x, shape=tuple(n or int(d in (dim, dim + len(x.shape))) for d, n in enumerate(x.shape)))
        for x in parts
    ]
    if cat_refusal(call.but(tensors=filled)) or len(parts) > _MOST_PARTS or parts[0].dtype not in DTYPES:
        return None
    order = _order(len(parts[0].shape), all(map(is_channels_last, parts)))
    return recipe.returning(recipe.cat(parts, dim % len(order), order))


def _order(rank: int, channels_last: bool) -> Sequence[int]:
    return (0, *range(2, rank), 1) if channels_last else range(rank)


def _stretched(
    recipe: Recipe, x: Operand, times: Sequence[int], order: Sequence[int], tiles: bool
) -> Recipe | None:
    """Each dimension is repeated: as a whole if it ``tiles``, and else element by element."""
    axes = []  # in the order of the result's memory
    for dim in order:
        pair = [(times[dim], 0), (x.shape[dim], x.strides[dim])]
        axes += [axis for axis in (pair if tiles else pair[::-1]) if axis[0] > 1]
    if x.dtype not in DTYPES or not 0 < len(axes) <= 8:
        return None
    shape, strides = zip(*axes, strict=True)
    result = TensorSpec.dense([*map(operator.mul, x.shape, times)], x.dtype, order)
    doubled = (Repeats.DOUBLED, *result.strides[2:]) if not tiles and tuple(times[2:]) == (2, 2) else ()
    value = recipe.copy(replace(x, shape=shape, strides=strides), TensorSpec.dense(shape, x.dtype), doubled)
    return recipe.returning(replace(value, shape=result.shape, strides=result.strides))


@writes_recipes("aten.repeat")
def _repeat(call: Call, recipe: Recipe) -> Recipe | None:
    x, times = call.args.input, call.args.repeats
    if len(times) < len(x.shape) or min(times, default=-1) < 0:
        return None
    x = x.expanded((1,) * (len(times) - len(x.shape)) + x.shape)
    if 0 in times:
        recipe.compute(
            nothing := recipe.empty(TensorSpec.dense([*map(operator.mul, x.shape, times)], x.dtype))
        )
        return recipe.returning(nothing)
    return _stretched(recipe, x, times, range(len(times)), True)


@writes_recipes("aten.pixel_shuffle", "aten.pixel_unshuffle")
def _shuffle(call: Call, recipe: Recipe) -> Recipe | None:
    x, grows = call.args.input, "upscale_factor" in call.args
    n = call.args["upscale_factor" if grows else "downscale_factor"]
    if x.dtype not in DTYPES or len(x.shape) != 4 or n < 2:
        return None
    batch, channels, height, width = x.shape
    if grows and channels % (n * n) == 0:
        shape = batch, channels // (n * n), height * n, width * n
        moved = x.viewed(lambda each: each.unflatten(1, (-1, n, n)).permute(0, 1, 4, 2, 5, 3))
        last = (0, 2, 3, 4, 5, 1)
    elif not grows and height % n == width % n == 0:
        shape = batch, channels * n * n, height // n, width // n
        moved = x.viewed(
            lambda each: each.unflatten(3, (-1, n)).unflatten(2, (-1, n)).permute(0, 1, 3, 5, 2, 4)
        )
        last = (0, 4, 5, 1, 2, 3)
    else:
        return None
    keeps_layout = recipe.device.type == "cpu" and is_channels_last(x)
    value = recipe.copy(moved, TensorSpec.dense(moved.shape, x.dtype, last if keeps_layout else None))
    result = TensorSpec.dense(shape, x.dtype, _order(4, keeps_layout))
    return recipe.returning(replace(value, shape=result.shape, strides=result.strides))


@writes_recipes(*_NEAREST)
def _upsample(call: Call, recipe: Recipe) -> Recipe | None:
    """By powers of two, for which torch's float32 positions are exact."""
    x, sizes = call.args.input, call.args.output_size
    if RESAMPLE.fit(call, Flags(), None).refusal or max(sizes) >= filters.FLOAT32_POSITIONS:
        return None
    times = [new / old for old, new in zip(x.shape[2:], sizes, strict=True)]
    scales = [call.args[name] for name in filters.SCALES[len(sizes)]]
    if any(n not in (1, 2, 4, 8) or scale not in (None, n) for n, scale in zip(times, scales, strict=True)):
        return None
    return _stretched(recipe, x, (1, 1, *map(int, times)), _order(len(x.shape), is_channels_last(x)), False)


@writes_recipes(*(f"aten.{name}" for name in pad.MODES))
def _pad(call: Call, recipe: Recipe) -> Recipe | None:
    """A ``cat`` along each padded dimension."""
    x, pads, mode = call.args.input, pad.pads_of(call), pad.mode_of(call)
    if pad.KERNEL.fit(call, Flags(), None).refusal or x.dtype not in DTYPES:
        return None
    pairs = {
        len(x.shape) - 1 - n: pair
        for n, pair in enumerate(zip(pads[::2], pads[1::2], strict=True))
        if any(pair)
    }
    if mode != "constant" and (min(pads) < 0 or not pairs or _is_too_small(x, len(pairs))):
        return None
    order = _order(len(x.shape), pad.keeps_channels_last(x, mode, recipe.device.type == "cpu"))
    for dim, (front, back) in pairs.items():
        x = x.sliced(dim, -min(front, 0), x.shape[dim] + min(front, 0) + min(back, 0))
    if x.numel == 0:
        return None
    if max(pads, default=0) <= 0:
        return recipe.returning(recipe.copy(x, TensorSpec.of(signature.meta_tensor(x).clone())))
    if mode == "constant":
        value = recipe.map("value", x.dtype, value=call.args.value)
    for dim, (front, back) in pairs.items():
        last = x.shape[dim] - 1
        if mode == "constant":
            ends = [value.expanded(x.shape).sliced(dim, 0, max(n, 0)) for n in (front, back)]
        elif mode == "replicate":
            ends = [x.sliced(dim, 0, front, 0), x.sliced(dim, last, back, 0)]
        else:
            ends = [x.sliced(dim, front, front, -1), x.sliced(dim, last - 1, back, -1)]
        x = recipe.cat([ends[0], x, ends[1]], dim, order, _first_frames(call, x, order) if dim == 2 else ())
    return recipe.returning(x)


def _first_frames(call: Call, x: Operand, order: Sequence[int]) -> Pattern:
    """Of a video with causal padding. ``x`` is padded along all but its frames."""
    pads, mode = pad.pads_of(call), pad.mode_of(call)
    if (
        len(x.shape) != 5
        or pads[4] <= 0
        or mode == "reflect"
        or (mode == "constant" and call.args.value != 0)
    ):
        return ()
    frames = x.shape[2] + pads[4] + max(pads[5], 0)
    stride = TensorSpec.dense((*x.shape[:2], frames, *x.shape[3:]), x.dtype, order).strides[2]
    return Repeats.ZERO_FRAMES if mode == "constant" else Repeats.COPIED_FRAMES, pads[4], frames, stride


def _is_too_small(x: Operand, dimensions: int) -> bool:
    """Each face, edge and corner of the padding takes a launch."""
    return bool(4 * x.numel * x.itemsize < 3**dimensions * overrides().fused_bytes)
