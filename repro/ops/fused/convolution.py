"""``conv(pad(activation(input * affine[0] + affine[1])), weight) + bias``, in one group.

``affine`` is float32 [2, batch, channels], or None. ``pads`` are as F.pad takes them, for every spatial
dimension. Whether the native kernel takes all of it at once, or it runs in steps, is planned as for any call.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from repro.internals.threads import is_bypassed
from repro.ops.conv import native as conv
from repro.ops.conv.operation import CONVOLUTION
from repro.ops.conv.shapes import Pass, call_of
from repro.ops.pad.native import padded_shape
from repro.records import Args, Call, Flags, TensorSpec, signature
from repro.records.contractions import ConvArgs
from repro.runtime import native, tuning
from repro.runtime.layouts import empty, laid_out
from repro.runtime.library import define
from repro.runtime.native import Fit, Native, Target
from repro.runtime.planner import execute, forbidding
from repro.runtime.settings import overrides
from repro.system.loaded import Stack

OP = "repro.fused_convolution"


def shared_padding(pads: Sequence[int]) -> tuple[list[int], list[int]]:
    """What both ends of each dimension get, as a convolution takes it, and the rest, as F.pad does."""
    shared = [min(pair) for pair in zip(pads[::2], pads[1::2], strict=True)]
    return shared[::-1], [amount - shared[at // 2] for at, amount in enumerate(pads)]


def _plain(args: Args, x: Any, weight: Any, bias: Any) -> Call:
    """The convolution of an input that has the uneven part of the padding already."""
    zeros = (0,) * len(args.stride)
    options = tuple(args.stride), tuple(shared_padding(args.pads)[0]), tuple(args.dilation), False, zeros, 1
    return call_of(Pass.OUTPUT, x, weight, bias, options)


def _described(args: Args) -> Call:
    x, rest = args.input, shared_padding(args.pads)[1]
    padded = TensorSpec.dense(padded_shape(x.shape, rest), x.dtype, x.order) if any(rest) else x
    return _plain(args, padded, args.weight, args.bias)


def _new_result(args: Args) -> Tensor:
    zeros = (0,) * len(args.stride)
    options = ConvArgs(args.stride, zeros, args.dilation, False, zeros, 1)
    shape = options.output_shape(padded_shape(args.input.shape, args.pads), args.weight.shape)
    return empty(args.input, shape, args.channels_last)


def in_steps(call: Call) -> Tensor:
    """Its convolution goes to the hooks where they look, and is otherwise planned here."""
    args, x, rest = call.args, call.args.input, shared_padding(call.args.pads)[1]
    if args.affine is not None:
        x = torch.empty_like(x)
        scale_channels = native.operator("scale_channels", x.device)
        scale_channels(args.input, args.affine, x, args.activation, args.negative_slope)
    plain = _plain(args, F.pad(x, rest) if any(rest) else x, laid_out(args.weight, args.channels_last), None)
    y = execute(plain) if is_bypassed() else CONVOLUTION.by_torch(plain)
    if args.bias is not None:  # torch's own addition of a bias is far from a copy's speed
        native.operator("arithmetic", y.device)("add", y, args.bias.view(-1, *[1] * len(args.stride)), y)
    return laid_out(y, args.channels_last)


def at_once(args: Args, choice: int) -> Tensor:
    y, (tf32, *limits) = _new_result(args), native.settings(args.input, "conv")
    tensors = args.input, args.weight, y, args.bias
    geometry = args.stride, args.pads[-2::-2], args.dilation
    if args.affine is None:
        native.operator("conv", y.device)(*tensors, 0, *geometry, 1, tf32, *limits, choice)
    else:
        prologue = args.affine, args.activation, args.negative_slope
        native.operator("fused_conv", y.device)(*tensors, *geometry, *prologue, *limits, choice)
    return y


def _fit(call: Call, flags: Flags, target: Target | None) -> Fit:
    args = signature.on_meta(call.args)
    geometry, limits = (args.stride, args.pads[-2::-2], args.dilation, 1), target or (overrides().tier, 0)
    tf32 = flags.conv_tf32 and target is not None
    tensors = args.input, args.weight, _new_result(args), args.bias
    planner = native.load().ConvPlanner(*tensors, 0, *geometry, tf32, *limits)
    if args.affine is not None:
        planner.add_prologue(args.affine)
    choices = tuple(planner.choices(tuning.PLANS))
    return Fit("fused", None, choices) if choices else Fit(refusal="no kernel takes all of it at once")


def _faster_on(call: Call, stack: Stack, flags: Flags) -> str | None:
    """Wherever the convolution by itself would be ours."""
    args, plain = call.args, _described(call.args)
    if not (forbidding(plain, stack, flags, overrides().limit) or conv.KERNEL.faster_on(plain, stack, flags)):
        return None
    folded = {"bias": args.bias, "padding": any(args.pads), "norm": args.affine}
    folded[args.activation] = args.activation != "none"
    names = " and ".join(name for name in folded if folded[name])
    return f"a convolution with its {names or 'change of layout'}"


def _call(*values: Any) -> Call:
    return Call(OP, Args(zip(signature.of(OP).names, values, strict=True)))


KERNEL = Native(_fit, lambda call, plan: at_once(call.args, plan.choice), _faster_on, lambda *_: True)
OPERATOR = define(
    "fused_convolution(Tensor input, Tensor weight, Tensor? bias, Tensor? affine, str activation, "
    "float negative_slope, int[] stride, int[] pads, int[] dilation, bool channels_last) -> Tensor",
    lambda *values: execute(_call(*values)),
    lambda *values: _new_result(_call(*values).args),
    tag=torch.Tag.flexible_layout,
)
