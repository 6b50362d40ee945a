"""Pooling: by a sliding window, adaptive and fractional, and unpooling."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format

from repro.internals.dispatcher import tree_map_only
from repro.ops.spatial.operation import Spatial, is_backward, rank_of, with_backward
from repro.ops.spatial.windows import Period, Windows, period_of
from repro.records import Args, Call, Flags
from repro.records.sketch import Sketch
from repro.runtime import native
from repro.runtime.labels import Cut
from repro.runtime.operation import Draw, Task, register
from repro.runtime.operator import Operator
from repro.runtime.rules import GRID, Rule
from repro.runtime.split import Kernel

_MANY_PLANES = 4096  # a slab of a large tensor then holds enough of them for every multiprocessor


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


def _forgets_padding(name: str, x: Tensor, padding: Any) -> bool:
    channels_last = suggest_memory_format(x) == torch.channels_last
    return "avg_pool2d_backward" in name and channels_last and any(_each(padding, 2))


def _meets_forgotten_padding(call: Call, flags: Flags, limit: int) -> bool:
    return _forgets_padding(call.op, native.meta_tensor(call.input), call.args.padding or 0)


def _passes_grid(task: Task) -> bool:
    """A block of the 3-D kernels takes 4 rows or more."""
    return rank_of(task.name) == 3 and task.args.input.shape[-2] > 4 * GRID


def _misaligns(name: str, x: Tensor, outputs: Sequence[int]) -> bool:
    """A block of one thread keeps its float64 maximum in shared memory behind one int32."""
    alone = x.dim() == 4 and x.shape[1] == 1 and math.prod(outputs) == 1 and x.dtype is torch.float64
    return (
        alone
        and name.endswith(("max_pool2d_with_indices", "max_pool2d_with_indices.out"))
        and suggest_memory_format(x) == torch.channels_last
    )


def _meets_misalignment(call: Call, flags: Flags, limit: int) -> bool:
    outputs = [each.outputs for each in _sliding_windows(Task(call.op, call.args))]
    return _misaligns(call.op, native.meta_tensor(call.input), outputs)


def _as_volume(x: Tensor) -> Tensor:
    """torch refuses an unbatched volume whose strides are those of a channels-last image."""
    is_image = suggest_memory_format(x) == torch.channels_last
    return x.clone(memory_format=torch.contiguous_format) if is_image else x


def _sliding_windows(task: Task) -> Sequence[Windows]:
    args, rank, found = task.args, rank_of(task.name), []
    options = args.kernel_size, args.stride or args.kernel_size, args.padding or 0, args.dilation or 1
    divisors = [args.divisor_override, *[args.divisor_override and 1] * (rank - 1)]
    sides = zip(args.input.shape[-rank:], *(_each(each, rank) for each in options), divisors, strict=True)
    for size, taps, stride, padding, dilation, divisor in sides:
        width = dilation * (taps - 1) + 1
        steps = (size + 2 * padding - width + (stride - 1) * bool(args.ceil_mode)) // stride
        outputs = steps + (not args.ceil_mode or steps * stride < size + padding)
        counts_padding = args.count_include_pad is not False
        found.append(_Sliding(size, outputs, width, stride, padding, dilation, counts_padding, divisor))
    return found


class Pool(Spatial):
    operators = with_backward(
        *(name for n in (2, 3) for name in (f"avg_pool{n}d", f"max_pool{n}d_with_indices"))
    )
    small_rules = (
        Rule(
            "avg-pool-padding",
            "torch's gradient of a channels-last avg_pool2d ignores the padding",
            _meets_forgotten_padding,
            url="https://github.com/pytorch/pytorch/issues/188344",
        ),
        Rule(
            "pool-grid",
            "3-D pooling launches one block for every 4 or 8 rows, and a grid holds 65,535",
            lambda call, *_: _passes_grid(Task(call.op, call.args)),
        ),
        Rule(
            "max-pool-alignment",
            "a channels-last float64 max_pool2d of one channel to one value makes a misaligned access",
            _meets_misalignment,
        ),
    )

    def windows(self, task: Task) -> Sequence[Windows]:
        return _sliding_windows(task)

    def longest(self, task: Task) -> float:
        return GRID if _passes_grid(task) else math.inf

    def run(self, task: Task, slab: Args, kernel: Kernel, in_place: bool) -> Sequence[Any]:
        if rank_of(task.name) == 3 and slab.input.dim() == 4:
            slab, in_place = Args(tree_map_only(Tensor, _as_volume, dict(slab))), False
        if _misaligns(task.name, slab.input, [each.outputs for each in self.windows(Task(task.name, slab))]):
            return kernel.run(slab.but(input=slab.input.clone(memory_format=torch.contiguous_format)))
        if not _forgets_padding(task.name, task.args.input, task.args.padding):
            return kernel.run(slab, in_place)
        shape_only = slab.input.new_empty(slab.input.shape)
        return kernel.run(slab.but(input=shape_only))

    def terms(self, task: Task) -> float:
        return math.prod(max(each.width / each.stride, 1) for each in self.windows(task))  # type: ignore[attr-defined]

    def options(self, draw: Draw, name: str, rank: int) -> dict[str, Any]:
        taps, stride = draw.pick("window", {(2, 2): 4, (3, 2): 3, (3, 1): 1, (2, 1): 1, (1, 2): 0.3})
        own: dict[str, Any] = {"dilation": (draw.pick("dilation", {1: 5, 2: 1}),) * rank}
        if "avg" in name:
            own = {"count_include_pad": draw.rng.random() < 0.5, "divisor_override": None}
        padding = draw.rng.randint(0, taps // 2) if own.get("dilation", (1,))[0] == 1 else 0
        sizes = {"kernel_size": (taps,) * rank, "stride": (stride,) * rank, "padding": (padding,) * rank}
        return {**sizes, "ceil_mode": draw.rng.random() < 0.3, **own}


def _positions_overflow(task: Task) -> bool:
    """torch's kernels find a window by multiplying two positions, in 32 bits."""
    return any(each.inputs * each.outputs >= 2**31 for each in _adaptive_windows(task))


