"""``repro.pad``, and its ``torch.ops.repro`` operators. torch.compile traces this file."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from repro.ops.pad.native import MODES, OPERATORS, keeps_channels_last, padded_shape, problem
from repro.records import Args, Call
from repro.runtime import library, native
from repro.runtime.arguments import check_tensors, integer
from repro.runtime.layouts import empty
from repro.runtime.library import Form, Gradients, Needs, call_torch, wants_torch
from repro.runtime.replays import repeated

_AUTOCAST = {name: library.autocast_devices(name) for name in MODES}


@repeated
def pad(
    input: Tensor,
    pad: Sequence[int],
    mode: str = "constant",
    value: float | None = None,
    *,
    backend: str = "auto",
) -> Tensor:
    """``torch.nn.functional.pad``, right at any size. There is no native kernel for circular padding."""
    check_tensors(input=input)
    if mode not in (*OPERATORS, "circular"):
        raise ValueError(f"mode is {mode!r}; expected 'constant', 'reflect', 'replicate' or 'circular'")
    if mode == "circular" and backend == "native":
        raise ValueError("there is no native circular padding; backend='auto' sends it to torch")
    if not isinstance(pad, (tuple, list)):
        raise TypeError(f"pad must be a sequence of integers, got {pad!r}")
    pads = [integer("pad", amount) for amount in pad]
    if wants_torch(backend) or mode == "circular":  # torch makes it of copies, which are safe
        return call_torch(F.pad, input, pads, mode, value)
    if expected := problem(input.shape, pads, mode):
        raise ValueError(f"pad is {tuple(pads)} and input {tuple(input.shape)}; expected {expected}")
    if value and mode != "constant":
        raise ValueError(f"value is {value}; expected none with mode {mode!r}")
    (input,) = library.autocast(input, float32_on=_AUTOCAST[OPERATORS[mode].format(len(pads) // 2)])
    return _forward(input, pads, mode, 0.0 if value is None else float(value), backend)


def _call(x: Tensor, pads: Sequence[int], mode: str, value: float, backend: str) -> Call | None:
    """None for "native", which keeps a layout that torch's operator does not."""
    args = Args(input=x, pad=pads, value=value) if mode == "constant" else Args(input=x, padding=pads)
    return None if backend == "native" else Call("aten." + OPERATORS[mode].format(len(pads) // 2), args)


def _form(x: Tensor, pads: Sequence[int], mode: str, value: float, backend: str, sign: int = 1) -> Form:
    """torch's choice of layout, but for "native" on a GPU, which chooses as on a CPU."""
    as_on_cpu = not x.is_cuda or backend == "native"
    return padded_shape(x.shape, pads, sign), keeps_channels_last(x, mode, as_on_cpu)


def _natively(x: Tensor, pads: Sequence[int], mode: str, value: float, backend: str) -> Tensor:
    native.require(x, "padding")
    out = empty(x, *_form(x, pads, mode, value, backend))
    native.operator("pad", x.device)(x, pads, mode, value, out)
    return out


def _gradient_form(grad: Tensor, pads: Sequence[int], mode: str, backend: str) -> Form:
    return _form(grad, pads, mode, 0.0, backend, -1)


def _gradient_call(grad: Tensor, pads: Sequence[int], mode: str, backend: str) -> Call | None:
    """Of the input, torch reads only the shape and the layout."""
    if backend == "native":
        return None
    args = Args(grad_output=grad, input=empty(grad, *_gradient_form(grad, pads, mode, backend)), padding=pads)
    return Call(f"aten.{OPERATORS[mode].format(len(pads) // 2)}_backward", args)


def _gradient_natively(grad: Tensor, pads: Sequence[int], mode: str, backend: str) -> Tensor:
    out = empty(grad, *_gradient_form(grad, pads, mode, backend))
    native.operator("pad_backward", grad.device)(grad, pads, mode, out)
    return out


def _gradient(grad: Tensor, _: Needs, x: Any, pads: Any, mode: str, value: float, backend: str) -> Gradients:
    if mode == "constant":
        return [_forward(grad, [-amount for amount in pads], mode, 0.0, backend)]
    return [_backward(grad, pads, mode, backend)]


def _batched(mapped: Sequence[bool], x: Tensor, pads: Sequence[int], mode: str, *rest: Any) -> Tensor | None:
    return _forward(x, pads, mode, *rest) if mode == "constant" or x.dim() <= len(pads) // 2 + 2 else None


_SCHEMA = "pad(Tensor input, SymInt[] pad, str mode, float value, str backend) -> Tensor"
_forward = library.route(_SCHEMA, _call, _form, _natively, backward=_gradient, batched=_batched)
_backward = library.route(
    "pad_backward(Tensor grad_output, SymInt[] pad, str mode, str backend) -> Tensor",
    _gradient_call,
    _gradient_form,
    _gradient_natively,
    backward=lambda grad, needs, y, pads, mode, backend: [_forward(grad, pads, mode, 0.0, backend)],
)
