"""A convolution ends one chain and starts the next. Between those, tensors lie channels-last unseen.

Tensor cores want that layout, and in it a norm over the channels reads contiguous rows. The bias is left to
the next chain, which adds it for nothing.
"""

from __future__ import annotations

import math

from repro.fusion.recipes import DTYPES, Recipe, writes_recipes
from repro.ops.conv import shapes
from repro.ops.fusible.folding import channels_last, parts_of
from repro.records import Call, TensorSpec, signature
from repro.records.contractions import CONV, CONV_BACKWARD, ConvArgs
from repro.records.flags import Flags
from repro.runtime.settings import overrides

_ALIGNED_CHANNELS = 8
_WIDENS = 4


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


@writes_recipes(CONV)
def _forward(call: Call, recipe: Recipe) -> Recipe | None:
    x, bias = call.args.input, call.args.bias
    if not (output := _output(call)) or output.numel >= overrides().limit - 1:
        return None
    # Where it widens a tensor, a change of layout costs far less before it than after.
    recipe.needs_pending = output.numel < _WIDENS * x.numel
    parts = parts_of(call, recipe, output)
    leaves_bias = bias and output.numel * output.itemsize >= overrides().fused_bytes
    results = [
        recipe.run(call, changes | ({"bias": None} if leaves_bias else {}), [y])[0] for changes, y in parts
    ]
    y = results[0] if len(parts) == 1 else recipe.cat(results, 2, range(5))
    if not leaves_bias:
        return recipe.returning(y)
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
    changes = {name: channels_last(recipe, args[name]) for name in ("grad_output", "input")}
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