def _adaptive_windows(task: Task) -> Sequence[Windows]:
    args, rank = task.args, rank_of(task.name)
    outputs = args.grad_output.shape[-rank:] if is_backward(task.name) else _each(args.output_size, rank)
    return [_Adaptive(*sizes) for sizes in zip(args.input.shape[-rank:], outputs, strict=True)]


class AdaptivePool(Spatial):
    operators = with_backward(
        *(f"{kind}_pool{n}d" for kind in ("_adaptive_avg", "adaptive_max") for n in (2, 3))
    )
    small_rules = (
        Rule(
            "adaptive-pool-length",
            "adaptive pooling multiplies an input's position by an output's in 32 bits",
            lambda call, flags, limit: _positions_overflow(Task(call.op, call.args)),
        ),
    )

    def windows(self, task: Task) -> Sequence[Windows]:
        return _adaptive_windows(task)

    def longest(self, task: Task) -> float:
        return 2**15 if _positions_overflow(task) else math.inf

    def needs_planes(self, task: Task) -> bool:
        x = task.args.input
        return rank_of(task.name) == 2 and x.is_contiguous() and math.prod(x.shape[:-2]) < _MANY_PLANES

    def options(self, draw: Draw, name: str, rank: int) -> dict[str, Any]:
        return {"factor": draw.pick("factor", {2: 4, 3: 2, 16: 1, 1.3: 1})}

    def forward_args(self, sketch: Sketch) -> Args:
        return Args(output_size=tuple(math.ceil(size / sketch.options.factor) for size in sketch.sizes[2:]))


class PlanePool(Operator):
    """Fractional pooling and unpooling, whose windows depend on values. Only samples and channels are cut."""

    operators = (
        *with_backward("fractional_max_pool2d", "fractional_max_pool3d"),
        "aten::max_unpool2d",
        "aten::max_unpool3d",
    )

    def cut(self, task: Task) -> Cut | None:
        rank = rank_of(task.name)
        lead = list(range(len(task.args.input.shape) - rank))
        planes, results = [*lead, *[None] * rank], 1 + ("random_samples" in task.args)
        samples = [*[None] * (2 - len(lead)), *lead, None]
        return Cut(
            *[planes] * results, input=planes, grad_output=planes, indices=planes, random_samples=samples
        )

    def result_elements(self, task: Task) -> int:
        shape, rank = task.args.input.shape, rank_of(task.name)
        return math.prod(shape[:-rank]) * math.prod(task.args.output_size[-rank:])


register(Pool())
register(AdaptivePool())
register(PlanePool())
