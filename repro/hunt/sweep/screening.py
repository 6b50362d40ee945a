"""Running one probe. This is the child's side of the sweep.

A check against float64 takes most of a second at 2^32 elements. So where it can, a large call gets the
inputs of a small one, repeated. The small results are checked against float64, and every element of the
large ones must repeat them. Any other outcome is left to the usual check, on inputs of its own.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

import repro
from repro.cases import instruments, trial
from repro.cases.functions import computation
from repro.cases.target import Target
from repro.hunt.journal import Plan
from repro.hunt.sweep.probes import Probe
from repro.internals.threads import bypass
from repro.oracle import CannotCheck, checking, effects, inputs
from repro.oracle.tolerance import Tolerance
from repro.process.worker import announce
from repro.records import Args, Call, Setup, Status, TensorSpec, Trial
from repro.records.signature import tensors_of
from repro.runtime.settings import override

_SLAB = 2**27  # elements that are written or compared at once, so that no large kernel has a part in that


def choose(probe: Probe, device: str) -> int | str:
    """The first of the probe's dtypes that torch has a kernel for, or its last refusal."""
    for number, (small, _) in enumerate(probe.choices):
        try:
            computation(small.call, Target())(trial.inputs_of(small, torch.device(device)).args)
        except (RuntimeError, TypeError, IndexError) as error:
            refusal = str(error).splitlines()[0]
        else:
            return number
    return refusal


def run(small: Setup, large: Sequence[Setup], periodic: bool, plan: Plan, imposed: Any) -> tuple[int, Trial]:
    """How many of the large calls were right, and the last one's trial. ``imposed`` is for ``override``."""
    device, target, outcome = plan.device, plan.target, Trial(Status.NOT_RUN)
    imposed = imposed | {"checks": False}  # else the guard would mend the very faults that this looks for
    with override(**imposed), repro.guard() if target.backend == "guard" else contextlib.nullcontext():
        pattern = _Pattern(small, torch.device(device), target) if periodic else None
        for number, setup in enumerate(large):
            announce(progress=number)
            if pattern and pattern.is_right and pattern.repeats_in(setup):
                outcome = Trial(Status.RIGHT, "it repeats the results of a small call", 0.0)
                continue
            compute = computation(setup.call, target)
            outcome = trial.observe(setup, device, compute, target=target, quick=True)[0]
            if outcome.status is not Status.RIGHT:
                return number, outcome
    return len(large), outcome


class _Pattern:
    """A small call's inputs and results. They are of use only if it ``is_right``."""

    def __init__(self, setup: Setup, device: torch.device, target: Target) -> None:
        call = trial.inputs_of(setup, device)
        args, self._device, self._target = call.args, device, target
        scatters = any(name in args for name in ("src", "source", "values", "value")) and "query" not in args
        with bypass():
            for index in tensors_of([args.get("index"), args.get("indices")]) if scatters else ():
                index.copy_(index.argsort())  # of two values for one place, either may win
            before = effects.snapshot(call)
        results = effects.outputs(call, computation(setup.call, target)(args))
        self.is_right = True  # with no reference, its own results are all there is
        with bypass(), contextlib.suppress(CannotCheck):
            self.is_right = checking.check(before, results).ok
        self._before, self._results = before.args, _defined(call, results) if self.is_right else ()

    def repeats_in(self, setup: Setup) -> bool:
        announce(stage="inputs")
        described, repeats = setup.call.args, False
        try:
            with bypass():
                args = Args({key: self._repeated(x, described.get(key)) for key, x in self._before.items()})
        except _NoRepetition:
            return False
        announce(stage="call")
        call = Call(setup.call.op, args)
        results = effects.outputs(call, computation(setup.call, self._target)(args))
        instruments.synchronize(self._device)
        announce(stage="check")
        with bypass(), contextlib.suppress(_NoRepetition):
            pairs = zip(_defined(call, results), self._results, strict=True)
            repeats = all(_repeats(large, small) for large, small in pairs if isinstance(small, Tensor))
        trial.spoil(results)
        return repeats

    def _repeated(self, small: Any, spec: Any) -> Any:
        if isinstance(small, list):
            return [self._repeated(item, own) for item, own in zip(small, spec or small, strict=True)]
        if not isinstance(small, Tensor):
            return small if spec is None or isinstance(spec, str) else spec
        if tuple(small.shape) == spec.shape:
            return small.clone() if small.is_contiguous() else small
        large = inputs.allocate(spec, self._device)
        if not spec.numel:
            return large
        stored = tuple(slice(None if step else 1) for step in large.stride())
        for part, period in _periods(large[stored], small[stored]):
            part.copy_(period)
        return large


def _defined(call: Call, results: Sequence[Any]) -> Sequence[Any]:
    return checking.reference_for(call).comparable(call, results)


class _NoRepetition(Exception):
    """A tensor of the large call is not a whole number of the small call's."""


def _periods(large: Tensor, small: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Slabs of the large tensor, each with a view of the small one that broadcasts to it."""
    dims = [dim for dim in range(small.dim()) if large.shape[dim] != small.shape[dim]]
    if not dims:
        yield large, small
        return
    if len(dims) > 1 or not small.numel() or large.shape[dims[0]] % small.shape[dims[0]]:
        raise _NoRepetition
    dim = dims[0]
    for part in large.unflatten(dim, (-1, small.shape[dim])).split(max(_SLAB // small.numel(), 1), dim):
        yield part, small.unsqueeze(dim)


def _repeats(large: Tensor, small: Tensor) -> bool:
    """Bit for bit, or else within a rounding or two, since a large call may add in another order."""
    if not large.numel() or not small.numel():
        return large.numel() == small.numel()
    order = TensorSpec.of(large).order
    large, small = large.permute(order), small.permute(order).contiguous()
    if not torch.stack([(part != period).any() for part, period in _periods(*_as_words(large, small))]).any():
        return True
    if not small.is_floating_point():
        return False
    relative = Tolerance.of([small.dtype], 1, roundings=0.25).relative
    margin = relative * float(small.abs().nan_to_num(0, 0, 0).float().mean())
    return all(torch.allclose(*pair, relative, margin, equal_nan=True) for pair in _periods(large, small))


def _as_words(large: Tensor, small: Tensor) -> tuple[Tensor, Tensor]:
    """The same bits as integers, which are as wide as the rows allow."""
    if large.is_complex():
        large, small = torch.view_as_real(large), torch.view_as_real(small)
    if large.dim() and large.is_contiguous() and large.shape[1:] == small.shape[1:] and not small.nbytes % 8:
        return large.view(-1).view(torch.int64), small.view(-1).view(torch.int64)
    bits = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[large.itemsize]
    return large.view(bits), small.view(bits)
