"""A convolution together with its bias, its zero padding, and the norm and activation before it.

The graph pass (intercept/folding.py) makes these calls. Whether the native kernel takes all of it at once,
or the norm is applied first, is measured as for any convolution.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from repro.ops.bandwidth import empty, laid_out
from repro.ops.conv.operation import task_of
from repro.ops.pad.native import padded_shape
from repro.records import Call, ConvArgs, Op, TensorSpec
from repro.records.calls import conv_output
from repro.runtime import native, tuning
from repro.runtime.plan import Plan, decide, describe, execute, stack_of
from repro.runtime.settings import overrides


@dataclass(frozen=True)
class Fused:
    """``conv(pad(activation(x * affine[0] + affine[1])), weight) + bias``, in one group."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None
    affine: Tensor | None  # float32 [2, batch, channels]; None if x is read as it is
    activation: str
    negative_slope: float
    stride: Sequence[int]
    pads: Sequence[int]  # as F.pad takes them, for every spatial dimension
    dilation: Sequence[int]
    channels_last: bool  # the layout of the result

    @property
    def front(self) -> Sequence[int]:
        return self.pads[-2::-2]

    def conv(self, padding: Sequence[int]) -> ConvArgs:
        return ConvArgs(
            tuple(self.stride), tuple(padding), tuple(self.dilation), False, (0,) * len(padding), 1
        )

    def new_result(self) -> Tensor:
        shape = conv_output(
            padded_shape(self.x.shape, self.pads), self.weight.shape, self.conv([0] * len(self.stride))
        )
        return empty(self.x, shape, self.channels_last)

    def call(self) -> Call:
        """The plain convolution that it stands for."""
        shared, rest = shared_padding(self.pads)
        call = describe(task_of(Op.CONV, self.x, self.weight, self.bias, self.conv(shared)))
        return (
            replace(
                call, input=TensorSpec.dense(padded_shape(self.x.shape, rest), call.dtype, call.input.order)
            )
            if any(rest)
            else call
        )


def shared_padding(pads: Sequence[int]) -> tuple[list[int], list[int]]:
    """What both ends of each dimension get, as a convolution takes it, and the rest, as F.pad does."""
    shared = [min(pair) for pair in zip(pads[::2], pads[1::2], strict=True)]
    return shared[::-1], [amount - shared[at // 2] for at, amount in enumerate(pads)]


def in_steps(call: Fused, convolve: Callable[[Tensor, Tensor, ConvArgs], Tensor]) -> Tensor:
    x, (shared, rest) = call.x, shared_padding(call.pads)
    if call.affine is not None:
        x = torch.empty_like(x)
        native.operator("scale_channels", x.device)(
            call.x, call.affine, x, call.activation, call.negative_slope
        )
    y = convolve(
        F.pad(x, rest) if any(rest) else x, laid_out(call.weight, call.channels_last), call.conv(shared)
    )
    if call.bias is not None:  # torch's own addition of a bias is far from a copy's speed
        native.operator("arithmetic", y.device)("add", y, call.bias.view(-1, *[1] * len(shared)), y)
    return laid_out(y, call.channels_last)


def _by_auto(x: Tensor, weight: Tensor, conv: ConvArgs) -> Tensor:
    return execute(task_of(Op.CONV, x, weight, None, conv))  # type: ignore[no-any-return]


def at_once(call: Fused, choice: int) -> Tensor:
    y, (tf32, *limits) = call.new_result(), native.settings(call.x, "conv")
    arguments = call.x, call.weight, y, call.bias
    if call.affine is None:
        native.operator("conv", y.device)(
            *arguments, 0, call.stride, call.front, call.dilation, 1, tf32, *limits, choice
        )
    else:
        prologue = call.affine, call.activation, call.negative_slope
        native.operator("fused_conv", y.device)(
            *arguments, call.stride, call.front, call.dilation, *prologue, *limits, choice
        )
    return y


def _choices(call: Fused) -> list[int]:
    geometry = call.stride, call.front, call.dilation, 1
    tf32, limits = native.settings(call.x, "conv")[0], native.target(call.x.device, stack_of(call.x.device))
    planner = native.load().ConvPlanner(
        call.x,
        call.weight,
        call.new_result(),
        call.bias,
        0,
        *geometry,
        tf32,
        *(limits or (overrides().tier, 0)),
    )
    if call.affine is not None:
        planner.add_prologue(call.affine)
    return planner.choices(tuning.PLANS)  # type: ignore[no-any-return]


def plan_of(call: Fused) -> Plan:
    """Its backend is "native" if the kernel takes all at once."""
    device, plain = call.x.device, call.call()
    plan, choices = decide(plain, device, tune=False), _choices(call)
    preferred = plan.rule or plan.operation.faster_on(plain, stack_of(device), plan.flags)
    folded = {
        "bias": call.bias is not None,
        "padding": any(call.pads),
        "norm": call.affine is not None,
        call.activation: call.activation != "none",
    }
    names = " and ".join(name for name in folded if folded[name])
    reason = f"the native kernel also takes the {names or 'change of layout'}"
    kind = repr((plain, call.pads, reason, call.channels_last, plan.flags))
    plan = replace(plan, reason=reason, kind=kind, backend="native" if choices and preferred else "torch")
    if not choices or not tuning.is_on(device, plan.flags):
        return plan
    times = tuning.known(kind, device)
    if times is None and tuning.must_wait(device):
        return replace(plan, provisional=True)
    if times is None:
        in_steps(call, _by_auto)  # which tunes its own convolution first
    ways = {tuning.TORCH: functools.partial(in_steps, call, _by_auto)}
    ways |= {str(choice): functools.partial(at_once, call, choice) for choice in choices}
    if times := times or tuning.measure(kind, device, ways, 3 * plain.bytes + tuning.WORKSPACE):
        backend = "native" if tuning.native_wins(times) else "torch"
        return replace(plan, backend=backend, choice=tuning.fastest_native(times), measured=True)
    return plan


def run(call: Fused, plan: Plan) -> Tensor:
    return at_once(call, plan.choice) if plan.backend == "native" else in_steps(call, _by_auto)
