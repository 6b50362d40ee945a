"""Known faults of the layers of large models. Each call is the operator that torch.nn.functional ends in."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from repro.records import Argument, Call, Case, Setup, TensorSpec, conv_call

Shape = tuple[int, ...]
Layout = Callable[[Sequence[int], str], TensorSpec]

_TORCH = "https://github.com/pytorch/pytorch/issues/"
_GUARD = "Call repro.guard() once, or start the script with `repro guard`."
_DENSE: Layout = TensorSpec.dense
_CHANNELS_LAST: Layout = TensorSpec.channels_last
_BF16 = "bfloat16"
_EFFICIENT = "_scaled_dot_product_efficient_attention"

# One sample each. The first two have 2.3e9 and 2.6e9 elements, and the third 4.8e9.
_IMAGE, _VOLUME, _LARGE_VOLUME = (1, 128, 4256, 4240), (1, 128, 288, 264, 264), (1, 128, 352, 328, 328)
_HALF_IMAGE = (1, 128, 2144, 2120)  # 2.3e9 elements after upsampling by 2


def _aten(name: str, /, near: dict[str, float] | None = None, **args: Any) -> Setup:
    return Setup(Call.of(f"aten.{name}", **args), near=tuple(Argument(*x) for x in (near or {}).items()))


def _scaled(shape: Shape, factor: float) -> Shape:
    return (*shape[:2], *(int(size * factor) for size in shape[2:]))


def _interpolate(
    name: str, shape: Shape, factor: float = 2, layout: Layout = _DENSE, dtype: str = _BF16, **args: Any
) -> Setup:
    result = _scaled(shape, factor)
    if name.endswith("_backward"):
        return _aten(
            name, grad_output=layout(result, dtype), output_size=result[2:], input_size=shape, **args
        )
    return _aten(name, input=layout(shape, dtype), output_size=result[2:], **args)


def _softmax_gradient(name: str, near: float, shape: Shape) -> Setup:
    """Over the channels. ``near`` is a typical value of the forward result."""
    x = _DENSE(shape, _BF16)
    return _aten(name, {"output": near}, grad_output=x, output=x, dim=1, input_dtype=_BF16)


def _norm(name: str, shape: Shape, dtype: str = _BF16) -> Setup:
    """Over the last dimension, with no weight."""
    x, statistic, centred = _DENSE(shape, dtype), _DENSE((*shape[:-1], 1), "float32"), "layer" in name
    args: dict[str, Any] = {"input": x, "normalized_shape": shape[-1:], "weight": None}
    args |= {"bias": None} if centred else {}
    if not name.endswith("_backward"):
        return _aten(name, **args, eps=1e-5)
    args |= {"mean": statistic} if centred else {}
    return _aten(name, grad_output=x, **args, rstd=statistic, output_mask=(True, *[False] * (1 + centred)))


def _masked_attention(length: int) -> Setup:
    """torch turns a boolean mask into such a bias before this call."""
    x, bias = _DENSE((1, 1, length, 64), _BF16), _DENSE((1, 1, length, length), _BF16)
    return _aten(_EFFICIENT, query=x, key=x, value=x, attn_bias=bias, compute_log_sumexp=False)


def _attention_gradient(length: int) -> Setup:
    """Every logit is near 64 × 1 × -15 / √64 = -120."""
    x, scalar = _DENSE((1, 1, length, 64), _BF16), _DENSE((), "int64")
    return _aten(
        "_scaled_dot_product_cudnn_attention_backward",
        {"query": 1.0, "key": -15.0},
        grad_output=x,
        query=x,
        key=x,
        value=x,
        out=x,
        logsumexp=_DENSE((1, 1, length, 1), "float32"),
        philox_seed=scalar,
        philox_offset=scalar,
        attn_bias=_DENSE((1, 1, length, length), _BF16),
        cum_seq_q=None,
        cum_seq_k=None,
        max_q=length,
        max_k=length,
        dropout_p=0.0,
        is_causal=False,
    )


def _shared_keys(length: int) -> Setup:
    """As grouped-query attention gives them, with a mask whose rows are aligned."""
    query, shape = _DENSE((1, 8, length, 512), _BF16), (1, 8, length, length)
    key, row = replace(query, strides=(length * 512, 0, 512, 1)), length + -length % 16
    mask = TensorSpec(shape, (length * row, 0, row, 1), _BF16)
    return _aten(_EFFICIENT, query=query, key=key, value=key, attn_bias=mask, compute_log_sumexp=False)


def _efficient_gradient(
    shape: Shape, dtype: str, saved: int, mask: bool = False, dropout: float = 0.0
) -> Setup:
    """``saved`` is the length of a row of the logsumexp."""
    x, scalar = TensorSpec.dense(shape, dtype, (0, 2, 1, 3)), _DENSE((), "int64")
    return _aten(
        f"{_EFFICIENT}_backward",
        grad_output=x,
        query=x,
        key=x,
        value=x,
        out=x,
        attn_bias=_DENSE((*shape[:3], shape[2]), dtype) if mask else None,
        logsumexp=_DENSE((*shape[:2], saved), "float32"),
        philox_seed=scalar,
        philox_offset=scalar,
        dropout_p=dropout,
        grad_input_mask=(not mask, not mask, not mask, mask),
    )


def _flash_gradient(batch: int) -> Setup:
    """Its workspace rounds 129 queries up to 256, and a depth of 16 up to 32."""
    query, key = (TensorSpec.dense((batch, 8, rows, 16), _BF16, (0, 2, 1, 3)) for rows in (129, 32))
    return _aten(
        "_scaled_dot_product_flash_attention_backward",
        grad_output=query,
        query=query,
        out=query,
        key=key,
        value=key,
        logsumexp=_DENSE((batch, 8, 129), "float32"),
        cum_seq_q=None,
        cum_seq_k=None,
        max_q=129,
        max_k=32,
        dropout_p=0.0,
        is_causal=False,
        philox_seed=_DENSE((2,), "uint64"),
        philox_offset=_DENSE((), "uint64"),
    )


def _solve(sides: int) -> Setup:
    matrix = _DENSE((2, 2, 2), "float32")
    return _aten("linalg_solve_triangular", input=matrix, B=_DENSE((2, 2, sides), "float32"), upper=False)


def _prod(dtype: str) -> Setup:
    return _aten("prod.dim_int", input=_DENSE((2, 2**31), dtype), dim=0)


def _antialiased(height: int) -> Setup:
    return _interpolate("_upsample_bilinear2d_aa", (1, 2, height, 2), dtype="float32", align_corners=False)


def _global_max_pool(dtype: str) -> Setup:
    return _aten("max_pool2d_with_indices", input=_CHANNELS_LAST((2, 1, 3, 3), dtype), kernel_size=(3, 3))


def _flip(strides: Shape) -> Setup:
    return _aten("flip", input=TensorSpec((2**20, 1024), strides, "int32"), dims=(0,))


def _bernoulli(count: int) -> Setup:
    return _aten("bernoulli_.Tensor", {"p": 0.5}, input=_DENSE((count,), _BF16), p=_DENSE((count,), _BF16))


def _reflect_gradient(rows: int) -> Setup:
    x, padded = _DENSE((rows, 2), "float32"), _DENSE((rows, 4), "float32")
    return _aten("reflection_pad1d_backward", grad_output=padded, input=x, padding=(1, 1))


def _synchronized_sums(dtype: str) -> Setup:
    x, each = _DENSE((1, 8, 64, 64, 64), dtype), _DENSE((8,), "float32")
    args: dict[str, Any] = dict.fromkeys(("mean", "invstd", "weight"), each)
    args |= dict.fromkeys(("input_g", "weight_g", "bias_g"), True)
    return _aten("batch_norm_backward_reduce", {"grad_output": 1.0}, grad_output=x, input=x, **args)


def _arange(length: int) -> Setup:
    return _aten("arange.start_out", start=0, end=length, step=1, out=_DENSE((length,), "int64"))


def _avg_pool_gradient(layout: Layout) -> Setup:
    return _aten(
        "avg_pool2d_backward",
        grad_output=layout((1, 2, 5, 5), "float64"),
        input=layout((1, 2, 4, 4), "float64"),
        kernel_size=(2, 2),
        stride=(1, 1),
        padding=(1, 1),
        ceil_mode=False,
        count_include_pad=True,
        divisor_override=None,
    )


def _bicubic_gradient(dtype: str) -> Setup:
    name, ones = "upsample_bicubic2d_backward", {"grad_output": 1.0}
    return _interpolate(name, (2, 2, 1, 1), 128, dtype=dtype, align_corners=True, near=ones)


def _max_pool(shape: Shape) -> Setup:
    x = _CHANNELS_LAST(shape, _BF16)
    return _aten("max_pool3d_with_indices", input=x, kernel_size=(2, 2, 2), stride=(2, 2, 2))


def _adaptive_pool_gradient(name: str, shape: Shape) -> Setup:
    pooled = _scaled(shape, 1 / 8)
    indices: dict[str, Any] = {"indices": _DENSE(pooled, "int64")} if "max" in name else {}
    return _aten(name, grad_output=_DENSE(pooled, _BF16), input=_DENSE(shape, _BF16), **indices)


def _long_rows_gradient(width: int) -> Setup:
    x, pooled = _DENSE((2, 2, 15, width), "float64"), _DENSE((2, 2, 5, -(-width // 3)), "float64")
    return _aten("_adaptive_avg_pool2d_backward", grad_output=pooled, input=x)


def _mean_loss(dtype: str) -> Setup:
    """Every log-probability is near -1.7."""
    x, target = _DENSE((512, 4, 32, 32), dtype), _DENSE((512, 32, 32), "int64")
    args: dict[str, Any] = {"weight": None, "reduction": 1, "ignore_index": -100}
    return _aten("nll_loss2d_forward", {"input": -1.7}, input=x, target=target, **args)


def _batch_norm_gradient(dtype: str, shape: Shape = (1, 8, 64, 64, 64), mean: float = 1.0) -> Setup:
    """The incoming gradient has large terms of both signs, around this mean. That of a sum has 1."""
    x, each = _DENSE(shape, dtype), _DENSE(shape[1:2], "float32")
    args: dict[str, Any] = dict.fromkeys(
        ("weight", "running_mean", "running_var", "save_mean", "save_invstd"), each
    )
    args |= {"train": True, "eps": 1e-5, "output_mask": (True,) * 3}
    return _aten("native_batch_norm_backward", {"grad_output": mean}, grad_output=x, input=x, **args)


def _mode(shape: Shape) -> Setup:
    return _aten("mode", input=_DENSE(shape, "float16"), dim=1)


def _loss_gradient(shape: Shape) -> Setup:
    x, one = _DENSE(shape, "float16"), _DENSE((), "float16")
    target = _DENSE((shape[0], *shape[2:]), "int64")
    args: dict[str, Any] = {"reduction": 2, "ignore_index": 0, "total_weight": one}
    return _aten("nll_loss2d_backward", grad_output=one, input=x, target=target, weight=None, **args)


def _pad(name: str, shape: Shape) -> Setup:
    """By one element on every side."""
    x, padded = _DENSE(shape, _BF16), _DENSE((*shape[:2], *(size + 2 for size in shape[2:])), _BF16)
    gradient: dict[str, Any] = {"grad_output": padded} if name.endswith("_backward") else {}
    return _aten(name, **gradient, input=x, padding=(1, 1) * (len(shape) - 2))


def _pad_of_view(strides: Shape) -> Setup:
    return _aten(
        "reflection_pad2d", input=TensorSpec((256, 2, 256, 256), strides, "float32"), padding=(1,) * 4
    )


def _case(
    name: str,
    title: str,
    trigger: Setup,
    control: Setup,
    difference: str,
    issue: int | str = 0,
    advice: str = _GUARD,
) -> Case:
    """``issue`` is a number in torch's tracker, or an address."""
    source = issue if isinstance(issue, str) else f"{_TORCH}{issue}" if issue else ""
    return Case(name, title, trigger, control, difference, source=source, advice=advice)


