"""Checking any operator against float64: a small call whole, and a large one on slices."""

from __future__ import annotations

import contextlib
import functools
import math
import random
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from repro.oracle import CannotCheck, Check, boxes
from repro.oracle.inputs import boundary_indices
from repro.oracle.interpreter import Interpreter, perturbed
from repro.oracle.tally import Tally
from repro.oracle.tolerance import Tolerance, mismatches
from repro.records import Args
from repro.runtime.labels import Cut
from repro.runtime.operation import Task
from repro.runtime.settings import overrides
from repro.runtime.split import Along, Axes, Box, Kernel, Labels, Tile, split

if TYPE_CHECKING:
    from repro.runtime.operator import Operator

SMALL = 2**21  # elements of the largest tensor, up to which every value is compared
MAX_SLICE = 2**27  # elements that a reference takes at once
_WHOLE = 16 * SMALL  # elements that a reference may compute on to compare every value
_SLICE = {"cpu": 2**18, "cuda": 2**22}
_RANDOM_SLICES = 3
_BOUNDARIES = 32  # of one tensor, which makes 64 GiB
_NOISY_RUNS = 4
_RARE, _SMALL_ERROR = 1e-3, 1e-2  # a share of the values, and a relative error
_TRIAL = 3  # places along an axis that may be a batch


@dataclass
class MarkedAxes(Axes):
    """With places that a check must not miss, since the values of indices make them special."""

    points: Sequence[Tile] = ()


class _Float64(Kernel):
    """Computes slabs with an operation's reference. ``noise`` is a relative error for what it loads."""

    def __init__(
        self, operation: Operator, task: Task, device: torch.device, noise: float, seed: int
    ) -> None:
        super().__init__(None, torch.float64, 8 * boxes.budget(device), nudge=(-1) ** seed if noise else 0)
        self._operation, self._task = operation, task
        self._noise, self._rng = noise, np.random.default_rng(seed)
        self.to_cpu = device.type == "cpu"

    def load(self, slab: Tensor) -> Tensor:
        slab = slab.detach().cpu() if self.to_cpu else slab.detach()
        dtype = (
            torch.complex128
            if slab.is_complex()
            else torch.float64
            if slab.is_floating_point()
            else slab.dtype
        )
        return perturbed(
            slab.to(dtype, copy=True, memory_format=torch.contiguous_format), self._noise, self._rng
        )

    def run(self, args: Args, in_place: bool = False) -> Sequence[Any]:
        def widened(dtype: torch.dtype) -> torch.dtype:
            return torch.float64 if dtype.is_floating_point else dtype

        outs = {name: self._task.args[name] for name in self._operation.outs(self._task)}
        outs = tree_map_only(Tensor, lambda x: torch.empty(0, dtype=widened(x.dtype), device="cpu"), outs)
        args = Args(tree_map_only(torch.dtype, widened, {**args, **outs}))
        return tree_leaves(self._operation.reference(Task(self._task.name, args)))


