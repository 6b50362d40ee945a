"""What computes a call: torch, one of our backends, or somebody's function. It needs no torch."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import get_args

from repro.records import Call, Op
from repro.records.case import Backend
from repro.records.codec import suggestion

BACKENDS: tuple[Backend, ...] = get_args(Backend)
CONVOLUTIONS = tuple(f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3))
PRODUCTS = ("matmul", "mm", "bmm", "linear")
COPIES = ("permute", "transpose")
SIGNATURES = (*CONVOLUTIONS, *PRODUCTS, *COPIES)


@dataclass(frozen=True)
class Target:
    backend: Backend = "torch"
    function: str = ""  # "module:function", called in place of the backend
    like: str = ""  # the torch operation whose signature the function has

    def __post_init__(self) -> None:
        if self.backend not in BACKENDS:
            raise ValueError(f"unknown backend {self.backend!r}; expected one of {', '.join(BACKENDS)}")
        if self.like and self.like not in SIGNATURES:
            raise ValueError(f"unknown operation {self.like!r}; {suggestion(self.like, SIGNATURES)}")
        if self.function and not re.fullmatch(r"\w+(\.\w+)*:\w+(\.\w+)*", self.function):
            raise ValueError(f"{self.function!r} does not name a function; expected module:function")
        if self.function and self.backend != "torch":
            raise ValueError(f"both a function and the backend {self.backend!r} are given; expected one")

    def __str__(self) -> str:
        names = {"torch": "torch", "guard": "torch under repro.guard()"}
        return self.function or names.get(self.backend, f"repro's {self.backend} backend")


def signature_of(call: Call) -> str:
    """The most general torch operation that makes this call."""
    return "linear" if call.op is Op.MATMUL and call.bias else call.function


def swapped_dims(dims: tuple[int, ...]) -> tuple[int, int]:
    """The arguments of the ``transpose`` that is this permutation."""
    moved = [dim for dim, source in enumerate(dims) if dim != source] or [0, 0]
    if len(moved) != 2:
        raise ValueError(f"dims {dims} is not a transpose; expected two dimensions to change places")
    return moved[0], moved[1]


def trailing_arguments(call: Call, like: str) -> tuple[object, ...]:
    """What follows the tensors in a call of the operation ``like``."""
    if call.dims is not None:
        return swapped_dims(call.dims) if like == "transpose" else (call.dims,)
    if (conv := call.conv) is None:
        return ()
    if conv.transposed:
        return conv.stride, conv.padding, conv.output_padding, conv.groups, conv.dilation
    return conv.stride, conv.padding, conv.dilation, conv.groups


def torch_module(call: Call) -> str:
    """Where torch has the operation of ``signature_of``."""
    return "torch.nn.functional" if call.conv or call.bias else "torch"


def spelled_arguments(call: Call, like: str) -> str:
    """As source text, for tensors named x, w and bias."""
    tensors = "x" if call.weight is None else "x, w, bias" if call.conv else "x, w"
    return ", ".join(
        ["x, w.t(), bias" if like == "linear" else tensors, *map(repr, trailing_arguments(call, like))]
    )
