"""What a script looks for, to tell that the fault shows."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor

from repro.oracle import CannotCheck, Check, checking, effects, opaque, reruns
from repro.records import Call, signature
from repro.records.calls import family


class Sign(NamedTuple):
    """A value that the kernel gets wrong. With no ``at``, the sign has no fixed place."""

    output: int = 0
    at: tuple[int, ...] | None = None
    got: float = 0.0
    expected: float = 0.0


Probe = Callable[[Call], Sign | None]  # it runs the call, and changes none of its tensors


def of_check(check: Check | None, outputs: Sequence[Any]) -> Sign | None:
    """None if the check is about another view of the outputs, or about their form."""
    if check is None or check.ok or check.first is None or check.got is None or check.expected is None:
        return None
    for at, x in enumerate(outputs):
        if isinstance(x, Tensor) and tuple(x.shape) == check.shape and not x.is_complex():
            got = float(x[check.first])
            if at >= check.output and (got == check.got or (got != got and check.got != check.got)):
                return Sign(at, check.first, got, float(check.expected))
    return None


def run_on_copies(call: Call) -> Sequence[Any]:
    written = (*effects.outs(call), *effects.updated(call), *["input"] * (call.family in effects.WRITE_ONLY))
    own = call.but(**reruns.copied({name: call.args[name] for name in written}))
    return effects.outputs(own, signature.of(own.op)(own.args))


def wrong_value(call: Call) -> Sign | None:
    try:
        outputs = run_on_copies(call)
        return of_check(checking.check(call, outputs), outputs)
    except (CannotCheck, RuntimeError, IndexError):
        return None


def disagreement(call: Call) -> Sign | None:
    """For an operator with no reference. With no ``at``, it does not repeat its own result."""
    try:
        outputs = run_on_copies(call)
        outcome = opaque.examine(call, outputs)
    except Exception:  # the operator may refuse these inputs in any way
        return None
    if (check := outcome.on_slices) is None:
        return Sign() if outcome.is_wrong else None
    whole = signature.tensors_of(outputs)[check.output]
    return of_check(replace(check, shape=tuple(whole.shape)), outputs)


def has_scratch(op: str) -> bool:
    """Beside its result, a forward kernel may return scratch memory, or statistics of masked rows."""
    name = family(op)
    return op.startswith("aten.") and not name.startswith(("_foreach", "_fused")) and "backward" not in name


def results_that_count(call: Call) -> int | None:
    """How many of its outputs must be finite. None stands for all."""
    return 1 if has_scratch(call.op) and not (effects.outs(call) or effects.updated(call)) else None


def not_finite(call: Call) -> Sign | None:
    try:
        outputs = run_on_copies(call)[: results_that_count(call)]
    except (RuntimeError, IndexError):
        return None
    has_mask = not all(x.isfinite().all() for x in signature.tensors_of(effects.without_outs(call).args))
    floats = ((at, x) for at, x in enumerate(outputs) if isinstance(x, Tensor) and x.is_floating_point())
    return next((Sign(at) for at, x in floats if (x.isnan() if has_mask else ~x.isfinite()).any()), None)