class _Reference:
    """One evaluation of a task in float64."""

    def __init__(
        self,
        operation: Operator,
        task: Task,
        outputs: Sequence[Any],
        noise: Tolerance | None = None,
        seed: int = 0,
    ) -> None:
        tensors = _tensors([*task.args.values(), *outputs])
        self.small = max(x.numel() for x in tensors) <= SMALL
        self._operation, self._task, self._outputs = operation, task, outputs
        self.interpreter = Interpreter(operation.judged(task), noise.step_noise if noise else 0.0, seed)
        device = torch.device("cpu") if self.small else max(tensors, key=Tensor.numel).device
        self.kernel = _Float64(operation, task, device, noise.input_noise if noise else 0.0, seed)
        self.slice = _SLICE.get(device.type, _SLICE["cpu"])

    @functools.cached_property
    def axes(self) -> Axes:
        operation, task = self._operation, self._operation.without_outs(self._task)
        with self.interpreter:
            if formula := operation.formula(task, self.kernel):
                return formula
        self.kernel.to_cpu, self.slice = True, _SLICE["cpu"]
        if not self.small and (axes := operation.axes(task) or self._probed_axes(task)):
            return axes
        elements = sum(x.numel() for x in _tensors([*task.args.values(), *self._outputs]))
        return Axes(
            {},
            [[None] * x.dim() if isinstance(x, Tensor) else None for x in self._outputs],
            lambda _, kernel: kernel.run(Args(tree_map_only(Tensor, kernel.load, dict(task.args)))),
            lambda _: [elements],
            torch.float64,
        )

    def _probed_axes(self, task: Task) -> Axes | None:
        """For an operator that names no axes: its leading dimensions, if a trial shows them to be a batch."""
        results = [x for x in self._outputs if x is not None]
        shape = max([*results, *_tensors([*task.args.values()])], key=Tensor.numel).shape
        fewest = next(n for n in range(len(shape) + 1) if math.prod(shape[n:]) <= self.slice)
        for count in range(fewest, 0, -1):

            def labels(x: Any, count: int = count) -> Any:
                batched = isinstance(x, Tensor) and x.shape[:count] == shape[:count]
                return [*range(count), *[None] * (x.dim() - count)] if batched else None

            operands = {name: labels(x) for name, x in task.args.items() if labels(x)}
            if operands and all(map(labels, results)):
                axes = Cut(*map(labels, self._outputs), **operands).axes(task.args)
                trial = _Reference(self._operation, task, self._outputs)
                with trial.interpreter:
                    if _are_independent(axes, trial.kernel):
                        return axes
        return None

    def evaluate(self, box: Box, tile: Tile, which: Sequence[int]) -> list[Any]:
        """These results in one box of the axes that they have, summed over all others."""
        axes, totals = self.axes, None
        with self.interpreter:
            for rest in axes.boxes(tile, [axis for axis in axes.extents if axis not in box]):
                parts = axes.compute(box | rest, self.kernel)
                parts = [parts[index] if index < len(parts) else None for index in which]
                totals = parts if totals is None else list(map(axes.combine, totals, parts))
        return totals or []


def _are_independent(axes: Axes, kernel: _Float64) -> bool:
    """Whether the last place along all axes gives the same values alone as it does with its neighbours."""
    tile = {axis: min(size, _TRIAL) for axis, size in axes.extents.items()}
    if max(axes.elements(tile)) > MAX_SLICE:
        return False
    kernel.to_cpu = True
    corner = {axis: slice(size - tile[axis], size) for axis, size in axes.extents.items()}
    try:
        together = axes.compute(corner, kernel)
        for at in (dict.fromkeys(tile, 0), {axis: size - 1 for axis, size in tile.items()}):
            box = {
                axis: slice(piece.start + at[axis], piece.start + at[axis] + 1)
                for axis, piece in corner.items()
            }
            place = {axis: slice(n, n + 1) for axis, n in at.items()}
            for labels, whole, alone in zip(axes.results, together, axes.compute(box, kernel), strict=False):
                part = whole[axes.place(labels, place)] if labels else None
                if part is not None and not (
                    part.shape == alone.shape and part.any() and torch.allclose(part, alone, equal_nan=True)
                ):
                    return False
    except (RuntimeError, ValueError, IndexError, AssertionError):  # its other arguments do not fit a slab
        return False
    return True


def _tensors(values: Sequence[Any]) -> list[Tensor]:
    return [x for x in tree_leaves(list(values)) if isinstance(x, Tensor)]


@contextlib.contextmanager
def _giving_up() -> Iterator[None]:
    try:
        yield
    except CannotCheck:
        raise
    except Exception as error:  # any operator can come here, and the model's run must go on
        raise CannotCheck(
            f"it has no float64 reference: {(str(error) or repr(error)).splitlines()[0][:200]}"
        ) from error


def overwrite(operation: Operator, task: Task, outputs: Sequence[Any]) -> None:
    """Put the reference's values in the place of a kernel's."""
    defined = [
        x if x is y else None for x, y in zip(outputs, operation.comparable(task, outputs), strict=False)
    ]
    with _giving_up():
        reference = _Reference(operation, task, defined)
        axes = reference.axes
        with reference.interpreter:
            split(axes, reference.kernel, defined)


