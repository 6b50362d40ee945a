"""A convolution or one of its gradients on the kernels of csrc/conv."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from repro.internals.dispatcher import is_zero_tensor
from repro.ops.conv import rules, shapes
from repro.ops.conv.axes import SplitConv
from repro.ops.conv.shapes import COMPUTED, Pass, pass_of
from repro.records import FLOATS, HALF, Args, Call, Flags, signature
from repro.records.contractions import ConvArgs, conv_gradient
from repro.runtime import layouts, native, tuning
from repro.runtime.layouts import empty
from repro.runtime.native import NOT_FLOATS, Fit, Native, Target
from repro.runtime.plan import Plan
from repro.system.loaded import Stack

_GENERAL = -1  # as a choice: the kernel that takes any call
_PACK = 4  # channels that a thread of the depthwise kernel takes together, in channels-last


def _fit(call: Call, flags: Flags, target: Target | None) -> Fit:
    if call.dtype not in FLOATS or 0 in (call.args.input.numel, math.prod(shapes.output_shape(call))):
        return Fit(refusal=NOT_FLOATS)
    if target is None:
        return Fit("general", "only the kernel for the CPU runs there")
    found = planner(call, flags, target)
    kernel, _, refusal = found.plan(0)
    return Fit(kernel, refusal, tuple(found.choices(tuning.PLANS)))


def planner(call: Call, flags: Flags, target: Target) -> Any:
    """The native planner's view of a described call."""
    which, args = pass_of(call), call.args
    shape = args[COMPUTED[which]].shape if which else shapes.output_shape(call)
    result = layouts.dense(shape, call.dtype, shapes.runs_channels_last(call))
    arguments = _kernel_arguments(which, signature.on_meta(args.but(**{COMPUTED[which]: result})))
    return native.load().ConvPlanner(*arguments, flags.conv_tf32, *target)


def _kernel_arguments(which: Pass, args: Args) -> tuple[Any, ...]:
    conv = ConvArgs.of(args)
    which, x, y = shapes.untransposed(which, args.input, args.grad_output, conv.transposed)
    geometry = conv.stride, conv.padding, conv.dilation, conv.groups
    return x, args.weight, y, args.get("bias"), int(which), *geometry


def _choice(plan: Plan | None) -> int:
    return 0 if plan is None else _GENERAL if plan.backend == "general" else plan.choice


def _run(call: Call, plan: Plan) -> Any:
    return compute(call, "native", plan=plan)


def _stored(x: Tensor) -> Tensor:
    """The kernels read memory as it is, so a lazy sign or lazy zeros are made real."""
    return x.clone() if x.is_neg() or is_zero_tensor(x) else x


def form(call: Call, same: bool = False) -> tuple[Sequence[int], bool]:
    """The result's shape, and whether torch makes it channels-last. A forward call is checked too."""
    x, w, conv = call.args.input, call.args.weight, ConvArgs.of(call.args)
    conv = shapes.covering(conv) if same else conv
    if call.is_backward:
        shape = call.args[COMPUTED[pass_of(call)]].shape
    else:
        shape = shapes.checked_shape(x, w, call.args.bias, conv)
        shape = (*shape[:2], *x.shape[2:]) if same else shape
    return shape, shapes.gives_channels_last(x, w, conv)


def compute(call: Call, backend: str, same: bool = False, plan: Plan | None = None) -> Tensor:
    """With "native" or "split". ``same`` adds zeros at the back, to keep the input's size."""
    which, result = pass_of(call), empty(call.args.input, *form(call, same))
    args = call.args.but(**{COMPUTED[which]: result})
    if backend == "native":
        native.require(args.input, "convolution")
    if args.input.numel() == 0 or args.grad_output.numel() == 0:
        return result.zero_()
    if backend == "split" and result.is_cpu and rules.is_mostly_depth_padding(call):  # so would each slab be
        return result.copy_(compute(call.but(**{x: call.args[x].double() for x in COMPUTED}), backend))
    if backend == "split":
        which, x, y = shapes.untransposed(which, args.input, args.grad_output, args.transposed)
        SplitConv(which, x, args.weight, y, args.get("bias"), ConvArgs.of(args)).run()
    else:
        arguments = _kernel_arguments(which, args.but(**{x: _stored(args[x]) for x in COMPUTED}))
        settings = native.settings(result, "conv", plan)
        native.operator("conv", result.device)(*arguments, *settings, _choice(plan))
    return result


def kind_that_wins(call: Call, stack: Stack, flags: Flags) -> str | None:
    """The prior. tools/survey.py times random calls, and tests/ops/test_prior.py holds it against those."""
    small = shapes.largest_conv_bytes(call) < 4 * native.SMALL_BYTES
    if not native.on_hopper(stack) or call.dtype == "float64" or small:
        return None
    x, w, y, conv = call.args.input, call.args.weight, shapes.output_shape(call), ConvArgs.of(call.args)
    narrow, wide = sorted(shape[1] // conv.groups for shape in (x.shape, y))
    taps, contiguous = math.prod(w.shape[2:]), not shapes.runs_channels_last(call)
    if conv.groups > 1:
        gains = contiguous or len(conv.stride) == 3 or (call.dtype in HALF and conv.groups % _PACK == 0)
        return "a depthwise layer" if wide == 1 and gains else None
    if x.shape[1:] == w.shape[1:] and not conv.transposed and narrow < 8 < w.shape[-1]:
        return "a patch embedding"
    if taps < 8 or max(conv.dilation) > 1 or min(x.shape[-1], y[-1]) < 16:
        return None
    if narrow <= 48 and wide <= (128 if contiguous else 64):
        return "a narrow layer"
    if contiguous and wide <= 192 and max(conv.stride) == 1 and conv_gradient(call.args) != "weight":
        return "a contiguous layer of up to 192 channels"
    return None


def _worth_timing(call: Call, flags: Flags) -> bool:
    """cuDNN's slow calls start at small sizes, above all for groups and for float32."""
    slowness = 8 if call.args.groups > 1 or call.dtype == "float32" else 1
    return slowness * max(shapes.largest_conv_bytes(call), call.stored.work // 512) >= native.SMALL_BYTES // 2


KERNEL = Native(_fit, _run, kind_that_wins, _worth_timing, replays=True)
