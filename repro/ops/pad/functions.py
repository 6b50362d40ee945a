"""``repro.pad``, and its ``torch.ops.repro`` operators. torch.compile traces this file."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from repro.ops import bandwidth
from repro.ops.pad.native import OPERATORS, keeps_channels_last, padded_shape, problem
from repro.records import Args
from repro.runtime import native
from repro.runtime.arguments import check_tensors, integer
from repro.runtime.library import define, is_plain, needs_grad
from repro.runtime.operation import Task
from repro.runtime.plan import all_to_torch, execute, plan_for
from repro.runtime.settings import check_backend

_AUTOCAST = bandwidth.autocast_devices(
    *{name.format(rank) for name in OPERATORS.values() for rank in (1, 2, 3)}
)


def pad(
    input: Tensor,
    pad: Sequence[int],
    mode: str = "constant",
    value: float | None = None,
    *,
    backend: str = "auto",
) -> Tensor:
    """``torch.nn.functional.pad``, right at any size. There is no native kernel for circular padding."""
    check_backend(backend)
    check_tensors(input=input)
    if mode not in (*OPERATORS, "circular"):
        raise ValueError(f"mode is {mode!r}; expected 'constant', 'reflect', 'replicate' or 'circular'")
    if mode == "circular" and backend == "native":
        raise ValueError("there is no native circular padding; backend='auto' sends it to torch")
    if not isinstance(pad, (tuple, list)):
        raise TypeError(f"pad must be a sequence of integers, got {pad!r}")
    pads = [integer("pad", amount) for amount in pad]
    if mode == "circular" or bandwidth.wants_torch(backend):  # torch makes it of copies, which are safe
        return bandwidth.call_torch(F.pad, input, pads, mode, value)
    if expected := problem(input.shape, pads, mode):
        raise ValueError(f"pad is {tuple(pads)} and input {tuple(input.shape)}; expected {expected}")
    if value and mode != "constant":
        raise ValueError(f"value is {value}; expected none with mode {mode!r}")
    (input,) = bandwidth.autocast_to_float32(_AUTOCAST[OPERATORS[mode].format(len(pads) // 2)], input)
    args = input, pads, mode, 0.0 if value is None else float(value)
    if is_plain(input):
        if backend == "auto" and all_to_torch(plan_for(_task(*args)).with_gradients()):
            return bandwidth.call_torch(F.pad, input, pads, mode, value)
        if not needs_grad(input):
            return _pad(*args, backend)
    return _forward(*args, backend)  # type: ignore[no-any-return]


def _task(x: Tensor, pads: Sequence[int], mode: str, value: float) -> Task:
    args = Args(input=x, pad=pads, value=value) if mode == "constant" else Args(input=x, padding=pads)
    return Task("aten." + OPERATORS[mode].format(len(pads) // 2), args)


def _channels_last(x: Tensor, mode: str, backend: str) -> bool:
    """torch's choice of layout, but for "native" on a GPU, which chooses as on a CPU."""
    return keeps_channels_last(x, mode, not x.is_cuda or backend == "native")


def _blank(x: Tensor, pads: Sequence[int], mode: str, value: float, backend: str, sign: int = 1) -> Tensor:
    return bandwidth.empty(x, padded_shape(x.shape, pads, sign), _channels_last(x, mode, backend))


def _pad(x: Tensor, pads: Sequence[int], mode: str, value: float, backend: str) -> Tensor:
    if backend != "native":
        result = execute(_task(x, pads, mode, value), backend)
        return bandwidth.laid_out(result, _channels_last(x, mode, backend))
    native.require(x, "padding")
    native.operator("pad", x.device)(x, pads, mode, value, out := _blank(x, pads, mode, value, backend))
    return out


def _unpad(grad: Tensor, pads: Sequence[int], mode: str, backend: str) -> Tensor:
    if mode == "constant":
        return _pad(grad, [-amount for amount in pads], mode, 0.0, backend)
    grad_x = _blank(grad, pads, mode, 0.0, backend, -1)
    if backend == "native":
        native.operator("pad_backward", grad.device)(grad, pads, mode, grad_x)
        return grad_x
    name, args = _task(grad_x, pads, mode, 0.0)  # of the input, torch reads only the shape and the layout
    result = execute(Task(f"{name}_backward", Args(grad_output=grad, **args)), backend)
    return bandwidth.laid_out(result, _channels_last(grad, mode, backend))


def _batched(mapped: Sequence[bool], x: Tensor, pads: Sequence[int], mode: str, *rest: Any) -> Tensor | None:
    return _forward(x, pads, mode, *rest) if mode == "constant" or x.dim() <= len(pads) // 2 + 2 else None


_forward: Any = define(
    "pad(Tensor input, SymInt[] pad, str mode, float value, str backend) -> Tensor",
    _pad,
    _blank,
    lambda grad, needs, x, pads, mode, value, backend: [_backward(grad, pads, mode, backend)],
    batched=_batched,
)
_backward: Any = define(
    "pad_backward(Tensor grad_output, SymInt[] pad, str mode, str backend) -> Tensor",
    _unpad,
    lambda grad, pads, mode, backend: _blank(grad, pads, mode, 0.0, backend, -1),
    lambda grad, needs, y, pads, mode, backend: [_forward(grad, pads, mode, 0.0, backend)],
)
