"""The tests of ``reruns`` for another library's operator that has no reference."""

from __future__ import annotations

import contextlib
import pickle
import random
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from repro.internals import dispatcher
from repro.internals.dispatcher import ThreadMode, storage_address, tree_leaves, tree_map_only
from repro.oracle import checking, effects, reruns
from repro.oracle.outcome import CannotCheck, Check
from repro.oracle.reruns import SLICES, TWICE, WRITTEN, Outcome, difference
from repro.records import Args, Call, TensorSpec, signature
from repro.records.signature import tensors_of

_COMMUNICATES = re.compile(r"c10d|all_?(reduce|gather|to_?all)|reduce_scatter|broadcast|send|recv|barrier")
_PLAIN = (Tensor, int, float, complex, str, torch.dtype, torch.device, torch.layout, torch.memory_format)
_SMALL, _SMALL_RUNS = 1024, 64  # elements and runs, in which even a rare random event shows
_PARTS = 16  # of an axis
# The trial must notice a slight dependence on position, and a slice must allow for another kernel's rounding.
_TRIAL_SHARE, _SLICE_SHARE = 1e-5, 4e-2
_MOST_ROOM = 2**26  # bytes


def refusal(call: Call) -> str | None:
    """Why it must not run again, as far as that is known before it runs."""
    plain = all(x is None or isinstance(x, _PLAIN) for x in tree_leaves(dict(call.args)))
    if checking.is_random(call):
        return "it may be random"
    if _COMMUNICATES.search(call.op):
        return "it may be a collective"
    has_effects = not plain or dispatcher.has_effects(signature.of(call.op).operator)
    return reruns.refusal(call.args) or ("it may change other state" if has_effects else None)


def random_state(call: Call) -> bytes:
    states = [x.numpy() for x in effects.generator_states(call)]
    return pickle.dumps((states, random.getstate(), np.random.get_state()))


def snapshot(call: Call) -> Call:
    """With copies of the arguments that it writes. Their strides stay, since the kernel may be told them."""
    written = _written(call)
    shared = {
        k: x for k, x in call.args.items() if not written.isdisjoint(map(storage_address, tensors_of(x)))
    }
    return call.but(**reruns.copied(shared))


def _written(call: Call) -> set[int]:
    return {storage_address(x) for x in tensors_of(effects.outputs(call, None)) if x.numel()}


def examine(call: Call, outputs: Sequence[Any]) -> Outcome:
    """``call`` has its arguments as they were before it gave these outputs. Raises ``CannotCheck``."""
    results, inputs = _compared(outputs), call.args.values()
    clean = _run(call)
    unwritten = difference(_run(call, poisoned=True), clean, inputs)
    unsteady = difference(results if unwritten is None else _run(call), clean, inputs)
    del clean
    if unsteady is not None:
        if not any(axis.is_steady() for axis in _axes(call, results)):
            raise CannotCheck("its results differ from run to run, so it may be random")
        return reruns.failed(TWICE, unsteady)
    if unwritten is not None:
        return reruns.failed(WRITTEN, unwritten)
    tests = [TWICE, WRITTEN] if signature.of(call.op).schema.returns else [TWICE]
    for axis in _axes(call, results):
        with contextlib.suppress(Exception):  # the operator may refuse a slice in any way
            wrong = axis.first_wrong_slice()
            return reruns.passed(*tests, SLICES) if wrong is None else reruns.failed(SLICES, wrong)
    return reruns.passed(*tests)


def _compared(outputs: Sequence[Any]) -> list[Tensor]:
    """Attention kernels also return a seed and an offset, which they write only if they have dropout."""
    tensors = enumerate(tensors_of(outputs))
    return [x.detach() for at, x in tensors if not at or x.numel() > 2 or x.is_floating_point()]


