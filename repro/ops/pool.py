"""Pooling: by a sliding window, adaptive and fractional, and unpooling."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from repro.internals.dispatcher import tree_map_only
from repro.ops.spatial.operation import Spatial, with_backward
from repro.ops.spatial.windows import Period, Windows, period_of, rank_of
from repro.oracle import table
from repro.records import Args, Call, Cut, Sketch
from repro.records.calls import family
from repro.runtime.draws import Draw
from repro.runtime.labels import labelled
from repro.runtime.layouts import is_channels_last
from repro.runtime.operation import Operation, add
from repro.runtime.rules import GRID, Rule, size_rule
from repro.runtime.split import Kernel
from repro.runtime.splitter import Splitter

_MANY_PLANES = 4096  # a slab of a large tensor then holds enough of them for every multiprocessor
_AVERAGES = with_backward("avg_pool2d", "avg_pool3d", "_adaptive_avg_pool2d", "_adaptive_avg_pool3d")


@dataclass(frozen=True)
class _Sliding(Windows):
    width: int  # from the first input of a window to its last
    stride: int
    padding: int
    dilation: int
    counts_padding: bool
    divisor: int | None

    def bounds(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        first = outputs * self.stride - self.padding
        return first, first + self.width

    def weigh(self, outputs: Tensor, inputs: Tensor) -> tuple[Tensor, Tensor | None]:
        first, stop = self.bounds(outputs)
        counted = self.padding * self.counts_padding
        counts = (stop.clamp(max=self.inputs + counted) - first.clamp(min=-counted)).double()
        weights = 1 / (counts if self.divisor is None else torch.full_like(counts, self.divisor))
        return torch.where((inputs - first) % self.dilation == 0, inputs, -1), weights

    def period(self) -> Period:
        apart = self.width <= self.stride and not self.padding
        return period_of(self.stride, 1, 0 if apart else self.width + self.stride)


@dataclass(frozen=True)
class _Adaptive(Windows):
    def bounds(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        whole, rest = divmod(self.inputs, self.outputs)  # keeps the products within 64 bits
        first = outputs * whole + outputs * rest // self.outputs
        return first, (outputs + 1) * whole - (-(outputs + 1) * rest // self.outputs)

    def weigh(self, outputs: Tensor, inputs: Tensor) -> tuple[Tensor, Tensor | None]:
        first, stop = self.bounds(outputs)
        return inputs, 1 / (stop - first).double()

    def period(self) -> Period:
        return self.common_period()


def _each(value: Any, rank: int) -> Sequence[int]:
    values = [value] if isinstance(value, int) else list(value)
    return values * rank if len(values) == 1 else values


def _forgets_padding(call: Call, *_: object) -> bool:
    """The call may hold tensors or their descriptions."""
    is_gradient = call.family == "avg_pool2d_backward"
    return is_gradient and is_channels_last(call.args.input) and any(_each(call.args.padding or 0, 2))


def _passes_grid(call: Call, *_: object) -> bool:
    """A block of the 3-D kernels takes 4 rows or more."""
    return rank_of(call.op) == 3 and call.args.input.shape[-2] > 4 * GRID


def _misaligns(call: Call, *_: object) -> bool:
    """A block of one thread keeps its float64 maximum in shared memory behind one int32."""
    x = call.args.input
    if call.family != "max_pool2d_with_indices" or x.dtype not in ("float64", torch.float64):
        return False
    one_channel = len(x.shape) == 4 and x.shape[1] == 1 and is_channels_last(x)
    return one_channel and all(each.outputs == 1 for each in _sliding_windows(call))


def _as_volume(x: Tensor) -> Tensor:
    """torch refuses an unbatched volume whose strides are those of a channels-last image."""
    return x.clone(memory_format=torch.contiguous_format) if x.dim() == 4 and is_channels_last(x) else x


def _sliding_windows(call: Call) -> Sequence[Windows]:
    args, rank, found = call.args, rank_of(call.op), []
    strides = args.stride or args.kernel_size
    options = args.kernel_size, strides, args.get("padding") or 0, args.get("dilation") or 1
    divisors = [args.get("divisor_override"), *[args.get("divisor_override") and 1] * (rank - 1)]
    sides = zip(args.input.shape[-rank:], *(_each(each, rank) for each in options), divisors, strict=True)
    for size, taps, stride, padding, dilation, divisor in sides:
        width = dilation * (taps - 1) + 1
        steps = (size + 2 * padding - width + (stride - 1) * bool(args.ceil_mode)) // stride
        outputs = steps + (not args.ceil_mode or steps * stride < size + padding)
        counts_padding = args.get("count_include_pad") is not False
        found.append(_Sliding(size, outputs, width, stride, padding, dilation, counts_padding, divisor))
    return found


def _run(call: Call, slab: Args, kernel: Kernel, in_place: bool) -> Sequence[Any]:
    if rank_of(call.op) == 3 and slab.input.dim() == 4:
        slab, in_place = Args(tree_map_only(Tensor, _as_volume, dict(slab))), False
    if _misaligns(Call(call.op, slab)):
        return kernel.run(slab.but(input=slab.input.clone(memory_format=torch.contiguous_format)))
    if _forgets_padding(call):  # of the input, the gradient reads only the shape and the layout
        return kernel.run(slab.but(input=slab.input.new_empty(slab.input.shape)))
    return kernel.run(slab, in_place)


def _options(draw: Draw, op: str) -> dict[str, Any]:
    rank = rank_of(op)
    taps, stride = draw.pick("window", {(2, 2): 4, (3, 2): 3, (3, 1): 1, (2, 1): 1, (1, 2): 0.3})
    own: dict[str, Any] = {"dilation": (draw.pick("dilation", {1: 5, 2: 1}),) * rank}
    if family(op) in _AVERAGES:
        own = {"count_include_pad": draw.rng.random() < 0.5, "divisor_override": None}
    padding = draw.rng.randint(0, taps // 2) if own.get("dilation", (1,))[0] == 1 else 0
    sizes = {"kernel_size": (taps,) * rank, "stride": (stride,) * rank, "padding": (padding,) * rank}
    return {**sizes, "ceil_mode": draw.rng.random() < 0.3, **own}


def _positions_overflow(call: Call, *_: object) -> bool:
    """torch's kernels find a window by multiplying two positions, in 32 bits."""
    return any(each.inputs * each.outputs >= 2**31 for each in _adaptive_windows(call))


