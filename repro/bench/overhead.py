"""Host time: calls so small that the GPU waits for Python, in plain torch, under the guard and native."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

import repro
from repro.internals.dispatcher import tree_leaves
from repro.records.benchmark import Benchmark, Outcome, Row
from repro.system import timing
from repro.system.loaded import stack

WAYS = ("guard", "native")
_CALLS = 200  # in one sample


def _sample(device: torch.device, context: Callable[[], Any], function: Callable[[], Any], _: int) -> float:
    with context():
        timing.sample(function, device, 10)  # plans the call, and leaves the GPU idle
        return timing.sample(function, "cpu", _CALLS)


def _within(context: Callable[[], Any], function: Callable[[], Any]) -> Any:
    with context():
        return function()


def benchmark(device: torch.device, rounds: int) -> Benchmark:
    def integers(*shape: int) -> Tensor:
        return torch.randint(-1, 2, shape, device=device).bfloat16()

    def row(name: str, call: str, functions: Any, anew: bool = False) -> Row:
        """``functions`` are torch's and ours. With ``anew``, each call enters a guard of its own."""
        theirs, ours = functions
        guard = (nullcontext, partial(_within, repro.guard, theirs)) if anew else (repro.guard, theirs)
        ways: dict[str, Any] = {"eager": (nullcontext, theirs), "guard": guard, "native": (nullcontext, ours)}
        times = timing.compare({way: partial(_sample, device, *how) for way, how in ways.items()}, rounds)
        results = {way: tree_leaves(_within(*how)) for way, how in ways.items()}
        outcomes = {x: Outcome(times[x], all(map(torch.equal, results[x], results["eager"]))) for x in WAYS}
        return Row(name, "host time", call, peers={"eager": times["eager"]}, ours=outcomes)

    x, w, a, b = integers(1, 16, 8, 8, 8), integers(16, 16, 3, 3, 3), integers(64, 64), integers(64, 64)
    leaves, grad = (x.clone().requires_grad_(), w.clone().requires_grad_()), integers(1, 16, 6, 6, 6)
    conv, matmul = "conv3d bfloat16 (1,16,8,8,8), weight (16,16,3,3,3)", "bfloat16 (64,64) @ (64,64)"
    convs = torch.nn.functional.conv3d, partial(repro.conv3d, backend="native")
    both_passes = [lambda each=each: torch.autograd.grad(each(*leaves), leaves, grad) for each in convs]
    products = partial(torch.matmul, a, b), partial(repro.matmul, a, b, backend="native")
    rows = (
        row("convolution", conv, [partial(each, x, w) for each in convs]),
        row("forward and backward", conv, both_passes),
        row("matmul", matmul, products),
        row("matmul in a new guard", matmul, products, anew=True),
    )
    return Benchmark(stack(device), rows)
