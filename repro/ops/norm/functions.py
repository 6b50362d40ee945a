"""``repro.group_norm`` and ``repro.instance_norm``, and their operators. torch.compile traces this file.

In the operators, 0 groups stands for instance norm, which torch runs as batch norm.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from repro.internals.dispatcher import is_under_torch_func
from repro.ops.norm import native as kernels
from repro.ops.norm.native import wide
from repro.records import Args, Call, TensorSpec
from repro.runtime import library, native
from repro.runtime.arguments import check_tensors, integer
from repro.runtime.layouts import empty, is_channels_last, laid_out
from repro.runtime.library import call_torch, is_plain, wants_torch
from repro.runtime.plan import Plan
from repro.runtime.planner import cached, decide, execute, with_gradients
from repro.runtime.replays import repeated

_AUTOCAST = library.autocast_devices("group_norm")

Results = tuple[Tensor, ...]


@repeated
def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    backend: str = "auto",
) -> Tensor:
    """``torch.nn.functional.group_norm``, right at any size."""
    check_tensors(input=input)
    input, weight, bias = library.autocast(input, weight, bias, float32_on=_AUTOCAST)
    _check(input, weight=weight, bias=bias)
    groups = integer("num_groups", num_groups)
    if groups < 1 or input.shape[1] % groups:
        raise ValueError(f"num_groups is {groups}; expected a divisor of the {input.shape[1]} channels")
    if _goes_to_torch(input, groups, True, backend):
        return call_torch(F.group_norm, input, groups, weight, bias, eps)
    return _normalize(input, weight, bias, None, None, groups, True, float(eps), backend)[0]


@repeated
def instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    backend: str = "auto",
) -> Tensor:
    """``torch.nn.functional.instance_norm``, right at any size."""
    check_tensors(input=input)
    if _goes_to_torch(input, 0, use_input_stats, backend):
        rest = weight, bias, use_input_stats, momentum, eps
        return call_torch(F.instance_norm, input, running_mean, running_var, *rest)
    _check(input, weight=weight, bias=bias, running_mean=running_mean, running_var=running_var)
    if (running_mean is None) != (running_var is None) or (running_mean is None and not use_input_stats):
        raise ValueError("expected both running_mean and running_var, or with use_input_stats neither")
    if not use_input_stats:
        return _normalize(input, weight, bias, running_mean, running_var, 0, False, float(eps), backend)[0]
    count = math.prod(input.shape[2:])
    if count == 1:
        raise ValueError(f"input is {tuple(input.shape)}; expected more than 1 spatial element when training")
    y, mean, rstd = _normalize(input, weight, bias, None, None, 0, True, float(eps), backend)
    if running_mean is not None and running_var is not None:
        variance = torch.where(rstd == 0, 0, rstd.pow(-2) - eps).clamp_min(0) * (count / (count - 1))
        for running, new in ((running_mean, mean), (running_var, variance)):
            running.detach().copy_((1 - momentum) * running.detach().to(new.dtype) + momentum * new.mean(0))
    return y


def _check(x: Tensor, **vectors: Tensor | None) -> None:
    if x.dim() < 2:
        raise ValueError(f"input is {tuple(x.shape)}; expected (batch, channels, ...)")
    if not x.is_floating_point():
        raise TypeError(f"input is {x.dtype}; expected a floating-point dtype")
    for name, vector in vectors.items():
        if vector is not None:
            check_tensors(**{name: vector})
            if vector.shape != x.shape[1:2]:
                expected = f"({x.shape[1]},), one for a channel"
                raise ValueError(f"{name} is {tuple(vector.shape)}; expected {expected}")
            if vector.device != x.device:
                raise ValueError(f"{name} is on {vector.device}; expected {x.device}, like input")
            if vector.dtype not in (x.dtype, wide(x.dtype)):
                raise TypeError(f"{name} is {vector.dtype}; expected {x.dtype}, like input")


def _goes_to_torch(x: Tensor, groups: int, training: bool, backend: str) -> bool:
    if wants_torch(backend) or x.numel() == 0:
        return True
    planned = backend == "auto" and is_plain(x) and x.dim() > 1
    return planned and _backends(x, groups, training, backend) == ("torch", "torch")


def _backends(x: Tensor, groups: int, training: bool, asked: str) -> tuple[str, str]:
    """Of the forward and the backward pass. They are the same, unless a rule forbids only the gradient."""
    if asked != "auto":
        return asked, asked

    def make() -> Plan:
        dense = TensorSpec.dense(_torch_shape(x.shape, groups, training), TensorSpec.of(x).dtype)
        running = None if training else TensorSpec.dense(x.shape[1:2], dense.dtype)
        return decide(_call(dense, None, None, running, running, groups, 1e-5), x.device)

    plans: Any = with_gradients(cached((_backends, x.shape, x.dtype, x.device, groups, training), make))
    return plans[0].backend, plans[-1].backend


def _torch_shape(shape: Sequence[int], groups: int, training: bool) -> tuple[int, ...]:
    return (1, shape[0] * shape[1], *shape[2:]) if training and not groups else tuple(shape)


def _sizes(x: Any, groups: int) -> Args:
    return Args(N=x.shape[0], C=x.shape[1], HxW=math.prod(x.shape[2:]), group=groups)


def _call(x: Any, weight: Any, bias: Any, mean: Any, variance: Any, groups: int, eps: float) -> Call:
    args = Args(input=x, weight=weight, bias=bias)
    if groups:
        return Call("aten.native_group_norm", args.but(**_sizes(x, groups), eps=eps))
    running = Args(running_mean=mean, running_var=variance, training=mean is None, momentum=0.0)
    return Call("aten.native_batch_norm", args.but(**running, eps=eps))


def _channels_last(x: Tensor, groups: int, backend: str) -> bool:
    """torch's choice of layout, but for "native" on a GPU, which keeps the input's."""
    return (backend == "native" if x.is_cuda else groups > 0) and is_channels_last(x)


def _for_torch(x: Tensor, groups: int, training: bool, *vectors: Tensor | None) -> list[Any]:
    """The input and the vectors as torch's operator takes them. It keeps statistics in the weight's dtype."""
    shape = _torch_shape(x.shape, groups, training)
    dtype = x.dtype if groups and x.is_cuda else wide(x.dtype)
    vectors = (x.new_ones(x.shape[1]) if vectors[0] is None else vectors[0], *vectors[1:])
    repeated = [v if v is None else v.to(dtype).repeat(shape[1] // x.shape[1]) for v in vectors]
    return [laid_out(x, _channels_last(x, groups, "torch")).view(shape), *repeated]


def _blanks(x: Tensor, *rest: Any) -> Results:
    groups, training, _, backend = rest[4:]
    shape = (x.shape[0] if training else 1, groups or x.shape[1])
    statistics = [x.new_empty(shape, dtype=wide(x.dtype)) for _ in range(2)]
    return empty(x, x.shape, _channels_last(x, groups, backend)), *statistics


def _forward(x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, *options: Any) -> Results:
    """The result, and each group's mean and rstd. Out of training, the mean and variance are given."""
    groups, training, eps, backend = options
    last, chosen = _channels_last(x, groups, backend), _backends(x, groups, training, backend)[0]
    if chosen == "native":
        native.require(x, "norm")
        if not training:
            mean, variance = mean.contiguous(), variance.contiguous()
        args = _call(x, weight, bias, mean, variance, 0, eps).args
        out = empty(x, x.shape, last)
        y, *saved = kernels.forward(args, (groups or x.shape[1]) * training, out, wide(x.dtype))
    else:
        tensors = _for_torch(x, groups, training, weight, bias, mean, variance)
        y, *saved = execute(_call(*tensors, groups, eps), chosen)  # type: ignore[call-arg]
        y = laid_out(y.view(x.shape), last)
        if not training:
            saved = [mean.clone(), (variance.to(wide(x.dtype)) + eps).rsqrt()]
    return y, *(each.to(wide(x.dtype)).reshape(-1, groups or x.shape[1]) for each in saved)