def _by_size(name: str, title: str, setup: Callable[[Shape], Setup], shape: Shape, issue: int = 0) -> Case:
    """Its control has 8 in place of the first size after the channels."""
    difference = "depth 8" if len(shape) == 5 else "height 8"
    return _case(name, title, setup(shape), setup((*shape[:2], 8, *shape[3:])), difference, issue)


def _large_weight(name: str, what: str, **options: Any) -> Case:
    trigger, control = (
        Setup(conv_call((4, 16384, 1, 1), (channels, 16384, 1, 1), "float32", **options))
        for channels in (262144, 4096)
    )
    title = f"{what} with 2^32 weights makes an illegal access"
    return _case(name, title, trigger, control, "4,096 output channels", 77844)


_bilinear = partial(_interpolate, "upsample_bilinear2d", layout=_CHANNELS_LAST, align_corners=False)

# Wrong results with no error. Plain `repro check` runs these.
SILENT = (
    _by_size(
        "nearest3d",
        "Nearest 3-D upsampling is wrong past 2^32 elements of output",
        partial(_interpolate, "upsample_nearest3d"),
        (1, 128, 160, 168, 168),
    ),
    _by_size(
        "nearest-exact3d",
        "Nearest-exact 3-D upsampling is wrong past 2^32 elements of output",
        partial(_interpolate, "_upsample_nearest_exact3d"),
        (1, 128, 160, 168, 168),
    ),
    _by_size(
        "softmax-gradient",
        "The gradient of a softmax over the channels is wrong past 2^32 elements",
        partial(_softmax_gradient, "_softmax_backward_data", 2**-5),
        _LARGE_VOLUME,
    ),
    _by_size(
        "log-softmax-gradient",
        "The gradient of log_softmax, and so of cross_entropy, over the channels is wrong past 2^32 elements",
        partial(_softmax_gradient, "_log_softmax_backward_data", -4.85),
        _LARGE_VOLUME,
    ),
    _case(
        "layer-norm",
        "layer_norm is wrong past 2^32 elements",
        _norm("native_layer_norm", (2**22 + 4096, 1024), "float16"),
        _norm("native_layer_norm", (2**16, 1024), "float16"),
        "2^16 rows",
        181555,
    ),
    *(
        _by_size(name, f"{what} is wrong past 2^32 elements", partial(_norm, op), _LARGE_VOLUME, 181555)
        for name, what, op in (
            ("layer-norm-gradient", "The gradient of layer_norm", "native_layer_norm_backward"),
            ("rms-norm", "rms_norm", "_fused_rms_norm"),
            ("rms-norm-gradient", "The gradient of rms_norm", "_fused_rms_norm_backward"),
        )
    ),
    _case(
        "attention-large-mask",
        "Memory-efficient attention reads the wrong rows of a mask of more than 2^32 elements",
        _masked_attention(73728),
        _masked_attention(4096),
        "4,096 tokens",
        187227,
        f"For a causal mask, pass is_causal=True in its place. Or: {_GUARD}",
    ),
    _case(
        "arange",
        "arange does not write the elements past 2^32",
        _arange(2**32 + 2**20),
        _arange(2**20),
        "2^20 elements",
        197673,
    ),
    _case(
        "avg-pool-gradient",
        "The gradient of a padded, channels-last avg_pool2d is wrong at any size",
        _avg_pool_gradient(_CHANNELS_LAST),
        _avg_pool_gradient(_DENSE),
        "contiguous",
        188344,
        f"Pool a contiguous tensor. Or: {_GUARD}",
    ),
    _case(
        "attention-gradient-nan",
        "cuDNN's attention gives a NaN gradient with a mask, when all logits of a row are below -88",
        _attention_gradient(704),
        _attention_gradient(768),
        "768 tokens, a multiple of 128",
        196678,
        f"Call torch.backends.cuda.enable_cudnn_sdp(False). Or: {_GUARD}",
    ),
    _case(
        "linear-interpolation",
        "Linear interpolation is wrong past 2^23 outputs, since it holds their positions in float32",
        _interpolate("upsample_linear1d", (1, 1, 2**22 + 4), dtype="float32", align_corners=False),
        _interpolate("upsample_linear1d", (1, 1, 2**16), dtype="float32", align_corners=False),
        "length 2^16",
        144643,
    ),
    _case(
        "bicubic-gradient",
        "The gradient of bicubic upsampling is wrong in float16, since it is summed in float16",
        _bicubic_gradient("float16"),
        _bicubic_gradient("float32"),
        "float32",
        104157,
        f"Interpolate in float32. Or: {_GUARD}",
    ),
    _case(
        "loss-half-sum",
        "The mean of a spatial nll_loss, and so of cross_entropy, is wrong in bfloat16 with a large batch",
        _mean_loss(_BF16),
        _mean_loss("float32"),
        "float32",
        advice=f"Compute the loss in float32. Or: {_GUARD}",
    ),
    _case(
        "batch-norm-half-sum",
        "The gradient of batch and instance norm is infinite in float16, once a channel's sum passes 65,504",
        _batch_norm_gradient("float16"),
        _batch_norm_gradient("float32"),
        "float32",
        advice=f"Normalize in bfloat16 or float32. Or: {_GUARD}",
    ),
    _case(
        "batch-norm-bias-gradient",
        "The gradient of a bfloat16 batch norm's bias is wrong where its terms cancel",
        _batch_norm_gradient(_BF16, (128, 32, 56, 56), 0.0),
        _batch_norm_gradient("float32", (128, 32, 56, 56), 0.0),
        "float32",
        advice=f"Normalize in float32, or a channels-last tensor. Or: {_GUARD}",
    ),
    _case(
        "sync-batch-norm-half-sum",
        "The gradient of SyncBatchNorm is infinite in float16, once a channel's sum passes 65,504",
        _synchronized_sums("float16"),
        _synchronized_sums("float32"),
        "float32",
        advice=f"Normalize in float32, or a channels-last tensor. Or: {_GUARD}",
    ),
    _case(
        "attention-shared-keys",
        "Memory-efficient attention masks its last query wrongly, with expanded keys and 32 n + 1 queries",
        _shared_keys(289),
        _shared_keys(290),
        "290 tokens",
        191937,
        f"Make the keys or the values contiguous. Or: {_GUARD}",
    ),
    _case(
        "attention-dropout",
        "Past 2^32 scores, the two passes of memory-efficient attention drop different ones",
        _efficient_gradient((5, 4, 16384, 64), _BF16, 16384, dropout=0.5),
        _efficient_gradient((1, 4, 16384, 64), _BF16, 16384, dropout=0.5),
        "batch 1",
        188015,
    ),
    _case(
        "antialias-tall",
        "Antialiased interpolation does not write the rows of its result past 524,280",
        _antialiased(262149),
        _antialiased(262140),
        "524,280 rows of result",
    ),
    _case(
        "prod-half",
        "prod in half precision is wrong, or makes an illegal access, past 2^31 bytes",
        _prod(_BF16),
        _prod("float32"),
        "float32",
        190964,
        f"Pass dtype=torch.float32. Or: {_GUARD}",
    ),
    _case(
        "solve-many-sides",
        "A batched triangular solve is wrong, and very slow, with more than 524,280 right-hand sides",
        _solve(524281),
        _solve(524280),
        "524,280 right-hand sides",
        187717,
    ),
    _case(
        "bernoulli-repeats",
        "bernoulli with a tensor of probabilities repeats its draws past 2^32 elements",
        _bernoulli(2**32 + 2**27),
        _bernoulli(2**27),
        "2^27 elements",
    ),
)

