"""The public convolutions, and their ``torch.ops.repro`` operators. torch.compile traces this file."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from repro.ops.conv.native import compute, form
from repro.ops.conv.shapes import Pass, call_of
from repro.records import Call
from repro.runtime.arguments import check_alike, check_tensors, integer, per_dimension
from repro.runtime.library import Gradients, Needs, autocast, readers, route
from repro.runtime.replays import repeated
from repro.runtime.settings import check_backend

Ints = int | Sequence[int]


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
    steps, front = per_dimension("stride", stride, rank, 1), per_dimension("padding", padding, rank, 0)
    gaps = per_dimension("dilation", dilation, rank, 1)
    extra = per_dimension("output_padding", output_padding, rank, 0)
    args = (steps, front, gaps, True, extra, integer("groups", groups))
    return Arguments(input, weight, bias, args, batched, ())


def _conv_operands(rank: int, input: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Any, ...]:
    """The three tensors after autocast, the input with a batch dimension, and whether it came with one."""
    check_tensors(input=input, weight=weight, bias=bias)
    if input.dim() not in (rank + 1, rank + 2):
        expected = f"{rank + 2} dimensions, or {rank + 1} with no batch"
        raise ValueError(f"input is {tuple(input.shape)}; expected {expected}")
    if weight.dim() != rank + 2:
        raise ValueError(
            f"weight is {tuple(weight.shape)}; expected {rank + 2} dimensions. "
            f"As they are, input and weight do not have {rank} spatial dimensions"
        )
    input, weight, bias = autocast(input, weight, bias)
    batched = input.dim() == rank + 2
    return input if batched else input.unsqueeze(0), weight, bias, batched


def _convolve(call: Arguments, backend: str) -> Tensor:
    check_backend(backend)
    if backend != "native" and call.input.is_complex():
        return _convolve_complex(call, backend)
    if backend in ("auto", "torch"):
        call = call.evenly_padded()
    output = _forward(call.input, call.weight, call.bias, *call.args, any(call.behind), backend)
    return output if call.batched else output.squeeze(0)


def _convolve_complex(call: Arguments, backend: str) -> Tensor:
    """Three real convolutions, as in torch."""
    check_alike(input=call.input, weight=call.weight, bias=call.bias)
    x, w, bias = call.input, call.weight, call.bias
    real_bias, summed_bias = (None, None) if bias is None else (bias.real, bias.real + bias.imag)

    def real(*tensors: Any) -> Tensor:
        return _convolve(Arguments(*tensors, *call[3:]), backend)  # type: ignore[call-arg]

    a, b = real(x.real, w.real, real_bias), real(x.imag, w.imag, None)
    c = real(x.real + x.imag, w.real + w.imag, summed_bias)
    return torch.complex(a - b, c - a - b)


def _public(name: str, read: Callable[..., Arguments], rank: int) -> Callable[..., Tensor]:
    """Its signature is that of ``read``, with ``backend`` for the rank."""

    def function(*args: Any, backend: str = "auto", **kwargs: Any) -> Tensor:
        return _convolve(read(rank, *args, **kwargs), backend)

    def call(*args: Any, **kwargs: Any) -> Call:
        given = read(rank, *args, **kwargs).evenly_padded()
        return call_of(Pass.OUTPUT, *given[:4])

    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"``torch.nn.functional.{name}``, right at any size."
    _, *shown = inspect.signature(read).parameters.values()
    shown.append(inspect.signature(function).parameters["backend"])
    function.__signature__ = inspect.Signature(shown, return_annotation=Tensor)  # type: ignore[attr-defined]
    public = repeated(function)
    readers[public] = readers[getattr(torch, name)] = call
    return public


def _route(which: Pass, name: str, tensors: str, **gradients: Any) -> Callable[..., Tensor]:
    def call(a: Tensor, b: Tensor, c: Any, *rest: Any) -> Call:
        return call_of(which, b, c, a, rest[:6]) if which else call_of(which, a, b, c, rest[:6])

    options = (
        "SymInt[] stride, SymInt[] padding, SymInt[] dilation, bool transposed, SymInt[] output_padding, "
        "SymInt groups, bool same, str backend"
    )
    return route(
        f"{name}({tensors}, {options}) -> Tensor",
        lambda *args: None if args[-2] else call(*args),  # aten has no padding that differs at the two ends
        lambda *args: form(call(*args), args[-2]),
        lambda *args: compute(call(*args), args[-1], same=True),
        saved=3,
        **gradients,
    )


def _gradients(grad: Tensor, needs: Needs, x: Tensor, w: Tensor, bias: Any, *rest: Any) -> Gradients:
    grad_bias = None
    if bias is not None and needs[2]:
        others = [0, *range(2, grad.dim())]
        grad_bias = grad.sum(others, dtype=grad.dtype) if grad.numel() else torch.zeros_like(bias)
    grad_x = _grad_input(grad, x, w, *rest) if needs[0] else None
    return grad_x, _grad_weight(grad, x, w, *rest) if needs[1] else None, grad_bias


# The three tensors enter one trilinear form, with `grad` in the place of the one that was computed.
def _of_grad_input(grad: Tensor, needs: Needs, y: Tensor, _: Tensor, w: Tensor, *rest: Any) -> Gradients:
    of_output = _forward(grad, w, None, *rest) if needs[0] else None
    return of_output, None, _grad_weight(y, grad, w, *rest) if needs[2] else None


def _of_grad_weight(grad: Tensor, needs: Needs, y: Tensor, x: Tensor, _: Tensor, *rest: Any) -> Gradients:
    of_output = _forward(x, grad, None, *rest) if needs[0] else None
    return of_output, _grad_input(y, x, grad, *rest) if needs[1] else None


def _as_one_batch(mapped: Sequence[bool], x: Tensor, *rest: Any) -> Tensor | None:
    return None if any(mapped[1:]) else _forward(x.flatten(0, 1), *rest).unflatten(0, x.shape[:2])


_OPERANDS = "Tensor input, Tensor weight, Tensor? bias"
_GRADIENT = "Tensor grad_output, Tensor input, Tensor weight"
_forward = _route(Pass.OUTPUT, "convolution", _OPERANDS, backward=_gradients, batched=_as_one_batch)
_grad_input = _route(Pass.INPUT, "convolution_grad_input", _GRADIENT, backward=_of_grad_input)
_grad_weight = _route(Pass.WEIGHT, "convolution_grad_weight", _GRADIENT, backward=_of_grad_weight)

conv1d, conv2d, conv3d = (_public(f"conv{rank}d", arguments, rank) for rank in (1, 2, 3))
conv_transpose1d, conv_transpose2d, conv_transpose3d = (
    _public(f"conv_transpose{rank}d", transposed_arguments, rank) for rank in (1, 2, 3)
)