def _run(call: Call, poisoned: bool = False) -> list[Tensor]:
    """On copies of its tensors."""
    mine = Call(call.op, Args(reruns.copied(dict(call.args))))
    results = _compared(effects.outputs(mine, _Sandbox(mine, poisoned).run(mine)))
    pairs = zip(tensors_of(mine.args), tensors_of(call.args), strict=True)
    read = [(a, b) for a, b in pairs if storage_address(a) not in _written(mine)]
    if any(difference([a], [b], share=0) is not None for a, b in read):
        raise CannotCheck("it changes a tensor, and its schema does not say so")
    return results


class _Sandbox(ThreadMode):
    """Sees the operators that a kernel calls. It fills fresh memory, and stops side effects beforehand.

    ``room`` is a number of spare bytes behind each fresh tensor, for a kernel that writes whole tiles.
    """

    def __init__(self, call: Call, poisoned: bool = False, room: int = 0) -> None:
        super().__init__()
        self._poisoned, self._room = poisoned, room
        self._writable = _written(call)

    def run(self, call: Call) -> Any:
        own, on_gpu = signature.of(call.op), any(x.is_cuda for x in tensors_of(call.args))
        positional, keywords = own.spread(call.args)
        with self:
            return dispatcher.kernel_for_device(own.operator, on_gpu)(*positional, **keywords)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        own, kwargs = signature.of(func.name()), kwargs or {}
        call = Call(own.op, own.bind(args, kwargs))
        is_foreign = func.namespace not in ("aten", "prims", "profiler")
        if reason := refusal(call) if is_foreign else checking.is_random(call) and "it may be random":
            raise CannotCheck(reason)
        moves_only_a_view = torch.Tag.inplace_view in func.tags
        if not (moves_only_a_view or _written(call) <= self._writable):
            raise CannotCheck("it changes a tensor that is not among its outputs")
        result = self.run(call) if is_foreign else func(*args, **kwargs)
        if call.family.startswith(("empty", "new_empty")):
            if self._room:
                (storage := result.untyped_storage()).resize_(storage.nbytes() + self._room)
            reruns.fill(result, self._poisoned)
        if not func.is_view or call.family == "lift_fresh":
            self._writable.update(map(storage_address, tensors_of(result)))
        return result


def _axes(call: Call, results: Sequence[Tensor]) -> Iterator[_Axis]:
    """Those of the largest result, the longest first; none if an integer may be a size or an index."""
    for name, value in call.args.items():
        for x in tree_leaves(value):
            is_index = isinstance(x, Tensor) and not x.dtype.is_floating_point and not x.is_complex()
            if (is_index and x.itemsize > 1) or (type(x) is int and x > 1 and name not in ("dim", "axis")):
                return
    largest = max(results, key=Tensor.numel)
    for dim in sorted(range(largest.dim()), key=lambda dim: -largest.shape[dim]):
        for unit in (1, 128):  # some kernels take only whole tiles
            if (size := largest.shape[dim]) % unit == 0 and size >= 4 * unit:
                yield _Axis(call, results, dim, size, unit)


