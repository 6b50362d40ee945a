"""A convolution or one of its gradients on the kernels of csrc/conv."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from repro.ops.conv import rules, shapes
from repro.ops.conv.axes import SplitConv
from repro.ops.conv.shapes import COMPUTED, Pass, astuple, pass_of
from repro.records import FLOATS, Args, Call, Flags, signature
from repro.records.contractions import CONV, ConvArgs, conv_gradient
from repro.runtime import layouts, native, tuning
from repro.runtime.layouts import empty
from repro.runtime.native import NOT_FLOATS, Fit, Native, Shortcut, Target
from repro.runtime.plan import Plan
from repro.system.loaded import Stack

_GENERAL, _BY_TORCH = -1, -2  # as choices: the kernel that takes any call, and torch's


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


def _in_cpp(call: Call, plan: Plan, choices: tuple[int, ...] = (0, 0, 0), automatic: bool = False) -> Any:
    """The call and its gradients as a C++ object, with a choice for each. None for a rare kind."""
    if (key := (choices, automatic)) not in plan.launch_cache:
        x, conv = call.args.input, ConvArgs.of(call.args)
        native.require(x, "convolution")
        last, shape = shapes.gives_channels_last(x, call.args.weight, conv), shapes.output_shape(plan.call)
        usual = x.numel() and math.prod(shape) and not (last and x.dim() == 3)
        arguments = *astuple(conv), shape, last, *native.settings(x, "conv", plan), *key
        plan.launch_cache[key] = native.load().Convolution(*arguments) if usual else None
    return plan.launch_cache[key]


def _by_auto(call: Call, plan: Plan, plans: Sequence[Plan | None]) -> Any:
    """``_in_cpp`` with the choices of "auto", once all plans are final. An unneeded gradient has None."""
    unsettled = any(each and (each.provisional or each.backend == "split") for each in plans)
    if unsettled or native.refusal(plan.device):
        return None
    choices = tuple([each.choice if each and each.backend == "native" else _BY_TORCH for each in plans])
    return _in_cpp(call, plan, choices, True)


def _run(call: Call, plan: Plan) -> Any:
    if made := _in_cpp(call, plan, (_choice(plan),) * 3):
        args, which = call.args, pass_of(call) if call.is_backward else 0
        return made.compute(which, args["input"], args["weight"], args["grad_output" if which else "bias"])
    return compute(call, "native", plan=plan)


def _with_autograd(call: Call, plan: Plan, plans: Sequence[Plan | None] | None) -> Any:
    made, args = _by_auto(call, plan, plans) if plans else _in_cpp(call, plan), call.args
    return made.run(args["input"], args["weight"], args["bias"]) if made and call.op == CONV else None


def _shortcut(calls: Sequence[Call | None], plans: Sequence[Plan | None]) -> Shortcut | None:
    call, plan = next((call, plan) for call, plan in zip(calls, plans, strict=True) if call and plan)
    if call.op == CONV:
        made = _by_auto(call, plan, [plan, None, None])
        return (lambda values: made.compute(0, *values[:3])) if made else None
    made = _by_auto(call, plan, [None, *plans[:2]])
    return (lambda values: made.gradients(*values[:3], values[-1])) if made else None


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
        arguments = _kernel_arguments(which, args.but(**{x: args[x].resolve_neg() for x in COMPUTED}))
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
        return "a depthwise layer" if wide == 1 and (contiguous or len(conv.stride) == 3) else None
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


KERNEL = Native(_fit, _run, kind_that_wins, _worth_timing, shortcut=_shortcut, with_autograd=_with_autograd)