def check(operation: Operator, task: Task, outputs: Sequence[Any], few_may_cancel: bool = False) -> Check:
    """The check of the first wrong result, or else of the first one.

    With ``few_may_cancel``, a rare small error is fair. Autograd's gradient of a formula has those: through
    the maximum that a softmax subtracts, one value of each row gets a long sum that should cancel.
    """
    outputs = [x.detach() if isinstance(x, Tensor) and x.numel() else None for x in outputs]
    if not any(x is not None for x in outputs):
        return Check((0,))
    with _giving_up():
        checker = _Checker(operation, task, outputs)
        checks = list(checker.checks())
        if few_may_cancel and 0 < max((each.fraction for each in checks), default=0) < _RARE:
            checker.tolerance = replace(
                checker.tolerance, relative=max(checker.tolerance.relative, _SMALL_ERROR)
            )
            checks = list(checker.checks())
    if wrong := [each for each in checks if not each.ok]:
        return wrong[0]
    on_cpu = all(x.is_cpu for x in outputs if x is not None)
    if not checks or (on_cpu and checker.reference.interpreter.used_judged_kernel):
        raise CannotCheck("only its own kernel could be its reference")
    return checks[0]


class _Checker:
    def __init__(self, operation: Operator, task: Task, outputs: Sequence[Any]) -> None:
        self._operation, self._task, self._outputs = operation, task, outputs
        self.reference = _Reference(operation, task, outputs)
        self._axes = self.reference.axes
        self._views = self._axes.arrange(outputs)
        tensors = _tensors([*task.args.values(), *outputs])
        length = max(x.numel() for x in tensors) // min(x.numel() for x in _tensors(outputs))
        length = max(length, *(size for x in tensors for size in x.shape), 1)
        self.tolerance = Tolerance.of((x.dtype for x in tensors), length, operation.roundings(task))

    @functools.cached_property
    def _variants(self) -> list[_Reference]:
        """Other fair answers: with scalars rounded as the tensors are, and with noise for rounding."""
        task, about = self._task, (self._operation, self._task, self._outputs)
        if not self._operation.roundings(task):  # it only picks values, and noise would break their ties
            return []
        dtype = min(
            (x.dtype for x in _tensors([*task.args.values()]) if x.is_floating_point()),
            key=lambda each: each.itemsize,
            default=torch.float32,
        )
        rounded = tree_map_only(
            float, lambda x: torch.tensor(x, device="cpu").to(dtype).item(), dict(task.args)
        )
        noisy = [_Reference(*about, self.tolerance, seed) for seed in range(_NOISY_RUNS)]
        # With the first run's noise reversed, a value beside a jump of the function is seen from both sides.
        noisy.append(_Reference(*about, self.tolerance.reversed()))
        return [_Reference(self._operation, Task(task.name, Args(rounded)), self._outputs), *noisy]

    def checks(self) -> Iterator[Check]:
        axes, groups = self._axes, dict[tuple[Hashable, ...], list[int]]()
        for index, (labels, view) in enumerate(zip(axes.results, self._views, strict=False)):
            if view is not None and index not in axes.known and labels is not None:
                groups.setdefault(tuple(axes.kept(index)), []).append(index)
        for kept, which in groups.items():
            yield from self._check_group(kept, which)
        for index, values in axes.known.items():
            if (view := self._views[index]) is not None:
                tally, whole = Tally(tuple(view.shape), exact=False), boxes.whole(view.shape)
                others = (each.axes.known[index].reshape(view.shape) for each in self._lazy_variants())
                self._compare(tally, whole, view, values.reshape(view.shape), others)
                yield replace(tally.check(), output=index)

    def _lazy_variants(self) -> Iterator[_Reference]:
        yield from self._variants

    def _check_group(self, kept: Sequence[Hashable], which: Sequence[int]) -> Iterator[Check]:
        axes, reference = self._axes, self.reference
        whole = all(self._views[index].numel() <= SMALL for index in which)
        whole = whole and max(axes.elements(axes.extents)) <= _WHOLE
        room = reference.kernel.budget // 8
        tile = axes.tile(room if whole else reference.slice, {axis: axes.extents[axis] for axis in kept})
        tile = axes.tile(room, {axis: tile[axis] for axis in kept})  # sums go in larger steps
        if max(axes.elements(tile)) > MAX_SLICE:
            raise CannotCheck(
                f"it cannot be cut into slices of under 2^{MAX_SLICE.bit_length() - 1} elements"
            )
        tallies = {index: Tally(tuple(self._views[index].shape), exact=False) for index in which}
        counts = dict.fromkeys(which, 0)
        for box in axes.boxes(tile, kept) if whole else self._slices(tile, kept):
            variants = functools.cache(
                lambda box=box: [each.evaluate(box, tile, which) for each in self._variants]
            )
            for at, (index, expected) in enumerate(
                zip(which, reference.evaluate(box, tile, which), strict=True)
            ):
                view = self._views[index]
                pieces = zip(axes.place(axes.results[index] or (), box), view.shape, strict=True)
                place = tuple(slice(*piece.indices(size)[:2]) for piece, size in pieces)
                if isinstance(expected, Tensor) and expected.shape == view[place].shape:
                    others = (each[at] for get in [variants] for each in get())
                    self._compare(tallies[index], place, view[place], expected, others)
                    counts[index] += expected.numel()
                elif index == 0 and isinstance(expected, Tensor):
                    raise CannotCheck(f"the result has shape {tuple(view.shape)}, and its reference another")
        for index, tally in tallies.items():
            if counts[index]:
                sampled = counts[index] if counts[index] < self._views[index].numel() else None
                yield self._as_output(replace(tally.check(), sampled=sampled, output=index))

    def _as_output(self, check: Check) -> Check:
        """With indices into the result itself, where the axes are those of a view."""
        shape = tuple(self._outputs[check.output].shape)
        if shape == check.shape:
            return check
        first, last = (
            at and tuple(map(int, np.unravel_index(np.ravel_multi_index(at, check.shape), shape)))
            for at in (check.first, check.last)
        )
        return replace(check, shape=shape, first=first, last=last, cell=shape, counts=(check.wrong,))

    def _compare(
        self, tally: Tally, place: boxes.Box, got: Tensor, expected: Tensor, others: Iterator[Tensor]
    ) -> None:
        dtype = got.dtype
        inexact = dtype.is_floating_point or dtype.is_complex
        wide = torch.complex128 if dtype.is_complex else torch.float64 if inexact else dtype
        got, expected = got.to(expected.device).to(wide), expected.to(wide)
        with Interpreter():
            allowed = self.tolerance.allowed(expected, dtype) if inexact else None
            wrong = got != expected if allowed is None else mismatches(got, expected, allowed, dtype)
            if not wrong.any():
                return
        variants = [each.to(wide) for each in others if each.shape == expected.shape]
        with Interpreter():
            for other in variants:
                if allowed is None:
                    wrong &= got != other
                else:
                    wrong &= mismatches(
                        got, expected, allowed + 2 * (other - expected).abs().nan_to_num(0), dtype
                    )
            shown = torch.float64 if allowed is None else wide
            tally.add(place, wrong, got.to(shown), expected.to(shown))

    def _slices(self, tile: Tile, kept: Sequence[Hashable]) -> Iterator[Box]:
        """The boxes at both ends, on each side of every boundary of every tensor, and a few anywhere."""
        axes, rng = self._axes, random.Random(0)
        last = {axis: axes.extents[axis] - 1 for axis in kept}
        points = [dict.fromkeys(kept, 0), last, *(axes.points if isinstance(axes, MarkedAxes) else ())]
        points += [{axis: rng.randint(0, last[axis]) for axis in kept} for _ in range(_RANDOM_SLICES)]
        results = [
            (x, labels)
            for x, labels in zip(self._views, axes.results, strict=False)
            if x is not None and labels
        ]
        for tensor, labels in (*axes.operands, *results):
            points += [last | _point(at, labels) for at in beside_boundaries(tensor)]
        corners = {tuple(min(point[axis], last[axis]) // tile[axis] for axis in kept) for point in points}
        for corner in sorted(corners):
            pieces = zip(kept, corner, strict=True)
            yield {
                axis: slice(at * tile[axis], min((at + 1) * tile[axis], axes.extents[axis]))
                for axis, at in pieces
            }


def beside_boundaries(tensor: Tensor) -> list[tuple[int, ...]]:
    """The elements on each side of every 2^31 elements and bytes, in the tensor and in a contiguous copy."""
    copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
    limit = overrides().limit
    return [
        at for x in (tensor, copy) for step in (-1, 0) for at in boundary_indices(x, limit, step, _BOUNDARIES)
    ]


def _point(index: Sequence[int], labels: Labels) -> dict[Hashable, int]:
    steps = [label[:2] if isinstance(label, Along) else (label, 1) for label in labels]
    return {axis: int(at // step) for at, (axis, step) in zip(index, steps, strict=True)}
