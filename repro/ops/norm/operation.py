"""aten's norms in the table. Instance norm arrives as a batch norm of one sample."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from repro.ops import lines
from repro.ops.norm import formulas
from repro.ops.norm.compiled import take_group_statistics
from repro.ops.norm.native import KERNEL
from repro.ops.norm.rules import BY_CUDNN, GROUP_WEIGHTS_ONLY, HALF_SUM, LAYER_HALF_SUM, sums_rows_in_half
from repro.records import HALF, Args, Call, Cut, Flags, Sketch, TensorSpec, signature
from repro.runtime.draws import Draw, Draws, by_name, passes_meta
from repro.runtime.labels import labelled
from repro.runtime.operation import Compiled, Operation, add
from repro.runtime.planner import describe
from repro.runtime.rows import Result
from repro.runtime.rules import size_rule
from repro.runtime.split import Axes, Kernel
from repro.runtime.splitter import Splitter, shrunk

_EPS = 1e-5


def _views(shape: Sequence[int], *tensors: Tensor | None) -> list[Any]:
    return [x if x is None or not x.numel() else x.reshape(shape) for x in tensors]


def _sketch(draw: Draw) -> Sketch:
    rank = draw.pick("dimensions", {2: 1, 3: 2, 4: 3, 5: 2})
    return draw.sketch(rank).with_options(gpu=draw.gpu, choice=draw.rng.randrange(4))


def _example(sketch: Sketch, **known: Any) -> Args:
    """``known`` has the other arguments of the forward and the backward operator together."""
    x, mask = sketch.tensor(*sketch.sizes), (True,) * len(signature.of(sketch.op).schema.returns)
    return signature.taken_from(sketch.op, Args(known, input=x, grad_output=x, eps=_EPS, output_mask=mask))


def _statistics_dtype(sketch: Sketch) -> str:
    return "float32" if sketch.options.gpu and sketch.dtype in HALF else sketch.dtype


def _layer_cut(call: Call) -> Cut:
    args, rank = call.args, len(call.args.input.shape)
    width = len(args.normalized_shape)
    labels, row = [*range(rank - width), *[None] * width], [None] * width
    results = [labels, row, row] if "grad_output" in args else [labels] * 3
    tensors = dict.fromkeys(("input", "grad_output", "mean", "rstd"), labels)
    return Cut(*results[: 2 if call.family in lines.RMS_NORM else 3], **tensors)


def _layer_axes(call: Call) -> Axes | None:
    """None where torch's kernel is wrong on slabs too, so that the formula runs."""
    is_wrong = call.args.input.is_cpu and sums_rows_in_half(describe(call))
    return None if is_wrong else labelled(_layer_cut)(call)


def _layer_formula(call: Call, kernel: Kernel) -> Axes | None:
    args, x = call.args, call.args.input
    lead = x.dim() - len(args.normalized_shape)
    row = range(lead, x.dim())
    if "grad_output" in args:
        mean, rstd = _views([*x.shape[:lead], *[1] * len(row)], args.get("mean"), args.rstd)
        return formulas.gradients(kernel, [x, args.grad_output, args.weight, mean, rstd], row, range(lead))
    if call.family not in lines.RMS_NORM:
        return formulas.normalize(kernel, [x, args.weight, args.bias], row, args.eps)
    eps = torch.finfo(torch.promote_types(x.dtype, torch.float32)).eps if args.eps is None else args.eps
    return formulas.normalize_rms(kernel, x, args.weight, row, eps)


def _layer_example(sketch: Sketch) -> Args:
    width = 1 + (sketch.options.choice == 0 and len(sketch.sizes) > 2)
    row = sketch.sizes[-width:]
    weight = TensorSpec.dense(row, sketch.dtype)
    saved = TensorSpec.dense((*sketch.sizes[:-width], *[1] * width), _statistics_dtype(sketch))
    return _example(sketch, normalized_shape=row, weight=weight, bias=weight, mean=saved, rstd=saved)


