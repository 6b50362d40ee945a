"""Comparing every element of any operator's results with a formula, a slab at a time."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from repro.oracle import bias, boxes
from repro.oracle.boxes import Box
from repro.oracle.interpreter import Interpreter, Rounding
from repro.oracle.lazy import Evaluation, Lazy
from repro.oracle.outcome import CannotCheck, Check
from repro.oracle.tally import Tally
from repro.oracle.tolerance import Tolerance, mismatches
from repro.records import Args, TensorSpec

Formula = Callable[
    [Args, Evaluation], Sequence[Lazy | None]
]  # None for a result that holds no defined values

ON_HOST = 2**14  # elements; a call with no larger tensor is checked on the CPU, in numpy
_NOISY_RUNS = 12  # at most; they end when every element is explained
_ENOUGH_RUNS, _FEW = 5, 1e-3  # so many runs are enough, unless only this share of a box is left unexplained
_SMALL_ERROR = 1e-2


@dataclass(frozen=True)
class Subject:
    """A call that has run."""

    formula: Formula
    args: Args  # as they were before
    results: Sequence[Any]
    judged: Collection[str]  # the operators whose kernels the formula must not run
    roundings: float  # how often a fair kernel rounds one value to the result's dtype

    @property
    def tensors(self) -> list[Tensor]:
        return [x for x in tree_leaves([*self.args.values(), *self.results]) if isinstance(x, Tensor)]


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

    def __init__(self, subject: Subject, rounding: Rounding = Rounding()) -> None:  # noqa: B008
        largest = max(subject.tensors, key=Tensor.numel)
        self.interpreter = Interpreter(subject.judged, rounding)
        self.interpreter.distrusts_all = largest.numel() <= ON_HOST
        self.evaluation = Evaluation(
            largest.device, boxes.slab(largest.device), self.interpreter, subject.results
        )
        with self.interpreter:
            self.arrays = list(subject.formula(subject.args, self.evaluation))

    def once(self, array: Lazy | None, box: Box) -> Tensor:
        """A box, and nothing is kept for the next."""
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
        run, array = self.run, self.run.arrays[index]
        assert array is not None
        if run.evaluation.device.type == "cpu" and not run.interpreter.distrusts_all and not tally.found:
            self._recheck_in_numpy(index, box, got, tally)
            return
        self._explain(index, box, got, run.once(array, box), tally)

    def _recheck_in_numpy(self, index: int, box: Box, got: Tensor, tally: Tally) -> None:
        """The fault may be in another of torch's kernels, which the formula has used."""
        run, trial = self.run, Tally(tally.shape, exact=False)
        self._explain(index, box, got, run.once(run.arrays[index], box), trial)
        if trial.found:
            self.run = run = _Run(self._subject)
            run.interpreter.distrusts_all = True
            self._explain(index, box, got, run.once(run.arrays[index], box), tally)
            run.interpreter.distrusts_all = False

    def _explain(self, index: int, box: Box, got: Tensor, expected: Tensor, tally: Tally) -> None:
        """Tally the errors of a box that no fair way of rounding explains."""
        dtype, tolerance, array = got.dtype, self.tolerance, self.run.arrays[index]
        plain = self.run.interpreter.plain()
        assert array is not None
        if not _is_inexact(got):
            with plain:
                got = got.to(expected.device)
                wrong = got != expected.to(dtype)
            for _, other in self._other_answers(index, box, _NOISY_RUNS if not tally.found else 2):
                if not wrong.any():
                    return
                with plain:
                    wrong = wrong & (got != other.to(dtype))
            with plain:
                tally.add(box, wrong, got.double(), expected.to(dtype).double())
            return
        slack = 0 if array.slack is None else self.run.once(array.slack, box)
        with plain:
            got = self.run.evaluation.widen(got)
            expected = expected.to(got.dtype)
            samples = bias.sample(got), bias.sample(expected)
            allowed = expected.abs().nan_to_num(0, 0, 0) * tolerance.relative + slack
            allowed = allowed + tolerance.absolute(samples[1], dtype)
            wrong = mismatches(got, expected, allowed, dtype)
        own_share = tolerance.relative * np.abs(samples[1])
        fair = tolerance.floor(dtype) + (bias.sample(slack) if isinstance(slack, Tensor) else 0)
        steady = bias.steady_bias(*samples, bias.SHARE * own_share + fair, dtype)
        moves: list[np.ndarray] = []  # of the sample, under noise
        others = self._other_answers(index, box, _NOISY_RUNS if not tally.found else 2)
        while steady or wrong.any():
            if len(moves) >= _ENOUGH_RUNS and not 0 < int(wrong.count_nonzero()) <= _FEW * wrong.numel() + 8:
                break
            if (answer := next(others, None)) is None:
                break
            with plain:
                moved = (answer[1] - expected).abs().nan_to_num(math.inf, math.inf)
                moved = moved.masked_fill(answer[1] == expected, 0)
                wrong = wrong & mismatches(got, expected, allowed + 2 * moved, dtype)
                if answer[0] is not None and answer[0].float32_range:  # then a kernel may give anything
                    wrong = wrong & (moved <= allowed)
            if answer[0] is not None and answer[0].inputs:
                moves.append(bias.sample(moved))
            else:
                fair = fair + bias.sample(moved)
            sensitivity = np.maximum(own_share, np.mean(moves, 0)) if moves else own_share
            steady = steady and bias.steady_bias(*samples, bias.SHARE * sensitivity + fair, dtype)
        with plain:
            tally.add(box, wrong, got, expected, None if wrong.any() else steady)

    def _other_answers(self, index: int, box: Box, noisy: int) -> Iterator[tuple[Rounding | None, Tensor]]:
        """What fair kernels could give: with rounded scalars, in float32's range, and with noise."""
        if not self.tolerance.relative:  # it only picks values, and noise would break their ties
            return
        single = all(x.dtype not in (torch.float64, torch.complex128) for x in self._subject.tensors)
        for rounding in (None, *[Rounding(float32_range=True)] * single, *self.tolerance.noises(noisy)):
            if rounding not in self._other_runs:
                subject = self._subject if rounding else _with_rounded_scalars(self._subject)
                self._other_runs[rounding] = _Run(subject, rounding or Rounding())
            run = self._other_runs[rounding]
            if (array := run.arrays[index]) is not None and array.shape == self.run.arrays[index].shape:  # type: ignore[union-attr]
                yield rounding, run.once(array, box)


def _is_inexact(x: Tensor) -> bool:
    return x.is_floating_point() or x.is_complex()


def _with_rounded_scalars(subject: Subject) -> Subject:
    floats = [
        x.dtype for x in tree_leaves(dict(subject.args)) if torch.is_tensor(x) and x.is_floating_point()
    ]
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
