"""The convolution as an entry of the table."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from repro.ops.conv import reference, rules, shapes, sketches, speed
from repro.ops.conv.axes import SplitConv
from repro.records import Args, Call, ConvArgs, Flags, Op, TensorSpec
from repro.records.calls import FLOATS
from repro.records.sketch import Sketch
from repro.runtime import native, tuning
from repro.runtime.arguments import check_alike
from repro.runtime.contractions import SumOfProducts
from repro.runtime.operation import Description, Fit, Shortcut, Target, Task, register
from repro.runtime.plan import Plan

PASSES: dict[str, int] = {
    Op.CONV: 0,
    Op.CONV_GRAD_INPUT: 1,
    Op.CONV_GRAD_WEIGHT: 2,
}  # as the kernels number them
_GENERAL, _BY_TORCH = -1, -2  # as choices: the kernel that takes any call, and torch's
_COMPUTED = {Op.CONV_GRAD_INPUT.value: "input", Op.CONV_GRAD_WEIGHT.value: "weight"}


def task_of(
    op: Op, input: Tensor, weight: Tensor, bias: Tensor | None, conv: ConvArgs, grad: Tensor | None = None
) -> Task:
    return Task(op, Args(input=input, weight=weight, bias=bias, conv=conv, grad_output=grad))


class Convolution(SumOfProducts):
    family = "conv"
    names = tuple(Op(op).value for op in PASSES)
    overloads = (
        "aten::convolution",
        "aten::convolution_backward",
        "aten::_convolution",  # which traced models call
        "aten::cudnn_convolution_relu",  # and frozen TorchScript
        "aten::cudnn_convolution_add_relu",
    )
    rules = rules.RULES
    signatures = tuple(f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3))
    share = 8.0

    contraction = staticmethod(reference.contraction)  # type: ignore[assignment]
    faster_on = staticmethod(speed.kind_that_wins)  # type: ignore[assignment]
    draw = staticmethod(sketches.draw_sketch)  # type: ignore[assignment]
    build = staticmethod(sketches.build)  # type: ignore[assignment]

    def describe(self, overload: str, args: Args) -> Description | None:
        x, w, grad = args.input, args.weight, args.grad_output
        lists = args.stride, args.padding, args.dilation, bool(args.transposed), args.output_padding
        conv = shapes.conv_args(w.dim() - 2, *lists, args.groups)
        if not (x.numel() and w.numel()):
            return None  # torch runs no kernel
        if grad is not None:
            tasks = [task_of(op, x, w, None, conv, grad) for op in (Op.CONV_GRAD_INPUT, Op.CONV_GRAD_WEIGHT)]
            summed = Args(input=grad, dim=[0, *range(2, grad.dim())], keepdim=False, dtype=None)
            tasks.append(Task("aten.sum.dim_IntList", summed))
            return Description(
                [task if wanted else None for task, wanted in zip(tasks, args.output_mask, strict=True)]
            )

        def add_and_relu(y: Tensor) -> Tensor:
            return (
                y if args.z is None else y.add_(args.z, alpha=1 if args.alpha is None else args.alpha)
            ).relu_()

        return Description(
            [task_of(Op.CONV, x, w, args.bias, conv)], add_and_relu if "relu" in overload else None
        )

    def validate(self, task: Task) -> None:
        args = task.args
        shape = shapes.output_shape(args.input, args.weight, args.bias, args.conv)
        if args.grad_output is not None:
            check_alike(input=args.input, grad_output=args.grad_output)
            if args.grad_output.shape != shape:
                raise ValueError(f"grad_output is {tuple(args.grad_output.shape)}; expected {shape}")

    def gradient_of(self, task: Task) -> str | None:
        return _COMPUTED.get(task.name)

    def function_of(self, call: Call) -> tuple[str, str]:
        return "torch.nn.functional", call.function

    def arguments_like(self, task: Task, like: str) -> tuple[Sequence[Any], dict[str, Any]]:
        args, conv = task.args, task.args.conv
        last = (
            (conv.output_padding, conv.groups, conv.dilation)
            if conv.transposed
            else (conv.dilation, conv.groups)
        )
        return (args.input, args.weight, args.bias, conv.stride, conv.padding, *last), {}

    def fit(self, call: Call, flags: Flags, target: Target | None) -> Fit:
        if call.dtype not in FLOATS or 0 in (call.input.numel, math.prod(call.output_shape)):
            return Fit(refusal="it is empty, or not in float16, bfloat16, float32 or float64")
        if target is None:
            return Fit("general", "only the kernel for the CPU runs there")
        found = planner(call, flags, target)
        kernel, _, refusal = found.plan(0)
        return Fit(kernel, refusal, tuple(found.choices(tuning.PLANS)))

    def is_worth_timing(self, call: Call, flags: Flags) -> bool:
        """cuDNN's slow calls start at small sizes, above all for groups and for float32."""
        assert call.conv is not None
        slowness = 8 if call.conv.groups > 1 or call.dtype == "float32" else 1
        return slowness * max(shapes.largest_conv_bytes(call), call.work // 512) >= native.SMALL_BYTES // 2

    def gradient_calls(self, call: Call) -> Sequence[Call]:
        if call.op is not Op.CONV:
            return ()
        dense = TensorSpec.channels_last if shapes.runs_channels_last(call) else TensorSpec.dense
        gradient = replace(call, bias=None, grad_output=dense(call.output_shape, call.dtype))
        return replace(gradient, op=Op.CONV_GRAD_INPUT), replace(gradient, op=Op.CONV_GRAD_WEIGHT)

    def by_torch(self, task: Task) -> Any:
        args, rest = task.args, shapes.aten_arguments(task.args.conv)
        if task.name == Op.CONV:
            return torch.convolution(args.input, args.weight, args.bias, *rest)
        mask = [task.name == Op.CONV_GRAD_INPUT, task.name == Op.CONV_GRAD_WEIGHT, False]
        backward = torch.ops.aten.convolution_backward.default
        return backward(args.grad_output, args.input, args.weight, None, *rest, mask)[mask.index(True)]

    def split(self, task: Task) -> Any:
        return compute(task, "split")

    def native(self, task: Task, plan: Plan) -> Any:
        args = task.args
        if made := prepared(task, plan, (_choice(plan),) * 3):
            other = args.bias if task.name == Op.CONV else args.grad_output
            return made.compute(PASSES[plan.call.op], args.input, args.weight, other)
        return compute(task, "native", plan=plan)

    def shortcut(
        self, overload: str, tasks: Sequence[Task | None], plans: Sequence[Plan | None]
    ) -> Shortcut | None:
        first = next((task, plan) for task, plan in zip(tasks, plans, strict=True) if task and plan)
        if overload == "aten::convolution" and (made := prepared_by_auto(*first, [*plans, None, None])):
            return lambda values: made.compute(0, *values[:3])
        if overload == "aten::convolution_backward" and (
            made := prepared_by_auto(*first, [None, *plans[:2]])
        ):
            return lambda values: made.gradients(*values[:3], values[-1])
        return None

    def size_names(self, sketch: Sketch) -> Sequence[str]:
        each, extents = (
            " in a group" * (sketch.groups > 1),
            ("depth", "height", "width")[-len(sketch.kernel) :],
        )
        return "batch", f"input channels{each}", f"output channels{each}", *extents

    def measures(self, call: Call) -> dict[str, int]:
        sides = {"input": call.input.shape, "output": call.output_shape}
        padded = {
            f"padded {name}": shapes.padded_elements(shape) for name, shape in sides.items() if shape[1] % 8
        }
        return {"input": call.input.span, "output": math.prod(call.output_shape), **padded}

    def growing(self, sketch: Sketch, measure: str) -> Sequence[int]:
        return range(3, len(sketch.sizes))

    def cost(self, call: Call, gpu: bool) -> float:
        """With channels rounded up to a tile.

        Without that, a one-channel layer looks cheap and is drawn too large.
        """
        assert call.conv is not None
        c, k = call.input.shape[1], call.output_shape[1]
        return call.work * (max(8 / c, 1) * max(16 / k, 1) if gpu and call.conv.groups == 1 else 1)


def _choice(plan: Plan | None) -> int:
    return 0 if plan is None else _GENERAL if plan.backend == "general" else plan.choice


def planner(call: Call, flags: Flags, target: Target) -> Any:
    """The native planner's view of a described call."""
    assert call.conv is not None
    dense = TensorSpec.channels_last if shapes.runs_channels_last(call) else TensorSpec.dense
    specs = call.args.but(**{_COMPUTED.get(call.op, "grad_output"): dense(call.result_shape, call.dtype)})
    input, w, output = (native.meta_tensor(specs[name]) for name in ("input", "weight", "grad_output"))
    bias = native.meta_tensor(call.bias) if call.bias and call.op is Op.CONV else None
    return native.load().ConvPlanner(
        *_kernel_arguments(call.op, input, w, output, bias, call.conv), flags.conv_tf32, *target
    )


def prepared(task: Task, plan: Plan, choices: tuple[int, ...] = (0, 0, 0), automatic: bool = False) -> Any:
    """The call and its gradients as a C++ object, with a choice for each. None for a rare kind."""
    if (key := (choices, automatic)) not in plan.prepared:
        x, w, conv = task.args.input, task.args.weight, task.args.conv
        native.require(x, "convolution")
        last = shapes.result_format(x, w, conv) is not torch.contiguous_format
        shape, settings = plan.call.output_shape, native.settings(x, "conv", plan)
        usual = x.numel() and math.prod(shape) and not (last and x.dim() == 3)
        arguments = *shapes.aten_arguments(conv), shape, last, *settings, *key
        plan.prepared[key] = native.load().Convolution(*arguments) if usual else None
    return plan.prepared[key]


def prepared_by_auto(task: Task, plan: Plan, plans: Sequence[Plan | None]) -> Any:
    """The same, once the plans of all three are settled. A gradient that is not needed has None."""
    if any(each and (each.provisional or each.backend == "split") for each in plans):
        return None
    choices = tuple([each.choice if each and each.backend == "native" else _BY_TORCH for each in plans])
    return prepared(task, plan, choices, True)


def compute(task: Task, backend: str, same: bool = False, plan: Plan | None = None) -> Tensor:
    """With "native" or "split". ``same`` adds zeros at the back, to keep the input's size."""
    args, conv = task.args, task.args.conv
    result = new_result(task, same)
    tensors = args.but(**{_COMPUTED.get(task.name, "grad_output"): result})
    input, weight, output = tensors.input, tensors.weight, tensors.grad_output
    if backend == "native":
        native.require(input, "convolution")
    if input.numel() == 0 or output.numel() == 0:
        return result.zero_()
    if backend == "split":
        op, x, y = shapes.untransposed(task.name, input, output, conv.transposed)
        SplitConv(op, x, weight, y, args.bias, conv).run()
    else:
        stored = input.resolve_neg(), weight.resolve_neg(), output.resolve_neg()
        arguments = _kernel_arguments(task.name, *stored, args.bias, conv)
        native.operator("conv", input.device)(
            *arguments, *native.settings(input, "conv", plan), _choice(plan)
        )
    return result


def new_result(task: Task, same: bool, device: str | None = None) -> Tensor:
    """In the layout that torch gives it. A forward call is checked too."""
    x, w, conv = (
        task.args.input,
        task.args.weight,
        shapes.covering(task.args.conv) if same else task.args.conv,
    )
    if task.name == Op.CONV:
        shape = shapes.output_shape(x, w, task.args.bias, conv)
        shape = (*shape[:2], *x.shape[2:]) if same else shape
    else:
        shape = task.args[_COMPUTED[task.name]].shape
    return shapes.empty(
        x.new_empty(0, device=device) if device else x, shape, shapes.result_format(x, w, conv)
    )


def _kernel_arguments(
    op: str, input: Tensor, w: Tensor, output: Tensor, bias: Tensor | None, conv: ConvArgs
) -> tuple[Any, ...]:
    op, x, y = shapes.untransposed(op, input, output, conv.transposed)
    return x, w, y, bias, PASSES[op], conv.stride, conv.padding, conv.dilation, conv.groups


CONVOLUTION = register(Convolution())
