"""One run of one call on exact inputs, and its check. This is the child's side of ``runner.py``.

Errors are left to propagate: the parent knows from the last announced stage what they mean.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

import repro
from repro.cases import instruments
from repro.cases.functions import Compute, computation, reference_of
from repro.cases.target import Target
from repro.internals.dispatcher import tree_leaves
from repro.internals.threads import bypass
from repro.oracle import CannotCheck, Check, checking, effects, samples
from repro.oracle.bounds import FULL, TF32
from repro.oracle.inputs import distinct
from repro.oracle.table import Reference
from repro.process.worker import announce
from repro.records import Args, Call, Setup, Status, Trial
from repro.records.signature import tensors_of
from repro.reproducers import values
from repro.runtime.operation import operation_for
from repro.runtime.planner import describe
from repro.system import timing

Outputs = Sequence[Any]  # what a call has returned and written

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
    place = torch.device(device)
    if refusal := begin(setup, place):
        return refusal, None
    call, free = inputs_of(replace(setup, real=setup.real or rounding), place), instruments.free_bytes(place)
    with setup.flags.applied():
        if not setup.values:
            forward = operation_for(call.op).after_forward
            call = forward(call, lambda x: computation(describe(x), target)(x.args))
        if setup.compile_mode:
            announce(stage="compile")
            torch.compiler.reset()
            compute = torch.compile(compute, mode=setup.compile_mode, dynamic=False)
            compute(effects.snapshot(call).args)
        before = effects.snapshot(call)
        watching: Any = instruments.profiler(place) if kernels else contextlib.nullcontext()
        with instruments.peak_memory(place) as peak, watching as profile:
            announce(stage="call")
            result = compute(call.args)
            instruments.synchronize(place)
            held = peak()
        announce(stage="check")
        trial, check = judge(setup, target, before, effects.outputs(call, result), quick, rounding)
        results = sum(x.nbytes for x in tree_leaves(result) if isinstance(x, torch.Tensor))
        extra = None if held is None or check is None else max(held - results, 0)
        names = instruments.kernel_names(profile, place) if kernels else ()
        trial = replace(trial, extra_bytes=extra, free_bytes=free, kernels=names)
        if not repeats:  # an operand may be among the results
            spoil(result)
        del result
        if repeats:
            announce(stage="call")
            _randomize(call.args, setup.seed)
            milliseconds, spread = timing.timed(lambda: compute(call.args), place, repeats)
            trial = replace(trial, milliseconds=milliseconds, spread=spread)
    return trial, check


def begin(setup: Setup, place: torch.device) -> Trial | None:
    """Get the device ready. If the setup does not fit there, the trial says so."""
    announce(stage="inputs")
    if place.type == "cuda":
        torch.cuda.set_device(place.index or 0)
    instruments.cap_memory(place, setup.memory)
    needed, free = setup.call.stored.bytes + _ORACLE_BYTES, instruments.free_bytes(place)
    if needed <= free:
        return None
    detail = f"its tensors need {needed / 2**30:.3g} GiB, and {free / 2**30:.3g} GiB are free"
    return Trial(Status.OUT_OF_MEMORY, detail, free_bytes=free, stage="inputs")


def spoil(result: Any) -> None:
    """Overwrite a result before it is freed, or a later kernel that skips elements may find right ones."""
    with bypass(), torch.no_grad():
        for x in tree_leaves(result):
            if isinstance(x, torch.Tensor) and x.is_cuda and x.layout == torch.strided:
                x.new_empty(0, dtype=torch.uint8).set_(x.untyped_storage()).fill_(_SPOILED)


def inputs_of(setup: Setup, device: torch.device) -> Call:
    """The call with its values, which depend on nothing but the setup."""
    with bypass():
        call = samples.sample(setup.call, device, setup.seed, {each.name: each.value for each in setup.near})
        operation_for(call.op).prepare(call, setup.seed)
        args = call.args
        if setup.values:
            values.load(call, setup.values)
        elif setup.real and setup.is_exact:
            _randomize(args, setup.seed)
        elif setup.real:  # these values may have been made to fit each other, so only their last bits change
            torch.manual_seed(setup.seed)
            for x in (distinct(x) for x in tensors_of(args) if x.is_floating_point() and x.itemsize > 1):
                x.mul_(torch.empty_like(x).uniform_(1 - 2**-8, 1 + 2**-8))
        if setup.scale != 1:
            distinct(tensors_of(args)[0]).mul_(setup.scale)
    return call


def _randomize(operands: Args, seed: int) -> None:
    torch.manual_seed(seed)
    for tensor in operands.values():
        if isinstance(tensor, torch.Tensor) and tensor.is_floating_point():
            elements = tensor.untyped_storage().nbytes() // tensor.element_size()
            tensor.as_strided((elements,), (1,), 0).normal_()


def judge(
    setup: Setup, target: Target, call: Call, outputs: Outputs, quick: bool = False, rounding: bool = False
) -> tuple[Trial, Check | None]:
    """``call`` has the inputs as they were before the call."""
    with bypass():
        reference, real = reference_of(setup.call, target), setup.real or rounding or bool(setup.values)
        if problem := _wrong_form(setup, target, call, outputs, reference):
            return Trial(Status.WRONG, problem), None
        try:
            if real or reference:
                check = checking.check(call, outputs, reference, quick and not real)
            else:
                check = checking.check_sample(call, outputs, quick)
        except CannotCheck:
            if setup.is_exact or not (target.function or target.backend == "native"):
                raise
            # torch's kernel is not on trial, so it may be the reference.
            trusting = replace(reference or checking.reference_for(call), judged=())
            check = checking.check(call, outputs, trusting)
        detail, sums = check.summary(), real and not reference and checking.sums_of(call)
        if rounding and sums:
            detail = _rounding_summary(check, checking.check_sums(call, outputs[0], FULL))
        tf32 = setup.real and not check.ok and sums and checking.check_sums(call, outputs[0], TF32).ok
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
    setup: Setup, target: Target, call: Call, outputs: Outputs, reference: Reference | None
) -> str | None:
    result = outputs[0] if outputs else None
    if not any(isinstance(each, torch.Tensor) for each in outputs):
        return f"the result is {type(result).__name__}, expected a tensor"
    if not isinstance(result, torch.Tensor) or not (setup.is_exact or target.function):
        return None
    expected = checking.expected_form(call, reference)
    if setup.is_exact and not reference:
        expected = *expected, call.args.input.device
    pairs = zip((tuple(result.shape), result.dtype, result.device), expected, strict=False)
    return next((f"the result has {mine}, expected {right}" for mine, right in pairs if mine != right), None)


def _rounding_summary(allowed: Check, strict: Check) -> str:
    if not allowed.ok or strict.ok or math.isinf(strict.max_error):
        return allowed.summary()
    return (
        f"{100 * strict.fraction:.3g}% of the values are off by more than float32 rounds, by "
        f"{strict.max_error:.2g} at most, and all are within TF32's rounding: that is no fault"
    )
