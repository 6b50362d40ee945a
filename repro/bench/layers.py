"""Layers that only move memory, in both layouts, forward and backward. Their floor is a copy's time."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import repro
from repro.bench import floors
from repro.bench.measure import Options, backward_pass, extra_bytes, measure_each
from repro.bench.workloads import require_known
from repro.cases.instruments import free_bytes
from repro.records import FLOATS
from repro.records.benchmark import Benchmark, Outcome, Row
from repro.runtime.layouts import memory_format
from repro.system import timing

PASSES = ("forward", "backward")
_GUARDED = ("cat",)  # it has no public function, so "auto" is torch's under fast=True
_CAUSAL = (1, 1, 1, 1, 2, 0)
_ROWS: dict[str, tuple[str, tuple[int, ...], dict[str, Any]]] = {
    "group-image": ("group_norm", (1, 128, 2048, 2048), {"num_groups": 32}),
    "group-video": ("group_norm", (1, 256, 9, 240, 416), {"num_groups": 32}),
    "instance": ("instance_norm", (2, 32, 128, 128, 128), {}),
    "instance-small": ("instance_norm", (2, 256, 16, 16, 16), {}),
    "pad-constant": ("pad", (1, 96, 4, 720, 1280), {"pad": _CAUSAL, "mode": "constant"}),
    "pad-replicate": ("pad", (1, 128, 9, 480, 832), {"pad": _CAUSAL, "mode": "replicate"}),
    "nearest": ("interpolate", (1, 256, 5, 240, 416), {"scale_factor": 2, "mode": "nearest"}),
    "trilinear": ("interpolate", (1, 32, 96, 96, 96), {"scale_factor": 2, "mode": "trilinear"}),
    "cat": ("cat", (2, 32, 128, 128, 128), {"dim": 1}),
}


@dataclass(frozen=True)
class Layer:
    name: str
    group: str  # the pass, and ", channels-last" if it is
    function: str
    shape: tuple[int, ...]
    dtype: str = "bfloat16"
    options: dict[str, Any] = field(default_factory=dict)

    def __str__(self) -> str:
        options = "".join(f", {name} {value}" for name, value in self.options.items())
        return f"{self.function} {self.dtype} {self.shape}{options}"

    def call(self, x: Tensor, *others: Tensor, backend: str | None = None) -> Tensor:
        """torch's function, or with a ``backend`` ours."""
        if self.function == "cat":
            return torch.cat([x, *others], **self.options)
        options = self.options | dict(zip(("weight", "bias"), others, strict=False))
        if backend is None:
            return getattr(F, self.function)(x, **options)
        return getattr(repro, self.function)(x, **options, backend=backend)

    def operands(self, device: torch.device | str) -> list[Tensor]:
        layout = memory_format(len(self.shape), self.group.endswith("channels-last"))
        x = torch.empty(self.shape, dtype=getattr(torch, self.dtype), device=device, memory_format=layout)
        vectors = [x.new_empty(self.shape[1]) for _ in range(2 * self.function.endswith("_norm"))]
        return [each.normal_() for each in (x, *vectors, *[torch.empty_like(x)] * (self.function == "cat"))]

    def moved_bytes(self) -> int:
        """A norm reads its input twice, and backward the gradient too."""
        size, itemsize = math.prod(self.shape), getattr(torch, self.dtype).itemsize
        if self.function.endswith("_norm"):
            return (5 if self.group.startswith("backward") else 3) * size * itemsize
        inputs = self.operands("meta")
        return (len(inputs) * size + self.call(*inputs).numel()) * itemsize


