"""Follows each NaN and infinity from the call that makes it, and reports the first that does harm.

One does harm if it reaches a loss, a gradient or a weight, or a result that no later call makes finite again.
An infinity that was written on purpose, as in a mask, is no origin: the call that turns it into NaN is.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from repro.oracle.roles import Role
from repro.trace import ranges
from repro.trace.following import Follower, Seen, fills_storage
from repro.trace.origins import Origin
from repro.trace.places import Phase, Place
from repro.trace.ranges import MINUS, NAN, Entry

_MOST_COPIED = 2**24  # bytes that a call in place may overwrite, for them to be copied first
_MOST_SKIPS = 20  # in a row; a scaler that still skips then is stuck, unless its scale overflows


@dataclass(eq=False)
class _Taint:
    """Of a storage that holds values which are not finite."""

    flaws: int
    origin: Origin | None  # None for a mask
    is_whole: bool  # it was found in a tensor that fills the storage
    phase: Phase
    step: int
    is_recorded: bool = False  # by autograd, so it does harm only if it reaches the loss


class FirstNan(Follower):
    def __init__(self, report: Callable[[Origin], None]) -> None:
        super().__init__()
        self._report, self._queue = report, ranges.Queue()
        self._taints: weakref.WeakKeyDictionary[Any, _Taint] = weakref.WeakKeyDictionary()
        self._unread: set[_Taint] = set()  # no call has passed these on, or made something finite of them
        self._count = self._step = self._skips = 0
        self._skipped_step, self._phase = -1, Phase.FORWARD
        self._is_done = False

    def before(self, seen: Seen, place: Place) -> dict[int, Tensor] | None:
        if place.phase is Phase.UPDATE and self._phase is not Phase.UPDATE:  # the weights are about to change
            self._queue.drain()
            self._take_arrived()
        self._phase = place.phase
        if not seen.written or seen.operator.role is not Role.ARITHMETIC or seen.operator.ignores:
            return None
        is_small = sum([x.nbytes for x in seen.written]) <= _MOST_COPIED and len(seen.written) <= ranges.FEW
        return {id(x): x.clone() for x in seen.written} if is_small or seen.written[0].is_cpu else None

    def after(self, seen: Seen, place: Place, note: dict[int, Tensor] | None) -> None:
        self._queue.put(
            Entry(seen, place, self.places.step, torch.is_grad_enabled(), note, ranges.results_of(seen))
        )
        self._take_arrived()

    def finish(self) -> None:
        self._queue.drain()
        self._take_arrived()
        self._report_unread(math.inf)
        self._taints.clear()

    def _take_arrived(self) -> None:
        for entry in self._queue.arrived():
            self._count += 1
            if entry.step > self._step:  # what a step leaves, the next one may still make finite
                self._step = entry.step
                self._report_unread(entry.step - 1)
            if not self._is_done and (self._taints or self._unread or (entry.flaws and any(entry.flaws))):
                self._take(entry)

    def _take(self, entry: Entry) -> None:
        seen, role, phase = entry.seen, entry.seen.operator.role, entry.place.phase
        tainted = [(x, taint) for x in seen.inputs if (taint := self._taints.get(x.untyped_storage()))]
        if role is Role.SEEDS:
            self._begin_backward(entry, [taint for x, taint in tainted if x.numel() == 1])
            return
        if role is Role.COMMUNICATES:
            return
        flaws = entry.flaws or self._flaws_of_selection(entry, [taint for _, taint in tainted])
        origin = None
        if any(flaws):
            taints = [taint for x, taint in tainted if self._is_in(x, taint, entry)]
            origin = self._origin_of(entry, flaws, taints)
        if role is Role.UNSCALES and origin:
            self._skip_step(entry, origin, [taint for _, taint in tainted])
        for _, taint in tainted if entry.results else ():
            # A backward pass reads what the forward pass has saved, and mends nothing of it.
            only_saved = taint.phase is Phase.FORWARD and phase is Phase.BACKWARD
            if not only_saved or any(flaws) or not seen.operator.signature:
                self._unread.discard(taint)
        for x, found in zip(entry.results, flaws, strict=True):
            storage = x.untyped_storage()
            if found or fills_storage(x):
                self._unread.discard(self._taints.pop(storage, None))
            if found:
                taint = self._taints[storage] = _Taint(found, origin, fills_storage(x), phase, entry.step)
                taint.is_recorded = entry.records
                self._unread.update([taint] if origin and phase is not Phase.RECOMPUTE else [])
                if origin is None:
                    self._unmask_loss(entry, x, taint, [each for _, each in tainted])

    def _flaws_of_selection(self, entry: Entry, taints: list[_Taint]) -> list[int]:
        """Its results were not measured, since they can only have the flaws of its inputs."""
        if any(taint.origin for taint in taints):
            return [ranges.flaws_now(x) for x in entry.results]
        return [_union(taints)] * len(entry.results)

    def _is_in(self, x: Tensor, taint: _Taint, entry: Entry) -> bool:
        """Another part of the storage may hold the flaw."""
        if taint.origin is None or (taint.is_whole and fills_storage(x)) or id(x) in self._lost(entry):
            return True
        return bool(ranges.flaws_now(_as_it_was(x, entry)))

    def _lost(self, entry: Entry) -> set[int]:
        """The ids of the inputs that this call or a later one has overwritten, with no copy."""
        later = (x for each in (entry, *self._queue.waiting()) for x in each.seen.written)
        changed = {id(x.untyped_storage()) for x in later}
        inputs = [x for x in entry.seen.inputs if id(x) not in (entry.overwritten or ())]
        gone = not entry.seen.operator.signature  # a compiled graph reuses the memory of its inputs
        return {
            id(x) for x in inputs if gone or id(x.untyped_storage()) in changed or not ranges.is_in_memory(x)
        }

    def _origin_of(self, entry: Entry, flaws: list[int], taints: list[_Taint]) -> Origin | None:
        """None if its results are masks."""
        if origins := [taint.origin for taint in taints if taint.origin]:
            return min(origins, key=lambda each: (each.is_excused, each.order))
        seen, has_nan = entry.seen, any(each & NAN for each in flaws)
        numbers = [x for x in (*seen.args, *seen.kwargs.values()) if type(x) is float]
        if not has_nan and (taints or any(map(math.isinf, numbers))):
            return None
        lost, inherited = self._lost(entry), 0
        for x in seen.inputs:
            if id(x) not in lost and x.untyped_storage() not in self._taints:
                found = ranges.flaws_now(_as_it_was(x, entry))
                inherited |= found
                if found == MINUS:  # a mask that was made before we began
                    self._taints[x.untyped_storage()] = _Taint(found, None, False, Phase.FORWARD, entry.step)
        if inherited == MINUS and not has_nan:
            return None
        result = next(x for x, found in zip(entry.results, flaws, strict=True) if found)
        return Origin(entry, self._count, result, lost, is_inherited=inherited not in (0, MINUS))

    def _unmask_loss(self, entry: Entry, x: Tensor, mask: _Taint, taints: list[_Taint]) -> None:
        """A mask that has become a loss, as that of a masked class, is no mask any more."""
        if taints and (
            "loss" in entry.seen.operator.family
            or (x.numel() == 1 and entry.records and any(y.requires_grad for y in entry.seen.inputs))
        ):
            mask.origin = Origin(entry, self._count, x, self._lost(entry))
            self._unread.add(mask)

    def _begin_backward(self, entry: Entry, of_loss: list[_Taint]) -> None:
        for taint in of_loss:
            if taint.origin and not taint.origin.depends_on_scale:
                self._harm(taint.origin)
        if entry.place.phase is Phase.FORWARD and entry.seen.outputs and entry.seen.outputs[0].numel() == 1:
            self._unread -= {taint for taint in self._unread if taint.is_recorded}

    def _skip_step(self, entry: Entry, origin: Origin, taints: list[_Taint]) -> None:
        if entry.step != self._skipped_step:
            self._skips = self._skips + 1 if entry.step == self._skipped_step + 1 else 1
            self._skipped_step = entry.step
            if self._skips == _MOST_SKIPS and origin.verdict.blame in ("mathematics", "kernel"):
                self._harm(origin)
        for each in (origin, *(taint.origin for taint in (*taints, *self._unread))):
            if each and each.depends_on_scale:
                each.is_excused = True

    def _report_unread(self, before_step: float) -> None:
        over = {taint for taint in self._unread if taint.step < before_step}
        self._unread -= over
        if origins := [taint.origin for taint in over if taint.origin and not taint.origin.is_excused]:
            self._harm(min(origins, key=lambda each: each.order))

    def _harm(self, origin: Origin) -> None:
        # What a data loader's worker makes is judged in the process that uses it.
        if not self._is_done and not torch.utils.data.get_worker_info():
            self._is_done = True
            self.leave()  # from here on all is NaN, and says nothing new
            self._report(origin)


def _as_it_was(x: Tensor, entry: Entry) -> Tensor:
    return (entry.overwritten or {}).get(id(x), x)


def _union(taints: list[_Taint]) -> int:
    return sum(bit for bit in (NAN, ranges.PLUS, MINUS) if any(taint.flaws & bit for taint in taints))
