"""A convolution ends one chain and starts the next. Between those, tensors lie channels-last unseen.

Tensor cores want that layout, and in it a norm over the channels reads contiguous rows. The bias is left to
the next chain, which adds it for nothing.
"""

from __future__ import annotations

from repro.fusion.recipes import DTYPES, Operand, Recipe, writes_recipes
from repro.ops.conv import shapes
from repro.records import Call, TensorSpec, signature
from repro.records.contractions import CONV, CONV_BACKWARD, ConvArgs
from repro.records.flags import Flags
from repro.runtime.settings import overrides

_ALIGNED_CHANNELS = 8


def _output(call: Call) -> TensorSpec | None:
    """As torch lays it out. None for a call that torch refuses, or that gains nothing by another layout."""
    args, x = signature.on_meta(call.args), call.args.input
    if len(x.shape) not in (4, 5) or x.dtype not in DTYPES or shapes.runs_channels_last(call):
        return None
    if x.dtype == "float32" and not Flags.current().conv_tf32:
        return None
    if any(len(args[name]) != len(x.shape) - 2 for name in ("stride", "padding", "dilation", "output_padding")):
        return None
    try:
        shape = shapes.checked_shape(args.input, args.weight, args.get("bias"), ConvArgs.of(args))
    except (ValueError, TypeError):
        return None
    return TensorSpec.dense(shape, x.dtype) if max(x.shape[1], shape[1]) % _ALIGNED_CHANNELS == 0 else None


def _channels_last(recipe: Recipe, x: Operand) -> Operand:
    recipe.needs_pending = True
    return recipe.laid_out(x, TensorSpec.channels_last(x.shape, x.dtype))


@writes_recipes(CONV)
def _forward(call: Call, recipe: Recipe) -> Recipe | None:
    if not (output := _output(call)) or output.numel >= overrides().limit - 1:
        return None
    bias, changes = call.args.bias, dict[str, Operand | None](input=_channels_last(recipe, call.args.input))
    if not bias or output.numel * output.itemsize < overrides().fused_bytes:
        return recipe.returning(*recipe.run(call, changes, [output]))
    (y,) = recipe.run(call, changes | {"bias": None}, [output])
    bias = bias.viewed(lambda x: x.view(-1, *[1] * (len(output.shape) - 2)))
    recipe.call = "bias"
    return recipe.returning(recipe.map("y + bias", output, y=y, bias=bias))


@writes_recipes(CONV_BACKWARD)
def _backward(call: Call, recipe: Recipe) -> Recipe | None:
    args, x = call.args, call.args.input
    if not (output := _output(call)) or (args.grad_output.shape, args.grad_output.dtype) != (output.shape, x.dtype):
        return None
    changes = {name: _channels_last(recipe, args[name]) for name in ("grad_output", "input")}
    gradients = [TensorSpec.dense(shape, x.dtype) for shape in (x.shape, args.weight.shape, output.shape[1:2])]
    wanted = [each if is_wanted else None for each, is_wanted in zip(gradients, args.output_mask, strict=True)]
    return recipe.returning(*recipe.run(call, changes, wanted))