def _gradient_blanks(grad: Tensor, x: Tensor, *rest: Any) -> Results:
    sums = [x.new_empty(x.shape[1], dtype=wide(x.dtype)) for _ in range(2)]
    return empty(x, x.shape, is_channels_last(x)), *sums


def _backward(grad: Tensor, x: Tensor, weight: Any, mean: Tensor, rstd: Tensor, *options: Any) -> Results:
    """The gradients of the input, the weight and the bias."""
    groups, training, backend = options
    chosen = _backends(x, groups, training, backend)[1]
    if chosen == "native":
        args = Args(grad_output=grad, input=x, weight=weight, mean=mean, rstd=rstd, train=training)
        return kernels.backward(args, (groups or x.shape[1]) * training, _gradient_blanks(grad, x))
    dense, weight = _for_torch(x, groups, training, weight)
    grad = laid_out(grad, _channels_last(x, groups, "torch")).view(dense.shape)
    mean, rstd = mean.to(weight.dtype), rstd.to(weight.dtype)
    args = Args(grad_output=grad, input=dense, weight=weight, output_mask=[True] * 3)
    if groups:
        call = Call("aten.native_group_norm_backward", args.but(mean=mean, rstd=rstd, **_sizes(x, groups)))
    else:
        mean, rstd = mean.flatten(), rstd.flatten()
        running = (None, None) if training else (mean, rstd.pow(-2))
        args = args.but(running_mean=running[0], running_var=running[1], save_mean=mean, save_invstd=rstd)
        call = Call("aten.native_batch_norm_backward", args.but(train=training, eps=0.0))
    grad_x, *sums = execute(call, chosen)
    grad_x = laid_out(grad_x.view(x.shape), is_channels_last(x))
    return grad_x, *(each.view(-1, x.shape[1]).sum(0, dtype=wide(x.dtype)) for each in sums)


