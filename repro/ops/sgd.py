"""torch's fused SGD, which on a CPU skips most weights in half precision."""

from __future__ import annotations

from typing import Any

from repro.oracle import effects
from repro.oracle.definitions.others import items
from repro.records import HALF, Call, signature
from repro.runtime import derived
from repro.runtime.operation import Operation, add
from repro.runtime.planner import describe
from repro.runtime.rules import Rule, Window, size_rule
from repro.runtime.trials import widened


def _has_half_weights(call: Call, *_: object) -> bool:
    return any(x.dtype in HALF for x in call.args.input)


def _split(call: Call) -> Any:
    """On a CPU, one weight at a time steps in float32, and is rounded once."""
    if not (call.args.input[0].is_cpu and _has_half_weights(describe(call))):
        return derived.run(call)
    for item in items(call):
        wide = {name: [widened(x) for x in item.args[name]] for name in effects.updated(item)}
        signature.of(call.op)(item.args.but(**wide))
        for name, copies in wide.items():
            for x, copy in zip(item.args[name], copies, strict=True):
                x.copy_(copy)
    return None


_HALF_WEIGHTS = Rule(
    "fused-sgd-half",
    "the CPU's kernel leaves out every half-precision weight that lies in a full vector register",
    _has_half_weights,
    Window("torch", (2,), (2, 14, 1)),
    url="https://github.com/pytorch/pytorch/issues/191763",
    devices=("cpu",),
)
_OPERATORS = ("aten._fused_sgd_", "aten._fused_sgd_.tensor_lr")
add(Operation(_OPERATORS, [_HALF_WEIGHTS, size_rule("sgd")], _split, ignores_numbers=True))
