"""Known faults of the layers of large models. Each call is the operator that torch.nn.functional ends in."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from repro.cases.entries import Fault, Shape, aten, conv, large_conv, named, smaller, vary
from repro.records import Setup, TensorSpec

Layout = Callable[[Sequence[int], str], TensorSpec]

_DENSE: Layout = TensorSpec.dense
_CHANNELS_LAST: Layout = TensorSpec.channels_last
_BF16 = "bfloat16"
_EFFICIENT = "_scaled_dot_product_efficient_attention"
_INT64 = _DENSE((), "int64")

# One sample each. The first two have 2.3e9 and 2.6e9 elements, and the third 4.8e9.
_IMAGE, _VOLUME, _LARGE_VOLUME = (1, 128, 4256, 4240), (1, 128, 288, 264, 264), (1, 128, 352, 328, 328)
_HALF_IMAGE = (1, 128, 2144, 2120)  # 2.3e9 elements after upsampling by 2


def _all(names: str, value: Any) -> dict[str, Any]:
    """Several arguments with one value."""
    return dict.fromkeys(names.split(), value)


def _scaled(shape: Shape, factor: float) -> Shape:
    return (*shape[:2], *(int(size * factor) for size in shape[2:]))


def _interpolate(
    shape: Shape, op: str, factor: float = 2, layout: Layout = _DENSE, dtype: str = _BF16, **args: Any
) -> Setup:
    result = _scaled(shape, factor)
    if op.endswith("_backward"):
        return aten(op, grad_output=layout(result, dtype), output_size=result[2:], input_size=shape, **args)
    return aten(op, input=layout(shape, dtype), output_size=result[2:], **args)


_bilinear = partial(_interpolate, op="upsample_bilinear2d", layout=_CHANNELS_LAST, align_corners=False)


def _linear(length: int) -> Setup:
    return _interpolate((1, 1, length), "upsample_linear1d", dtype="float32", align_corners=False)


def _antialiased(height: int) -> Setup:
    return _interpolate((1, 2, height, 2), "_upsample_bilinear2d_aa", dtype="float32", align_corners=False)


def _bicubic_gradient(dtype: str) -> Setup:
    op, ones = "upsample_bicubic2d_backward", {"grad_output": 1.0}
    return _interpolate((2, 2, 1, 1), op, 128, dtype=dtype, align_corners=True, near=ones)


def _softmax_gradient(shape: Shape, op: str, near: float) -> Setup:
    """Over the channels. ``near`` is a typical value of the forward result."""
    x = _DENSE(shape, _BF16)
    return aten(op, {"output": near}, grad_output=x, output=x, dim=1, input_dtype=_BF16)


def _norm(shape: Shape, op: str, dtype: str = _BF16) -> Setup:
    """Over the last dimension, with no weight."""
    x, statistic, centred = _DENSE(shape, dtype), _DENSE((*shape[:-1], 1), "float32"), "layer" in op
    args: dict[str, Any] = {"input": x, "normalized_shape": shape[-1:], "weight": None}
    args |= {"bias": None} if centred else {}
    if not op.endswith("_backward"):
        return aten(op, **args, eps=1e-5)
    args |= {"mean": statistic} if centred else {}
    return aten(op, grad_output=x, **args, rstd=statistic, output_mask=(True, *[False] * (1 + centred)))


def _large_norm(what: str, op: str) -> Fault:
    return Fault(f"{what} is wrong past 2^32 elements", smaller(_norm, _LARGE_VOLUME, op=op), issue=181555)


def _batch_norm_gradient(dtype: str, shape: Shape = (1, 8, 64, 64, 64), mean: float = 1.0) -> Setup:
    """The incoming gradient has large terms of both signs around ``mean``. A summed loss has a mean of 1."""
    x, each = _DENSE(shape, dtype), _DENSE(shape[1:2], "float32")
    args = _all("weight running_mean running_var save_mean save_invstd", each)
    args |= {"train": True, "eps": 1e-5, "output_mask": (True,) * 3}
    return aten("native_batch_norm_backward", {"grad_output": mean}, grad_output=x, input=x, **args)


def _synchronized_sums(dtype: str) -> Setup:
    x, each = _DENSE((1, 8, 64, 64, 64), dtype), _DENSE((8,), "float32")
    args = _all("mean invstd weight", each) | _all("input_g weight_g bias_g", True)
    return aten("batch_norm_backward_reduce", {"grad_output": 1.0}, grad_output=x, input=x, **args)


def _masked_attention(length: int) -> Setup:
    """torch turns a boolean mask into such a bias before this call."""
    x, bias = _DENSE((1, 1, length, 64), _BF16), _DENSE((1, 1, length, length), _BF16)
    return aten(_EFFICIENT, query=x, key=x, value=x, attn_bias=bias, compute_log_sumexp=False)


def _shared_keys(length: int) -> Setup:
    """Keys that are expanded over the heads, as in grouped-query attention. The mask's rows are aligned."""
    query, shape = _DENSE((1, 8, length, 512), _BF16), (1, 8, length, length)
    key, row = replace(query, strides=(length * 512, 0, 512, 1)), length + -length % 16
    mask = TensorSpec(shape, (length * row, 0, row, 1), _BF16)
    return aten(_EFFICIENT, query=query, key=key, value=key, attn_bias=mask, compute_log_sumexp=False)


