"""One run of one call on exact inputs, and its check. This is the child's side of ``runner.py``.

Errors are left to propagate: the parent knows from the last announced stage what they mean.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any
from unittest import mock

import torch

import repro
from repro.cases import instruments
from repro.cases.functions import Compute, computation, judge_of, operation_of
from repro.cases.target import Target
from repro.internals.dispatcher import tree_leaves
from repro.internals.threads import bypass
from repro.oracle import CannotCheck, Check
from repro.oracle.bounds import FULL, TF32
from repro.oracle.inputs import distinct
from repro.process.worker import announce
from repro.records import Args, Call, Op, Setup, Status, Trial
from repro.runtime.contractions import SumOfProducts
from repro.runtime.operation import Declined, Operation, Task
from repro.runtime.operator import Operator, tensors_of
from repro.runtime.plan import describe
from repro.system import timing

_ORACLE_BYTES = 2**27
_SPOILED = 0x5A  # in every byte, this is a large number of any dtype


def run(setup: Setup, device: str, target: Target, **options: Any) -> Trial:
    with repro.guard() if target.backend == "guard" else contextlib.nullcontext():
        return observe(setup, device, computation(setup.call, target), target=target, **options)[0]


def observe(
    setup: Setup,
    device: str,
    compute: Compute,
    *,
    repeats: int = 0,
    kernels: bool = False,
    quick: bool = False,
    rounding: bool = False,
    target: Target = Target(),  # noqa: B008 (it is frozen)
) -> tuple[Trial, Check | None]:
    """Run ``compute`` and judge its result.

    ``repeats`` more runs are timed, on random normal inputs. A ``quick`` check stops at the first
    wrong values. With ``rounding`` the result that is judged comes from random normal inputs too.
    """
    call, place = setup.call, torch.device(device)
    announce("inputs")
    if place.type == "cuda":
        torch.cuda.set_device(place.index or 0)
    instruments.cap_memory(place, setup.memory)
    needed, free = call.bytes + _ORACLE_BYTES, instruments.free_bytes(place)
    if needed > free:
        detail = f"its tensors need {needed / 2**30:.3g} GiB, and {free / 2**30:.3g} GiB are free"
        return Trial(Status.OUT_OF_MEMORY, detail, free_bytes=free, stage="inputs"), None
    operation, operands = operation_of(call.op), inputs_of(replace(setup, real=setup.real or rounding), place)
    free = instruments.free_bytes(place)
    task = Task(call.op, operands)
    with setup.flags.applied():
        operands = operation.after_forward(task, lambda each: computation(describe(each), target)(each.args))
        task = Task(call.op, operands)
        if setup.compile_mode:
            announce("compile")
            torch.compiler.reset()
            compute = torch.compile(compute, mode=setup.compile_mode, dynamic=False)
            compute(operation.snapshot(task).args)
        before = operation.snapshot(task)
        watching: Any = instruments.kernel_names(place) if kernels else contextlib.nullcontext([])
        with instruments.peak_memory(place) as peak, watching as names:
            announce("call")
            result = compute(operands)
            instruments.synchronize(place)
            held = peak()
        announce("check")
        trial, check = judge(setup, target, before, operation.outputs(task, result), quick, rounding)
        results = sum(x.nbytes for x in tree_leaves(result) if isinstance(x, torch.Tensor))
        extra = None if held is None or check is None else max(held - results, 0)
        trial = replace(trial, extra_bytes=extra, free_bytes=free, kernels=tuple(names))
        if not repeats:  # an operand may be among the results
            spoil(result)
        del result
        if repeats:
            announce("call")
            _randomize(operands, setup.seed)
            milliseconds, spread = timing.timed(lambda: compute(operands), place, repeats)
            trial = replace(trial, milliseconds=milliseconds, spread=spread)
    return trial, check


def spoil(result: Any) -> None:
    """Before it is freed, so that a later kernel which skips elements does not find right ones there."""
    with bypass(), torch.no_grad():
        for x in tree_leaves(result):
            if isinstance(x, torch.Tensor) and x.is_cuda and x.layout == torch.strided:
                x.new_empty(0, dtype=torch.uint8).set_(x.untyped_storage()).fill_(_SPOILED)


def inputs_of(setup: Setup, device: torch.device) -> Args:
    """They depend on nothing but the setup."""
    operation = operation_of(setup.call.op)
    with bypass():
        args = operation.inputs(
            setup.call, device, setup.seed, {each.name: each.value for each in setup.near}
        )
        if setup.real and isinstance(setup.call.op, Op):
            _randomize(args, setup.seed)
        elif setup.real:  # these values may have been made to fit each other, so only their last bits change
            torch.manual_seed(setup.seed)
            for x in (distinct(x) for x in tensors_of(args) if x.is_floating_point() and x.itemsize > 1):
                x.mul_(torch.empty_like(x).uniform_(1 - 2**-8, 1 + 2**-8))
        if setup.scale != 1:
            distinct(tensors_of(args)[0]).mul_(setup.scale)
    return args


def _randomize(operands: Args, seed: int) -> None:
    torch.manual_seed(seed)
    for tensor in operands.values():
        if isinstance(tensor, torch.Tensor) and tensor.is_floating_point():
            elements = tensor.untyped_storage().nbytes() // tensor.element_size()
            tensor.as_strided((elements,), (1,), 0).normal_()


def judge(
    setup: Setup,
    target: Target,
    task: Task,
    outputs: Sequence[Any],
    quick: bool = False,
    rounding: bool = False,
) -> tuple[Trial, Check | None]:
    """``task`` has the inputs as they were before the call."""
    with bypass():
        operation = judge_of(setup.call, target)
        if problem := _wrong_form(operation, setup.call, task, outputs, target):
            return Trial(Status.WRONG, problem), None
        real = setup.real or rounding
        try:
            check = (
                operation.check(task, outputs) if real else operation.check_own_inputs(task, outputs, quick)
            )
        except CannotCheck:
            if not (isinstance(operation, Operator) and (target.function or target.backend == "native")):
                raise
            with mock.patch.object(operation, "judged", lambda _: set()):  # torch's kernel is not on trial
                check = operation.check(task, outputs)
        detail = check.summary()
        if rounding and isinstance(operation, SumOfProducts):
            detail = _rounding_summary(check, operation.check(task, outputs, FULL))
        tf32 = (
            setup.real
            and not check.ok
            and isinstance(operation, SumOfProducts)
            and operation.check(task, outputs, TF32).ok
        )
    if check.only_rounding:
        detail = f"every value rounds to the right integer (off by {check.max_error:.2g} at most)"
    if check.ok or check.only_rounding:
        return Trial(Status.RIGHT, detail, wrong_fraction=0.0), check
    if quick:
        detail = f"the value at {check.first} is {check.got:.6g} instead of {check.expected:.6g}"
    if tf32:
        detail += "; all values are within TF32's rounding, but TF32 is off"
    fraction = None if quick else check.fraction
    return Trial(Status.WRONG, detail, fraction, check.first, last_wrong=check.last), check


def _wrong_form(
    operation: Operation, call: Call, task: Task, outputs: Sequence[Any], target: Target
) -> str | None:
    result = outputs[0] if outputs else None
    if not any(isinstance(each, torch.Tensor) for each in outputs):
        return f"the result is {type(result).__name__}, expected a tensor"
    expected: Sequence[Any] = ()
    if isinstance(call.op, Op) and not target.reference:
        expected = call.result_shape[bool(task.args.summed) :], task.args.input.dtype, task.args.input.device
    elif target.function and isinstance(operation, Operator) and isinstance(result, torch.Tensor):
        with contextlib.suppress(Declined, IndexError, AttributeError):  # not every operator can say
            right = operation.on_meta(task)[0]
            expected = (tuple(right.shape), right.dtype)[: 1 if target.reference else 2]
    found = (tuple(result.shape), result.dtype, result.device) if expected else ()  # type: ignore[union-attr]
    pairs = zip(found, expected, strict=False)
    return next((f"the result has {mine}, expected {right}" for mine, right in pairs if mine != right), None)


def _rounding_summary(allowed: Check, strict: Check) -> str:
    if not allowed.ok or strict.ok or math.isinf(strict.max_error):
        return allowed.summary()
    return (
        f"{100 * strict.fraction:.3g}% of the values are off by more than float32 rounds, by "
        f"{strict.max_error:.2g} at most, and all are within TF32's rounding: that is no fault"
    )
