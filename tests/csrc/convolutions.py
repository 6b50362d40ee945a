"""Runs a convolution through the binding, and compares all three passes with float64 on exact inputs."""

import math
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F

from repro.system import native

FORWARD, GRAD_INPUT, GRAD_WEIGHT = PASSES = range(3)
GENERAL = -1  # the choice of the kernel that takes any call


@dataclass
class Conv:
    x: tuple
    w: tuple
    stride: tuple = (1, 1, 1)
    padding: tuple = (0, 0, 0)
    dilation: tuple = (1, 1, 1)
    groups: int = 1
    tier: int = 0
    choice: int = GENERAL
    tf32: bool = False
    shared_bytes: int = 0

    @property
    def args(self):
        rank = len(self.x) - 2
        return self.stride[:rank], self.padding[:rank], self.dilation[:rank], self.groups

    def run(self, tensors, which, bias=None):
        torch.ops.repro_native.conv(*self.arguments(tensors, which, bias), self.choice)

    def arguments(self, tensors, which, bias):
        return *tensors, bias, which, *self.args, self.tf32, self.tier, self.shared_bytes

    def reference(self, x, w, bias=None):
        return getattr(F, f"conv{len(self.x) - 2}d")(x, w, bias, *self.args)


@dataclass
class Tuned(Conv):
    """On a GPU one of the tuned kernels' best plans, and on the CPU the emulation of any of them."""

    choice: int = 0  # 0 for the usual one
    taken: list = field(default_factory=list, repr=False)

    def run(self, tensors, which, bias=None):
        arguments = self.arguments(tensors, which, bias)
        planner = native.load().ConvPlanner(*arguments)
        choices = planner.choices(32 if self.choice else 1) if tensors[0].is_cuda else []
        self.taken.append(bool(choices) if tensors[0].is_cuda else planner.emulate(self.choice))
        if tensors[0].is_cuda or not self.taken[-1]:
            torch.ops.repro_native.conv(
                *arguments, choices[self.choice % len(choices)] if choices else GENERAL
            )


@dataclass
class Stem(Conv):
    tier: int = 1
    choice: int = 0  # among the stem kernel's plans
    tf32: bool = True

    def run(self, tensors, which, bias=None):
        """False if the kernel refuses the call."""
        arguments = self.arguments(tensors, which, bias)
        planner = native.load().ConvPlanner(*arguments)
        if tensors[0].is_cpu:
            return planner.emulate_stem(self.choice)
        choices = [choice for choice in planner.choices(64) if planner.plan(choice)[0] == "stem"]
        if choices:
            torch.ops.repro_native.conv(*arguments, choices[self.choice % len(choices)])
        return bool(choices)


def placed(layout, dtype, device, rng=None):
    def place(values):
        if layout == "scattered":
            return scattered(values, rng, dtype, device)
        last = layout == "channels-last" and values.dim() > 2
        values = values.to(device, dtype)
        return values.movedim(1, -1).contiguous().movedim(-1, 1) if last else values.clone()

    return place


def integers(shape):
    return torch.randint(-3, 4, shape).double()


def scattered(values, rng, dtype, device):
    """The values in a random order of dimensions, with gaps, an odd offset and NaN all around."""
    order = rng.sample(range(values.dim()), values.dim())
    steps = [rng.choice([1, 1, 2]) for _ in order]
    shape = [values.shape[d] * step + 1 for d, step in zip(order, steps, strict=True)]
    store = torch.full(shape, math.nan, dtype=dtype, device=device)
    view = store[tuple(slice(1, None, step) for step in steps)]
    return view.permute([order.index(d) for d in range(values.dim())]).copy_(values)


def check_all_passes(conv, dtype, device, place):
    x, w = integers(conv.x).requires_grad_(), integers(conv.w).requires_grad_()
    y = conv.reference(x, w)
    grad = integers(y.shape)
    answers = [y.detach(), *torch.autograd.grad(y, (x, w), grad)]
    for which, slot in zip(PASSES, (2, 0, 1), strict=True):
        tensors = [place(t.detach()) for t in (x, w, grad)]
        out, expected, bias = tensors[slot].fill_(math.nan), answers[which], None
        if which != GRAD_WEIGHT:
            bias = integers([out.shape[1]])
            expected, bias = expected + bias.view(-1, *[1] * (x.dim() - 2)), place(bias)
        conv.run(tensors, which, bias)
        assert torch.equal(out.cpu(), expected.to(dtype)), (conv, which)
        if out._base is not None:
            assert (~out._base.isnan()).sum() == out.numel(), f"wrote outside the output: {conv}"
