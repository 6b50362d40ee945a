"""Makes meta tensors take a GPU's way through torch: its autocast, its fused operators and its layouts."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor

from repro.intercept.state import state
from repro.internals import autograd, hooks, patches
from repro.internals.dispatcher import tree_leaves, tree_map_only
from repro.internals.threads import mode_flags, set_mode_flags
from repro.ops.conv.shapes import suggests_channels_last
from repro.records import Args, TensorSpec
from repro.runtime import signature
from repro.system.loaded import Stack, release

aten = torch.ops.aten

_stack: ContextVar[Stack] = ContextVar("stack")

# torch's dispatcher says which operators autocast casts. Those that are in neither list go to float32.
_TO_HALF = """_convolution conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d conv_transpose3d
    convolution cudnn_convolution cudnn_convolution_transpose prelu addmm addmv addr matmul einsum mm mv
    linalg_vecdot linear addbmm baddbmm bmm chain_matmul linalg_multi_dot _thnn_fused_lstm_cell
    _thnn_fused_gru_cell lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell _scaled_dot_product_flash_attention
    scaled_dot_product_attention"""
_TO_WIDEST = "addcdiv addcmul atan2 bilinear cross dot vdot grid_sampler index_put tensordot scatter_add"

CUDA_KERNELS = ("aten::_fused_rms_norm",)  # which a torch without CUDA knows only as made of other operators


@contextlib.contextmanager
def like_gpu(stack: Stack) -> Iterator[None]:
    """For this thread."""
    _library()
    token = _stack.set(stack)
    try:
        _count_users(+1)
        with hooks.with_stand_ins():
            yield
    finally:
        _count_users(-1)
        _stack.reset(token)


def _count_users(change: int) -> None:
    global _users, _flags_before
    with state.lock:
        if not _users:
            _flags_before = mode_flags()
        _users += change
        if not _users:  # dispatch modes that overlap in two threads leave them set
            set_mode_flags(_flags_before)
        for patch, around in _WRAPPERS.items():
            if _users:
                patch.wrap(around)
            else:
                patch.unwrap()


def _checkpointed_on(original: Callable[..., str], *args: Any) -> str:
    """A checkpoint runs again under the autocast of its tensors' device."""
    found = original(*args)
    return "cuda" if found == "meta" and _stack.get(None) is not None else found


def _autocast_init(
    original: Callable[..., None],
    self: Any,
    device_type: str,
    dtype: Any = None,
    enabled: bool = True,
    cache_enabled: Any = None,
) -> None:
    """torch refuses an autocast for "meta", and turns off one for "cuda" where there is no GPU."""
    if device_type not in ("cuda", "meta") or _stack.get(None) is None:
        return original(self, device_type, dtype, enabled, cache_enabled)
    return hooks.init_cuda_autocast(original, self, dtype, enabled, cache_enabled)


_WRAPPERS: dict[patches.Patch, Callable[..., Any]] = {
    patches.NEW_AUTOCAST: _autocast_init,
    patches.CHECKPOINT_DEVICE: _checkpointed_on,
}
_users = 0  # forecasts that are on, in any thread
_flags_before: list[bool] = []


@functools.cache
def _library() -> list[torch.library.Library]:
    others, own = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    others.fallback(torch.library.fallthrough_kernel, hooks.STAND_IN_KEY)
    cast = set(hooks.overloads_with_kernel("AutocastCUDA"))
    for overload in cast | _FUSED.keys():
        if overload.startswith("aten::"):
            own.impl(overload, functools.partial(_call, overload, overload in cast), hooks.STAND_IN_KEY)
    return [others, own]


def _call(overload: str, cast: bool, /, *args: Any, **kwargs: Any) -> Any:
    own = signature.of(overload)
    on_meta = any(isinstance(x, Tensor) and x.is_meta for x in tree_leaves((args, kwargs)))
    if on_meta and cast:
        args, kwargs = _autocast(overload, (args, kwargs))
    with hooks.without_stand_ins():
        if (
            on_meta
            and overload in _FUSED
            and (result := _FUSED[overload](own.bind(args, kwargs))) is not None
        ):
            return result
        return own.operator(*args, **kwargs)


