"""What decides a GPU's peak memory beside a call's results: torch's choice of kernel, and what that borrows.

A forecast adds it to what ``on_meta`` imitates.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from repro.internals import settings
from repro.records import Args, TensorSpec
from repro.runtime.layouts import is_channels_last, memory_format, pointwise_order
from repro.system.loaded import Stack

aten = torch.ops.aten
_MIB = 2**20


def _batch_norm(args: Args, stack: Stack) -> Any:
    """torch gives it to cuDNN where it can, whose gradient is not the one that rounds its sums to half."""
    x, weight, statistics = args.input, args.weight, (args.running_mean, args.running_var)
    if weight is None or args.bias is None or not (args.cudnn_enabled and args.eps >= 0):
        return None
    typed = torch.bfloat16 not in (x.dtype, weight.dtype) and (
        x.itemsize > 2 or weight.dtype == torch.float32
    )
    sized = x.dim() >= 3 and len(x) <= (880801 if args.training else 65535) and 0 < x.numel() < 2**31 - 1
    if not (typed and sized and (args.training or statistics[0] is not None)):
        return None
    x = x.contiguous(memory_format=memory_format(x.dim(), is_channels_last(x)))
    return aten.cudnn_batch_norm(x, weight, args.bias, *statistics, args.training, args.momentum, args.eps)[0]


def _dropout(args: Args, stack: Stack) -> Any:
    """A GPU keeps a mask of bytes. Elsewhere the mask has the input's dtype."""
    is_fused = args.train and 0 < args.p < 1 and args.input.numel()
    return aten.native_dropout(args.input, args.p, True)[0] if is_fused else None


FUSED = {"aten::batch_norm": _batch_norm, "aten::dropout": _dropout}


def with_real_strides(operator: Any, operands: list[Any], result: Any) -> Any:
    """A pointwise result, with its axes in the order in which torch's TensorIterator puts them.

    The meta kernels move an axis of size 1. Its stride decides whether a batch of one image counts as
    channels-last, and so whether cuDNN copies every later layer's tensors.
    """
    if torch.Tag.pointwise not in operator.tags or not isinstance(result, Tensor) or not result.is_meta:
        return result
    shape, tensors = result.shape, [x for x in operands if isinstance(x, Tensor)]
    if len(shape) < 4 or 1 not in shape or any(x is result for x in tensors):
        return result
    same_shapes = all(isinstance(x, Tensor) and x.shape == shape for x in operands)
    for layout in (torch.contiguous_format, torch.channels_last):
        if same_shapes and all(x.is_contiguous(memory_format=layout) for x in tensors):
            return torch.empty_like(result, memory_format=layout)
    order = pointwise_order(shape, [TensorSpec.of(x) for x in tensors])
    return torch.empty_permuted(shape, order, dtype=result.dtype, device=result.device)


def _copy_of(x: Tensor, channels_last: bool = False) -> int:
    """The bytes of ``x.contiguous()``, if that copies."""
    layout = memory_format(x.dim(), channels_last and x.dim() in (4, 5))
    return 0 if x.is_contiguous(memory_format=layout) else x.numel() * x.itemsize


def _for_tensor_cores(x: Tensor, channels_last: bool) -> int:
    """The bytes of cuDNN's copy of an operand: channels-last, with channels that fill 16 bytes."""
    width = x.shape[1] * x.itemsize
    if channels_last and not width % 16:
        return 0
    return x.numel() // max(x.shape[1], 1) * math.ceil(width / 16) * 16


def _convolution(args: Args, result: Any, stack: Stack) -> int:
    x, weight = args.input, args.weight
    y = args.get("grad_output", result)
    last = is_channels_last(x) or is_channels_last(weight)
    copies = sum(_copy_of(each, last) for each in (x, weight, y))
    tf32 = x.dtype == torch.float32 and settings.tf32("conv") and (stack.capability or (0,))[0] >= 8
    is_depthwise = args.groups == x.shape[1] > 1  # torch has a kernel of its own
    if is_depthwise or not (x.itemsize == 2 or tf32) or not torch.backends.cudnn.enabled:
        return copies
    return copies + sum(_for_tensor_cores(each, last) for each in (x, weight, y))


def _contiguous_inputs(args: Args, result: Any, stack: Stack) -> int:
    return sum(_copy_of(args[name]) for name in ("input", "grad_output") if args.get(name) is not None)


def _attention_gradient(args: Args, result: Any, stack: Stack) -> int:
    """The query's gradient is added up in float32."""
    return int(args.query.numel() * 4) if args.query.itemsize == 2 else 0


def _sort(args: Args, result: Any, stack: Stack) -> int:
    """Long lines go through a radix sort, which has second buffers for its keys and its indices."""
    x = args.input
    return int(x.numel() * (x.itemsize + 16)) if x.dim() and x.shape[args.dim] > 4096 else 0


_BORROWED: dict[str, Callable[[Args, Any, Stack], int]] = {
    **dict.fromkeys(("convolution", "_convolution", "convolution_backward"), _convolution),
    **{
        f"_scaled_dot_product_{kernel}_attention_backward": _attention_gradient
        for kernel in ("flash", "cudnn", "efficient")
    },
    **dict.fromkeys(
        """_softmax _log_softmax _softmax_backward_data _log_softmax_backward_data native_layer_norm
        native_layer_norm_backward replication_pad2d replication_pad3d reflection_pad1d reflection_pad2d
        reflection_pad3d cumsum""".split(),  # noqa: SIM905
        _contiguous_inputs,
    ),
    "sort": _sort,
}
_BY_CUBLAS = ("mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "dot")


def _family(overload: str) -> str:
    return overload.removeprefix("aten::").partition(".")[0]


def borrowed_bytes(overload: str, args: Args, result: Any, stack: Stack) -> int:
    """What the kernel allocates for itself, and frees as it returns."""
    estimate = _BORROWED.get(_family(overload))
    return estimate(args, result, stack) if estimate else 0


def cublas_bytes(overload: str, stack: Stack) -> int:
    """The workspace that torch keeps for each thread that has multiplied matrices."""
    if _family(overload) not in _BY_CUBLAS:
        return 0
    return 32 * _MIB if (stack.capability or (0,))[0] >= 9 else 8 * _MIB
