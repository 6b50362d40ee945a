"""A convolution ends one chain and starts the next. Between those, tensors lie channels-last unseen.

Tensor cores want that layout, and in it a norm over the channels reads contiguous rows. The bias is left to
the next chain, which adds it for nothing.
"""

from __future__ import annotations

import math
from typing import Any

from repro.fusion.graph import doubling
from repro.fusion.recipes import DTYPES, Operand, Recipe, writes_recipes
from repro.ops.conv import shapes
from repro.records import Call, TensorSpec, signature
from repro.records.contractions import CONV, CONV_BACKWARD, ConvArgs
from repro.records.flags import Flags
from repro.runtime.settings import overrides

_ALIGNED_CHANNELS = 8
_WIDENS = 4
_FOLDED_FROM = 8  # times the least fused size; summing the taps takes nine small launches


def _output(call: Call) -> TensorSpec | None:
    """As torch lays it out. None for a call that torch refuses, or that gains nothing by another layout."""
    args, x = signature.on_meta(call.args), call.args.input
    if len(x.shape) not in (4, 5) or x.dtype not in DTYPES or shapes.runs_channels_last(call):
        return None
    if x.shape[1] == 1 or math.prod(x.shape[2:]) == 1:  # torch may then take either layout for channels-last
        return None
    if x.dtype == "float32" and not Flags.current().conv_tf32:
        return None
    if any(
        len(args[name]) != len(x.shape) - 2 for name in ("stride", "padding", "dilation", "output_padding")
    ):
        return None
    try:
        shape = shapes.checked_shape(args.input, args.weight, args.get("bias"), ConvArgs.of(args))
    except (ValueError, TypeError):
        return None
    return TensorSpec.dense(shape, x.dtype) if max(x.shape[1], shape[1]) % _ALIGNED_CHANNELS == 0 else None


def _channels_last(recipe: Recipe, x: Operand) -> Operand:
    return recipe.laid_out(x, TensorSpec.channels_last(x.shape, x.dtype))


def _follows_upsampling(call: Call, output: TensorSpec) -> bool:
    """Whether it is a large 3×3 convolution of an input whose elements are equal in blocks of 2×2."""
    x, args = call.args.input, call.args
    is_doubled = (
        x.doubled == doubling(x.strides)
        and x.layout == "contiguous"
        and not (x.shape[-1] % 2 or x.shape[-2] % 2)
    )
    is_plain = (args.stride, args.padding, args.dilation, args.groups, args.transposed) == ((1, 1),) * 3 + (
        1,
        False,
    )
    is_large = output.numel * output.itemsize >= _FOLDED_FROM * overrides().fused_bytes
    return bool(is_doubled and is_plain and is_large and args.weight.shape[2:] == (3, 3))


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
        "input": _channels_last(recipe, x),
        "weight": weight,
        "stride": [2, 2],
        "transposed": True,
        "output_padding": [0, 0],
    }


@writes_recipes(CONV)
def _forward(call: Call, recipe: Recipe) -> Recipe | None:
    x, bias = call.args.input, call.args.bias
    if not (output := _output(call)) or output.numel >= overrides().limit - 1:
        return None
    changes = (
        _folded(recipe, x, call.args.weight)
        if _follows_upsampling(call, output)
        else {"input": _channels_last(recipe, x)}
    )
    # Where it widens a tensor, a change of layout costs far less before it than after.
    recipe.needs_pending = output.numel < _WIDENS * x.numel
    if not bias or output.numel * output.itemsize < overrides().fused_bytes:
        return recipe.returning(*recipe.run(call, changes, [output]))
    (y,) = recipe.run(call, changes | {"bias": None}, [output])
    bias = bias.viewed(lambda each: each.view(-1, *[1] * (len(output.shape) - 2)))
    recipe.call = "bias"
    return recipe.returning(recipe.map("y + bias", output, y=y, bias=bias))


@writes_recipes(CONV_BACKWARD)
def _backward(call: Call, recipe: Recipe) -> Recipe | None:
    args, x, grad = call.args, call.args.input, call.args.grad_output
    if (
        not (output := _output(call))
        or (grad.shape, grad.dtype) != (output.shape, x.dtype)
        or not any(args.output_mask[:2])
    ):
        return None
    recipe.needs_pending = True
    changes = {name: _channels_last(recipe, args[name]) for name in ("grad_output", "input")}
    wanted = [
        TensorSpec.dense(each.shape, x.dtype) if is_wanted else None
        for each, is_wanted in zip((x, args.weight), args.output_mask, strict=False)
    ]
    *gradients, grad_bias = recipe.run(
        call, changes | {"output_mask": [*args.output_mask[:2], False]}, [*wanted, None]
    )
    if args.output_mask[2]:
        total = recipe.map("x", x.dtype, x=recipe.sums([grad], [0, *range(2, len(x.shape))], "float32")[0])
        recipe.compute(grad_bias := total.viewed(lambda each: each.view(-1)))
    return recipe.returning(*gradients, grad_bias)
