"""Every known fault. A new one is one entry; a control differs from its trigger in one thing."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from repro.cases import layers
from repro.cases.entries import GUARD, Fault, Pair, Shape, aten, conv, large_conv, named, smaller, vary
from repro.records import Call, Case, Flags, PencilSetup, Setup, TensorSpec, load, matmul_call, permute_call
from repro.records.codec import suggestion
from repro.records.functions import PROGRAM, function_call

_dense = TensorSpec.dense
_weight_gradient = partial(large_conv, gradient="weight")


def _matmul(a: Shape, b: Shape, dtype: str, bias: bool = False) -> Setup:
    return Setup(matmul_call(a, b, dtype, bias))


def _compiled(setup: Setup) -> Pair:
    return replace(setup, compile_mode="max-autotune-no-cudagraphs"), setup, "not compiled"


def _deterministic_conv(input: Shape, weight: Shape) -> Setup:
    return replace(conv(input, weight), flags=Flags(deterministic=True))


def _rounding(setup: Setup, issue: int) -> Fault:
    title = f"A float32 {setup.call.stored.function} differs from the CPU's under TF32"
    pair = setup, replace(setup, flags=Flags(conv_tf32=False)), "TF32 off"
    advice = "For full float32, set torch.backends.cudnn.allow_tf32 = False."
    return Fault(title, pair, issue, advice=advice, symptom="rounding")


def _erratum(title: str, setup: Setup, issue: int | str, workaround: str) -> Fault:
    pair = setup, replace(setup, flags=Flags(cudnn=False)), "cuDNN off"
    return Fault(f"{title} (from torch's errata; not run by us)", pair, issue, workaround)


def _sm120_erratum(what: str, **options: Any) -> Fault:
    return _erratum(
        f"A convolution's {what} makes an illegal access on compute capability 12.0",
        conv((8, 256, 56, 56), (64, 256, 1, 1), **options),
        "https://github.com/pytorch/pytorch/pull/190112",
        "Use torch 2.14 or later, or a cuDNN before 9.23.",
    )


def cudnn_conv3d(shape: Shape = (1, 16, 124, 1282, 722), dtype: str = "bfloat16") -> Case:
    """Its control has as many frames as stay under 2^31 bytes."""
    weight = (shape[1], shape[1], 1, 3, 3)
    x = conv(shape, weight, dtype).call.args.input
    frame = x.numel * x.itemsize // shape[2]
    depth = max(min((2**31 - 1) // frame, shape[2] - 1), 1)
    title = "cuDNN computes a half-precision conv3d wrongly past 2^31 bytes of input"
    pair = large_conv(shape, weight, dtype, f"depth {depth}")
    upgrade = "Load cuDNN 9.15 or later, which mends only this fault: 9.19 has other silent ones."
    return Fault(title, pair, 163539, upgrade).case("cudnn-conv3d")


_CONVOLUTIONS = {
    "conv2d-large-input": Fault(
        "cuDNN computes a conv2d wrongly past 2^31 elements of input",
        large_conv((1, 24, 7100, 12693), (1, 24, 2, 2), "float16", "height 7000"),
    ),
    "conv3d-large-output": Fault(
        "cuDNN computes a conv3d wrongly when only its output is large",
        large_conv((1, 8, 461, 503, 343), (64, 8, 3, 1, 1), "bfloat16", "depth 96", padding=(1, 0, 0)),
    ),
    "conv2d-weight-gradient": Fault(
        "cuDNN computes the weight gradient of a large strided conv2d wrongly",
        _weight_gradient((1, 32, 11142, 8180), (8, 32, 1, 1), "bfloat16", "height 4000", stride=2),
    ),
}

# From public reports, most of them fixed in a current torch.
_REPORTED = {
    "inductor-matmul": Fault(
        "The matmul that torch.compile generates is wrong past 2^31 elements of output",
        _compiled(_matmul((32768, 1024), (1024, 131072), "bfloat16")),
        issue=189054,
        advice=f"{GUARD} Do so before compiling.",
    ),
    "matmul-long-dimension": Fault(
        "matmul refuses a dimension of 2^31 or more",
        vary(lambda rows: _matmul((rows, 2), (2, 2), "bfloat16"), 2**31 + 64, 2**30, "2^30 rows"),
    ),
    "bmm-outer-product": Fault(
        "A batch of outer products is corrupt past 2^31 elements",
        vary(lambda n: _matmul((n, 512, 1), (n, 1, 512), "bfloat16"), 8209, 8191, "batch 8191"),
        issue=196431,
    ),
    "conv3d-pointwise-zeros": Fault(
        "A pointwise conv3d of 2^31 elements gives zeros",
        large_conv((1, 32, 512, 512, 256), (1, 32, 1, 1, 1), "float32", "width 128"),
        issue=87354,
    ),
    "conv3d-im2col-memory": Fault(
        "A large conv3d falls back to a buffer of 161 GiB",
        smaller(_deterministic_conv, (1, 256, 5, 1090, 1922), "depth 3", weight=(64, 256, 3, 3, 3)),
        issue=128947,
        symptom="memory",
    ),
    "depthwise-conv2d-refused": Fault(
        "A depthwise conv2d past 2^31 elements is refused",
        large_conv((1, 2, 32800, 32800), (2, 1, 3, 3), "float32", "height 32000", padding=1, groups=2),
        issue=152816,
    ),
    "depthwise-conv3d-refused": Fault(
        'A channels-last depthwise conv3d fails with "Input tensor is too large"',
        large_conv(
            (3, 8, 358, 426, 715), (8, 1, 3, 1, 1), "float32", "batch 1", groups=8, channels_last=True
        ),
    ),
    "conv2d-batch-cliff": Fault(
        "A conv2d becomes many times slower when its batch passes 2^31 elements",
        large_conv((64, 128, 513, 513), (128, 128, 3, 3), "bfloat16", "batch 63", stride=2),
        issue=128936,
        symptom="slow",
    ),
    "conv3d-illegal-access": Fault(
        "A conv3d with one input channel and a wide kernel makes an illegal access",
        large_conv((25, 1, 100, 375, 128), (10, 1, 3, 3, 10), "float32", "batch 2", padding=(1, 1, 0)),
        issue=17930,
    ),
    "bmm-last-batch": Fault(
        "bmm leaves the last of 65,536 products zero",
        vary(lambda n: _matmul((n, 8, 64), (n, 64, 8), "float16"), 65536, 65535, "batch 65,535"),
        issue=25241,
        advice='Upgrade torch, or call repro.matmul with backend="native".',
    ),
    "mv-illegal-access": Fault(
        "A matrix of more than 2^31 elements times a vector makes an illegal access",
        vary(lambda rows: _matmul((rows, 65133), (65133,), "float32"), 35783, 32000, "32,000 rows"),
        issue=17897,
        advice='Upgrade torch, or call repro.matmul with backend="split".',
    ),
    "transpose-grid-limit": Fault(
        "The transpose of a tall matrix needs more than 65,535 blocks",
        vary(lambda n: Setup(permute_call((n, 4), (1, 0), "float32")), 1048561, 1048560, "1,048,560 rows"),
        issue="https://github.com/opencv/opencv/issues/26317",
        advice="Call repro.transpose.",
    ),
    "tf32-conv1d": _rounding(conv((8, 64, 4096), (64, 64, 3)), 153698),
    "tf32-conv2d": _rounding(conv((8, 64, 56, 56), (64, 64, 3, 3), padding=1), 107514),
}

# Confirmed by `repro hunt`.
_FOUND = {
    "conv3d-weight-gradient": Fault(
        "cuDNN computes the weight gradient of a very tall conv3d wrongly",
        _weight_gradient((1, 64, 11, 524281, 9), (24, 64, 2, 5, 2), "float16", "height 524,280", stride=2),
    ),
    "conv2d-strided": Fault(
        "cuDNN computes a large strided conv2d wrongly",
        large_conv((1, 8, 12100, 22185), (23, 8, 2, 2), "float16", "height 6000", stride=2, bias=True),
    ),
    "conv2d-weight-gradient-hang": Fault(
        "The weight gradient of a large conv2d with one channel hangs",
        _weight_gradient((2, 1, 282273, 4599), (2, 1, 1, 1), "float16", "height 282,272", stride=(2, 1)),
    ),
    "matmul-thin": Fault(
        "cuBLAS adds the bias wrongly to two rows times a matrix of 2^30 elements",
        vary(lambda k: _matmul((2, k), (k, 22434), "float32", bias=True), 47863, 47862, "k = 47,862"),
    ),
}

# The errata name engines and no shapes. These shapes are guesses at calls that get those engines: one that
# is a plain matmul, and a depthwise layer of MobileNetV2, which is among the reported models.
_ERRATA = {
    "cudnn-sm120-output": _sm120_erratum("output"),
    "cudnn-sm120-input-gradient": _sm120_erratum("input gradient", gradient="input"),
    "cudnn-sm120-weight-gradient": _sm120_erratum("weight gradient", gradient="weight"),
    "cudnn-sm86-depthwise": _erratum(
        "A convolution's result varies from run to run on compute capability 8.6",
        conv((8, 144, 56, 56), (144, 1, 3, 3), "float16", padding=1, groups=144, channels_last=True),
        issue=188288,
        workaround="Load cuDNN 9.24 or later.",
    ),
}


def _program(*steps: str, **arguments: Any) -> Setup:
    return Setup(Call.of(PROGRAM, **arguments, steps=steps))


def _scaled_range(factor: int) -> Setup:
    steps = "t1 = arange(x0, int64)", f"t2 = constant({factor}, x0)", "t3 = mul(t1, t2)"
    return _program(*steps, x0=_dense((11,), "float32"))


def _pooled_sum(channels: int) -> Setup:
    steps = "t1 = adaptive_avg_pool2d(x0, 7)", "t2 = sum_samples(t1)"
    return _program(*steps, x0=_dense((2, channels, 8, 8), "float64"))


def _modulated_norms(tokens: int) -> Setup:
    first = "t2 = layer_norm(x0)", "t3 = affine(t2, t1[1], t1[0])", "t4 = add(x0, t3)"
    second = "t5 = layer_norm(t4)", "t6 = affine(t5, t1[3], t1[2])", "t7 = add(t4, t6)"
    x, table = _dense((1, tokens, 1024), "float32"), _dense((1, 4, 1024), "float32")
    return _program("t1 = chunk(x1)", *first, *second, x0=x, x1=table, backward=True)


def _lookup(dtype: str) -> Setup:
    table, steps = _dense((2_400_000, 1024), "bfloat16"), ("t1 = embedding(x1, x0)", "t2 = index(x0, x1)")
    return _program(*steps, x0=table, x1=_dense((4096,), dtype), below=(0, table.shape[0]))


def _narrow_range(length: int) -> Setup:
    return _program("t1 = arange(x0, int8)", "t2 = where(x0, x0, t1)", x0=_dense((8, length), "float32"))


def _put_into_itself(values: str) -> Setup:
    steps = "t1 = var(x0, 1, False)", f"t2 = index_put(t1, x1, {values})"
    x, vector = _dense((64, 2), "float32"), _dense((64,), "float32")
    return _program(*steps, x0=x, x1=_dense((64,), "int64"), x2=vector, below=(0, 64, 0))


def _scaled_by_a_chunk(dynamic: bool) -> Setup:
    x, table = _dense((3, 5), "float32"), _dense((4, 5), "float32")
    return _program("t1 = chunk(x1)", "t2 = affine(x0, t1[1], 1)", x0=x, x1=table, dynamic=dynamic)


def _minimum_gradient(dtype: str) -> Setup:
    x = _dense((8, 16), dtype)
    return _program("t1 = affine(x0, x1, 1)", "t2 = amin(t1, 0, False)", x0=x, x1=x, backward=True)


def _argmax(dtype: str) -> Setup:
    return _program(f"t1 = truncate(x0, {dtype})", "t2 = argmax(t1, 1, True)", x0=_dense((8, 16), "bfloat16"))


def _median(stride: int) -> Setup:
    return aten("median.dim", input=TensorSpec((3, 4, 5), (stride, 5, 1), "float32"), dim=0)


def _layer_norm_gradient(dtype: str) -> Setup:
    x, row, saved = (_dense(shape, dtype) for shape in ((4096, 64), (64,), (4096, 1)))
    tensors = {"grad_output": x, "input": x, "mean": saved, "rstd": saved, "weight": row, "bias": row}
    options = {"normalized_shape": (64,), "output_mask": (True,) * 3}
    return aten("native_layer_norm_backward", {"grad_output": 1.0}, **tensors, **options)


def _group_norm_gradient(of_input: bool) -> Setup:
    x, saved = TensorSpec.channels_last((2, 8, 4, 4), "float32"), _dense((2, 4), "float32")
    tensors = {"grad_output": x, "input": x, "mean": saved, "rstd": saved, "weight": _dense((8,), "float32")}
    sizes = {"N": 2, "C": 8, "HxW": 16, "group": 4}
    return aten("native_group_norm_backward", None, **tensors, **sizes, output_mask=(of_input, True, True))


def _sgd_step(dtype: str) -> Setup:
    weights = (_dense((1000,), dtype),)
    numbers = {"weight_decay": 0.0, "momentum": 0.0, "lr": 0.5, "dampening": 0.0}
    flags = dict.fromkeys(("nesterov", "maximize", "is_first_step"), False)
    return aten(
        "_fused_sgd_", None, input=weights, grads=weights, momentum_buffer_list=(), **numbers, **flags
    )


def _shallow_gradient(depth: int) -> Setup:
    return conv((1, 32, depth, 12, 28), (32, 32, 3, 3, 3), "bfloat16", padding=1, gradient="weight")


def _windows_as_queries(step: int) -> Setup:
    query, key = TensorSpec((1, 2, 3, 8), (48, step, 8, 1), "float32"), _dense((1, 2, 5, 8), "float32")
    return Setup(function_call("scaled_dot_product_attention", {"query": query, "key": key}))


_compiler_fault = partial(Fault, advice=f"{GUARD} Do so before compiling.")
_COMPILED_ON_A_GPU = {
    "compiled-pool-sum": _compiler_fault(
        "A compiled sum reads an adaptive pool's result with padded strides",
        vary(_pooled_sum, 33, 32, "32 channels"),
        issue=180848,
    ),
    "compiled-table-gradient": _compiler_fault(
        "The compiled gradient of a table that scales and shifts two layer norms is half unwritten",
        vary(_modulated_norms, 32768, 4096, "4,096 tokens"),
        issue=193061,
    ),
    "compiled-int32-lookup": _compiler_fault(
        "A compiled lookup with int32 indices reads outside a table of more than 2^31 elements",
        vary(_lookup, "int32", "int64", "int64 indices"),
    ),
}
# `repro hunt --compiled` found those with no report.
_COMPILED_ANYWHERE = {
    "compiled-arange-overflow": _compiler_fault(
        "A compiled int64 arange times a constant wraps at 32 bits",
        vary(_scaled_range, 10**9, 10**8, "a factor of 10^8"),
        issue=175966,
    ),
    "compiled-narrow-arange": _compiler_fault(
        "A compiled int8 arange does not wrap at 128, as eager torch's does",
        vary(_narrow_range, 160, 128, "128 values"),
    ),
    "compiled-index-put-itself": _compiler_fault(
        "A compiled index_put of a tensor into itself reads values that it has already changed",
        vary(_put_into_itself, "t1", "x2", "values from another tensor"),
    ),
    "compiled-dynamic-chunk": _compiler_fault(
        "With dynamic shapes, a compiled product with a chunk of one row is wrong in all other rows",
        vary(_scaled_by_a_chunk, True, False, "static shapes"),
    ),
    "compiled-minimum-gradient": Fault(
        "The compiled gradient of a half-precision amin is NaN, since it recomputes the input unrounded",
        vary(_minimum_gradient, "bfloat16", "float32"),
        advice="Compute the amin's input in float32. Or call repro.guard() once.",
    ),
}
# `repro hunt --device cpu` and audits of trained models found these.
_ON_A_CPU = {
    "attention-overlapping-query": Fault(
        "Attention is wrong for a query whose heads overlap in memory",
        vary(_windows_as_queries, 1, 24, "contiguous"),
        advice="Call contiguous() on the query. Or call repro.guard() once.",
    ),
    "compiled-int8-argmax": _compiler_fault(
        "A compiled argmax of int8 values is wrong", vary(_argmax, "int8", "int64")
    ),
    "conv3d-shallow-gradient": Fault(
        "The weight gradient of a bfloat16 conv3d is wrong if the input is shallower than the filter",
        vary(_shallow_gradient, 2, 3, "depth 3"),
        advice="Pad the depth with F.pad. Or call repro.guard() once.",
    ),
    "fused-sgd-half": Fault(
        "A fused SGD step leaves most half-precision weights as they were",
        vary(_sgd_step, "bfloat16", "float32"),
        issue=191763,
        advice="Leave out fused=True. Or call repro.guard() once.",
    ),
    "group-norm-weights-only": Fault(
        "The gradient of a channels-last group norm crashes if its input needs none",
        vary(_group_norm_gradient, False, True, "the input's gradient too"),
        advice="Call contiguous() on the input. Or call repro.guard() once.",
    ),
    "layer-norm-half-sum": Fault(
        "A half-precision layer norm gives its weight and bias wrong gradients",
        vary(_layer_norm_gradient, "bfloat16", "float32"),
        advice="Give the norm its input in float32. Or call repro.guard() once.",
    ),
    "loss-half-total": Fault(
        "The mean of a float16 nll_loss, and so of cross_entropy, is infinite once its sum passes 65,504",
        # The tokens of a language model that has not been trained.
        vary(partial(layers.mean_loss, shape=(8192, 4), near=-11.0), "float16", "float32"),
        advice="Compute the loss in float32. Or call repro.guard() once.",
    ),
    "median-expanded": Fault(
        "The median along an expanded dimension reads its neighbours, and past the tensor's end",
        vary(_median, 0, 20, "contiguous"),
        advice="Call contiguous() on the input. Or call repro.guard() once.",
    ),
}

CORE = (cudnn_conv3d(), *named(_CONVOLUTIONS), *layers.SILENT)  # what plain `repro check` runs
FOUND, ERRATA = named(_FOUND), named(_ERRATA)
COMPILED = (*named(_COMPILED_ON_A_GPU), *(replace(x, any_device=True) for x in named(_COMPILED_ANYWHERE)))
ON_A_CPU = tuple(replace(case, device="cpu") for case in named(_ON_A_CPU))
ALL = (*CORE, *named(_REPORTED), *FOUND, *layers.OTHERS, *COMPILED, *ON_A_CPU, *ERRATA)

# Imitations, which run only by name.
MODELS = (
    Case(
        "pencil-int32-counts",
        "32-bit counts corrupt a large distributed transpose",
        PencilSetup((4, 5, 2**28), 3),
        PencilSetup((4, 5, 2**28 - 1), 3),
        "one element less along z",
        device="cpu",
        model=True,
        source="https://github.com/NVIDIA/cuDecomp/pull/105",
        advice="Use repro.pencil.Decomposition, which counts in 64 bits.",
    ),
)


def find(name: str | Path) -> Case:
    """The catalogue's case of that name, or the one in that file."""
    known = {case.name: case for case in (*ALL, *MODELS)}
    if isinstance(name, str) and name in known:
        return known[name]
    path = Path(name).expanduser()
    if path.exists() or path.suffix == ".json" or len(path.parts) > 1:
        return load(Case, path)
    raise ValueError(f"{str(name)!r} is neither a case file nor a known case; {suggestion(str(name), known)}")
