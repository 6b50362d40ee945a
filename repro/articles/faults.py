"""What a notebook about one wrong call uses: show the call, run it, draw its errors, compare workarounds."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import repro.ops  # noqa: F401 (it fills the table)
from repro.articles import conv3d, error_map, page, pencils
from repro.articles.lab import Lab, Measurements
from repro.articles.ways import Way, compare, observe, workarounds
from repro.cases import runner
from repro.cases.functions import expression
from repro.cases.target import Target
from repro.oracle import Check
from repro.records import Case, Result, Setup, Status, TensorSpec
from repro.runtime.operation import operation_for


def show_as_torch(case: Case) -> None:
    """Print the case's call as plain PyTorch."""
    if not isinstance(case.trigger, Setup):
        return
    call = case.trigger.call
    lines = [f"{name} = {_as_torch(call.args[name], case.device)}" for name in dict(call.tensors())]
    lines += filter(None, [operation_for(call.op).function.source(call, "")])
    lines.append(f"y = {expression(call, Target())[1]}")
    if leaf := operation_for(call.op).function.gradient(call):
        lines.insert(-1, f"{leaf}.requires_grad_()")
        gradient = "grad_output" if call.is_backward else "torch.randn_like(y)"
        lines.append(f"torch.autograd.grad(y, {leaf}, {gradient})")
    print("\n".join(lines))


def _as_torch(value: object, device: str) -> str:
    if isinstance(value, TensorSpec):
        options = f"dtype=torch.{value.dtype}, device={device!r}"
        return f"torch.empty_strided({value.shape}, {value.strides}, {options})"
    return f"[{', '.join(_as_torch(x, device) for x in value)}]" if isinstance(value, tuple) else repr(value)


def reproduce(
    lab: Lab, case: Case, function: Callable[..., Any] | None = None
) -> tuple[Result, Check | None]:
    """Run a case and its control, and show both. The ``Check`` says where the result is wrong."""
    result, check = _run(lab, case, function)
    if case.name == conv3d.CASE_NAME and isinstance(case.trigger, Setup):
        page.say(conv3d.can_trigger(case.trigger.call)[1])
        result = conv3d.qualified(result, case.trigger.call)
    result = pencils.qualified(result)
    rows: list[tuple[object, object]] = [(case.trigger, result.trigger or "not run")] if case.trigger else []
    if result.control:
        rows.append((f"control: {case.difference}", result.control))
    page.table(("call", "result"), rows)
    if result.trigger is None:
        page.not_run(result.reason)
    return result, check


def _run(lab: Lab, case: Case, function: Callable[..., Any] | None) -> tuple[Result, Check | None]:
    device, way = lab.device_for(case), Way(function, case.backend)
    has_no_picture = case.symptom != "wrong" or runner.obstacle(case, lab.stack, device)
    if not isinstance(case.trigger, Setup) or has_no_picture or case.trigger.is_program:
        return lab.run(case), None
    control = observe(lab, case.control, way, device=device)[0] if isinstance(case.control, Setup) else None
    trigger, check = observe(lab, case.trigger, way, device=device)
    verdict, reason = runner.judge(case, trigger, control)
    return Result(case, verdict, reason, lab.stack, device, case.backend, trigger, control), check


def draw_result(result: Result, check: Check | None) -> None:
    """Draw where the result is wrong, or say why there is no picture."""
    if reason := _why_not_called(result):
        page.not_run(reason)
    elif result.trigger and result.trigger.status not in (Status.RIGHT, Status.WRONG):
        page.say(f"There is no picture, since the call gave no result ({result.trigger}).", "muted")
    else:
        error_map.draw(getattr(result.case.trigger, "call", None), check)


def compare_workarounds(lab: Lab, result: Result) -> Measurements:
    """Check and time the workarounds that apply to a result's case."""
    setup = result.case.trigger
    if reason := _why_not_called(result):
        page.not_run(reason)
    elif isinstance(setup, Setup) and setup.is_program:
        page.not_run("these workarounds are for one PyTorch call; for a compiled program, use the guard")
    elif not isinstance(setup, Setup):
        page.not_run("these workarounds are for one PyTorch call; notebook 05 has the one for this case")
    else:
        return compare(lab, setup, workarounds(setup), result.device)
    return ()


def _why_not_called(result: Result) -> str | None:
    return result.reason if result.trigger is None or result.trigger.status is Status.NOT_RUN else None
