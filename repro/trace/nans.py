"""Follows each NaN and infinity from the call that makes it, and reports the first that does harm.

One does harm if it reaches a loss, a gradient or a weight, or a result that no later call makes finite again.
An infinity that was written on purpose, as in a mask, is no origin: the call that turns it into NaN is.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from repro.oracle.roles import Role
from repro.trace import following, ranges
from repro.trace.following import FEW, Follower, Operator, Seen, fills_storage
from repro.trace.origins import Origin
from repro.trace.places import NOWHERE, Phase, Place
from repro.trace.ranges import MINUS, NAN, Entry

_MEMORY_SHARE = 1 / 32  # of the GPU's, that the results of one batch may hold
_MOST_SKIPS = 20  # in a row; a scaler that still skips then is stuck, unless its scale overflows


class Limits(NamedTuple):
    """csrc/binding/trace/nans.cpp says how they are used."""

    calls: int = 128  # in one batch
    copied_bytes: int = 2**24  # that a call in place may overwrite, for them to be copied first
    skipped_bytes: int = 2**20  # a smaller result is always measured


LIMITS = Limits()


@dataclass(eq=False)
class _Taint:
    """Of a storage that holds values which are not finite."""

    flaws: int
    origin: Origin | None  # None for a mask
    is_whole: bool  # it was found in a tensor that fills the storage
    place: Place
    step: int
    is_recorded: bool = False  # by autograd, so it does harm only if it reaches the loss


class FirstNan(Follower):
    def __init__(self, report: Callable[[Origin], None]) -> None:
        super().__init__()
        self._report = report
        self._taints: weakref.WeakKeyDictionary[Any, _Taint] = weakref.WeakKeyDictionary()
        self._unread: set[_Taint] = set()  # no call has passed these on, or made something finite of them
        self._poles: set[tuple[Place, str]] = set()  # such calls are judged once
        self._count = self._step = self._skips = 0
        self._skipped_step = -1
        self._is_done = False

    def make_native(self, cpp: Any) -> Any:
        return cpp.FirstNan(self, LIMITS, following.QUEUES_ON_CPU)

    def before(self, seen: Seen, place: Place) -> dict[int, Tensor]:
        if not seen.written or seen.operator.role is not Role.ARITHMETIC or seen.operator.ignores:
            return {}
        is_small = sum([x.nbytes for x in seen.written]) <= LIMITS.copied_bytes and len(seen.written) <= FEW
        return {id(x): x.clone() for x in seen.written} if is_small or seen.written[0].is_cpu else {}

    def after(self, seen: Seen, place: Place, note: dict[int, Tensor]) -> None:
        self._count += 1
        self.reach(step := self.places.step)
        results, written = ranges.results_of(seen), {id(x.untyped_storage()) for x in seen.written}
        if results and not seen.arrives_later:
            flaws = [ranges.flaws_now(x) for x in results] if ranges.may_make_flaws(seen) else []
            changed = {id(x) for x in seen.inputs if id(x.untyped_storage()) in written}
            self._take(
                Entry(seen, place, self._count, step, torch.is_grad_enabled(), note, changed, results, flaws)
            )

    def take_over(
        self, operator: Operator, args: list[Any], returned: list[Any], place: int, *rest: Any
    ) -> None:
        """From C++: a call that has a flawed tensor. ``rest`` has the other fields of its ``Entry``."""
        seen = Seen(operator, args)
        seen.set_result(returned[0] if len(returned) == 1 else tuple(returned) or None)
        self._take(Entry(seen, self.places.numbered[place], *rest))

    def is_tainted(self, x: Tensor) -> bool:
        return not self._is_done and x.untyped_storage() in self._taints

    def most_bytes(self, gpu: int) -> int:
        return int(torch.cuda.get_device_properties(gpu).total_memory * _MEMORY_SHARE)

    def reach(self, step: int) -> None:
        if step > self._step:  # what a step leaves, the next one may still make finite
            self._step = step
            self._report_unread(step - 1)

    def finish(self) -> None:
        self._report_unread(math.inf)
        self._taints.clear()

    def _take(self, entry: Entry) -> None:
        if self._is_done:
            return
        seen, role, phase = entry.seen, entry.seen.operator.role, entry.place.phase
        tainted = [(x, taint) for x in seen.inputs if (taint := self._taints.get(x.untyped_storage()))]
        if role is Role.SEEDS:
            self._begin_backward(entry, [taint for x, taint in tainted if x.numel() == 1])
            return
        flaws = entry.flaws or self._flaws_of_selection(entry, [taint for _, taint in tainted])
        origin = None
        if any(flaws):
            taints = [taint for x, taint in tainted if self._is_in(x, taint, entry)]
            origin = self._origin_of(entry, flaws, taints)
        if role is Role.UNSCALES and origin:
            self._skip_step(entry, origin, [taint for _, taint in tainted])
        for _, taint in tainted:
            # A backward pass reads what the forward pass has saved, and mends nothing of it.
            only_saved = taint.place.phase is Phase.FORWARD and phase is Phase.BACKWARD
            if not only_saved or any(flaws) or not seen.operator.signature:
                self._unread.discard(taint)
        for x, found in zip(entry.results, flaws, strict=True):
            storage = x.untyped_storage()
            if found or fills_storage(x):
                self._unread.discard(self._taints.pop(storage, None))
            if found:
                taint = self._taints[storage] = _Taint(
                    found, origin, fills_storage(x), entry.place, entry.step
                )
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
        inputs = [x for x in entry.seen.inputs if id(x) not in entry.overwritten]
        gone = not entry.seen.operator.signature  # a compiled graph reuses the memory of its inputs
        return {id(x) for x in inputs if gone or id(x) in entry.changed or not ranges.is_in_memory(x)}

    def _origin_of(self, entry: Entry, flaws: list[int], taints: list[_Taint]) -> Origin | None:
        """None if its results are masks."""
        if origins := [taint.origin for taint in taints if taint.origin]:
            return min(origins, key=lambda each: (each.is_excused, each.order))
        seen, has_nan = entry.seen, any(each & NAN for each in flaws)
        numbers = [x for x in seen.args if type(x) is float]
        if not has_nan and (taints or any(map(math.isinf, numbers))):
            return None
        lost, inherited = self._lost(entry), 0
        for x in seen.inputs:
            if id(x) not in lost and x.untyped_storage() not in self._taints:
                found = ranges.flaws_now(_as_it_was(x, entry))
                inherited |= found
                if found == MINUS:  # a mask that was made before we began
                    self._taints[x.untyped_storage()] = _Taint(found, None, False, NOWHERE, entry.step)
        if inherited == MINUS and not has_nan:
            return None
        result = next(x for x, found in zip(entry.results, flaws, strict=True) if found)
        return Origin(entry, result, lost, is_inherited=inherited not in (0, MINUS))

    def _unmask_loss(self, entry: Entry, x: Tensor, mask: _Taint, taints: list[_Taint]) -> None:
        """A mask that has become a loss, as that of a masked class, is no mask any more."""
        if taints and (
            "loss" in entry.seen.operator.family
            or (x.numel() == 1 and entry.records and any(y.requires_grad for y in entry.seen.inputs))
        ):
            mask.origin = Origin(entry, x, self._lost(entry))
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
        inner = {taint for taint in over if self._is_pole_inside_model(taint)}
        kept = inner & set(self._taints.values())  # the model may have returned these
        if before_step < math.inf:
            self._unread -= over - kept
            kept.clear()
        harmful = (taint.origin for taint in (over - inner) | kept)
        if origins := [each for each in harmful if each and not each.is_excused]:
            self._harm(min(origins, key=lambda each: each.order))

    def _is_pole_inside_model(self, taint: _Taint) -> bool:
        """An exact infinity, such as log(0), after which the model has gone on.

        If it is gone, it has become an integer or a truth value, as in the buckets of T5's positions. Those
        calls are not followed.
        """
        if not (origin := taint.origin) or taint.flaws & NAN or taint.place not in self.places.inner:
            return False
        if (key := (origin.place, origin.text)) not in self._poles and origin.verdict.blame == "mathematics":
            self._poles.add(key)
        return key in self._poles

    def _harm(self, origin: Origin) -> None:
        # What a data loader's worker makes is judged in the process that uses it.
        if not self._is_done and not torch.utils.data.get_worker_info():
            self._is_done = True
            self.leave()  # from here on all is NaN, and says nothing new
            self.release()
            self._report(origin)


def _as_it_was(x: Tensor, entry: Entry) -> Tensor:
    return entry.overwritten.get(id(x), x)


def _union(taints: list[_Taint]) -> int:
    return sum(bit for bit in (NAN, ranges.PLUS, MINUS) if any(taint.flaws & bit for taint in taints))