def _equal_lengths(queries: int, keys: int) -> dict[str, Any]:
    """The options of an attention gradient over sequences of equal length, not causal, with no dropout."""
    lengths = _all("cum_seq_q cum_seq_k", None) | {"max_q": queries, "max_k": keys}
    return lengths | {"dropout_p": 0.0, "is_causal": False}


def _cudnn_gradient(length: int) -> Setup:
    """Every logit is near 64 × 1 × -15 / √64 = -120."""
    args = _all("grad_output query key value out", _DENSE((1, 1, length, 64), _BF16))
    args |= {"logsumexp": _DENSE((1, 1, length, 1), "float32"), **_all("philox_seed philox_offset", _INT64)}
    args |= {"attn_bias": _DENSE((1, 1, length, length), _BF16), **_equal_lengths(length, length)}
    return aten("_scaled_dot_product_cudnn_attention_backward", {"query": 1.0, "key": -15.0}, **args)


def _efficient_gradient(shape: Shape, dtype: str, saved: int, dropout: float, mask: bool = False) -> Setup:
    """``saved`` is the length of a row of the logsumexp. With a ``mask``, only that needs a gradient."""
    args = _all("grad_output query key value out", TensorSpec.dense(shape, dtype, (0, 2, 1, 3)))
    args["attn_bias"] = _DENSE((*shape[:3], shape[2]), dtype) if mask else None
    args |= {"logsumexp": _DENSE((*shape[:2], saved), "float32"), **_all("philox_seed philox_offset", _INT64)}
    needed = (not mask, not mask, not mask, mask)
    return aten(f"{_EFFICIENT}_backward", **args, dropout_p=dropout, grad_input_mask=needed)


_mask_gradient = partial(_efficient_gradient, (1, 1, 64, 16), "float32", dropout=0.0, mask=True)


def _flash_gradient(batch: int) -> Setup:
    """Its workspace rounds 129 queries up to 256, and a head size of 16 up to 32."""
    query, key = (TensorSpec.dense((batch, 8, rows, 16), _BF16, (0, 2, 1, 3)) for rows in (129, 32))
    args = _all("grad_output query out", query) | _all("key value", key)
    args |= {"logsumexp": _DENSE((batch, 8, 129), "float32"), **_equal_lengths(129, 32)}
    args |= {"philox_seed": _DENSE((2,), "uint64"), "philox_offset": _DENSE((), "uint64")}
    return aten("_scaled_dot_product_flash_attention_backward", **args)


def _avg_pool_gradient(layout: Layout) -> Setup:
    grad, x = layout((1, 2, 5, 5), "float64"), layout((1, 2, 4, 4), "float64")
    args: dict[str, Any] = {"kernel_size": (2, 2), "stride": (1, 1), "padding": (1, 1), "ceil_mode": False}
    args |= {"count_include_pad": True, "divisor_override": None}
    return aten("avg_pool2d_backward", grad_output=grad, input=x, **args)


