"""Group and batch norm on the kernels of csrc/norm. Instance norm arrives as batch norm of one sample."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from repro.ops.norm.rules import BY_CUDNN, takes_channels_last_kernels
from repro.records import HALF, Args, Call, TensorSpec, signature
from repro.runtime import native
from repro.runtime.layouts import dense, is_channels_last
from repro.runtime.native import MB, NOT_FLOATS, holds_floats, memory_bound
from repro.runtime.plan import Plan

FORWARD = ("aten.native_group_norm", "aten.native_batch_norm", "aten.cudnn_batch_norm")
BACKWARD = tuple(f"{name}_backward" for name in FORWARD)


def wide(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which the kernels add."""
    return dtype if dtype is torch.float64 else torch.float32


def _stored(x: Tensor | None) -> Tensor | None:
    return x if x is None else x.contiguous()


def forward(args: Args, groups: int, out: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """``out``, and the mean and rstd in ``dtype``. With no groups it is batch norm."""
    x = args.input
    shape = (x.shape[0], groups) if groups else (x.shape[1],)
    mean, rstd = x.new_empty(shape, dtype=dtype), x.new_empty(shape, dtype=dtype)
    vectors = _stored(args.weight), _stored(args.bias), args.get("running_mean"), args.get("running_var")
    options = args.get("training", True), args.get("momentum") or 0.0, args.eps
    native.operator("norm", x.device)(x, groups, *vectors, *options, out, mean, rstd)
    return out, mean, rstd


def backward(args: Args, groups: int, gradients: Sequence[Tensor | None]) -> tuple[Any, ...]:
    """Writes those that are given of the gradients of the input, the weight and the bias."""
    vectors = _stored(args.weight), _stored(args.mean), _stored(args.rstd)
    run = native.operator("norm_backward", args.input.device)
    run(args.grad_output, args.input, groups, *vectors, args.get("train", True), *gradients)
    return tuple(gradients)


def like_input(call: Call, on_gpu: bool) -> TensorSpec:
    """The result of a described call, in the layout that torch gives it."""
    x = call.args.input
    if "group" in call.args:
        last = not on_gpu and is_channels_last(x)
    elif call.family in BY_CUDNN:
        last = is_channels_last(x)
    elif on_gpu and call.op in BACKWARD:
        last = call.args.get("train") and is_channels_last(x) and takes_channels_last_kernels(x)
    elif on_gpu:
        return TensorSpec.of(torch.empty_like(signature.meta_tensor(x)))
    else:
        last = x.layout != "contiguous" and is_channels_last(x)
    return dense(x.shape, x.dtype, last)


def _new_result(call: Call, plan: Plan) -> Tensor:
    if "result" not in plan.launch_cache:
        plan.launch_cache["result"] = like_input(plan.call, call.args.input.is_cuda).strides
    return call.args.input.new_empty_strided(call.args.input.shape, plan.launch_cache["result"])  # type: ignore[no-any-return]


def with_usual_names(call: Call) -> Args:
    """cuDNN's operators have names of their own for some arguments."""
    args = call.args
    if call.family not in BY_CUDNN:
        return args
    return args.but(
        momentum=args.get("exponential_average_factor"), eps=args.epsilon, save_invstd=args.get("save_var")
    )


def _suits_cudnn(call: Call) -> bool:
    specs = [spec for name, spec in call.tensors() if name != "grad_output"]
    return all(spec.layout == "contiguous" or takes_channels_last_kernels(spec) for spec in specs)


def _refusal(call: Call) -> str | None:
    x, args = call.args.input, call.args
    if call.op not in (*FORWARD, *BACKWARD):
        return "there is no native kernel for this operator"
    if not holds_floats(x) or len(x.shape) < 2:
        return NOT_FLOATS
    if call.is_backward and (call.args.grad_output.shape, call.args.grad_output.dtype) != (x.shape, x.dtype):
        return "the gradient is not of the input's shape and dtype"
    if call.family in BY_CUDNN and not _suits_cudnn(call):
        return "cuDNN's operator refuses a tensor with gaps"
    batch, channels, *extents = x.shape
    grouped = "group" in call.args
    if grouped and ((args.N, args.C, args.HxW) != (batch, channels, math.prod(extents))):
        return "the input is not (N, C, ...)"
    if grouped and (args.group < 1 or channels % args.group):
        return "the groups do not divide the channels"
    dtypes = (x.dtype, "float32") if x.dtype in HALF and not grouped else (x.dtype,)
    training = args.get("training", args.get("train", True))
    for name, spec in call.tensors():
        if name in ("input", "grad_output", "reserveSpace") or (name.startswith("save") and not training):
            continue
        size = batch * args.group if name in ("mean", "rstd") else channels
        if spec.numel != size or spec.dtype not in dtypes or ("running" in name and spec.span != size):
            return f"{name} is not {size} contiguous values in {' or '.join(dtypes)}"
    running = [args.get("running_mean"), args.get("running_var")]
    if not all(running) and (any(running) or not training):
        return "a running statistic is missing"
    saved = args.get("save_mean") and (args.get("save_invstd") or args.get("save_var"))
    return "a saved statistic is missing" if call.op in BACKWARD[1:] and training and not saved else None


def _launch(call: Call, plan: Plan) -> Any:
    args, x = with_usual_names(call), call.args.input
    if call.op in BACKWARD:
        return _gradients(call, args, plan)
    if args.get("group"):
        return forward(args, args.get("group"), _new_result(call, plan), x.dtype)
    vector = args.running_mean if args.weight is None else args.weight
    dtype = wide(x.dtype) if x.is_cuda else (x if vector is None else vector).dtype
    y, *saved = forward(args, 0, _new_result(call, plan), dtype)
    if not args.training and (x.is_cpu or call.family in BY_CUDNN):
        saved = [each.new_empty(0) for each in saved]
    return (y, *saved, x.new_empty(0, dtype=torch.uint8)) if call.family in BY_CUDNN else (y, *saved)


def _gradients(call: Call, args: Args, plan: Plan) -> Any:
    x = args.input
    if args.get("train") is False:
        rstd = (args.running_var.to(wide(x.dtype)) + args.eps).rsqrt_()
        args = args.but(mean=args.get("running_mean"), rstd=rstd)
    elif not args.get("group"):
        args = args.but(mean=args.save_mean, rstd=args.save_invstd)
    first, *others = args.get("output_mask") or (True,) * 3
    like = x if args.weight is None else args.weight
    sums = [like.new_empty(x.shape[1]) if wanted else None for wanted in others]
    return backward(args, args.get("group") or 0, [_new_result(call, plan) if first else None, *sums])


def _slow_kind(call: Call) -> str:
    return "a large group norm" if "group" in call.args else "a large batch or instance norm"


KERNEL = memory_bound("norm", _refusal, _launch, _slow_kind, least_bytes=8 * MB)
