"""What a GPU does with some operators and a meta tensor does not. A forecast imitates it."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from repro.internals import autograd
from repro.internals.dispatcher import tree_leaves, tree_map_only
from repro.records import Args
from repro.runtime.layouts import empty, is_channels_last
from repro.system.loaded import Stack, release

aten = torch.ops.aten

# torch's dispatcher says which operators autocast casts. Those that are in neither list go to float32.
_TO_HALF = """_convolution conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d conv_transpose3d
    convolution cudnn_convolution cudnn_convolution_transpose prelu addmm addmv addr matmul einsum mm mv
    linalg_vecdot linear addbmm baddbmm bmm chain_matmul linalg_multi_dot _thnn_fused_lstm_cell
    _thnn_fused_gru_cell lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell _scaled_dot_product_flash_attention
    scaled_dot_product_attention"""
_TO_WIDEST = "addcdiv addcmul atan2 bilinear cross dot vdot grid_sampler index_put tensordot scatter_add"

CUDA_KERNELS = ("aten::_fused_rms_norm",)  # which a torch without CUDA knows only as made of other operators


def autocast(overload: str, values: Any) -> Any:
    """A script with no GPU may have turned on the CPU's autocast, which then stands for the GPU's."""
    device = next(filter(torch.is_autocast_enabled, ("cuda", "cpu")), None)
    if device is None:
        return values

    def eligible(x: Any) -> bool:
        return isinstance(x, Tensor) and x.is_meta and x.is_floating_point() and x.dtype != torch.float64

    name = overload.removeprefix("aten::").partition(".")[0]
    all_half = all(x.itemsize == 2 for x in tree_leaves(values) if eligible(x))
    half = name in _TO_HALF.split() or (name in _TO_WIDEST.split() and all_half)
    dtype = torch.get_autocast_dtype(device) if half else torch.float32
    return tree_map_only(Tensor, lambda x: x.to(dtype) if eligible(x) else x, values)


def _attention(args: Args, stack: Stack) -> Any:
    """By the fused kernel that a GPU takes. None leaves it to plain matmuls and a softmax, as a GPU does."""
    q, k, v, mask = args.query, args.key, args.value, args.attn_mask
    if any(x.dim() != 4 or x.stride(-1) != 1 or x.dtype != q.dtype or len(x) != len(q) for x in (q, k, v)):
        return None
    backends = torch.backends.cuda
    generation, widths = (stack.capability or (0, 0))[0], (q.shape[-1], v.shape[-1])
    tensor_cores, same_heads = q.itemsize == 2 and generation >= 8, q.shape[1] == k.shape[1] == v.shape[1]
    aligned = not any(width * q.itemsize % 16 for width in widths)
    gradients = torch.is_grad_enabled() and any(x.requires_grad for x in (q, k, v))
    options = args.dropout_p, args.is_causal

    def with_bias(kernel: Any) -> Any:
        added = mask
        if mask is not None and mask.dtype == torch.bool:
            added = q.new_empty(mask.shape).masked_fill_(mask, -math.inf)
        bias = added if added is None else added.expand(*q.shape[:3], k.shape[2])
        return kernel(q, k, v, bias, gradients, *options, scale=args.scale)[0]

    cudnn = tensor_cores and aligned and max(widths) <= 128 and backends.cudnn_sdp_enabled()
    flash = tensor_cores and mask is None and widths[0] == widths[1] <= 256 and backends.flash_sdp_enabled()
    efficient = aligned and q.itemsize <= 4 and same_heads and backends.mem_efficient_sdp_enabled()
    preferred = generation in (9, 10) and release(stack.torch or "0") >= (2, 9)
    if not (same_heads or args.enable_gqa):
        return None
    if cudnn and (preferred or not (flash or efficient or backends.math_sdp_enabled())):
        return with_bias(aten._scaled_dot_product_cudnn_attention)
    if flash:
        return aten._scaled_dot_product_flash_attention(q, k, v, *options, scale=args.scale)[0]
    return with_bias(aten._scaled_dot_product_efficient_attention) if efficient else None


class _FusedRmsNorm(torch.autograd.Function):
    """On any device but a GPU, torch takes this operator apart before autograd records it."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor | None, shape: list[int], eps: float | None) -> Tensor:
        with autograd.below_autograd():
            result, rstd = aten._fused_rms_norm(x, shape, weight, eps)
        ctx.save_for_backward(x, rstd, weight)
        ctx.shape = shape
        return result  # type: ignore[no-any-return]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        x, rstd, weight = ctx.saved_tensors
        wanted = ctx.needs_input_grad[:2]
        return *aten._fused_rms_norm_backward(grad, x, ctx.shape, rstd, weight, wanted), None, None


def _rms_norm(args: Args, stack: Stack) -> Any:
    x, weight = args.input, args.weight
    fused = hasattr(aten, "_fused_rms_norm_backward") and release(stack.torch or "0") >= (2, 9)
    plain = x.is_complex() or is_channels_last(x) or getattr(weight, "dtype", x.dtype) != x.dtype
    if plain or not fused:
        return None
    return _FusedRmsNorm.apply(x.contiguous(), weight, args.normalized_shape, args.eps)


FUSED = {"aten::scaled_dot_product_attention": _attention, "aten::rms_norm": _rms_norm}


def laid_out(overload: str, args: Args, result: Any) -> Any:
    """cuDNN gives a convolution's results in channels-last if either operand is. The meta kernel does not."""
    if overload not in ("aten::convolution", "aten::_convolution", "aten::convolution_backward"):
        return result
    rank = args.weight.dim()
    last = any(is_channels_last(x) for x in (args.input, args.weight))
    last &= torch.backends.cudnn.enabled and args.input.dtype != torch.float64
    return tree_map_only(
        Tensor, lambda x: empty(x, x.shape, last) if x.is_meta and x.dim() == rank else x, result
    )