def _autocast(overload: str, values: Any) -> Any:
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


def _attention(args: Args) -> Tensor | None:
    """By the fused kernel that a GPU takes. None leaves it to plain matmuls and a softmax, as a GPU does."""
    q, k, v, mask = args.query, args.key, args.value, args.attn_mask
    if any(x.dim() != 4 or x.stride(-1) != 1 or x.dtype != q.dtype or len(x) != len(q) for x in (q, k, v)):
        return None
    stack, backends = _stack.get(), torch.backends.cuda
    generation, widths = (stack.capability or (0, 0))[0], (q.shape[-1], v.shape[-1])
    tensor_cores, same_heads = q.itemsize == 2 and generation >= 8, q.shape[1] == k.shape[1] == v.shape[1]
    aligned = not any(width * q.itemsize % 16 for width in widths)
    gradients = torch.is_grad_enabled() and any(x.requires_grad for x in (q, k, v))
    options = args.dropout_p, args.is_causal

    def bias() -> Tensor | None:
        added = (
            mask
            if mask is None or mask.dtype != torch.bool
            else q.new_empty(mask.shape).masked_fill_(mask, -math.inf)
        )
        return added if added is None else added.expand(*q.shape[:3], k.shape[2])

    cudnn = tensor_cores and aligned and max(widths) <= 128 and backends.cudnn_sdp_enabled()
    flash = tensor_cores and mask is None and widths[0] == widths[1] <= 256 and backends.flash_sdp_enabled()
    efficient = aligned and q.itemsize <= 4 and same_heads and backends.mem_efficient_sdp_enabled()
    preferred = generation in (9, 10) and release(stack.torch or "0") >= (2, 9)
    if not (same_heads or args.enable_gqa):
        return None
    if cudnn and (preferred or not (flash or efficient or backends.math_sdp_enabled())):
        return aten._scaled_dot_product_cudnn_attention(
            q, k, v, bias(), gradients, *options, scale=args.scale
        )[0]  # type: ignore[no-any-return]
    if flash:
        return aten._scaled_dot_product_flash_attention(q, k, v, *options, scale=args.scale)[0]  # type: ignore[no-any-return]
    if efficient:
        return aten._scaled_dot_product_efficient_attention(
            q, k, v, bias(), gradients, *options, scale=args.scale
        )[0]  # type: ignore[no-any-return]
    return None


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


def _rms_norm(args: Args) -> Tensor | None:
    x, weight = args.input, args.weight
    fused = hasattr(aten, "_fused_rms_norm_backward") and release(_stack.get().torch or "0") >= (2, 9)
    plain = (
        x.is_complex()
        or suggests_channels_last(TensorSpec.of(x))
        or getattr(weight, "dtype", x.dtype) != x.dtype
    )
    if plain or not fused:
        return None
    return _FusedRmsNorm.apply(x.contiguous(), weight, args.normalized_shape, args.eps)  # type: ignore[no-any-return]


_FUSED = {"aten::scaled_dot_product_attention": _attention, "aten::rms_norm": _rms_norm}


def laid_out(overload: str, args: Args, result: Any) -> Any:
    """cuDNN gives a convolution's results in channels-last if either operand is. The meta kernel does not."""
    if overload not in ("aten::convolution", "aten::_convolution", "aten::convolution_backward"):
        return result
    rank = args.weight.dim()
    last = any(suggests_channels_last(TensorSpec.of(x)) for x in (args.input, args.weight))
    last &= torch.backends.cudnn.enabled and args.input.dtype != torch.float64
    layout = (
        (torch.channels_last if rank == 4 else torch.channels_last_3d) if last else torch.contiguous_format
    )
    return tree_map_only(
        Tensor,
        lambda x: torch.empty_like(x, memory_format=layout) if x.is_meta and x.dim() == rank else x,
        result,
    )
