"""Random convolutions, for a hunt."""

from __future__ import annotations

from dataclasses import replace

from repro.records import Call, Op, conv_call
from repro.records.sketch import CPU_DTYPES, GPU_DTYPES, SIZES, Sketch
from repro.runtime.operation import Draw

_CHANNELS = {
    "one": (1,),
    "few": (2, 3, 4),
    "aligned": (8, 16, 24, 32),
    "wide": (48, 64, 96, 128),
    "odd": (5, 9, 17, 33),
}


def draw_sketch(draw: Draw, like: str, gpu: bool) -> Sketch:
    """Its sizes are the batch, the input and output channels in a group, and the input's extents."""
    rng = draw.rng
    op = Op(draw.pick("pass", {Op.CONV.value: 2, Op.CONV_GRAD_INPUT.value: 1, Op.CONV_GRAD_WEIGHT.value: 1}))
    dtype = draw.pick("dtype", GPU_DTYPES if gpu else CPU_DTYPES)
    rank = int(like[-2]) if like else draw.pick("rank", {1: 1, 2: 5, 3: 5})
    transposed = "transpose" in like if like else draw.pick("transposed", {False: 8, True: 1})

    def per_axis(name: str, priors: dict[int | str, float], mixed: tuple[int, ...]) -> tuple[int, ...]:
        choice = draw.pick(name, priors)
        return tuple(choice if isinstance(choice, int) else rng.choice(mixed) for _ in range(rank))

    kernel = per_axis("kernel", {1: 2, 2: 1, 3: 2, "mixed": 4}, (1, 1, 1, 2, 3, 3, 5))
    stride = per_axis("stride", {1: 6, 2: 2, "mixed": 1}, (1, 2, 3))
    dilation = per_axis("dilation", {1: 12, "mixed": 1}, (1, 2, 3))
    padded = draw.pick("padded", {False: 1, True: 1})
    padding = tuple(padded * d * (k // 2) for k, d in zip(kernel, dilation, strict=True))
    c, k = (
        rng.choice(_CHANNELS[draw.pick(name, {"one": 1, "few": 1.5, "aligned": 5, "wide": 2, "odd": 1})])
        for name in ("input channels", "output channels")
    )
    grouping = draw.pick("groups", {"none": 10, "some": 1, "depthwise": 1})
    groups = {"none": 1, "some": rng.choice((2, 3, 4)), "depthwise": max(c, 2)}[grouping]
    if grouping == "depthwise":
        c, k = 1, rng.choice((1, 1, 2))
    batch = rng.randint(*draw.pick("batch", {(1, 1): 6, (2, 4): 2, (5, 70): 1 if gpu else 0.2}))
    extents = [
        d * size + rng.choice(SIZES[: 19 - 4 * rank]) for size, d in zip(kernel, dilation, strict=True)
    ]
    layouts = {"contiguous": 7, "channels-last": 3 * (rank > 1), "odd offset": 0.7, "gaps": 0.5}
    return Sketch(
        op,
        dtype,
        (batch, c, k, *extents),
        draw.pick("layout", layouts),
        kernel,
        stride,
        padding,
        dilation,
        groups,
        transposed,
        bias=op is Op.CONV and draw.pick("bias", {False: 3, True: 1}),
        benchmark=gpu and draw.pick("benchmark", {False: 24, True: 1}),
    )


def build(sketch: Sketch) -> Call:
    batch, c, k, *extents = sketch.sizes
    channels = (c * sketch.groups, k) if sketch.transposed else (k * sketch.groups, c)
    options = {
        name: getattr(sketch, name)
        for name in ("bias", "stride", "padding", "dilation", "groups", "transposed")
    }
    x, w, last = (
        (batch, c * sketch.groups, *extents),
        (*channels, *sketch.kernel),
        sketch.layout == "channels-last",
    )
    call = conv_call(x, w, sketch.dtype, op=Op(sketch.op), channels_last=last, **options)
    return replace(call, input=sketch.laid_out(call.input))
