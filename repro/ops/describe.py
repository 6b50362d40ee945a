"""The description of a call, from its tensors."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from repro.records import Call, ConvArgs, Op, TensorSpec

ALIGNMENT = 16  # in elements; no kernel tells coarser ones apart

Detail = ConvArgs | tuple[int, ...] | None  # a convolution's arguments, or a permute's dimensions


def spec_of(tensor: Tensor) -> TensorSpec:
    """Of the offset only the alignment is kept, so that the slices of one buffer are one kind of call."""
    return dataclasses.replace(TensorSpec.of(tensor), offset=int(tensor.storage_offset()) % ALIGNMENT)


def call_of(op: Op, tensors: Sequence[Tensor | None], detail: Detail = None) -> Call:
    """``tensors`` are the input, the weight, the bias and the incoming gradient, or the first few."""
    specs: list[Any] = [None if tensor is None else spec_of(tensor) for tensor in tensors]
    fields: dict[str, Any] = {"dims" if op is Op.PERMUTE else "conv": detail}
    return Call(op, *specs, **fields)


def output_shape(x: Sequence[int], w: Sequence[int], conv: ConvArgs | None = None) -> tuple[int, ...]:
    """Of a convolution or else a matmul. The sizes may be symbolic."""
    input, weight = (TensorSpec(tuple(shape), (), "") for shape in (x, w))
    return Call(Op.CONV if conv else Op.MATMUL, input, weight, conv=conv).output_shape


def meta_tensor(spec: TensorSpec) -> Tensor:
    """A tensor with this layout and no memory."""
    storage = torch.empty(spec.offset + spec.span, dtype=getattr(torch, spec.dtype), device="meta")
    return storage.as_strided(spec.shape, spec.strides, spec.offset)


def as_matrices(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """A matmul's operands, with a vector on the left as a row and one on the right as a column."""
    return a.unsqueeze(0) if a.dim() == 1 else a, b.unsqueeze(1) if b.dim() == 1 else b
