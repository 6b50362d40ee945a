"""Drawing everything about a call but its size. Its sizes are small, for ``aiming`` to enlarge."""

from __future__ import annotations

from repro.cases.target import CONVOLUTIONS, COPIES, PRODUCTS
from repro.hunt.guide import Draw
from repro.hunt.sketch import Sketch
from repro.records import Op

_FLOATS = {"bfloat16": 4, "float16": 4, "float32": 2, "float64": 0.3}
_CPU_FLOATS = {"bfloat16": 1, "float16": 1, "float32": 6, "float64": 2}
_CHANNELS = {
    "one": (1,),
    "few": (2, 3, 4),
    "aligned": (8, 16, 24, 32),
    "wide": (48, 64, 96, 128),
    "odd": (5, 9, 17, 33),
}
_SIZES = (1, 2, 3, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 129, 257)  # around tiles' edges


def draw_sketch(draw: Draw, like: str, gpu: bool) -> Sketch:
    convolutions = not like or like in CONVOLUTIONS
    op = draw.pick(
        "op",
        {
            Op.CONV.value: 4 * convolutions,
            Op.CONV_GRAD_INPUT.value: 2 * convolutions,
            Op.CONV_GRAD_WEIGHT.value: 2 * convolutions,
            Op.MATMUL.value: 1.2 * (not like or like in PRODUCTS),
            Op.PERMUTE.value: 0.8 * (not like or like in COPIES),
        },
    )
    if op == Op.PERMUTE:
        return _permute(draw, like)
    dtype = draw.pick("dtype", _FLOATS if gpu else _CPU_FLOATS)
    return _matmul(draw, like, dtype) if op == Op.MATMUL else _convolution(draw, like, dtype, Op(op), gpu)


def _convolution(draw: Draw, like: str, dtype: str, op: Op, gpu: bool) -> Sketch:
    rng = draw.rng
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
        d * size + rng.choice(_SIZES[: 19 - 4 * rank]) for size, d in zip(kernel, dilation, strict=True)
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


def _matmul(draw: Draw, like: str, dtype: str) -> Sketch:
    batched = draw.pick("batched", {False: 2 * (like != "bmm"), True: like not in ("mm", "linear")})
    transposed = dict.fromkeys(("a transposed", "b transposed", "both transposed"), 1.5)
    return Sketch(
        Op.MATMUL,
        dtype,
        tuple(draw.rng.choice(_SIZES) for _ in range(3 + batched)),
        draw.pick("layout", {"contiguous": 3, **transposed, "odd offset": 1, "gaps": 1}),
        bias=like in ("", "linear") and not batched and draw.pick("bias", {False: 2, True: 1}),
    )


def _permute(draw: Draw, like: str) -> Sketch:
    rank = draw.pick("dimensions", {2: 3, 3: 3, 4: 2, 5: 1})
    dims = list(range(rank))
    first, second = draw.rng.sample(dims, 2)
    dims[first], dims[second] = second, first
    if like != "transpose" and rank > 2:
        draw.rng.shuffle(dims)
    return Sketch(
        Op.PERMUTE,
        draw.pick("dtype", {"uint8": 2, "bfloat16": 3, "float32": 3, "float64": 1, "complex128": 1}),
        tuple(draw.rng.choice(_SIZES[: 23 - 3 * rank]) for _ in range(rank)),
        draw.pick("layout", {"contiguous": 5, "odd offset": 1, "gaps": 1}),
        dims=tuple(dims),
    )
