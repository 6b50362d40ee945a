"""The convolutions that must not go to cuDNN."""

from __future__ import annotations

from dataclasses import dataclass

from repro.ops.conv import shapes
from repro.records import HALF, Call, Flags
from repro.records.contractions import conv_gradient
from repro.runtime.rules import Rule, Window
from repro.system.loaded import Stack, release


@dataclass(frozen=True)
class _Erratum(Window):
    """A fault of some cuDNN engines on one kind of GPU, at any size."""

    capability: tuple[int, int]
    filtered_from: tuple[int, ...] | None = None  # the torch that keeps away from those engines itself

    def holds(self, stack: Stack) -> bool:
        filtered = self.filtered_from is not None and release(stack.torch or "0") >= self.filtered_from
        return stack.capability == self.capability and not filtered and super().holds(stack)


def _runs_forward_engine(call: Call, flags: Flags, _: int) -> bool:
    return flags.cudnn and conv_gradient(call.args) == ("input" if call.args.transposed else None)


def _large_half_conv3d(call: Call, flags: Flags, limit: int) -> bool:
    return (
        flags.cudnn
        and not call.is_backward
        and len(call.args.weight.shape) == 5
        and not call.args.transposed
        and call.args.input.dtype in HALF
        and not shapes.runs_channels_last(call)
        and any(extent != 1 for extent in call.args.weight.shape[2:])
        and call.args.input.numel * call.args.input.itemsize >= limit
    )


def is_mostly_depth_padding(call: Call, *_: object) -> bool:
    """Of a 3-D weight gradient. The call may hold tensors."""
    x, w = call.args.input, call.args.weight
    if conv_gradient(call.args) != "weight" or x.itemsize > 4 or len(w.shape) != 5:
        return False
    depth, padding = (call.args.grad_output if call.args.transposed else x).shape[2], call.args.padding[0]
    return bool((x.itemsize == 2 and depth < w.shape[2]) or padding > w.shape[2] // 2)


# From torch's own list of cuDNN errata, and not run by us. Which engine a call gets is cuDNN's secret, so
# these take every call that could get one of them.
ERRATA = (
    Rule(
        "cudnn-sm120",
        "by torch's errata, cuDNN 9.23 and later can make illegal accesses on compute capability 12.0",
        lambda call, flags, _: flags.cudnn,
        _Erratum("cudnn", (9, 23), (10,), (12, 0), filtered_from=(2, 14)),
        "https://github.com/pytorch/pytorch/pull/190112",
    ),
    Rule(
        "cudnn-sm86",
        "by torch's errata, cuDNN from 9.23.1 until 9.24 is not deterministic on compute capability 8.6",
        _runs_forward_engine,
        _Erratum("cudnn", (9, 23, 1), (9, 24), (8, 6)),
        "https://github.com/pytorch/pytorch/issues/188288",
    ),
)

RULES = (
    *ERRATA,
    Rule(
        "cudnn-conv3d",
        "cuDNN 9.8 to 9.14 computes a contiguous half-precision conv3d wrongly past 2^31 bytes of input",
        _large_half_conv3d,
        Window("cudnn", (9, 8), (9, 15)),
        "https://github.com/pytorch/pytorch/issues/163539",
    ),
    Rule(
        "conv-size",
        "a tensor of this convolution spans 2^31 bytes or more, where cuDNN has silent faults",
        lambda call, _, limit: shapes.largest_conv_bytes(call) >= limit,
    ),
    Rule(
        "conv3d-shallow-gradient",
        "on a CPU, a conv3d's weight gradient is wrong where its depth is mostly padding",
        is_mostly_depth_padding,
        devices=("cpu",),
    ),
)


def slabs_avoid_cudnn(stack: Stack) -> bool:
    """Smaller calls do not escape an erratum, so under one the split backend runs without cuDNN."""
    return any(rule.window and rule.window.holds(stack) for rule in ERRATA)
