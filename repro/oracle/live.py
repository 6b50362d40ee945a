"""Checks a call of a running model. Beyond ``checking``, it judges random fills and opaque operators."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from repro.internals.dispatcher import has_effects, tree_leaves
from repro.oracle import boxes, checking, effects, randomness
from repro.oracle.definitions import others
from repro.oracle.outcome import CannotCheck, Check
from repro.oracle.tally import Tally
from repro.records import Args, Call, signature

_NO_REFERENCE = "repro.register gives such an operator a reference and a cut"


def is_opaque(call: Call) -> bool:
    return checking.reference_for(call) is others.OPAQUE


def refusal(call: Call) -> str | None:
    """Why the call cannot be checked, as far as that is known before it runs."""
    if is_opaque(call):
        return None if _may_run_again(call) else f"it is opaque, and may not run again: {_NO_REFERENCE}"
    if checking.is_random(call):
        return None if _draws_alike(call) else "its result is random"
    try:
        checking.sums_of(call)
    except CannotCheck as error:
        return str(error)
    return checking.reference_for(call).unchecked(call)


class Judge:
    """Made before a call that ``refusal`` allows, since that may change its arguments or the random state."""

    def __init__(self, call: Call) -> None:
        self._random_state = effects.generator_states(call) if is_opaque(call) else None
        # A random fill does not read what it overwrites.
        self.before = call if checking.is_random(call) else effects.snapshot(call)

    def __call__(self, outputs: Sequence[Any]) -> Check:
        call = self.before
        if self._random_state is not None:
            if not all(map(torch.equal, self._random_state, effects.generator_states(call))):
                raise CannotCheck(f"it is opaque, and draws random numbers: {_NO_REFERENCE}")
            return _check_rows(call, outputs)
        if not checking.is_random(call):
            return checking.check(call, outputs)
        if call.family != "native_dropout":
            return randomness.check_draws(outputs[0])
        p, (kept, mask) = 0 if call.args.train is False else call.args.p, outputs
        args = Args(grad_output=call.args.input, mask=mask, scale=1 / (1 - p) if p < 1 else 0.0)
        return randomness.check_draws(mask) and checking.check(
            Call("aten.native_dropout_backward", args), [kept]
        )


def _draws_alike(call: Call) -> bool:
    """Whether every element is drawn from one distribution, which no tensor sets."""
    tensors = {name: x for name, x in call.args.items() if isinstance(x, Tensor)}
    fills = len(tensors) == 1 and call.op.split(".")[1].endswith("_") and others.is_elementwise(call.op)
    return call.family == "native_dropout" or (fills and not call.args.input.is_complex())


def _may_run_again(call: Call) -> bool:
    """Only a pure function of floats: integers may be offsets, and any operator may hide a collective."""
    own, values = signature.of(call.op), tree_leaves(dict(call.args))
    distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    plain = all(
        x.is_floating_point() if isinstance(x, Tensor) else isinstance(x, int | float | None) for x in values
    )
    return plain and not (
        distributed or own.schema.is_mutable or has_effects(own.operator) or checking.is_random(call)
    )


def _check_rows(call: Call, outputs: Sequence[Any]) -> Check:
    """If the first rows of the results come from the same rows of the arguments alone, then all rows must."""
    unknown = CannotCheck(f"it is opaque, and does not work row by row: {_NO_REFERENCE}")
    results = signature.tensors_of(outputs)
    rows = len(results[0]) if results and results[0].dim() else 0
    cut = {name: x for name, x in call.args.items() if isinstance(x, Tensor) and x.shape[:1] == (rows,)}
    if not cut or any(x.shape[:1] != (rows,) for x in results):
        raise unknown
    longest = max(math.prod(x.shape[1:]) for x in (*results, *cut.values()))
    step = min(max(boxes.slab(results[0].device) // max(longest, 1), 1), rows // 16) or 1
    tallies = [Tally(tuple(x.shape), exact=False) for x in results]
    for number, start in enumerate([1, *range(0, rows, step)]):
        piece = slice(start, min(start + step, rows))
        try:
            parts = signature.tensors_of(
                signature.of(call.op)(call.args.but(**{k: x[piece] for k, x in cut.items()}))
            )
        except Exception as error:
            raise unknown from error
        if [x.shape for x in parts] != [x[piece].shape for x in results]:
            raise unknown
        for part, result, tally in zip(parts, results, tallies, strict=True):
            got, right = result[piece].double(), part.double()
            share = torch.finfo(part.dtype).eps ** 0.5 if part.is_floating_point() else 0
            largest = float(right.abs().nan_to_num(0, 0).max()) if right.numel() else 0
            wrong = ~torch.isclose(got, right, share, share * largest, equal_nan=True)
            if number < 3 and (wrong.any() or not right.any()):  # these rows lie far below any limit
                raise unknown
            tally.add((piece, *boxes.whole(part.shape[1:])), wrong, got, right)
    checks = [each.check() for each in tallies]
    return next((each for each in checks if not each.ok), checks[0])