def _group_is_large(call: Call, flags: Flags, limit: int) -> bool:
    """It is measured right past 2^32 elements, but not with so many in one group, or so many channels."""
    args = call.args
    return bool(max(args.C // args.group * args.HxW, args.N * args.C) >= limit - 1)


def _group_formula(call: Call, kernel: Kernel) -> Axes | None:
    args = call.args
    x, groups = args.input.unflatten(1, (args.group, -1)), args.group
    ones, row = [1] * (x.dim() - 3), range(2, x.dim())
    weight, bias = _views([groups, -1, *ones], args.weight, args.get("bias"))
    if "grad_output" not in args:
        return formulas.normalize(kernel, [x, weight, bias], row, args.eps)
    grad, saved = args.grad_output.view(x.shape), _views([-1, groups, 1, *ones], args.mean, args.rstd)
    return formulas.gradients(kernel, [x, grad, weight, *saved], row, [0, *row[1:]])


def _group_miniature(call: Call) -> Args:
    args = shrunk(call.args)
    batch, channels, *plane = args.input.shape
    if call.is_backward and args.input.is_cpu:  # whose kernel may crash without the input's gradient
        args = args.but(output_mask=(True, *args.output_mask[1:]))
    return args.but(N=batch, C=channels, HxW=math.prod(plane), group=min(args.group, 2))


def _group_example(sketch: Sketch) -> Call:
    """The operator takes contiguous tensors only."""
    sketch, (batch, channels, *plane) = replace(sketch, layout="contiguous"), sketch.sizes
    groups = math.gcd(channels, (1, 4, 32, channels)[sketch.options.choice])
    weight, saved = sketch.tensor(channels), sketch.tensor(batch, groups)
    sizes = {"N": batch, "C": channels, "HxW": math.prod(plane), "group": groups}
    return Call(sketch.op, _example(sketch, weight=weight, bias=weight, mean=saved, rstd=saved, **sizes))


def _is_training(call: Call) -> bool:
    """Whether the statistics are the batch's own. An operator with no such argument is for training."""
    return next((bool(call.args[key]) for key in ("training", "train", "update") if key in call.args), True)


def _running(call: Call) -> list[Tensor]:
    """The running statistics that it updates."""
    updates = not call.is_backward and _is_training(call) and call.args.get("running_mean") is not None
    return [call.args.running_mean, call.args.running_var] if updates else []


def _batch_is_large(call: Call, flags: Flags, limit: int) -> bool:
    """It is measured right past 2^32 elements, but not with so many in one channel."""
    shape = call.args.input.shape
    return max(call.args.input.numel // shape[1], shape[1]) >= limit - 1


def _batch_gradients(call: Call) -> Sequence[Call]:
    x = call.args.input
    if call.is_backward or call.family in BY_CUDNN or x.dtype not in HALF:
        return ()
    saved = TensorSpec.dense(x.shape[1:2], "float32")
    args = Args(grad_output=TensorSpec.dense(x.shape, x.dtype), input=x, save_mean=saved, save_invstd=saved)
    mask = True, call.args.weight is not None, call.args.bias is not None
    return [Call.of("aten.native_batch_norm_backward", **args, train=True, eps=_EPS, output_mask=mask)]


def _batch_formula(call: Call, kernel: Kernel) -> Axes | None:
    args, x = call.args, call.args.input
    row, shape = [0, *range(2, x.dim())], [1, -1, *[1] * (x.dim() - 2)]
    weight, bias, mean, var = _views(shape, *map(args.get, ("weight", "bias", "running_mean", "running_var")))
    eps = args.get("eps", args.get("epsilon"))
    if not _is_training(call):
        rstd = (kernel.load(var) + eps).rsqrt()
        if "grad_output" in args:
            return formulas.gradients(kernel, [x, args.grad_output, weight, mean, rstd], (), row)
        return formulas.apply(kernel, [x, weight, bias, mean, rstd], row)
    if "grad_output" in args:
        mean, rstd = _views(shape, args.save_mean, args.get("save_invstd", args.get("save_var")))
        return formulas.gradients(kernel, [x, args.grad_output, weight, mean, rstd], row, row)
    rate, count = args.get("momentum", args.get("exponential_average_factor")), x.numel() // x.shape[1]
    unbiased = count / (count - 1) if count > 1 else math.nan
    running = [
        Result(lambda *values: values[3] + rate * (values[-2] - values[3]), per_row=True),
        Result(lambda *values: values[4] + rate * (values[-1] * unbiased - values[4]), per_row=True),
    ]
    also = running if _running(call) else []
    if also and len(signature.of(call.op).schema.returns) == 4:
        also.insert(0, also[0])  # in the place of cuDNN's saved state, which is never written
    return formulas.normalize(kernel, [x, weight, bias, mean, var], row, eps, also)


def _batch_example(sketch: Sketch) -> Args:
    each = TensorSpec.dense(sketch.sizes[1:2], _statistics_dtype(sketch))
    names = ("weight", "bias", "running_mean", "running_var", "save_mean", "save_invstd")
    training = sketch.options.choice > 0
    return _example(sketch, **dict.fromkeys(names, each), training=training, train=training, momentum=0.1)


def _batch_prepare(call: Call, seed: int) -> None:
    """The incoming gradient gets large terms that cancel, as it has behind another norm."""
    if (grad := call.args.get("grad_output")) is not None and 0 not in grad.stride():
        grad[..., 0::2].add_(1)
        grad[..., 1::2].sub_(1)
    if (args := call.args).get("running_var") is not None:
        args.running_var.abs_().add_(0.5)
    if args.get("train") is False and args.save_mean is not None and args.save_mean.numel():
        # As the forward pass saves them. Some kernels read these, and others the running ones.
        args.save_mean.copy_(args.running_mean)
        args.save_invstd.copy_((args.running_var + args.eps).rsqrt())


def _batch_accepts(call: Call) -> bool:
    return call.args.input.numel > call.args.input.shape[1] and passes_meta(call)


_LAYER = ("native_layer_norm", "native_layer_norm_backward", *lines.RMS_NORM)
_GROUP = ("native_group_norm", "native_group_norm_backward")
_BATCH = ("native_batch_norm", "native_batch_norm_backward")
# These run the same kernels, or cuDNN's on saved state, so they are not drawn.
_OTHER_BATCH = ("_native_batch_norm_legit", "_batch_norm_with_update", "batch_norm_backward", *BY_CUDNN)

_draws = Draws(by_name(*_LAYER), _sketch, _layer_example, share=0.6)
_splitter = Splitter(_layer_axes, _layer_formula)
add(Operation(_LAYER, [LAYER_HALF_SUM, size_rule("layernorm")], _splitter, lines.NORM, _draws))

_draws = Draws(by_name(*_GROUP), _sketch, _group_example, share=0.4)
_splitter = Splitter(formula=_group_formula, miniature=_group_miniature)
add(
    Operation(
        _GROUP,
        [GROUP_WEIGHTS_ONLY, size_rule("groupnorm", matches=_group_is_large)],
        _splitter,
        KERNEL,
        _draws,
        compiled=Compiled(rewrite=take_group_statistics),
    )
)

_draws = Draws(by_name(*_BATCH), _sketch, _batch_example, share=0.4, accepts=_batch_accepts)
_splitter = Splitter(formula=_batch_formula, miniature=lambda call: shrunk(call.args), also_writes=_running)
_rules = [HALF_SUM, size_rule("batchnorm", matches=_batch_is_large)]
add(Operation((*_BATCH, *_OTHER_BATCH), _rules, _splitter, KERNEL, _draws, _batch_gradients, _batch_prepare))
