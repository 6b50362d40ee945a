"""Comparing every element of any operator's results with a formula, a slab at a time."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from repro.internals.dispatcher import tree_map_only
from repro.oracle import bias, cuts
from repro.oracle.boxes import Box
from repro.oracle.interpreter import Interpreter, Rounding
from repro.oracle.lazy import Evaluation, Lazy
from repro.oracle.outcome import CannotCheck, Check
from repro.oracle.table import Formula, Reference
from repro.oracle.tally import Tally
from repro.oracle.tolerance import Errors, Inequalities, Tolerance
from repro.records import Args, Call, TensorSpec
from repro.records.signature import tensors_of

ON_HOST = 2**14  # elements; a call with no larger tensor is checked on the CPU, in numpy
_PATIENCE, _PATIENCE_WITH_FEW = 4, 10  # noisy runs in a row that explain next to nothing
_FEW = 1e-3  # of the elements
_SMALL_ERROR = 1e-2


@dataclass(frozen=True)
class Subject:
    """A call that has run."""

    formula: Formula
    args: Args  # as they were before
    results: Sequence[Any]
    judged: Collection[str]  # the operators whose kernels the formula must not run
    roundings: float  # how often a fair kernel rounds one value to the result's dtype
    wide_scalars: bool = False

    @classmethod
    def of(cls, call: Call, outputs: Sequence[Any], reference: Reference) -> Subject:
        outputs, roundings = reference.comparable(call, outputs), reference.roundings_of(call)
        floats = {x.dtype for x in tensors_of([*call.args.values(), *outputs]) if x.is_floating_point()}
        if not roundings and len(floats) > 1:
            roundings = 1  # it casts what it moves
        judged = [call.family] if reference.judged is None else reference.judged
        if reference.definition and reference.where(call.args):
            formula: Formula = functools.partial(reference.definition, call.family)
        else:
            formula = cuts.on_slabs(call, outputs, reference, Interpreter(judged))
        return cls(formula, call.args, outputs, judged, roundings, reference.wide_scalars)

    @property
    def tensors(self) -> list[Tensor]:
        return tensors_of([*self.args.values(), *self.results])


@contextlib.contextmanager
def _giving_up() -> Iterator[None]:
    try:
        yield
    except (CannotCheck, torch.OutOfMemoryError):
        raise
    except Exception as error:  # any operator can come here, and the model's run must go on
        reason = (str(error) or repr(error)).splitlines()[0][:200]
        raise CannotCheck(f"it has no float64 reference: {reason}") from error


class _Run:
    """One evaluation of the formula."""

    def __init__(self, subject: Subject, rounding: Rounding = Rounding(), in_numpy: bool = False) -> None:  # noqa: B008
        largest = max(subject.tensors, key=Tensor.numel)
        self.interpreter = Interpreter(subject.judged, rounding, in_numpy or largest.numel() <= ON_HOST)
        self.evaluation = Evaluation(largest.device, self.interpreter, subject.results)
        with self.interpreter:
            self.arrays = list(subject.formula(subject.args, self.evaluation))

    def once(self, array: Lazy | None, box: Box) -> Tensor:
        """Compute one box, and free what was cached on the way."""
        assert array is not None
        with self.interpreter:
            values: Tensor = array.at(box)
        self.evaluation.latest.clear()
        return values


def overwrite(subject: Subject) -> None:
    """Put the formula's values in the place of the kernel's."""
    with _giving_up():
        run = _Run(subject)
        for result, array in zip(subject.results, run.arrays, strict=False):
            if isinstance(result, Tensor) and array is not None and result.numel():
                target = result.detach().view(array.shape)
                for box in array.pieces():
                    target[box].copy_(run.once(array, box))


def judge(subject: Subject, quick: bool = False, few_may_cancel: bool = False) -> Check:
    """The check of the first wrong result, or else of the first one. A ``quick`` one ends at a wrong slab.

    With ``few_may_cancel``, a rare small error is fair. Autograd's gradient of a formula has those: through
    the maximum that a softmax subtracts, one value of each row gets a long sum that should cancel.
    """
    subject = replace(subject, results=[x.detach() if torch.is_tensor(x) else None for x in subject.results])
    if not (sizes := [x.numel() for x in subject.results if x is not None]):
        return Check((0,))
    tensors = subject.tensors
    on_cpu, most = all(x.is_cpu for x in tensors), max(x.numel() for x in tensors)
    length = max(most // min(filter(None, sizes), default=1), *(n for x in tensors for n in x.shape), 1)
    tolerance = Tolerance.of((x.dtype for x in tensors), length, subject.roundings)
    with _giving_up():
        if most <= ON_HOST:
            args, results = tree_map_only(Tensor, Tensor.cpu, (dict(subject.args), subject.results))
            subject = replace(subject, args=Args(args), results=results)
        comparison = _Comparison(subject, tolerance)
        checks = comparison.checks(quick and not few_may_cancel)
        if few_may_cancel and 0 < max((each.fraction for each in checks), default=0) < _FEW:
            comparison.tolerance = replace(tolerance, relative=max(tolerance.relative, _SMALL_ERROR))
            checks = comparison.checks(quick)
    if wrong := [each for each in checks if not each.ok]:
        return wrong[0]
    if not checks and not any(sizes):
        return Check((0,))
    if not checks or (on_cpu and comparison.run.interpreter.used_judged_kernel):
        raise CannotCheck("only its own kernel could be its reference")
    return checks[0]


class _Comparison:
    def __init__(self, subject: Subject, tolerance: Tolerance) -> None:
        self._subject, self.tolerance, self.run = subject, tolerance, _Run(subject)
        self._other_runs: dict[Rounding | None, _Run] = {}

    def checks(self, quick: bool) -> list[Check]:
        found: list[Check] = []
        for index, (result, array) in enumerate(zip(self._subject.results, self.run.arrays, strict=False)):
            if result is None or array is None or (index and not result.numel()):
                continue
            found.append(replace(self._check(index, result, array, quick), output=index))
            if not found[-1].ok:
                break
        return found

    def _check(self, index: int, result: Tensor, array: Lazy, quick: bool) -> Check:
        if (size := result.numel()) != (right := math.prod(array.shape)):
            return Check((), 1, True, (), (), size, right, abs(size - right), counts=(1,))
        view = result.reshape(array.shape)
        tally, interpreter = Tally(array.shape, exact=not self.tolerance.relative), self.run.interpreter
        for box in array.pieces(order=TensorSpec.of(view).order) if size else ():
            with interpreter:
                right_so_far = self._is_plainly_right(view[box], array.at(box))
            if not right_so_far:
                self._look_closely(index, box, view[box], tally)
            if quick and tally.found:
                break
        self.run.evaluation.latest.clear()
        return _reshaped(tally.check(), tuple(result.shape))

    def _is_plainly_right(self, got: Tensor, expected: Tensor) -> bool:
        """The usual case, in few passes over memory."""
        if not _is_inexact(got):
            return not (got != expected.to(got.device, got.dtype)).any()
        tolerance, dtype = self.tolerance, got.dtype
        got = self.run.evaluation.widen(got) if got.itemsize == 1 else got.to(expected.device)
        if not tolerance.relative:
            return not (got != expected).any()
        expected = expected if _is_inexact(expected) else expected.double()
        worst = torch.sub((got - expected).abs(), expected.abs(), alpha=tolerance.relative).amax()
        sample = bias.sample(expected)
        fair = bias.SHARE * tolerance.relative * np.abs(sample) + tolerance.floor(dtype)
        within = float(worst) <= tolerance.absolute(sample, dtype)
        return within and not bias.steady_bias(bias.sample(got), sample, fair, dtype)

    def _look_closely(self, index: int, box: Box, got: Tensor, tally: Tally) -> None:
        if self.run.evaluation.device.type != "cpu" or self.run.interpreter.in_numpy or tally.found:
            self._explain(self.run, index, box, got, tally)
            return
        self._explain(self.run, index, box, got, trial := Tally(tally.so_far.shape, exact=False))
        if trial.found:  # the fault may be in another of torch's kernels, which the formula has used
            self._explain(_Run(self._subject, in_numpy=True), index, box, got, tally)

    def _explain(self, run: _Run, index: int, box: Box, got: Tensor, tally: Tally) -> None:
        """Tally the errors of a box that no fair way of rounding explains."""
        array, plain = run.arrays[index], run.interpreter.plain()
        assert array is not None
        expected, slack = run.once(array, box), None if array.slack is None else run.once(array.slack, box)
        errors: Errors | Inequalities
        with plain:
            if _is_inexact(got):
                errors = Errors(run.evaluation.widen(got), got.dtype, expected, slack, self.tolerance)
                errors.allow_overflow(map(self.tolerance.may_overflow, tensors_of(self._subject.args)))
            else:
                errors = Inequalities(got.to(run.evaluation.device), expected)
        idle = 0  # noisy runs since one has explained something
        for rounding in self._roundings():
            count = errors.count
            # A few errors may be fair ones that noise meets by chance. Many are a fault.
            patience = _PATIENCE_WITH_FEW if 0 < count <= _FEW * got.numel() + 8 else _PATIENCE
            if not (count or errors.bias) or idle >= (2 if tally.found else patience):
                break
            other = self._other_run(rounding)
            if (own := other.arrays[index]) is not None and own.shape == array.shape:
                answer = other.once(own, box)
                with plain:
                    errors.allow(answer, rounding)
            idle = idle + bool(rounding and rounding.inputs) if errors.count >= 0.9 * count else 0
        with plain:
            errors.add_to(tally, box)

    def _roundings(self) -> Iterator[Rounding | None]:
        """How fair kernels could differ: with rounded scalars, in float32's range, and by noise."""
        if self.tolerance.relative:  # else it only picks values, and noise would break their ties
            yield None
            if all(x.dtype not in (torch.float64, torch.complex128) for x in self._subject.tensors):
                yield Rounding(float32_range=True)
            yield from self.tolerance.noises()

    def _other_run(self, rounding: Rounding | None) -> _Run:
        """A run with this rounding. The first few are cached, since later boxes reuse their reductions."""
        if rounding in self._other_runs:
            return self._other_runs[rounding]
        run = _Run(self._subject, rounding) if rounding else _Run(_with_rounded_scalars(self._subject))
        if len(self._other_runs) < 2 + _PATIENCE:
            self._other_runs[rounding] = run
        return run


def _is_inexact(x: Tensor) -> bool:
    return x.is_floating_point() or x.is_complex()


def _with_rounded_scalars(subject: Subject) -> Subject:
    floats = [x.dtype for x in tensors_of(subject.args) if x.is_floating_point()]
    floats = [dtype for dtype in floats if dtype.itemsize >= 4 or not subject.wide_scalars]
    dtype = min(floats, key=lambda each: each.itemsize, default=torch.float32)
    args = tree_map_only(float, lambda x: torch.tensor(x, device="cpu").to(dtype).item(), dict(subject.args))
    return replace(subject, args=Args(args))


def _reshaped(check: Check, shape: tuple[int, ...]) -> Check:
    """With indices into the result itself, where the formula has another view of it."""
    if shape == check.shape:
        return check
    steps = TensorSpec.dense(check.shape, "").strides
    first, last = (
        None if at is None else tuple(map(int, np.unravel_index(int(np.dot(at, steps)), shape)))
        for at in (check.first, check.last)
    )
    return replace(check, shape=shape, first=first, last=last, cell=shape, counts=(check.wrong,))
