"""Seeded random calls of each family of kernels, so that no figure rests on shapes that we tuned on."""

from __future__ import annotations

import math
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from repro.bench import workloads
from repro.bench.workloads import Workload, require_known
from repro.records import ITEMSIZE, Call, TensorSpec, conv_call, permute_call
from repro.records.contractions import plain_product

T = TypeVar("T")
Calls = tuple[Call, ...]

# The bytes of a call's largest tensor. Within a range they are evenly spread in their logarithm.
SIZES = {"small": (2**14, 2**22), "large": (2**22, 2**29), "1GiB": (0.9 * 2**30, 1.1 * 2**30)}
USUAL_SIZES = ("small", "large")

_FLOATS = {"bfloat16": 5, "float16": 2, "float32": 3}
_CHANNELS = (1, 3, 4, 8, 16, 24, 32, 32, 48, 64, 64, 96, 128, 128, 192, 256, 320, 512)
_MOST_WORK = 1500  # multiply-adds of 16 bits for each byte of the range's end, which bounds a call's time


def pick(rng: random.Random, weights: Mapping[T, float]) -> T:
    return rng.choices(list(weights), list(weights.values()))[0]


def spread(rng: random.Random, least: float, most: float) -> float:
    return math.exp(rng.uniform(math.log(least), math.log(most)))


def rounded(rng: random.Random, size: float) -> int:
    """Half of the time it is a multiple of 8 or of 64, if it is that large."""
    whole = max(round(size), 1)
    return whole - whole % rng.choice((1, 1, 8, 64)) or whole


def _sides(rng: random.Random, count: int, elements: float, evenness: float = 4.0) -> list[int]:
    """Their product is about ``elements``. With an ``evenness`` of 1, any shares of it are as likely."""
    shares = [rng.gammavariate(evenness, 1) for _ in range(count)]
    sides = [rounded(rng, max(elements ** (share / sum(shares)), 2)) for share in shares]
    longest = sides.index(max(sides))
    sides[longest] = rounded(rng, max(elements * sides[longest] / math.prod(sides), 2))
    return sides


def _activations(rng: random.Random, rank: int, channels: int, elements: float) -> list[int]:
    batch = rng.choice((1, 1, 2, 3, 4, 16, 64))
    return [batch, channels, *_sides(rng, rank, elements / batch / channels, evenness=12)]


def _channels(rng: random.Random) -> int:
    return rng.choice(_CHANNELS) if rng.random() < 0.85 else round(spread(rng, 2, 700))