# Calls that torch refuses, or that crash or hang.
OTHERS = (
    _case(
        "flip-expanded",
        "The flip of an expanded tensor is wrong, or makes an illegal access, past 2^31 bytes",
        _flip((1, 0)),
        _flip((1024, 1)),
        "contiguous",
        advice=f"Flip before you expand. Or: {_GUARD}",
    ),
    _case(
        "attention-mask-gradient",
        "The gradient of attention makes an illegal access when only its mask needs one",
        _efficient_gradient((1, 1, 64, 16), "float32", 0, mask=True),
        _efficient_gradient((1, 1, 64, 16), "float32", 64, mask=True),
        "a saved logsumexp, as when the query needs a gradient too",
        148476,
        f"Let the query require a gradient too. Or: {_GUARD}",
    ),
    _case(
        "attention-workspace",
        "The gradient of flash attention makes an illegal access once its padded workspace has 2^31 elements",
        _flash_gradient(34816),
        _flash_gradient(1024),
        "batch 1,024",
        "https://github.com/PriorLabs/TabPFN/pull/1184",
    ),
    _case(
        "reflect-pad1d-gradient",
        "The gradient of 1-D reflect padding fails to launch with more than 65,535 rows",
        _reflect_gradient(65536),
        _reflect_gradient(65535),
        "65,535 rows",
        185024,
    ),
    _case(
        "max-pool3d-tall",
        "A channels-last max_pool3d fails to launch with more than 262,140 rows of result",
        _max_pool((1, 2, 2, 524282, 2)),
        _max_pool((1, 2, 2, 524280, 2)),
        "262,140 rows of result",
    ),
    _case(
        "max-pool2d-misaligned",
        "A channels-last float64 max_pool2d of one channel to one value makes a misaligned access",
        _global_max_pool("float64"),
        _global_max_pool("float32"),
        "float32",
    ),
    _by_size(
        "max-pool3d",
        "A channels-last max_pool3d makes an illegal access past 2^31 elements",
        _max_pool,
        _VOLUME,
    ),
    *(
        _by_size(
            f"adaptive-{kind}{rank}d-gradient",
            f"The gradient of adaptive_{kind}_pool{rank}d fails past 2^31 elements",
            partial(_adaptive_pool_gradient, f"{prefix}adaptive_{kind}_pool{rank}d_backward"),
            shape,
        )
        for kind, prefix in (("avg", "_"), ("max", ""))
        for rank, shape in ((2, _IMAGE), (3, _VOLUME))
    ),
    *(
        _by_size(name, f"{what} is refused past 2^31 elements", partial(_pad, op), shape)
        for name, what, op, shape in (
            ("reflect-pad2d", "2-D reflect padding", "reflection_pad2d", _IMAGE),
            (
                "reflect-pad3d-gradient",
                "The gradient of 3-D reflect padding",
                "reflection_pad3d_backward",
                _VOLUME,
            ),
            (
                "replicate-pad2d-gradient",
                "The gradient of 2-D replicate padding",
                "replication_pad2d_backward",
                _IMAGE,
            ),
            (
                "replicate-pad3d-gradient",
                "The gradient of 3-D replicate padding",
                "replication_pad3d_backward",
                _VOLUME,
            ),
        )
    ),
    _case(
        "reflect-pad-view",
        "Reflect padding refuses a small view of a tensor of 2^32 elements",
        _pad_of_view((2**24, 2**16, 2**8, 1)),
        _pad_of_view((2**17, 2**16, 2**8, 1)),
        "contiguous",
        147118,
        f"Pad a contiguous copy of the view. Or: {_GUARD}",
    ),
    _by_size(
        "nearest2d-gradient",
        "The gradient of channels-last nearest 2-D upsampling is refused past 2^31 elements",
        partial(_interpolate, "upsample_nearest2d_backward", layout=_CHANNELS_LAST),
        _HALF_IMAGE,
    ),
    _by_size(
        "bilinear-upsampling",
        "Channels-last bilinear upsampling is refused from 2^31 elements of output",
        partial(_bilinear, dtype="float16"),
        (32, 64, 512, 512),
        185788,
    ),
    _by_size(
        "bilinear-downsampling",
        "Channels-last bilinear downsampling is refused past 2^31 elements of input",
        partial(_bilinear, factor=0.5),
        _IMAGE,
    ),
    _by_size(
        "bilinear-gradient",
        "The gradient of bilinear upsampling fails to launch past 2^31 elements",
        partial(_interpolate, "upsample_bilinear2d_backward", align_corners=False),
        _HALF_IMAGE,
    ),
    _case(
        "adaptive-avg2d-long-rows",
        "The gradient of adaptive_avg_pool2d makes an illegal access on very long rows",
        _long_rows_gradient(4194241),
        _long_rows_gradient(4093),
        "width 4,093",
    ),
    _by_size(
        "nll-loss2d-gradient",
        "The gradient of a spatial nll_loss makes an illegal access past 2^31 elements",
        _loss_gradient,
        (768, 18, 415, 375),
    ),
    _case(
        "mode-hang",
        "mode takes its rows one by one past 2^31 elements, and seems to hang",
        _mode((6100806, 352)),
        _mode((2**16, 352)),
        "2^16 rows",
    ),
    _case(
        "grouped-conv2d-refused",
        "A grouped conv2d is refused past 2^31 elements of output",
        Setup(conv_call((50000, 8, 1, 3840), (16, 1, 1, 1), "float32", groups=8)),
        Setup(conv_call((5000, 8, 1, 3840), (16, 1, 1, 1), "float32", groups=8)),
        "batch 5,000",
        80020,
    ),
    _large_weight("conv2d-wide", "A conv2d", bias=True),
    _large_weight("conv2d-wide-input-gradient", "The input gradient of a conv2d", gradient="input"),
    _large_weight("conv2d-wide-weight-gradient", "The weight gradient of a conv2d", gradient="weight"),
)
