"""``repro.guard``."""

from __future__ import annotations

import contextlib
import functools
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from types import MappingProxyType

import torch

from repro.intercept import hooks
from repro.intercept.ledger import Ledger
from repro.intercept.leftovers import Leftover
from repro.intercept.state import announce, cannot_cover
from repro.records.summary import Finding, Fused, LeftToTorch, Reroute, Summary, Unchecked
from repro.runtime.plan import Plan
from repro.runtime.settings import override
from repro.system import native
from repro.system.misuse import require_flags, takes_no_model
from repro.watch.watcher import Watcher


@dataclass
class Taken:
    """A kind of call that did not go to torch."""

    plan: Plan
    times: int = 0


class Guard(Watcher):
    _group, _name = "guards", "guard"
    _defaults = MappingProxyType({"fast": False, "verify": False, "strict": False, "fuse": True})

    def __init__(
        self, fast: bool = False, verify: bool = False, strict: bool = False, fuse: bool = True
    ) -> None:
        require_flags(fast=fast, verify=verify, strict=strict, fuse=fuse)
        self.fast, self.verify, self.strict = fast, verify, strict
        self.fuse, self.fused = fuse, Counter[tuple[str, str]]()
        self.ledger = Ledger() if verify else None
        self.verdicts: dict[Hashable, Plan] = {}  # for the kinds of call that verify=True found wrong
        self.findings: list[Finding] = []  # the wrong results that its checks have found
        self.gaps: dict[Hashable, Unchecked] = {}  # what it should have checked, and could not
        self._taken: dict[Hashable, Taken] = {}
        self._left: dict[tuple[str, str], Leftover] = {}  # the largest call, by function and reason
        if fast and (advice := _advice_on_kernels()):
            cannot_cover(advice, [self])
        super().__init__()

    def count(self, plan: Plan, times: int = 1) -> None:
        """Note for the summary that a call did not go to torch."""
        key = plan.kind, plan.backend, plan.reason
        taken = self._taken.get(key) or self._taken.setdefault(key, Taken(plan))
        taken.times += times
        if taken.times == times:
            announce()

    def leave(self, leftovers: Iterable[Leftover]) -> None:
        """Note for the summary why calls were left to torch."""
        for each in leftovers if self.fast else ():
            if each.size > self._left.setdefault(each.group, each).size:
                self._left[each.group] = each

    @property
    def reroutes(self) -> tuple[Reroute, ...]:
        """Each kind of call that did not go to torch."""
        hooks.collect_summaries()
        merged: Counter[tuple[str, Plan]] = Counter()
        for each in list(self._taken.values()):
            merged[str(each.plan.call), each.plan] += each.times
        return tuple(Reroute(call, p.backend, p.rule, p.reason, times) for (call, p), times in merged.items())

    @property
    def unchecked(self) -> list[Unchecked]:
        """The calls and kernels that it should have checked, and could not."""
        hooks.collect_summaries()
        return [*self.gaps.values(), *(self.ledger.unchecked.values() if self.ledger else ())]

    def summary(self) -> Summary:
        reroutes = self.reroutes
        left = sorted(self._left.copy().values(), key=lambda each: -each.size)
        return Summary(
            reroutes=reroutes,
            findings=tuple(self.findings),
            unchecked=tuple(self.unchecked),
            left=tuple(LeftToTorch(*each.group, str(each.call)) for each in left),
            fused=tuple(Fused(*chain, times) for chain, times in self.fused.most_common()),
        )


@functools.cache
def _advice_on_kernels() -> str | None:
    return native.gpu_advice() if torch.cuda.is_available() else None


@takes_no_model("Call repro.guard() once, and it covers every model that runs afterwards")
def guard(fast: bool = False, verify: bool = False, *, strict: bool = False, fuse: bool = True) -> Guard:
    """Send the calls that a rule forbids to kernels that are right. Split or check any other large call.

    All other results stay torch's, bit for bit. ``fast`` also takes the calls where ours are faster,
    and runs chains of calls on large tensors as one kernel, unless ``fuse`` is False.
    ``verify`` checks the first result of each new kind of call, small ones too, and reroutes a wrong one.
    ``strict`` raises each ``CoverageWarning``, before the kernel runs where that is possible.
    """
    Guard.warn_if_on_already()
    return Guard(fast, verify, strict, fuse)


@contextlib.contextmanager
def guard_for_timing(fast: bool) -> Iterator[Guard]:
    """A benchmark stands for a long run, in which the first checks take no noticeable time."""
    with override(checks=False), Guard(fast) as timed:
        yield timed
