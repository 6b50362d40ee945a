"""Nearest and linear interpolation, and their gradients, on the kernels of csrc/resample."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from repro.ops.bandwidth import NOT_FLOATS, MemoryBound, empty, holds_floats, is_channels_last
from repro.records import Args, Call
from repro.runtime import native
from repro.runtime.operation import Task
from repro.runtime.plan import Plan

# The kernel's mode for each of torch's operators.
MODES = {
    **{f"upsample_nearest{rank}d": "nearest" for rank in (1, 2, 3)},
    **{f"_upsample_nearest_exact{rank}d": "nearest-exact" for rank in (1, 2, 3)},
    **dict.fromkeys(("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d"), "linear"),
}
SCALES = {1: ("scales",), 2: ("scales_h", "scales_w"), 3: ("scales_d", "scales_h", "scales_w")}


def _mode(name: str) -> str | None:
    return MODES.get(name.removeprefix("aten.").removesuffix("_backward"))


def _scales(args: Args) -> list[float]:
    return [args[name] or 0.0 for name in SCALES[len(args.output_size)]]


def _shapes(args: Args) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Of the forward call's input and result."""
    small = tuple(args.input_size or args.input.shape)
    return small, (*small[:2], *args.output_size)


def resize(task: Task, out: Tensor) -> Tensor:
    args = task.args
    kernel, source = (
        ("interpolate_backward", args.grad_output) if args.input is None else ("interpolate", args.input)
    )
    native.operator(kernel, out.device)(
        source, _mode(task.name), bool(args.align_corners), _scales(args), out
    )
    return out


def result_is_channels_last(name: str, source: Tensor) -> bool:
    """torch's choice, given the input or the gradient."""
    return not ("nearest" in name and name.endswith("3d_backward")) and is_channels_last(source)


class NativeResample(MemoryBound):
    kernel = "resample"

    def size_in_bytes(self, call: Call) -> int:
        itemsize = (call.grad_output or call.input).itemsize
        return max(map(math.prod, _shapes(call.args))) * itemsize if _mode(call.op) else 0

    def refusal(self, call: Call) -> str | None:
        if not _mode(call.op):
            return "there are native kernels for nearest and linear interpolation only"
        args, (small, resized) = call.args, _shapes(call.args)
        if not holds_floats(call.grad_output or call.input) or min(*small, *resized) < 1:
            return NOT_FLOATS
        fits = len(small) == len(resized) and f"{len(small) - 2}d" in call.op
        if not fits or (call.grad_output and call.grad_output.shape != resized):
            return "its shapes do not fit the operator"
        sizes: Sequence[tuple[int, int, float]] = list(
            zip(small[2:], resized[2:], _scales(args), strict=True)
        )
        if any(
            scale > 0 and (new != math.floor(old * scale) or (old == new and scale != 1))
            for old, new, scale in sizes
        ):
            return "a scale factor does not agree with the sizes"
        return None

    def slow_kind(self, call: Call) -> str | None:
        small, resized = _shapes(call.args)
        return "a large upsampling" if math.prod(resized) > math.prod(small) else None

    def launch(self, task: Task, plan: Plan) -> Any:
        small, resized = _shapes(task.args)
        source, shape = (
            (task.args.grad_output, small) if task.args.input is None else (task.args.input, resized)
        )
        return resize(task, empty(source, shape, result_is_channels_last(task.name, source)))