def _global_max_pool(dtype: str) -> Setup:
    return aten("max_pool2d_with_indices", input=_CHANNELS_LAST((2, 1, 3, 3), dtype), kernel_size=(3, 3))


def _max_pool(shape: Shape) -> Setup:
    x = _CHANNELS_LAST(shape, _BF16)
    return aten("max_pool3d_with_indices", input=x, kernel_size=(2, 2, 2), stride=(2, 2, 2))


def _adaptive_pool_gradient(shape: Shape, op: str) -> Setup:
    pooled = _scaled(shape, 1 / 8)
    indices: dict[str, Any] = {"indices": _DENSE(pooled, "int64")} if "max" in op else {}
    return aten(f"{op}_backward", grad_output=_DENSE(pooled, _BF16), input=_DENSE(shape, _BF16), **indices)


def _large_adaptive_pool(op: str, shape: Shape) -> Fault:
    title = f"The gradient of {op.lstrip('_')} fails past 2^31 elements"
    return Fault(title, smaller(_adaptive_pool_gradient, shape, op=op))


def _long_rows_gradient(width: int) -> Setup:
    x, pooled = _DENSE((2, 2, 15, width), "float64"), _DENSE((2, 2, 5, -(-width // 3)), "float64")
    return aten("_adaptive_avg_pool2d_backward", grad_output=pooled, input=x)


def mean_loss(dtype: str, shape: Shape = (512, 4, 32, 32), near: float = -1.7) -> Setup:
    """``near`` is a typical log-probability."""
    x, target = _DENSE(shape, dtype), _DENSE((shape[0], *shape[2:]), "int64")
    args: dict[str, Any] = {"weight": None, "reduction": 1, "ignore_index": -100}
    op = "nll_loss2d_forward" if shape[2:] else "nll_loss_forward"
    return aten(op, {"input": near}, input=x, target=target, **args)


def _mean_loss_gradient(dtype: str) -> Setup:
    """Of 2^17 targets, under a gradient scaler."""
    x, target, one = _DENSE((2**17, 4), dtype), _DENSE((2**17,), "int64"), _DENSE((), dtype)
    args: dict[str, Any] = {"weight": None, "reduction": 1, "ignore_index": -100, "total_weight": one}
    near = {"grad_output": 1024.0, "total_weight": 2.0**17}
    return aten("nll_loss_backward", near, grad_output=one, input=x, target=target, **args)


def _loss_gradient(shape: Shape) -> Setup:
    x, one = _DENSE(shape, "float16"), _DENSE((), "float16")
    target = _DENSE((shape[0], *shape[2:]), "int64")
    args: dict[str, Any] = {"reduction": 2, "ignore_index": 0, "total_weight": one}
    return aten("nll_loss2d_backward", grad_output=one, input=x, target=target, weight=None, **args)


def _pad(shape: Shape, op: str) -> Setup:
    """By one element on every side."""
    x, padded = _DENSE(shape, _BF16), _DENSE((*shape[:2], *(size + 2 for size in shape[2:])), _BF16)
    gradient: dict[str, Any] = {"grad_output": padded} if op.endswith("_backward") else {}
    return aten(op, **gradient, input=x, padding=(1, 1) * (len(shape) - 2))


def _large_pad(mode: str, op: str, shape: Shape) -> Fault:
    what = "The gradient of " * op.endswith("_backward") + f"{len(shape) - 2}-D {mode} padding"
    return Fault(f"{what} is refused past 2^31 elements", smaller(_pad, shape, op=op))


def _pad_of_view(strides: Shape) -> Setup:
    x = TensorSpec((256, 2, 256, 256), strides, "float32")
    return aten("reflection_pad2d", input=x, padding=(1,) * 4)


def _reflect_gradient(rows: int) -> Setup:
    x, padded = _DENSE((rows, 2), "float32"), _DENSE((rows, 4), "float32")
    return aten("reflection_pad1d_backward", grad_output=padded, input=x, padding=(1, 1))


def _solve(sides: int) -> Setup:
    matrix = _DENSE((2, 2, 2), "float32")
    return aten("linalg_solve_triangular", input=matrix, B=_DENSE((2, 2, sides), "float32"), upper=False)


def _flip(strides: Shape) -> Setup:
    return aten("flip", input=TensorSpec((2**20, 1024), strides, "int32"), dims=(0,))


def _bernoulli(count: int) -> Setup:
    return aten("bernoulli_.Tensor", {"p": 0.5}, input=_DENSE((count,), _BF16), p=_DENSE((count,), _BF16))


def _arange(length: int) -> Setup:
    return aten("arange.start_out", start=0, end=length, step=1, out=_DENSE((length,), "int64"))


def _large_weight(what: str, **options: Any) -> Fault:
    trigger, control = (conv((4, 16384, 1, 1), (n, 16384, 1, 1), **options) for n in (262144, 4096))
    pair = trigger, control, "4,096 output channels"
    return Fault(f"{what} with 2^32 weights makes an illegal access", pair, issue=77844)


# Wrong results with no error. Plain `repro check` runs these.
_SILENT = {
    "nearest3d": Fault(
        "Nearest 3-D upsampling is wrong past 2^32 elements of output",
        smaller(_interpolate, (1, 128, 160, 168, 168), op="upsample_nearest3d"),
    ),
    "nearest-exact3d": Fault(
        "Nearest-exact 3-D upsampling is wrong past 2^32 elements of output",
        smaller(_interpolate, (1, 128, 160, 168, 168), op="_upsample_nearest_exact3d"),
    ),
    "softmax-gradient": Fault(
        "The gradient of a softmax over the channels is wrong past 2^32 elements",
        smaller(_softmax_gradient, _LARGE_VOLUME, op="_softmax_backward_data", near=2**-5),
    ),
    "log-softmax-gradient": Fault(
        "The gradient of log_softmax, and so of cross_entropy, over the channels is wrong past 2^32 elements",
        smaller(_softmax_gradient, _LARGE_VOLUME, op="_log_softmax_backward_data", near=-4.85),
    ),
    "layer-norm": Fault(
        "layer_norm is wrong past 2^32 elements",
        vary(lambda n: _norm((n, 1024), "native_layer_norm", "float16"), 2**22 + 4096, 2**16, "2^16 rows"),
        issue=181555,
    ),
    "layer-norm-gradient": _large_norm("The gradient of layer_norm", "native_layer_norm_backward"),
    "rms-norm": _large_norm("rms_norm", "_fused_rms_norm"),
    "rms-norm-gradient": _large_norm("The gradient of rms_norm", "_fused_rms_norm_backward"),
    "attention-large-mask": Fault(
        "Memory-efficient attention reads the wrong rows of a mask of more than 2^32 elements",
        vary(_masked_attention, 73728, 4096, "4,096 tokens"),
        issue=187227,
        workaround="For a causal mask, pass is_causal=True in its place.",
    ),
    "arange": Fault(
        "arange does not write the elements past 2^32",
        vary(_arange, 2**32 + 2**20, 2**20, "2^20 elements"),
        issue=197673,
    ),
    "avg-pool-gradient": Fault(
        "The gradient of a padded, channels-last avg_pool2d is wrong at any size",
        vary(_avg_pool_gradient, _CHANNELS_LAST, _DENSE, "contiguous"),
        issue=188344,
        workaround="Pool a contiguous tensor.",
    ),
    "attention-gradient-nan": Fault(
        "cuDNN's attention gives a NaN gradient with a mask, when all logits of a row are below -88",
        vary(_cudnn_gradient, 704, 768, "768 tokens, a multiple of 128"),
        issue=196678,
        workaround="Call torch.backends.cuda.enable_cudnn_sdp(False).",
    ),
    "linear-interpolation": Fault(
        "Linear interpolation is wrong past 2^23 outputs, since it holds their positions in float32",
        vary(_linear, 2**22 + 4, 2**16, "length 2^16"),
        issue=144643,
    ),
    "bicubic-gradient": Fault(
        "The gradient of bicubic upsampling is wrong in float16, since it is summed in float16",
        vary(_bicubic_gradient, "float16", "float32"),
        issue=104157,
        workaround="Interpolate in float32.",
    ),
    "loss-half-sum": Fault(
        "The mean of a spatial nll_loss, and so of cross_entropy, is wrong in bfloat16 with a large batch",
        vary(mean_loss, _BF16, "float32"),
        workaround="Compute the loss in float32.",
    ),
    "loss-half-weight": Fault(
        "The gradient of a mean nll_loss, and so of cross_entropy, is zero in float16 past 65,504 targets",
        vary(_mean_loss_gradient, "float16", "float32"),
        workaround="Compute the loss in float32.",
    ),
    "batch-norm-half-sum": Fault(
        "The gradient of batch and instance norm is infinite in float16, once a channel's sum passes 65,504",
        vary(_batch_norm_gradient, "float16", "float32"),
        workaround="Normalize in bfloat16 or float32.",
    ),
    "batch-norm-bias-gradient": Fault(
        "The gradient of a bfloat16 batch norm's bias is wrong where its terms cancel",
        vary(partial(_batch_norm_gradient, shape=(128, 32, 56, 56), mean=0.0), _BF16, "float32"),
        workaround="Normalize in float32, or a channels-last tensor.",
    ),
    "sync-batch-norm-half-sum": Fault(
        "The gradient of SyncBatchNorm is infinite in float16, once a channel's sum passes 65,504",
        vary(_synchronized_sums, "float16", "float32"),
        workaround="Normalize in float32, or a channels-last tensor.",
    ),
    "attention-shared-keys": Fault(
        "Memory-efficient attention masks its last query wrongly, with expanded keys and 32 n + 1 queries",
        vary(_shared_keys, 289, 290, "290 tokens"),
        issue=191937,
        workaround="Make the keys or the values contiguous.",
    ),
    "attention-dropout": Fault(
        "Past 2^32 scores, the two passes of memory-efficient attention drop different ones",
        smaller(_efficient_gradient, (5, 4, 16384, 64), "batch 1", dtype=_BF16, saved=16384, dropout=0.5),
        issue=188015,
    ),
    "antialias-tall": Fault(
        "Antialiased interpolation does not write the rows of its result past 524,280",
        vary(_antialiased, 262149, 262140, "524,280 rows of result"),
    ),
    "prod-half": Fault(
        "prod in half precision is wrong, or makes an illegal access, past 2^31 bytes",
        vary(lambda dtype: aten("prod.dim_int", input=_DENSE((2, 2**31), dtype), dim=0), _BF16, "float32"),
        issue=190964,
        workaround="Pass dtype=torch.float32.",
    ),
    "solve-many-sides": Fault(
        "A batched triangular solve is wrong, and very slow, with more than 524,280 right-hand sides",
        vary(_solve, 524281, 524280, "524,280 right-hand sides"),
        issue=187717,
    ),
    "bernoulli-repeats": Fault(
        "bernoulli with a tensor of probabilities repeats its draws past 2^32 elements",
        vary(_bernoulli, 2**32 + 2**27, 2**27, "2^27 elements"),
    ),
}

# Calls that torch refuses, or that crash or hang.
_OTHERS = {
    "flip-expanded": Fault(
        "The flip of an expanded tensor is wrong, or makes an illegal access, past 2^31 bytes",
        vary(_flip, (1, 0), (1024, 1), "contiguous"),
        workaround="Flip before you expand.",
    ),
    "attention-mask-gradient": Fault(
        "The gradient of attention makes an illegal access when only its mask needs one",
        vary(_mask_gradient, 0, 64, "a saved logsumexp, as when the query needs a gradient too"),
        issue=148476,
        workaround="Let the query require a gradient too.",
    ),
    "attention-workspace": Fault(
        "The gradient of flash attention makes an illegal access once its padded workspace has 2^31 elements",
        vary(_flash_gradient, 34816, 1024, "batch 1,024"),
        issue="https://github.com/PriorLabs/TabPFN/pull/1184",
    ),
    "reflect-pad1d-gradient": Fault(
        "The gradient of 1-D reflect padding fails to launch with more than 65,535 rows",
        vary(_reflect_gradient, 65536, 65535, "65,535 rows"),
        issue=185024,
    ),
    "max-pool3d-tall": Fault(
        "A channels-last max_pool3d fails to launch with more than 262,140 rows of result",
        vary(_max_pool, (1, 2, 2, 524282, 2), (1, 2, 2, 524280, 2), "262,140 rows of result"),
    ),
    "max-pool2d-misaligned": Fault(
        "A channels-last float64 max_pool2d of one channel to one value makes a misaligned access",
        vary(_global_max_pool, "float64", "float32"),
    ),
    "max-pool3d": Fault(
        "A channels-last max_pool3d makes an illegal access past 2^31 elements", smaller(_max_pool, _VOLUME)
    ),
    "adaptive-avg2d-gradient": _large_adaptive_pool("_adaptive_avg_pool2d", _IMAGE),
    "adaptive-avg3d-gradient": _large_adaptive_pool("_adaptive_avg_pool3d", _VOLUME),
    "adaptive-max2d-gradient": _large_adaptive_pool("adaptive_max_pool2d", _IMAGE),
    "adaptive-max3d-gradient": _large_adaptive_pool("adaptive_max_pool3d", _VOLUME),
    "reflect-pad2d": _large_pad("reflect", "reflection_pad2d", _IMAGE),
    "reflect-pad3d-gradient": _large_pad("reflect", "reflection_pad3d_backward", _VOLUME),
    "replicate-pad2d-gradient": _large_pad("replicate", "replication_pad2d_backward", _IMAGE),
    "replicate-pad3d-gradient": _large_pad("replicate", "replication_pad3d_backward", _VOLUME),
    "reflect-pad-view": Fault(
        "Reflect padding refuses a small view of a tensor of 2^32 elements",
        vary(_pad_of_view, (2**24, 2**16, 2**8, 1), (2**17, 2**16, 2**8, 1), "contiguous"),
        issue=147118,
        workaround="Pad a contiguous copy of the view.",
    ),
    "nearest2d-gradient": Fault(
        "The gradient of channels-last nearest 2-D upsampling is refused past 2^31 elements",
        smaller(_interpolate, _HALF_IMAGE, op="upsample_nearest2d_backward", layout=_CHANNELS_LAST),
    ),
    "bilinear-upsampling": Fault(
        "Channels-last bilinear upsampling is refused from 2^31 elements of output",
        smaller(_bilinear, (32, 64, 512, 512), dtype="float16"),
        issue=185788,
    ),
    "bilinear-downsampling": Fault(
        "Channels-last bilinear downsampling is refused past 2^31 elements of input",
        smaller(_bilinear, _IMAGE, factor=0.5),
    ),
    "bilinear-gradient": Fault(
        "The gradient of bilinear upsampling fails to launch past 2^31 elements",
        smaller(_interpolate, _HALF_IMAGE, op="upsample_bilinear2d_backward", align_corners=False),
    ),
    "adaptive-avg2d-long-rows": Fault(
        "The gradient of adaptive_avg_pool2d makes an illegal access on very long rows",
        vary(_long_rows_gradient, 4194241, 4093, "width 4,093"),
    ),
    "nll-loss2d-gradient": Fault(
        "The gradient of a spatial nll_loss makes an illegal access past 2^31 elements",
        smaller(_loss_gradient, (768, 18, 415, 375)),
    ),
    "mode-hang": Fault(
        "mode takes its rows one by one past 2^31 elements, and seems to hang",
        vary(lambda n: aten("mode", input=_DENSE((n, 352), "float16"), dim=1), 6100806, 2**16, "2^16 rows"),
    ),
    "grouped-conv2d-refused": Fault(
        "A grouped conv2d is refused past 2^31 elements of output",
        large_conv((50000, 8, 1, 3840), (16, 1, 1, 1), "float32", "batch 5,000", groups=8),
        issue=80020,
    ),
    "conv2d-wide": _large_weight("A conv2d", bias=True),
    "conv2d-wide-input-gradient": _large_weight("The input gradient of a conv2d", gradient="input"),
    "conv2d-wide-weight-gradient": _large_weight("The weight gradient of a conv2d", gradient="weight"),
}

SILENT, OTHERS = named(_SILENT), named(_OTHERS)
