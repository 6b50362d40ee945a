"""aten's norms in the table. Instance norm arrives as a batch norm of one sample."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from repro.ops.lines import NativeLayerNorm
from repro.ops.norm import formulas
from repro.ops.norm.native import NativeNorm
from repro.ops.norm.rules import HALF_SUM
from repro.records import Args, Call, Flags, TensorSpec
from repro.records.calls import HALF
from repro.records.sketch import Sketch
from repro.runtime import signature
from repro.runtime.labels import Cut
from repro.runtime.operation import Draw, Task, register
from repro.runtime.operator import Operator, shrunk
from repro.runtime.rows import Result
from repro.runtime.split import Axes, Kernel

_EPS = 1e-5


def _views(shape: Sequence[int], *tensors: Tensor | None) -> list[Any]:
    return [x if x is None or not x.numel() else x.reshape(shape) for x in tensors]


class _Norm(Operator):
    share = 0.4

    def arguments(self, sketch: Sketch, gpu: bool) -> dict[str, Any]:
        """Of the forward and the backward operators together."""
        raise NotImplementedError

    def draw(self, draw: Draw, like: str, gpu: bool) -> Sketch:
        rank = draw.pick("dimensions", {2: 1, 3: 2, 4: 3, 5: 2})
        return self.sketch(draw, like, gpu, rank).with_options(gpu=gpu, choice=draw.rng.randrange(4))

    def example(self, sketch: Sketch) -> Args:
        own, x = signature.of(sketch.op), sketch.tensor(*sketch.sizes)
        mask = (True,) * len(own.operator._schema.returns)
        known = {"input": x, "grad_output": x, "eps": _EPS, "output_mask": mask}
        known |= self.arguments(sketch, sketch.options.gpu)
        return Args({name: known[name] for name in own.names})


def _statistics_dtype(sketch: Sketch, gpu: bool) -> str:
    return "float32" if gpu and sketch.dtype in HALF else sketch.dtype


class LayerNorm(NativeLayerNorm, _Norm):
    operators = tuple(
        f"aten::{name}{form}"
        for name in ("native_layer_norm", "_fused_rms_norm")
        for form in ("", "_backward")
    )
    share = 0.6

    def cut(self, task: Task) -> Cut:
        args, rank = task.args, len(task.args.input.shape)
        width = len(args.normalized_shape)
        labels, row = [*range(rank - width), *[None] * width], [None] * width
        results = [labels, row, row] if "grad_output" in args else [labels] * 3
        tensors = dict.fromkeys(("input", "grad_output", "mean", "rstd"), labels)
        return Cut(*results[: 2 if "rms" in task.name else 3], **tensors)

    def formula(self, task: Task, kernel: Kernel) -> Axes | None:
        args, x = task.args, task.args.input
        lead = x.dim() - len(args.normalized_shape)
        row = range(lead, x.dim())
        if "grad_output" in args:
            mean, rstd = _views([*x.shape[:lead], *[1] * len(row)], args.mean, args.rstd)
            return formulas.gradients(kernel, args.grad_output, x, args.weight, mean, rstd, row, range(lead))
        if "rms" not in task.name:
            return formulas.normalize(kernel, x, args.weight, args.bias, row, args.eps)
        eps = torch.finfo(torch.promote_types(x.dtype, torch.float32)).eps if args.eps is None else args.eps
        return formulas.normalize_rms(kernel, x, args.weight, row, eps)

    def arguments(self, sketch: Sketch, gpu: bool) -> dict[str, Any]:
        width = 1 + (sketch.options.choice == 0 and len(sketch.sizes) > 2)
        row = sketch.sizes[-width:]
        weight = TensorSpec.dense(row, sketch.dtype)
        saved = TensorSpec.dense((*sketch.sizes[:-width], *[1] * width), _statistics_dtype(sketch, gpu))
        return {"normalized_shape": row, "weight": weight, "bias": weight, "mean": saved, "rstd": saved}


class GroupNorm(NativeNorm, _Norm):
    operators = ("aten::native_group_norm", "aten::native_group_norm_backward")

    def is_large(self, call: Call, flags: Flags, limit: int) -> bool:
        """It is measured right past 2^32 elements, but not with so many in one group, or so many channels."""
        args = call.args
        return bool(max(args.C // args.group * args.HxW, args.N * args.C) >= limit - 1)

    def formula(self, task: Task, kernel: Kernel) -> Axes | None:
        args = task.args
        x, groups = args.input.unflatten(1, (args.group, -1)), args.group
        ones, row = [1] * (x.dim() - 3), range(2, x.dim())
        weight, bias = _views([groups, -1, *ones], args.weight, args.bias)
        if "grad_output" not in args:
            return formulas.normalize(kernel, x, weight, bias, row, args.eps)
        grad, saved = args.grad_output.view(x.shape), _views([-1, groups, 1, *ones], args.mean, args.rstd)
        return formulas.gradients(kernel, grad, x, weight, saved[0], saved[1], row, [0, *row[1:]])

    def miniature(self, task: Task) -> Args:
        args = shrunk(task.args)
        batch, channels, *plane = args.input.shape
        return args.but(N=batch, C=channels, HxW=math.prod(plane), group=min(args.group, 2))

    def build(self, sketch: Sketch) -> Call:
        """The operator takes contiguous tensors only."""
        return Call.of(
            sketch.op, **self.example(Sketch(sketch.op, sketch.dtype, sketch.sizes, others=sketch.others))
        )

    def arguments(self, sketch: Sketch, gpu: bool) -> dict[str, Any]:
        batch, channels, *plane = sketch.sizes
        groups = math.gcd(channels, (1, 4, 32, channels)[sketch.options.choice])
        weight, saved = (
            TensorSpec.dense([channels], sketch.dtype),
            TensorSpec.dense([batch, groups], sketch.dtype),
        )
        sizes = {"N": batch, "C": channels, "HxW": math.prod(plane), "group": groups}
        return {"weight": weight, "bias": weight, "mean": saved, "rstd": saved, **sizes}


def _is_training(task: Task) -> bool:
    """Whether the statistics are the batch's own. An operator with no such argument is for training."""
    return next((bool(task.args[key]) for key in ("training", "train", "update") if key in task.args), True)


