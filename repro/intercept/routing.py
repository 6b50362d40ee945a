"""What happens to one intercepted convolution or matmul: who computes it, and whether it is checked."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from repro import oracle
from repro.intercept.watching import WrongResultWarning, cannot_cover, family, state
from repro.ops.requests import MAX_KINDS, Request
from repro.oracle.public import allows_tf32
from repro.rules import Decision
from repro.rules.shapes import FLOATS

Compute = Callable[[str], Tensor]  # from the name of a backend
Tensors = Sequence[Tensor | None]  # input, weight, bias, incoming gradient

_UNGUARDED = Decision("torch", None, "no guard is on")


def is_settled(asked: Request) -> bool:
    """Whether this call goes to torch, and nobody wants to see its result."""
    if asked in state.settled:
        return True
    owed = family(asked.call) in state.owed
    if (
        state.guards
        and not owed
        and asked.call.grad_output is None
        and (asked.safe.rule or asked.gradients_at_risk)
    ):
        state.owed[family(asked.call)] = state.guards[-1]
    if _wants_check(asked) or _decide(asked, owed).backend != "torch":
        return False
    if len(state.settled) >= MAX_KINDS:
        state.unsettle()
    state.settled.add(asked)
    return True


def route(asked: Request, tensors: Tensors, compute: Compute) -> Tensor:
    """``compute`` must leave the operands as they are, since it may run more than once."""
    debtor = state.owed.get(family(asked.call)) if torch._C._current_graph_task_id() >= 0 else None
    decision = _decide(asked, debtor is not None)
    result = compute(decision.backend)
    if _wants_check(asked):
        if result.is_cuda and torch.cuda.is_current_stream_capturing():
            cannot_cover("a call that first runs while a CUDA graph is captured cannot be checked")
        else:
            decision, result = _check(asked, tensors, compute, decision, result)
    if decision.backend != "torch":
        for guard in state.guards or filter(None, [debtor]):
            guard.count(asked, decision)
    return result


def _decide(asked: Request, owed: bool) -> Decision:
    if not (state.guards or owed):
        return _UNGUARDED
    known = state.verified.get(asked)
    if known and known.rule:
        return known
    return asked.fastest if any(guard.fast for guard in state.guards) else asked.safe


def _verifying(asked: Request) -> bool:
    return any(guard.verify for guard in state.guards) and asked not in state.verified


def _wants_check(asked: Request) -> bool:
    wanted = _verifying(asked) or any(not audit.has_seen(asked) for audit in state.audits)
    if wanted and asked.call.input.dtype not in FLOATS:
        cannot_cover(f"results in {asked.call.input.dtype} are not checked")
        return False
    return wanted


def _check(
    asked: Request, tensors: Tensors, compute: Compute, decision: Decision, result: Tensor
) -> tuple[Decision, Tensor]:
    def judge(values: Tensor) -> oracle.Check:
        operands = oracle.Operands(*tensors)  # type: ignore[arg-type]
        with torch._C._DisableAutocast():
            return oracle.check_rounded(
                asked.call, operands, values, allows_tf32(asked.call.op, asked.device)
            )

    check = judge(result)
    for audit in state.audits:
        audit.record(asked, check, decision.backend)
    if not _verifying(asked):
        return decision, result
    if not check.ok:
        reason = f"the result of {decision.backend} was wrong: {check.summary()}"
        for backend in dict.fromkeys([asked.fallback, "split"]):
            if backend != decision.backend and judge(other := compute(backend)).ok:
                decision, result = Decision(backend, "verify", reason), other
                state.owed[family(asked.call)] = state.guards[-1]
                break
        outcome = (
            f"{decision.backend} takes it from now on"
            if decision.rule == "verify"
            else "no backend did better"
        )
        warnings.warn(f"repro: {asked.call}: {reason}; {outcome}", WrongResultWarning, stacklevel=2)
    state.verified[asked] = decision
    return decision, result
