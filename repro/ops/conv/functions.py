"""The public convolutions, and their ``torch.ops.repro`` operators. torch.compile traces this file."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from repro.ops.conv.operation import compute, new_result, prepared, prepared_by_auto, task_of
from repro.ops.conv.shapes import conv_args
from repro.records import ConvArgs, Op
from repro.runtime import native
from repro.runtime.arguments import check_alike, check_tensors, integer, per_dimension
from repro.runtime.library import autocast, define, is_plain, needs_grad
from repro.runtime.operation import Task
from repro.runtime.plan import all_to_torch, execute, plan_for
from repro.runtime.settings import check_backend

Ints = int | Sequence[int]


def conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Ints | str = 0,
    dilation: Ints = 1,
    groups: int = 1,
    *,
    backend: str = "auto",
) -> Tensor:
    """``torch.nn.functional.conv1d``, right at any size."""
    return _convolve(arguments(1, input, weight, bias, stride, padding, dilation, groups), backend)


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Ints | str = 0,
    dilation: Ints = 1,
    groups: int = 1,
    *,
    backend: str = "auto",
) -> Tensor:
    """``torch.nn.functional.conv2d``, right at any size."""
    return _convolve(arguments(2, input, weight, bias, stride, padding, dilation, groups), backend)


def conv3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Ints | str = 0,
    dilation: Ints = 1,
    groups: int = 1,
    *,
    backend: str = "auto",
) -> Tensor:
    """``torch.nn.functional.conv3d``, right at any size."""
    return _convolve(arguments(3, input, weight, bias, stride, padding, dilation, groups), backend)


def conv_transpose1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Ints = 0,
    output_padding: Ints = 0,
    groups: int = 1,
    dilation: Ints = 1,
    *,
    backend: str = "auto",
) -> Tensor:
    """``torch.nn.functional.conv_transpose1d``, right at any size."""
    call = transposed_arguments(1, input, weight, bias, stride, padding, output_padding, groups, dilation)
    return _convolve(call, backend)


def conv_transpose2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Ints = 0,
    output_padding: Ints = 0,
    groups: int = 1,
    dilation: Ints = 1,
    *,
    backend: str = "auto",
) -> Tensor:
    """``torch.nn.functional.conv_transpose2d``, right at any size."""
    call = transposed_arguments(2, input, weight, bias, stride, padding, output_padding, groups, dilation)
    return _convolve(call, backend)


def conv_transpose3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Ints = 0,
    output_padding: Ints = 0,
    groups: int = 1,
    dilation: Ints = 1,
    *,
    backend: str = "auto",
) -> Tensor:
    """``torch.nn.functional.conv_transpose3d``, right at any size."""
    call = transposed_arguments(3, input, weight, bias, stride, padding, output_padding, groups, dilation)
    return _convolve(call, backend)


class Arguments(NamedTuple):
    input: Tensor  # with a batch dimension
    weight: Tensor
    bias: Tensor | None
    args: tuple[Any, ...]  # what follows the tensors in ``aten::convolution``
    batched: bool  # as the caller gave it
    behind: tuple[int, ...]  # the zeros that "same" adds at the back alone, for an even kernel

    def evenly_padded(self) -> Arguments:
        """The same call on a padded copy of the input, which is how torch runs it."""
        if not any(self.behind):
            return self
        padded = torch.constant_pad_nd(self.input, [n for odd in self.behind[::-1] for n in (0, odd)])
        return Arguments(padded, self.weight, self.bias, self.args, self.batched, ())


def arguments(
    rank: int,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Ints | str = 0,
    dilation: Ints = 1,
    groups: int = 1,
) -> Arguments:
    input, weight, bias, batched = _conv_operands(rank, input, weight, bias)
    steps = per_dimension("stride", stride, rank, 1)
    gaps = per_dimension("dilation", dilation, rank, 1)
    behind: tuple[int, ...] = ()
    if not isinstance(padding, str):
        front = per_dimension("padding", padding, rank, 0)
    elif padding == "valid":
        front = (0,) * rank
    elif padding != "same":
        raise ValueError(f"padding is {padding!r}; expected 'valid', 'same' or integers")
    elif max(steps) > 1:
        raise ValueError(f"stride is {stride}; expected 1 with padding='same'")
    else:
        reach = [gaps[dim] * max(weight.shape[2 + dim] - 1, 0) for dim in range(rank)]
        front, behind = tuple([n // 2 for n in reach]), tuple([n % 2 for n in reach])
    args = (steps, front, gaps, False, (0,) * rank, integer("groups", groups))
    return Arguments(input, weight, bias, args, batched, behind)


def transposed_arguments(
    rank: int,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Ints = 0,
    output_padding: Ints = 0,
    groups: int = 1,
    dilation: Ints = 1,
) -> Arguments:
    input, weight, bias, batched = _conv_operands(rank, input, weight, bias)
    args = (
        per_dimension("stride", stride, rank, 1),
        per_dimension("padding", padding, rank, 0),
        per_dimension("dilation", dilation, rank, 1),
        True,
        per_dimension("output_padding", output_padding, rank, 0),
        integer("groups", groups),
    )
    return Arguments(input, weight, bias, args, batched, ())


def _conv_operands(
    rank: int, input: Tensor, weight: Tensor, bias: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None, bool]:
    check_tensors(input=input, weight=weight, bias=bias)
    if input.dim() not in (rank + 1, rank + 2):
        raise ValueError(
            f"input is {tuple(input.shape)}; expected {rank + 2} dimensions, or {rank + 1} with no batch"
        )
    if weight.dim() != rank + 2:
        raise ValueError(
            f"weight is {tuple(weight.shape)}; expected {rank + 2} dimensions. "
            f"As they are, input and weight do not have {rank} spatial dimensions"
        )
    input, weight, bias = autocast(input, weight, bias)
    batched = input.dim() == rank + 2
    return input if batched else input.unsqueeze(0), weight, bias, batched


# Equal arguments are then one object, which a plan's key compares at once.
_shared_args = functools.lru_cache(1024)(ConvArgs)


def _convolve(call: Arguments, backend: str) -> Tensor:
    check_backend(backend)
    if backend != "native" and call.input.is_complex():
        return _convolve_complex(call, backend)
    if backend in ("auto", "torch"):
        call = call.evenly_padded()
    tensors, same, output = (call.input, call.weight, call.bias), any(call.behind), None
    if not same and is_plain(*tensors):
        task = task_of(Op.CONV, *tensors, _shared_args(*call.args))
        plan = plan_for(task, tune=backend == "auto")
        if backend == "native":
            output = made.run(*tensors) if (made := prepared(task, plan)) else None
        elif not needs_grad(*tensors):
            output = execute(task, backend, plan)
        elif backend == "auto":
            plans = plan.with_gradients((call.input.requires_grad, call.weight.requires_grad))
            if all_to_torch(plans):
                output = execute(task, backend, plan)
            elif not native.refusal(plan.device) and (made := prepared_by_auto(task, plan, plans)):
                output = made.run(*tensors)
    if output is None:
        output = _forward(*tensors, *call.args, same, backend)
    return output if call.batched else output.squeeze(0)


def _convolve_complex(call: Arguments, backend: str) -> Tensor:
    """Three real convolutions, as in torch."""
    check_alike(input=call.input, weight=call.weight, bias=call.bias)
    x, w, bias = call.input, call.weight, call.bias
    real_bias, summed_bias = (None, None) if bias is None else (bias.real, bias.real + bias.imag)
    parts = (
        (x.real, w.real, real_bias),
        (x.imag, w.imag, None),
        (x.real + x.imag, w.real + w.imag, summed_bias),
    )
    a, b, c = [
        _convolve(Arguments(*tensors, call.args, call.batched, call.behind), backend) for tensors in parts
    ]
    return torch.complex(a - b, c - a - b)


def _define(
    op: Op, name: str, tensors: str, backward: Callable[..., Any], batched: Any = None
) -> Callable[..., Tensor]:
    def task(a: Tensor, b: Tensor, c: Any, *rest: Any) -> Task:
        conv = conv_args(b.dim() - 2, *rest[:6])
        return task_of(op, a, b, c, conv) if op is Op.CONV else task_of(op, b, c, None, conv, a)

    def real(*args: Any) -> Tensor:
        same, backend = args[-2:]
        if same:
            return compute(task(*args), backend, same)
        result = execute(task(*args), backend)
        wanted = new_result(task(*args), same, "meta") if backend in ("auto", "torch") else result
        # A compiled graph relies on the layout that the fake kernel gave.
        return result if result.stride() == wanted.stride() else new_result(task(*args), same).copy_(result)

    options = (
        "SymInt[] stride, SymInt[] padding, SymInt[] dilation, bool transposed, SymInt[] output_padding, "
        "SymInt groups, bool same, str backend"
    )
    schema = f"{name}({tensors}, {options}) -> Tensor"
    return define(schema, real, lambda *args: new_result(task(*args), args[-2]), backward, 3, batched)


def _gradients(
    grad: Tensor, needs: Sequence[bool], x: Tensor, w: Tensor, bias: Any, *rest: Any
) -> tuple[Any, ...]:
    grad_bias = None
    if bias is not None and needs[2]:
        others = [0, *range(2, grad.dim())]
        grad_bias = grad.sum(others, dtype=grad.dtype) if grad.numel() else torch.zeros_like(bias)
    return (
        _grad_input(grad, x, w, *rest) if needs[0] else None,
        _grad_weight(grad, x, w, *rest) if needs[1] else None,
        grad_bias,
    )


# The three tensors enter one trilinear form, with `grad` in the place of the one that was computed.
def _grad_input_gradients(
    grad: Tensor, needs: Sequence[bool], y: Tensor, _: Tensor, w: Tensor, *rest: Any
) -> tuple[Any, ...]:
    return (
        _forward(grad, w, None, *rest) if needs[0] else None,
        None,
        _grad_weight(y, grad, w, *rest) if needs[2] else None,
    )


def _grad_weight_gradients(
    grad: Tensor, needs: Sequence[bool], y: Tensor, x: Tensor, _: Tensor, *rest: Any
) -> tuple[Any, ...]:
    return _forward(x, grad, None, *rest) if needs[0] else None, _grad_input(y, x, grad, *rest) if needs[
        1
    ] else None


def _as_one_batch(mapped: Sequence[bool], x: Tensor, *rest: Any) -> Tensor | None:
    return None if any(mapped[1:]) else _forward(x.flatten(0, 1), *rest).unflatten(0, x.shape[:2])


_GRADIENT = "Tensor grad_output, Tensor input, Tensor weight"
_forward = _define(
    Op.CONV, "convolution", "Tensor input, Tensor weight, Tensor? bias", _gradients, _as_one_batch
)
_grad_input = _define(Op.CONV_GRAD_INPUT, "convolution_grad_input", _GRADIENT, _grad_input_gradients)
_grad_weight = _define(Op.CONV_GRAD_WEIGHT, "convolution_grad_weight", _GRADIENT, _grad_weight_gradients)


def as_task(name: str, *args: Any, **kwargs: Any) -> Task:
    """The task of a call of one of the public functions, with a batch dimension."""
    read: Any = transposed_arguments if "transpose" in name else arguments
    given = inspect.signature(read).bind(int(name[-2]), *args, **kwargs)
    call = read(*given.args, **given.kwargs).evenly_padded()
    return task_of(Op.CONV, call[0], call[1], call[2], ConvArgs(*call.args))
