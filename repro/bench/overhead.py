"""Host time: calls so small that the GPU waits for Python, in plain torch, under the guard and native."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import repro
from repro.internals.dispatcher import tree_leaves
from repro.records.benchmark import Benchmark, Outcome, Row
from repro.system import timing
from repro.system.loaded import stack

WAYS = ("guard", "native")
_ANEW = "matmul, entering and leaving a guard for each"
_CALLS = 200  # in one sample


def _sample(function: Callable[[], Any], context: Callable[[], Any], device: torch.device, _: int) -> float:
    with context():
        timing.sample(function, device, 10)  # plans the call, and leaves the GPU idle
        return timing.sample(function, "cpu", _CALLS)


def _in_a_new_guard(function: Callable[[], Any]) -> Any:
    with repro.guard():
        return function()


def benchmark(device: torch.device, rounds: int) -> Benchmark:
    def integers(*shape: int) -> Tensor:
        return torch.randint(-1, 2, shape, device=device).bfloat16()

    x, w, a, b = integers(1, 16, 8, 8, 8), integers(16, 16, 3, 3, 3), integers(64, 64), integers(64, 64)
    leaves, grad = (x.clone().requires_grad_(), w.clone().requires_grad_()), integers(1, 16, 6, 6, 6)
    conv = torch.nn.functional.conv3d, functools.partial(repro.conv3d, backend="native")
    calls: dict[str, Any] = {
        "convolution": [functools.partial(each, x, w) for each in conv],
        "forward and backward": [
            lambda each=each: torch.autograd.grad(each(*leaves), leaves, grad) for each in conv
        ],
        "matmul": [
            functools.partial(torch.matmul, a, b),
            functools.partial(repro.matmul, a, b, backend="native"),
        ],
    }
    calls[_ANEW] = calls["matmul"]
    rows = []
    for name, (by_torch, native) in calls.items():
        ways: dict[str, Any] = {
            "eager": (by_torch, contextlib.nullcontext),
            "guard": (by_torch, repro.guard),
            "native": (native, contextlib.nullcontext),
        }
        if name == _ANEW:
            ways["guard"] = functools.partial(_in_a_new_guard, by_torch), contextlib.nullcontext
        times = timing.compare(
            {way: functools.partial(_sample, how[0], how[1], device) for way, how in ways.items()}, rounds
        )
        ours = {}
        for way in WAYS:
            function, context = ways[way]
            with context():
                results = tree_leaves(function())
            ours[way] = Outcome(times[way], all(map(torch.equal, results, tree_leaves(by_torch()))))
        call = (
            "bfloat16 (64,64) @ (64,64)"
            if name.startswith("matmul")
            else "conv3d bfloat16 (1,16,8,8,8), weight (16,16,3,3,3)"
        )
        rows.append(Row(name, "host time", call, peers={"eager": times["eager"]}, ours=ours))
    return Benchmark(stack(device), tuple(rows))
