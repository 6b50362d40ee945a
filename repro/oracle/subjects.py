"""From a call and its reference to the formula that ``judging`` compares its results with."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from repro.internals.dispatcher import tree_map_only
from repro.oracle import cuts, effects
from repro.oracle.definitions.others import by_itself
from repro.oracle.interpreter import Interpreter
from repro.oracle.judging import Formula, Subject
from repro.oracle.slabwise import Slabwise
from repro.oracle.table import Reference
from repro.records import Args, Call, Cut, signature

UNCUT = 2**21  # elements of the largest tensor, up to which a reference's function gets the whole call


def subject_of(call: Call, outputs: Sequence[Any], reference: Reference) -> Subject:
    outputs, roundings = reference.comparable(call, outputs), reference.roundings_of(call)
    tensors = signature.tensors_of([*call.args.values(), *outputs])
    if not roundings and len({x.dtype for x in tensors if x.is_floating_point()}) > 1:
        roundings = 1  # it casts what it moves
    judged = [call.family] if reference.judged is None else reference.judged
    if reference.definition and reference.where(call.args):
        formula: Formula = functools.partial(reference.definition, call.family)
    else:
        formula = _on_slabs(call, outputs, reference, tensors, Interpreter(judged))
    return Subject(formula, call.args, outputs, judged, roundings)


def _widened(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype.is_floating_point else torch.complex128 if dtype.is_complex else dtype


def _on_slabs(
    call: Call, outputs: Sequence[Any], reference: Reference, tensors: Sequence[Tensor], trials: Interpreter
) -> Formula:
    def function(slabs: Args) -> Any:
        device = [*signature.tensors_of(slabs), *tensors][0].device
        blanks = tree_map_only(Tensor, lambda x: torch.empty(0, dtype=_widened(x.dtype), device=device), outs)
        args = Args(tree_map_only(torch.dtype, _widened, {**slabs, **blanks}))
        return (reference.function or by_itself)(Call(call.op, args))

    outs, reading = {name: call.args[name] for name in effects.outs(call)}, effects.without_outs(call)
    cut = None
    if max((x.numel() for x in tensors), default=0) * reference.temporaries > UNCUT:
        cut = reference.cut(reading)
        if not cut:
            with trials:
                cut = cuts.by_trial(function, reading.args, outputs, reference.suggested_cut(reading))
    promotes = _promotes_integers(reading, outputs)
    slabwise = Slabwise(
        function, cut or Cut(*[()] * len(outputs)), reference.on_cpu, reference.temporaries, promotes
    )
    return lambda args, evaluation: slabwise(effects.without_outs(Call(call.op, args)).args, evaluation)


def _promotes_integers(call: Call, outputs: Sequence[Any]) -> bool:
    """As ``sin`` does. Given integers, its reference would compute in float32."""
    given = [x for x in call.args.values() if isinstance(x, Tensor)]
    return (
        call.op.startswith("aten.")
        and torch.Tag.pointwise in signature.of(call.op).operator.tags
        and not any(x.is_floating_point() or x.is_complex() or x.dtype is torch.bool for x in given)
        and outputs[0].is_floating_point()
    )