class _Axis:
    """A guess that the dimensions of one size are one axis. Its places are counted in ``unit``s."""

    def __init__(self, call: Call, results: Sequence[Tensor], dim: int, size: int, unit: int) -> None:
        self._call, self._results, self._dim, self._size, self._unit = call, results, dim, size, unit
        self._length, self._largest = size // unit, max([*results, *tensors_of(call.args)], key=Tensor.numel)
        self._small = min(max(_SMALL * self._length // self._largest.numel(), 7), self._length // 2)

    def _dim_of(self, x: Tensor) -> int | None:
        return next((d for d in (self._dim, *range(x.dim())) if x.shape[d : d + 1] == (self._size,)), None)

    def _slice(self, x: Tensor, start: int, stop: int, dim: int | None) -> Tensor:
        return x if dim is None else x.narrow(dim, start * self._unit, (stop - start) * self._unit)

    def _parts(self, results: Sequence[Tensor], start: int, stop: int) -> list[Tensor]:
        """Of the results that lie along the axis. The others may be sums over it."""
        pairs = zip(results, map(self._dim_of, self._results), strict=True)
        return [self._slice(x, start, stop, dim) for x, dim in pairs if dim is not None]

    def _run(self, start: int, stop: int) -> list[Tensor]:
        def sliced(x: Tensor) -> Tensor:
            """As much memory as the whole has, so a kernel stays in bounds even if the guess is wrong."""
            part = self._slice(x, start, stop, self._dim_of(x))
            strides = TensorSpec.dense(part.shape, "", TensorSpec.of(x).order).strides
            return x.new_zeros(x.numel()).as_strided(part.shape, strides).copy_(part)

        call = Call(self._call.op, Args(tree_map_only(Tensor, sliced, dict(self._call.args))))
        result = _Sandbox(call, room=min(self._largest.nbytes, _MOST_ROOM)).run(call)
        return _compared(effects.outputs(call, result))

    def is_steady(self) -> bool:
        """Whether a small slice gives the same result time after time."""
        stop = max(min(_SMALL * self._length // self._largest.numel(), self._small), 1)
        with contextlib.suppress(Exception):
            first, inputs = self._run(0, stop), self._call.args.values()
            again = (difference(self._run(0, stop), first, inputs) for _ in range(_SMALL_RUNS))
            return _is_varied(first) and all(each is None for each in again)
        return False

    def _try_out(self, start: int, stop: int) -> list[Tensor]:
        """The results of a small slice. It raises unless that gives the same in two parts."""
        whole, middle = (
            self._run(start, stop),
            start + ((stop - start - 1) // 2 | 1),
        )  # odd, so that no period fits
        for a, b in ((start, middle), (middle, stop)):
            part = self._parts(self._run(a, b), 0, b - a)
            if difference(part, self._parts(whole, a - start, b - start), share=_TRIAL_SHARE) is not None:
                raise CannotCheck("its places depend on each other")
        return self._parts(whole, 0, stop - start)

    def _ignores_order(self) -> bool:
        """Whether its results move with its inputs along the axis. A wrong offset stays where it is."""

        def rolled(x: Tensor) -> Tensor:
            dim = self._dim_of(x)
            return x if dim is None else torch.empty_like(x).copy_(x.roll(self._size // 2, dim))

        results = _run(Call(self._call.op, Args(tree_map_only(Tensor, rolled, dict(self._call.args)))))
        return difference(results, list(map(rolled, self._results)), share=_SLICE_SHARE) is None

    def first_wrong_slice(self) -> Check | None:
        """Both ends, and then all of it in parts. It raises unless the axis has shown that it can be cut."""
        length, few, step = self._length, self._small, -(-self._length // _PARTS)
        along = [(x, dim) for x in self._results if (dim := self._dim_of(x)) is not None]
        if not _is_varied(self._try_out(0, few)):
            raise CannotCheck("its first places prove nothing")
        parts = [(max(stop - step, 0), stop) for stop in range(length, 0, -step)]
        for start, stop in [(0, few), (length - few, length), *parts]:
            whole, part = self._parts(self._results, start, stop), self._run(start, stop)
            if (check := difference(whole, self._parts(part, 0, stop - start), share=_SLICE_SHARE)) is None:
                continue
            result, dim = along[check.output]
            if not check.first or (stop == few and not any(check.first[:dim])):
                raise CannotCheck("even its first values depend on the size, so that may be by design")
            if not result.is_floating_point() and check.fraction < _SLICE_SHARE:
                raise CannotCheck("rounding may have moved an integer")
            at = min(start + check.first[dim] // self._unit, length - few)
            self._try_out(at, at + few)  # the values there may tie its places together
            if self._ignores_order():
                raise CannotCheck("it uses a statistic of the whole axis")
            where = f"{start * self._unit}:{stop * self._unit} of dimension {dim}"
            first = tuple(
                n + start * self._unit * (d == dim) for d, n in enumerate(check.first)
            )  # in the whole
            return replace(check, first=first, note=f"that compares the slice {where} with a run on it alone")
        return None


def _is_varied(results: Sequence[Tensor]) -> bool:
    return any(x.numel() and bool((x != x.flatten()[0]).logical_and(x == x).any()) for x in results)
