"""Random convolutions, for a hunt."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from repro.ops.conv import shapes
from repro.records import Args, Call, Sketch, conv_call
from repro.records.contractions import CONV, CONV_BACKWARD
from repro.records.sketch import SIZES
from repro.runtime.draws import Draw, Draws

# torch's functions, each with its number of spatial dimensions and whether it is transposed.
FUNCTIONS = {f"conv{'_transpose' * up}{rank}d": (rank, up) for up in (False, True) for rank in (1, 2, 3)}
_CHANNELS = {
    "one": (1,),
    "few": (2, 3, 4),
    "aligned": (8, 16, 24, 32),
    "wide": (48, 64, 96, 128),
    "odd": (5, 9, 17, 33),
}


def _sketch(draw: Draw) -> Sketch:
    """Its sizes are the batch, the input and output channels in a group, and the input's extents."""
    rng, like, gpu = draw.rng, draw.like, draw.gpu
    gradient = draw.pick("pass", {None: 2, "input": 1, "weight": 1})
    dtype = draw.dtype()
    rank = FUNCTIONS[like][0] if like else draw.pick("rank", {1: 1, 2: 5, 3: 5})
    transposed = FUNCTIONS[like][1] if like else draw.pick("transposed", {False: 8, True: 1})

    def per_axis(name: str, priors: dict[int | str, float], mixed: tuple[int, ...]) -> tuple[int, ...]:
        choice = draw.pick(name, priors)
        return tuple(choice if isinstance(choice, int) else rng.choice(mixed) for _ in range(rank))

    kernel = per_axis("kernel", {1: 2, 2: 1, 3: 2, "mixed": 4}, (1, 1, 1, 2, 3, 3, 5))
    stride = per_axis("stride", {1: 6, 2: 2, "mixed": 1}, (1, 2, 3))
    dilation = per_axis("dilation", {1: 12, "mixed": 1}, (1, 2, 3))
    padded = draw.pick("padded", {False: 1, True: 1})
    padding = tuple(padded * d * (k // 2) for k, d in zip(kernel, dilation, strict=True))
    kinds = {"one": 1, "few": 1.5, "aligned": 5, "wide": 2, "odd": 1}
    c, k = (rng.choice(_CHANNELS[draw.pick(name, kinds)]) for name in ("input channels", "output channels"))
    grouping = draw.pick("groups", {"none": 10, "some": 1, "depthwise": 1})
    groups = {"none": 1, "some": rng.choice((2, 3, 4)), "depthwise": max(c, 2)}[grouping]
    if grouping == "depthwise":
        c, k = 1, rng.choice((1, 1, 2))
    batch = rng.randint(*draw.pick("batch", {(1, 1): 6, (2, 4): 2, (5, 70): 1 if gpu else 0.2}))
    sizes = SIZES[: 19 - 4 * rank]
    extents = [d * taps + rng.choice(sizes) for taps, d in zip(kernel, dilation, strict=True)]
    priors = {"contiguous": 7, "channels-last": 3 * (rank > 1), "odd offset": 0.7, "gaps": 0.5}
    layout, bias = draw.pick("layout", priors), not gradient and draw.pick("bias", {False: 3, True: 1})
    benchmark = gpu and draw.pick("benchmark", {False: 24, True: 1})
    options = Args(kernel=kernel, stride=stride, padding=padding, dilation=dilation, groups=groups)
    sketch = Sketch(CONV_BACKWARD if gradient else CONV, dtype, (batch, c, k, *extents), layout, benchmark)
    options |= {"gradient": gradient} if gradient else {}
    return sketch.with_options(**options).flagged(bias=bias, transposed=transposed)


def _example(sketch: Sketch) -> Call:
    (batch, c, k, *extents), options = sketch.sizes, sketch.without("kernel").options
    channels = (c * options.groups, k) if options.get("transposed") else (k * options.groups, c)
    x, w = (batch, c * options.groups, *extents), (*channels, *sketch.options.kernel)
    call = conv_call(x, w, sketch.dtype, channels_last=sketch.layout == "channels-last", **options)
    return call.but(input=sketch.laid_out(call.args.input))


def _simpler(sketch: Sketch) -> Iterator[tuple[str, Sketch]]:
    ones = (1,) * len(sketch.options.kernel)
    yield "one group", sketch.with_options(groups=1)
    yield "no dilation", sketch.with_options(dilation=ones)
    yield "no padding", sketch.with_options(padding=(0,) * len(ones))
    yield "stride 1", sketch.with_options(stride=ones)
    yield "a kernel of 1", sketch.with_options(kernel=ones)


def _size_names(sketch: Sketch) -> Sequence[str]:
    each, extents = " in a group" * (sketch.options.groups > 1), ("depth", "height", "width")
    return "batch", f"input channels{each}", f"output channels{each}", *extents[3 - len(sketch.sizes) :]


def _aims(call: Call) -> dict[str, int]:
    sides = {"input": call.args.input.shape, "output": shapes.output_shape(call)}
    padded = {f"padded {name}": shapes.padded_elements(x) for name, x in sides.items() if x[1] % 8}
    return {"input": call.args.input.span, "output": math.prod(sides["output"]), **padded}


def _cost(call: Call, gpu: bool) -> float:
    """With channels rounded up to a tile, or else a one-channel layer looks cheap and is drawn too large."""
    c, k = call.args.input.shape[1], shapes.output_shape(call)[1]
    return call.stored.work * (max(8 / c, 1) * max(16 / k, 1) if gpu and call.args.groups == 1 else 1)


DRAWS = Draws(
    dict.fromkeys(FUNCTIONS, CONV),
    _sketch,
    _example,
    share=8.0,
    accepts=lambda call: True,  # a case checks its shapes
    size_names=_size_names,
    aims=_aims,
    growing=lambda sketch, aim: range(3, len(sketch.sizes)),
    cost=_cost,
    simpler=_simpler,
)