class BatchNorm(NativeNorm, _Norm):
    operators = (
        *("aten::native_batch_norm", "aten::native_batch_norm_backward"),
        *("aten::_native_batch_norm_legit", "aten::_batch_norm_with_update", "aten::batch_norm_backward"),
        *("aten::cudnn_batch_norm", "aten::cudnn_batch_norm_backward"),
    )
    small_rules = (HALF_SUM,)

    def __init__(self) -> None:
        super().__init__()
        self.signatures = self.signatures[:2]  # the others run the same kernels, or cuDNN's on saved state

    def is_large(self, call: Call, flags: Flags, limit: int) -> bool:
        """It is measured right past 2^32 elements, but not with so many in one channel."""
        shape = call.input.shape
        return max(call.input.numel // shape[1], shape[1]) >= limit - 1

    def gradient_calls(self, call: Call) -> Sequence[Call]:
        x = call.input
        if call.grad_output or "cudnn" in call.op or x.dtype not in HALF:
            return ()
        saved = TensorSpec.dense(x.shape[1:2], "float32")
        args = Args(
            grad_output=TensorSpec.dense(x.shape, x.dtype), input=x, save_mean=saved, save_invstd=saved
        )
        mask = True, call.weight is not None, call.bias is not None
        return [Call.of("aten.native_batch_norm_backward", **args, train=True, eps=_EPS, output_mask=mask)]

    def updated(self, task: Task) -> Sequence[str]:
        """Most schemas do not say so."""
        updates = "grad_output" not in task.args and _is_training(task)
        return ("running_mean", "running_var") if updates and task.args.running_mean is not None else ()

    def formula(self, task: Task, kernel: Kernel) -> Axes | None:
        args, x = task.args, task.args.input
        row, shape = [0, *range(2, x.dim())], [1, -1, *[1] * (x.dim() - 2)]
        weight, bias, mean, var = _views(shape, args.weight, args.bias, args.running_mean, args.running_var)
        eps = args.get("eps", args.epsilon)
        if not _is_training(task):
            rstd = (kernel.load(var) + eps).rsqrt()
            if "grad_output" in args:
                return formulas.gradients(kernel, args.grad_output, x, weight, mean, rstd, (), row)
            return formulas.apply(kernel, x, weight, bias, mean, rstd, row)
        if "grad_output" in args:
            mean, rstd = _views(shape, args.save_mean, args.get("save_invstd", args.save_var))
            return formulas.gradients(kernel, args.grad_output, x, weight, mean, rstd, row, row)
        rate, count = args.get("momentum", args.exponential_average_factor), x.numel() // x.shape[1]
        unbiased = count / (count - 1) if count > 1 else math.nan
        running = [
            Result(lambda *values: values[3] + rate * (values[-2] - values[3]), per_row=True),
            Result(lambda *values: values[4] + rate * (values[-1] * unbiased - values[4]), per_row=True),
        ]
        also = running if self.updated(task) else []
        if also and len(signature.of(task.name).operator._schema.returns) == 4:
            also.insert(0, also[0])  # in the place of cuDNN's saved state, which is never written
        return formulas.normalize(kernel, x, weight, bias, row, eps, mean, var, also=also)

    def miniature(self, task: Task) -> Args:
        return shrunk(task.args)

    def write(self, task: Task, blanks: Sequence[Any], compute: Any) -> Any:
        running = [task.args[name] for name in self.updated(task)]
        return super().write(
            task,
            blanks,
            lambda into: compute([*(into or self.allocate(task, blanks)), *running])[: len(blanks)],
        )

    def arguments(self, sketch: Sketch, gpu: bool) -> dict[str, Any]:
        each = TensorSpec.dense(sketch.sizes[1:2], _statistics_dtype(sketch, gpu))
        names = ("weight", "bias", "running_mean", "running_var", "save_mean", "save_invstd")
        training = sketch.options.choice > 0
        return {**dict.fromkeys(names, each), "training": training, "train": training, "momentum": 0.1}

    def accepts(self, call: Call) -> bool:
        return call.input.numel > call.input.shape[1] and super().accepts(call)

    def prepare(self, task: Task, seed: int) -> None:
        """The incoming gradient gets large terms that cancel, as it has behind another norm."""
        if (grad := task.args.grad_output) is not None and 0 not in grad.stride():
            grad[..., 0::2].add_(1)
            grad[..., 1::2].sub_(1)
        if (args := task.args).running_var is not None:
            args.running_var.abs_().add_(0.5)
        if args.train is False and args.save_mean is not None and args.save_mean.numel():
            # As the forward pass saves them. Some kernels read these, and others the running ones.
            args.save_mean.copy_(args.running_mean)
            args.save_invstd.copy_((args.running_var + args.eps).rsqrt())


register(LayerNorm())
register(GroupNorm())
register(BatchNorm())