def _conv(rng: random.Random, size: float) -> Calls:
    rank, dtype, inputs = pick(rng, {1: 1, 2: 2, 3: 2}), pick(rng, _FLOATS), _channels(rng)
    outputs = rng.choice((inputs, inputs, 2 * inputs, max(inputs // 2, 1), _channels(rng)))
    groups = pick(rng, {1: 15, 0: 3, rng.choice((2, 4, 8, 32)): 2})  # 0 for a depthwise layer
    groups, outputs = (math.gcd(groups, inputs, outputs), outputs) if groups else (inputs, inputs)
    windows = {(3, 1): 16, (3, 2): 4, (1, 1): 2, (2, 2): 2, (4, 2): 1, (5, 1): 2, (7, 1): 4 / rank**2}
    taps, stride = pick(rng, windows)
    dilation = pick(rng, {1: 12, 2: 1, 3: rank == 1}) if stride == 1 < taps else 1
    transposed = rng.random() < (0.4 if stride > 1 else 0.03)
    growth = max(outputs / inputs * stride ** (rank if transposed else -rank), 1)
    x = _activations(rng, rank, inputs, size / ITEMSIZE[dtype] / growth)
    w = [*((inputs, outputs // groups) if transposed else (outputs, inputs // groups)), *[taps] * rank]
    padding = dilation * ((taps - 1) // 2) * (rng.random() < 0.75)
    args: dict[str, Any] = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    args |= {"transposed": transposed, "channels_last": rng.random() < (0.45 if rank > 1 else 0.15)}
    if min(x[2:]) <= dilation * (taps - 1):
        return ()
    if rng.random() < 0.5:
        return (conv_call(x, w, dtype, bias=rng.random() < 0.5, **args),)
    return tuple(conv_call(x, w, dtype, gradient=name, **args) for name in ("input", "weight"))


def _gemm(rng: random.Random, size: float) -> Calls:
    dtype, batch = pick(rng, _FLOATS), [round(spread(rng, 2, 128))] * (rng.random() < 0.2)
    sides = _sides(rng, 2, size / ITEMSIZE[dtype] / math.prod(batch), evenness=12)
    sides.append(rounded(rng, spread(rng, min(sides) / 16, min(sides))))
    if rng.random() < 0.4:  # as most layers have them
        sides = [side - side % 8 or side for side in sides]
    (m, n, k), form = rng.sample(sides, 3), pick(rng, {"NN": 2, "NT": 4, "TN": 2, "TT": 0.5})
    a, b = workloads.factors(batch, (m, n, k), dtype, form)
    bias = TensorSpec.dense([n], dtype) if form == "NT" and not batch and rng.random() < 0.5 else None
    return (Call(*plain_product(a, b, bias)),)


def _permute(rng: random.Random, size: float) -> Calls:
    rank, dtype = rng.randint(2, 6), rng.choice(("uint8", "bfloat16", "float32", "float64"))
    shape, dims = _sides(rng, rank, size / ITEMSIZE[dtype], evenness=2), rng.sample(range(rank), rank)
    return () if dims == sorted(dims) else (permute_call(shape, dims, dtype),)


def _layer(
    rng: random.Random, function: str, x: Sequence[int], dtype: str, options: Mapping[str, Any]
) -> Calls:
    last = len(x) > 3 and function != "layer_norm" and rng.random() < 0.45
    return workloads.layer_calls(function, x, dtype, options, last, backward=rng.random() < 0.5)


def _norm(rng: random.Random, size: float) -> Calls:
    function = pick(rng, {"group_norm": 4, "instance_norm": 3, "batch_norm": 2, "layer_norm": 1})
    dtype, channels, options = pick(rng, _FLOATS), _channels(rng), {}
    x = _activations(rng, pick(rng, {1: 1, 2: 2, 3: 2}), channels, size / ITEMSIZE[dtype])
    if function == "layer_norm":
        features = rounded(rng, spread(rng, 32, 8192))
        x = [rounded(rng, size / ITEMSIZE[dtype] / features), features]
    if function == "group_norm":
        options["num_groups"] = math.gcd(pick(rng, {32: 4, 8: 1, 1: 1}), channels)
    return _layer(rng, function, x, dtype, options)


def _pad(rng: random.Random, size: float) -> Calls:
    rank, dtype = pick(rng, {1: 1, 2: 2, 3: 2}), pick(rng, _FLOATS)
    x = _activations(rng, rank, _channels(rng), size / ITEMSIZE[dtype])
    pairs = [(rng.choice((1, 1, 2, 3)),) * 2] * rank
    if rng.random() < 0.5:
        pairs = [(rng.randint(0, 4), rng.randint(0, 3)) for _ in range(rank)]
    pads, mode = sum(pairs, ()), pick(rng, {"constant": 2, "replicate": 1, "reflect": 1})
    fits = 0 < max(pads) < min(x[2:])
    return _layer(rng, "pad", x, dtype, {"pad": pads, "mode": mode}) if fits else ()


def _resample(rng: random.Random, size: float) -> Calls:
    rank, dtype = pick(rng, {1: 1, 2: 2, 3: 2}), pick(rng, _FLOATS)
    factor = pick(rng, {2.0: 8, 3.0: 1, 4.0: 1, 0.5: 1, 0.0: 3}) or spread(rng, 0.4, 3)
    x = _activations(rng, rank, _channels(rng), size / ITEMSIZE[dtype] / max(factor**rank, 1))
    linear = ("linear", "bilinear", "trilinear")[rank - 1]
    options: dict[str, Any] = {"mode": pick(rng, {"nearest": 3, "nearest-exact": 1, linear: 4})}
    if options["mode"] == linear:
        options["align_corners"] = rng.random() < 0.25
    sizes = tuple(int(side * factor) for side in x[2:])
    options |= {"scale_factor": factor} if factor % 0.5 == 0 else {"size": sizes}
    return _layer(rng, "interpolate", x, dtype, options) if min(sizes) > 0 else ()


# Each aims at so many bytes in the largest tensor, and gives no calls where its choices do not fit together.
FAMILIES: dict[str, Callable[[random.Random, float], Calls]] = {
    "conv": _conv,
    "gemm": _gemm,
    "permute": _permute,
    "norm": _norm,
    "pad": _pad,
    "resample": _resample,
}


def _slowness(call: Call, tf32: bool) -> int:
    """Of a multiply-add, beside one of 16 bits on the tensor cores."""
    return 32 if call.args.get("groups", 1) > 1 else 1 if call.dtype != "float32" else 2 if tf32 else 8


def stream(family: str, size: str, seed: int) -> Iterator[Workload]:
    """It never ends, and depends on nothing but its arguments."""
    rng, (least, most), number = random.Random(f"{family} {size} {seed}"), SIZES[size], 0
    while True:
        if not (calls := FAMILIES[family](rng, spread(rng, least, most))):
            continue
        first, tf32 = calls[0], rng.random() < 0.6
        largest = max(math.prod(workloads.output_shape(first)), first.extent) * ITEMSIZE[first.dtype]
        work = workloads.multiply_adds(first) * _slowness(first, tf32)
        if least <= largest <= most and work <= _MOST_WORK * max(most, SIZES["large"][1]):
            number += 1
            yield Workload(f"{family}-{size}-{number}", f"{family}, {size}", calls, drawn=True, tf32=tf32)


def rows(families: Sequence[str], sizes: Sequence[str], count: int, seed: int) -> list[Workload]:
    """So many of each family and size. They take turns, so a run that is cut short has some of each."""
    require_known("family", families, FAMILIES)
    require_known("size", sizes, SIZES)
    streams = [
        stream(family, size, seed) for family in dict.fromkeys(families) for size in dict.fromkeys(sizes)
    ]
    return [next(each) for _ in range(count) for each in streams]