def _backward_by_formula(
    grad: Tensor, x: Tensor, weight: Any, mean: Tensor, rstd: Tensor, groups: int, training: bool, eps: float
) -> Results:
    """The same in plain arithmetic, which autograd can differentiate again."""
    (batch, channels), dtype = x.shape[:2], wide(x.dtype)
    rows = x.to(dtype).reshape(batch, groups or channels, -1)
    grad = grad.to(dtype).reshape(batch, channels, -1)
    centred = rows - (rows.mean(2, True) if training else mean[..., None])
    scale = (centred.square().mean(2, True) + eps).rsqrt() if training else rstd[..., None]
    normal = centred * scale
    inner = (grad if weight is None else grad * weight[:, None]).reshape(rows.shape)
    if training:
        inner = inner - inner.mean(2, True) - normal * (inner * normal).mean(2, True)
    grad_x = (inner * scale).reshape(x.shape).to(x.dtype)
    return grad_x, (grad * normal.reshape(grad.shape)).sum((0, 2)), grad.sum((0, 2))


def _gradients(grad: Tensor, needs: Sequence[bool], x: Tensor, weight: Any, *rest: Any) -> list[Any]:
    groups, training, eps, backend, mean, rstd = rest[3:]
    args = grad, x, weight, mean, rstd, groups, training
    again = torch.is_grad_enabled() or is_under_torch_func()
    at_once = _backward if is_plain(*args[:5]) else _gradient_operator
    found = _backward_by_formula(*args, eps) if again else at_once(*args, backend)
    return [each if needed else None for each, needed in zip(found, needs, strict=False)]


_normalize = library.define(
    "norm(Tensor input, Tensor? weight, Tensor? bias, Tensor? mean, Tensor? variance, int groups, "
    "bool training, float eps, str backend) -> (Tensor, Tensor, Tensor)",
    _forward,
    _blanks,
    _gradients,
    saved=2,
)
_gradient_operator = library.define(
    "norm_backward(Tensor grad_output, Tensor input, Tensor? weight, Tensor mean, Tensor rstd, int groups, "
    "bool training, str backend) -> (Tensor, Tensor, Tensor)",
    _backward,
    _gradient_blanks,
)
