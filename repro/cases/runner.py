"""Running a case in a child process, and the verdict that follows. It needs no torch."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from repro.cases import script
from repro.cases.target import Target
from repro.process.child import Child, Ending, Environment, Reply
from repro.records import Case, PencilSetup, Result, Setup, Status, Trial, Verdict
from repro.system.loaded import Stack

TIMEOUT = 120.0  # seconds for one trial
TORCH = Target()

_SLOWDOWN_LIMIT = 5  # times the control's time for the same work
_EXTRA_MEMORY_LIMIT = 4  # times the call's own tensors, in extra memory
_LACKS_VALUES = (
    "it is right on made-up values, but the fault may need the real ones, which this case lacks; "
    "run again with --save-values"
)


def torch_child(environment: Environment | None = None) -> Child:
    """A child that has begun to import torch."""
    child = Child(environment, preload=["repro.cases.trial"])
    child.start()
    return child


def stack_of(child: Child, device: str) -> Stack:
    """What the child has loaded. A torch that kills it is reported as one that will not import."""
    reply = child.call("repro.system.loaded:stack", device, timeout=TIMEOUT)
    if reply.ok:
        return Stack(**vars(reply.value))
    python = str(child.environment.python or "") or None
    return Stack(executable=python, torch_error=reply.detail, gpu_error=reply.detail)


def failure(reply: Reply) -> Trial:
    """The ``Trial`` for a job that raised, crashed, timed out or ran out of memory."""
    raised = Status.REFUSED if reply.stage == "call" else Status.NOT_RUN
    status = raised if reply.ending is Ending.RAISED else Status(reply.ending.value)
    return Trial(status, reply.detail, stage=reply.stage or "inputs")


def is_refusal(trial: Trial) -> bool:
    """A user's function says with NotImplementedError that a call is not for it. Other errors are faults."""
    return trial.status is Status.REFUSED and trial.detail.startswith("NotImplementedError")


def run_trial(
    child: Child, setup: Setup | PencilSetup, device: str, target: Target, timeout: float, **options: Any
) -> Trial:
    """Run one trigger or control in the child. ``options`` are passed to ``trial.observe``."""
    if isinstance(setup, PencilSetup):
        reply = child.call("repro.cases.narrowed:run", setup, timeout, timeout=2 * timeout)
        return reply.value[0] if reply.ok else failure(reply)
    if not setup.is_exact:  # its check imports this, which takes seconds
        child.share("torch._dynamo")
    job = "repro.cases.programs:run" if setup.is_program else "repro.cases.trial:run"
    reply = child.call(job, setup, device, target, timeout=timeout, **options)
    return reply.value if reply.ok else failure(reply)


def obstacle(case: Case, stack: Stack, device: str, target: Target = TORCH) -> str | None:
    """Why the case cannot run there, if it cannot."""
    if case.trigger is None:
        return "only its notebook runs it"
    if stack.torch_error:
        return "torch does not import"
    if (case.function and not target.function) or (case.reference and not target.reference):
        options = f"--op {case.function}" + f" --reference {case.reference}" * bool(case.reference)
        return f"a case file never runs code; name the function yourself: repro check FILE {options}"
    if device.startswith("cuda") and not stack.has_gpu:
        return f"needs a GPU: {stack.gpu_error}" + "; `--device cpu` runs it here" * case.any_device
    if not device.startswith(case.device) and target == TORCH and not case.any_device:
        return f"it is a fault of torch on {case.device}, and the device is {device}"
    return None


def run_case(
    child: Child,
    case: Case,
    device: str | None = None,
    target: Target | None = None,
    timeout: float = TIMEOUT,
    repeats: int = 0,
) -> Result:
    """Run the trigger and the control, by default on the case's own kind of device and backend."""
    if isinstance(case, script.Script):
        return script.run(case, child.environment, stack_of(child, device or "cuda"), device, timeout)
    device, target = device or case.device, target or Target(case.backend)
    if target.function and not target.like:
        target = replace(target, like=case.like)
    stack = stack_of(child, device)
    if reason := obstacle(case, stack, device, target):
        return Result(case, Verdict.NOT_RUN, reason, stack, device, target.backend, function=target.function)
    options = {"repeats": repeats or 3 * (case.symptom == "slow"), "rounding": case.symptom == "rounding"}
    # The control goes first: a faulty kernel may write outside its result.
    control, trigger = (
        run_trial(child, setup, device, target, timeout, **options) if setup else None
        for setup in (case.control, case.trigger)
    )
    assert trigger is not None
    if trigger.status is Status.WRONG:
        child.renew()
    verdict, reason = judge(case, trigger, control)
    return Result(
        case, verdict, reason, stack, device, target.backend, trigger, control, function=target.function
    )


def judge(case: Case, trigger: Trial, control: Trial | None) -> tuple[Verdict, str]:
    """The verdict and its reason. An error or a hang counts as the fault only if the control is right."""
    status, in_call = trigger.status, trigger.stage == "call"
    control_is_right = control is not None and control.status is Status.RIGHT
    if status is Status.WRONG:
        return Verdict.AFFECTED, trigger.detail
    if status is Status.RIGHT:
        return _judge_right(case, trigger, control)
    if status is Status.CRASHED and trigger.stage in ("compile", "call", "check"):
        shown = control is None or control_is_right or bool(case.function)
    elif status is Status.OUT_OF_MEMORY:
        shown = case.symptom == "memory" and in_call and control_is_right
    elif status is Status.REFUSED and case.function:
        shown = not is_refusal(trigger)
    else:
        shown = in_call and control_is_right
    reason = trigger.detail if status is Status.NOT_RUN else str(trigger)
    return Verdict.AFFECTED if shown else Verdict.NOT_RUN, reason


def _judge_right(case: Case, trigger: Trial, control: Trial | None) -> tuple[Verdict, str]:
    if control is not None and control.status in (Status.WRONG, Status.CRASHED):
        return Verdict.AFFECTED, f"the trigger is right, but the control is {control}"
    if isinstance(case.trigger, Setup) and case.trigger.needs_values:
        return Verdict.NOT_RUN, _LACKS_VALUES
    affected, reason = False, trigger.detail
    if isinstance(case.trigger, Setup) and case.symptom == "memory" and trigger.extra_bytes is not None:
        affected = trigger.extra_bytes > _EXTRA_MEMORY_LIMIT * case.trigger.call.stored.bytes
        reason += f", with {trigger.extra_bytes / 2**30:.3g} GiB of extra memory"
    if isinstance(case.trigger, Setup) and case.symptom == "slow":
        time, control_time = trigger.milliseconds, control.milliseconds if control else None
        if not (isinstance(case.control, Setup) and time and control_time):
            return Verdict.NOT_RUN, f"the control gave no time to compare with: {control}"
        ratio = time / control_time * case.control.call.stored.work / max(case.trigger.call.stored.work, 1)
        affected = ratio > _SLOWDOWN_LIMIT
        reason = f"{time:.3g} ms, {ratio:.2g} times the control's time for the same work"
    return Verdict.AFFECTED if affected else Verdict.NOT_AFFECTED, reason