def _adaptive_windows(call: Call) -> Sequence[Windows]:
    args, rank = call.args, rank_of(call.op)
    outputs = args.grad_output.shape[-rank:] if call.is_backward else _each(args.output_size, rank)
    return [_Adaptive(*sizes) for sizes in zip(args.input.shape[-rank:], outputs, strict=True)]


def _needs_planes(call: Call) -> bool:
    x = call.args.input
    return rank_of(call.op) == 2 and x.is_contiguous() and math.prod(x.shape[:-2]) < _MANY_PLANES


def _adaptive_args(sketch: Sketch) -> Args:
    return Args(output_size=tuple(math.ceil(size / sketch.options.factor) for size in sketch.sizes[2:]))


def _planes(call: Call) -> Cut:
    """For fractional pooling and unpooling, whose windows depend on values."""
    rank = rank_of(call.op)
    lead = list(range(len(call.args.input.shape) - rank))
    planes, results = [*lead, *[None] * rank], 1 + ("random_samples" in call.args)
    samples = [*[None] * (2 - len(lead)), *lead, None]
    return Cut(*[planes] * results, input=planes, grad_output=planes, indices=planes, random_samples=samples)


def _plane_results(call: Call) -> int:
    shape, rank = call.args.input.shape, rank_of(call.op)
    return math.prod(shape[:-rank]) * math.prod(call.args.output_size[-rank:])


_RULES = (
    Rule(
        "avg-pool-padding",
        "torch's gradient of a channels-last avg_pool2d ignores the padding",
        _forgets_padding,
        url="https://github.com/pytorch/pytorch/issues/188344",
    ),
    Rule(
        "pool-grid",
        "3-D pooling launches one block for every 4 or 8 rows, and a grid holds 65,535",
        _passes_grid,
    ),
    Rule(
        "max-pool-alignment",
        "a channels-last float64 max_pool2d of one channel to one value makes a misaligned access",
        _misaligns,
    ),
)
_SLIDING = Spatial(
    _sliding_windows,
    _options,
    run=_run,
    longest=lambda call: GRID if _passes_grid(call) else math.inf,
    weighs=lambda call: call.family in _AVERAGES,
)
_operators = [name for n in (2, 3) for name in (f"avg_pool{n}d", f"max_pool{n}d_with_indices")]
add(_SLIDING.operation("pool", _operators, _RULES, native=None))

_REASON = "adaptive pooling multiplies an input's position by an output's in 32 bits"
_LENGTH = Rule("adaptive-pool-length", _REASON, _positions_overflow)
_ADAPTIVE = Spatial(
    _adaptive_windows,
    lambda draw, op: {"factor": draw.pick("factor", {2: 4, 3: 2, 16: 1, 1.3: 1})},
    _adaptive_args,
    longest=lambda call: 2**15 if _positions_overflow(call) else math.inf,
    needs_planes=_needs_planes,
    weighs=_SLIDING.weighs,
)
_operators = [f"{kind}_pool{n}d" for kind in ("_adaptive_avg", "adaptive_max") for n in (2, 3)]
add(_ADAPTIVE.operation("adaptivepool", _operators, [_LENGTH], native=None))

_operators = with_backward("fractional_max_pool2d", "fractional_max_pool3d")
_operators += ["max_unpool2d", "max_unpool3d"]
add(Operation(_operators, [size_rule("planepool", _plane_results)], Splitter(labelled(_planes))))
table.describe(*_operators, suggested_cut=_planes)
