"""The description of one call: everything about it but the values. It needs no torch."""

from __future__ import annotations

import math
from dataclasses import dataclass
from enum import Enum
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch


class Op(str, Enum):
    """Which result a call computes."""

    CONV = "conv"
    CONV_GRAD_INPUT = "conv_grad_input"
    CONV_GRAD_WEIGHT = "conv_grad_weight"
    MATMUL = "matmul"
    PERMUTE = "permute"


@dataclass(frozen=True)
class TensorSpec:
    """A tensor without its values. Strides and the storage offset count elements."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str  # torch's name without the prefix, such as "bfloat16"
    offset: int = 0

    @classmethod
    def of(cls, tensor: torch.Tensor) -> TensorSpec:
        dtype = str(tensor.dtype).removeprefix("torch.")
        return cls(tuple(tensor.shape), tuple(tensor.stride()), dtype, int(tensor.storage_offset()))

    @property
    def numel(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class ConvArgs:
    """The arguments of ``aten::convolution``, with one entry for each spatial dimension."""

    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    transposed: bool
    output_padding: tuple[int, ...]
    groups: int


@dataclass(frozen=True)
class Call:
    """One call. A gradient is described by its forward call, plus the incoming gradient."""

    op: Op
    input: TensorSpec  # a matmul's left operand
    weight: TensorSpec | None = None  # a matmul's right operand
    bias: TensorSpec | None = None
    grad_output: TensorSpec | None = None
    conv: ConvArgs | None = None
    dims: tuple[int, ...] | None = None  # of a permute


@dataclass(frozen=True)
class Flags:
    """torch's global settings that steer which kernel it picks. The defaults are torch's."""

    cudnn: bool = True
    benchmark: bool = False
    deterministic: bool = False
    conv_tf32: bool = True
    matmul_tf32: bool = False
