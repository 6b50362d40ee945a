"""Every known fault. A new one is one entry; a control differs from its trigger in one thing."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

from repro.cases import layers
from repro.records import Case, Flags, PencilSetup, Setup, conv_call, load, matmul_call, permute_call
from repro.records.codec import suggestion

_TORCH = "https://github.com/pytorch/pytorch/issues/"
_GUARD = "Call repro.guard() once, or start the script with `repro guard`."


def _conv(input: tuple[int, ...], weight: tuple[int, ...], dtype: str, **options: Any) -> Setup:
    return Setup(conv_call(input, weight, dtype, **options))


def _deterministic(setup: Setup) -> Setup:
    return replace(setup, flags=Flags(deterministic=True))


def _erratum(name: str, title: str, setup: Setup, source: str, advice: str) -> Case:
    control = replace(setup, flags=Flags(cudnn=False))
    title = f"{title} (from torch's errata; not run by us)"
    return Case(name, title, setup, control, "cuDNN off", source=source, advice=f"{advice} Or: {_GUARD}")


def _matmul(a: tuple[int, ...], b: tuple[int, ...], dtype: str, **options: Any) -> Setup:
    return Setup(matmul_call(a, b, dtype), **options)


def _linear(a: tuple[int, ...], b: tuple[int, ...]) -> Setup:
    return Setup(matmul_call(a, b, "float32", bias=True))


def _rounding(setup: Setup, issue: int) -> Case:
    return Case(
        f"tf32-{setup.call.stored.function}",
        f"A float32 {setup.call.stored.function} differs from the CPU's under TF32",
        setup,
        replace(setup, flags=Flags(conv_tf32=False)),
        "TF32 off",
        symptom="rounding",
        source=f"{_TORCH}{issue}",
        advice="For full float32, set torch.backends.cudnn.allow_tf32 = False.",
    )


def cudnn_conv3d(shape: tuple[int, ...] = (1, 16, 124, 1282, 722), dtype: str = "bfloat16") -> Case:
    """Its control has as many frames as stay under 2^31 bytes."""
    weight = (shape[1], shape[1], 1, 3, 3)
    trigger = _conv(shape, weight, dtype)
    frame = trigger.call.args.input.numel * trigger.call.args.input.itemsize // shape[2]
    depth = max(min((2**31 - 1) // frame, shape[2] - 1), 1)
    return Case(
        "cudnn-conv3d",
        "cuDNN computes a half-precision conv3d wrongly past 2^31 bytes of input",
        trigger,
        _conv((*shape[:2], depth, *shape[3:]), weight, dtype),
        f"depth {depth}",
        source=_TORCH + "163539",
        advice=f"Load cuDNN 9.15 or later. Or: {_GUARD}",
    )


# What plain `repro check` runs.
CORE = (
    cudnn_conv3d(),
    Case(
        "conv2d-large-input",
        "cuDNN computes a conv2d wrongly past 2^31 elements of input",
        _conv((1, 24, 7100, 12693), (1, 24, 2, 2), "float16"),
        _conv((1, 24, 7000, 12693), (1, 24, 2, 2), "float16"),
        "height 7000",
        advice=_GUARD,
    ),
    Case(
        "conv3d-large-output",
        "cuDNN computes a conv3d wrongly when only its output is large",
        _conv((1, 8, 461, 503, 343), (64, 8, 3, 1, 1), "bfloat16", padding=(1, 0, 0)),
        _conv((1, 8, 96, 503, 343), (64, 8, 3, 1, 1), "bfloat16", padding=(1, 0, 0)),
        "depth 96",
        advice=_GUARD,
    ),
    Case(
        "conv2d-weight-gradient",
        "cuDNN computes the weight gradient of a large strided conv2d wrongly",
        _conv((1, 32, 11142, 8180), (8, 32, 1, 1), "bfloat16", stride=2, gradient="weight"),
        _conv((1, 32, 4000, 8180), (8, 32, 1, 1), "bfloat16", stride=2, gradient="weight"),
        "height 4000",
        advice=_GUARD,
    ),
    *layers.SILENT,
)

# From public reports, most of them fixed in a current torch.
REPORTED = (
    Case(
        "inductor-matmul",
        "The matmul that torch.compile generates is wrong past 2^31 elements of output",
        _matmul((32768, 1024), (1024, 131072), "bfloat16", compile_mode="max-autotune-no-cudagraphs"),
        _matmul((32768, 1024), (1024, 131072), "bfloat16"),
        "not compiled",
        source=_TORCH + "189054",
        advice=f"{_GUARD} Do so before compiling.",
    ),
    Case(
        "matmul-long-dimension",
        "matmul refuses a dimension of 2^31 or more",
        _matmul((2**31 + 64, 2), (2, 2), "bfloat16"),
        _matmul((2**30, 2), (2, 2), "bfloat16"),
        "2^30 rows",
        advice=_GUARD,
    ),
    Case(
        "bmm-outer-product",
        "A batch of outer products is corrupt past 2^31 elements",
        _matmul((8209, 512, 1), (8209, 1, 512), "bfloat16"),
        _matmul((8191, 512, 1), (8191, 1, 512), "bfloat16"),
        "batch 8191",
        source=_TORCH + "196431",
        advice=_GUARD,
    ),
    Case(
        "conv3d-pointwise-zeros",
        "A pointwise conv3d of 2^31 elements gives zeros",
        _conv((1, 32, 512, 512, 256), (1, 32, 1, 1, 1), "float32"),
        _conv((1, 32, 512, 512, 128), (1, 32, 1, 1, 1), "float32"),
        "width 128",
        source=_TORCH + "87354",
        advice=_GUARD,
    ),
    Case(
        "conv3d-im2col-memory",
        "A large conv3d falls back to a buffer of 161 GiB",
        _deterministic(_conv((1, 256, 5, 1090, 1922), (64, 256, 3, 3, 3), "float32")),
        _deterministic(_conv((1, 256, 3, 1090, 1922), (64, 256, 3, 3, 3), "float32")),
        "depth 3",
        symptom="memory",
        source=_TORCH + "128947",
        advice=_GUARD,
    ),
    Case(
        "depthwise-conv2d-refused",
        "A depthwise conv2d past 2^31 elements is refused",
        _conv((1, 2, 32800, 32800), (2, 1, 3, 3), "float32", padding=1, groups=2),
        _conv((1, 2, 32000, 32800), (2, 1, 3, 3), "float32", padding=1, groups=2),
        "height 32000",
        source=_TORCH + "152816",
        advice=_GUARD,
    ),
    Case(
        "depthwise-conv3d-refused",
        'A channels-last depthwise conv3d fails with "Input tensor is too large"',
        _conv((3, 8, 358, 426, 715), (8, 1, 3, 1, 1), "float32", groups=8, channels_last=True),
        _conv((1, 8, 358, 426, 715), (8, 1, 3, 1, 1), "float32", groups=8, channels_last=True),
        "batch 1",
        advice=_GUARD,
    ),
    Case(
        "conv2d-batch-cliff",
        "A conv2d becomes many times slower when its batch passes 2^31 elements",
        _conv((64, 128, 513, 513), (128, 128, 3, 3), "bfloat16", stride=2),
        _conv((63, 128, 513, 513), (128, 128, 3, 3), "bfloat16", stride=2),
        "batch 63",
        symptom="slow",
        source=_TORCH + "128936",
        advice=_GUARD,
    ),
    Case(
        "conv3d-illegal-access",
        "A conv3d with one input channel and a wide kernel makes an illegal access",
        _conv((25, 1, 100, 375, 128), (10, 1, 3, 3, 10), "float32", padding=(1, 1, 0)),
        _conv((2, 1, 100, 375, 128), (10, 1, 3, 3, 10), "float32", padding=(1, 1, 0)),
        "batch 2",
        source=_TORCH + "17930",
        advice=_GUARD,
    ),
    Case(
        "bmm-last-batch",
        "bmm leaves the last of 65,536 products zero",
        _matmul((65536, 8, 64), (65536, 64, 8), "float16"),
        _matmul((65535, 8, 64), (65535, 64, 8), "float16"),
        "batch 65,535",
        source=_TORCH + "25241",
        advice='Upgrade torch, or call repro.matmul with backend="native".',
    ),
    Case(
        "mv-illegal-access",
        "A matrix of more than 2^31 elements times a vector makes an illegal access",
        _matmul((35783, 65133), (65133,), "float32"),
        _matmul((32000, 65133), (65133,), "float32"),
        "32,000 rows",
        source=_TORCH + "17897",
        advice='Upgrade torch, or call repro.matmul with backend="split".',
    ),
    Case(
        "transpose-grid-limit",
        "The transpose of a tall matrix needs more than 65,535 blocks",
        Setup(permute_call((1048561, 4), (1, 0), "float32")),
        Setup(permute_call((1048560, 4), (1, 0), "float32")),
        "1,048,560 rows",
        source="https://github.com/opencv/opencv/issues/26317",
        advice="Call repro.transpose.",
    ),
    _rounding(_conv((8, 64, 4096), (64, 64, 3), "float32"), 153698),
    _rounding(_conv((8, 64, 56, 56), (64, 64, 3, 3), "float32", padding=1), 107514),
)

# Confirmed by `repro hunt`.
FOUND = (
    Case(
        "conv3d-weight-gradient",
        "cuDNN computes the weight gradient of a very tall conv3d wrongly",
        _conv((1, 64, 11, 524281, 9), (24, 64, 2, 5, 2), "float16", stride=2, gradient="weight"),
        _conv((1, 64, 11, 524280, 9), (24, 64, 2, 5, 2), "float16", stride=2, gradient="weight"),
        "height 524,280",
        advice=_GUARD,
    ),
    Case(
        "conv2d-strided",
        "cuDNN computes a large strided conv2d wrongly",
        _conv((1, 8, 12100, 22185), (23, 8, 2, 2), "float16", stride=2, bias=True),
        _conv((1, 8, 6000, 22185), (23, 8, 2, 2), "float16", stride=2, bias=True),
        "height 6000",
        advice=_GUARD,
    ),
    Case(
        "conv2d-weight-gradient-hang",
        "The weight gradient of a large conv2d with one channel hangs",
        _conv((2, 1, 282273, 4599), (2, 1, 1, 1), "float16", stride=(2, 1), gradient="weight"),
        _conv((2, 1, 282272, 4599), (2, 1, 1, 1), "float16", stride=(2, 1), gradient="weight"),
        "height 282,272",
        advice=_GUARD,
    ),
    Case(
        "matmul-thin",
        "cuBLAS adds the bias wrongly to two rows times a matrix of 2^30 elements",
        _linear((2, 47863), (47863, 22434)),
        _linear((2, 47862), (47862, 22434)),
        "k = 47,862",
        advice=_GUARD,
    ),
)

# The errata name engines and no shapes. These shapes are guesses at calls that get those engines: one that
# is a plain matmul, and a depthwise layer of MobileNetV2, which is among the reported models.
ERRATA = (
    *(
        _erratum(
            f"cudnn-sm120-{name}",
            f"A convolution's {name.replace('-', ' ')} makes an illegal access on compute capability 12.0",
            _conv((8, 256, 56, 56), (64, 256, 1, 1), "float32", gradient=gradient),
            "https://github.com/pytorch/pytorch/pull/190112",
            "Use torch 2.14 or later, or a cuDNN before 9.23.",
        )
        for name, gradient in (
            ("output", None),
            ("input-gradient", "input"),
            ("weight-gradient", "weight"),
        )
    ),
    _erratum(
        "cudnn-sm86-depthwise",
        "A convolution's result varies from run to run on compute capability 8.6",
        _conv((8, 144, 56, 56), (144, 1, 3, 3), "float16", padding=1, groups=144, channels_last=True),
        _TORCH + "188288",
        "Load cuDNN 9.24 or later.",
    ),
)

ALL = (*CORE, *REPORTED, *FOUND, *layers.OTHERS, *ERRATA)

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