def rows(passes: Sequence[str] = PASSES, shape: Sequence[int] = (), dtype: str = "bfloat16") -> list[Layer]:
    """With a ``shape``, the rows of as many dimensions take that one. A cat's backward pass moves nothing."""
    require_known("pass", passes, PASSES)
    require_known("dtype", [dtype], FLOATS)
    if shape and (len(shape) not in (4, 5) or min(shape) < 1 or math.prod(shape) >= 2**48):
        raise ValueError(f"input is {tuple(shape)}; expected 4 or 5 sizes above 0, and under 2^48 elements")
    found = []
    for name, (function, own, options) in _ROWS.items():
        if shape and "num_groups" in options:
            options = {"num_groups": math.gcd(options["num_groups"], shape[1])}
        if len(shape or own) == len(own):
            found += [
                Layer(name, which + layout, function, tuple(shape or own), dtype, options)
                for which in dict.fromkeys(passes)
                for layout in ("", ", channels-last")
                if function != "cat" or which.startswith("forward")
            ]
    return found


def benchmark(layers: Sequence[Layer], options: Options) -> Iterator[Benchmark]:
    return measure_each(layers, _measure, options)


def _step(function: Callable[..., Any], operands: Sequence[Tensor], grad: Tensor | None) -> Callable[[], Any]:
    """The call itself, or with a gradient one backward pass, which gives the input's."""
    if grad is None:
        return partial(function, *operands)
    leaves = [x.detach().requires_grad_() for x in operands]
    gradients = backward_pass(function(*leaves), leaves, grad)
    return lambda: gradients()[0]


def _errors(result: Tensor, exact: Tensor) -> Tensor:
    """The root mean square error and the largest, in roundings of a typical value and of the largest."""
    gap = exact - result
    pairs = [torch.linalg.vector_norm(x, order) for order in (2, math.inf) for x in (gap, exact)]
    return torch.stack([pairs[0] / pairs[1], pairs[2] / pairs[3]]) / torch.finfo(result.dtype).eps


def _sample(step: Callable[[], Any], context: Callable[[], Any], device: torch.device, repeats: int) -> float:
    with context():
        step()
        return timing.sample(step, device, repeats)


def _measure(row: Row, layer: Layer, options: Options) -> Row:
    device, moved = options.device, layer.moved_bytes()
    if 8 * moved > free_bytes(device):
        raise MemoryError(f"needs {8 * moved / 2**30:.0f} GiB on {device}, to check its results")
    torch.manual_seed(0)
    operands, grad = layer.operands(device), None
    if layer.group.startswith("backward"):
        shape = layer.call(*layer.operands("meta")).shape
        grad = replace(layer, shape=tuple(shape)).operands(device)[0]
    wide = torch.float64 if operands[0].itemsize > 2 else torch.float32
    exact = _step(layer.call, [x.to(wide) for x in operands], grad if grad is None else grad.to(wide))()
    peers = {"eager": _step(layer.call, operands, grad)}
    if options.compile:
        torch.compiler.reset()
        peers["compiled"] = _step(torch.compile(layer.call, dynamic=False), operands, grad)
    allowed = (2 * _errors(peers["eager"](), exact)).clamp_min(2 if wide is torch.float32 else 32)
    samplers = {name: partial(_sample, step, nullcontext, device) for name, step in peers.items()}
    guarded, outcomes = layer.function in _GUARDED, {}
    context: Any = partial(repro.guard, fast=True) if guarded else nullcontext
    for backend in [each for each in options.backends if each == "auto" or not guarded]:
        with context():
            step = _step(partial(layer.call, backend=backend), operands, grad)
            errors = _errors(step(), exact)
            right = bool((errors <= allowed).all())
            detail = "" if right else f"{backend} is up to {errors[1]:.3g} roundings from the exact result"
            outcomes[backend] = right, extra_bytes(step, device), detail
        samplers[backend] = partial(_sample, step, context, device)
    del exact
    timings = timing.compare(samplers, options.rounds)
    return replace(
        row,
        floor=moved / floors.bytes_per_ms(device),
        peers={name: timings[name] for name in peers},
        ours={name: Outcome(timings[name], *rest) for name, rest in outcomes.items()},
        auto=repro.explain(layer.call, *operands).backend,
    )
