"""``repro.guard``."""

from __future__ import annotations

from collections import Counter

from repro.intercept.watcher import Watcher
from repro.intercept.watching import announce
from repro.ops.requests import Request
from repro.records import Call
from repro.records.summary import Reroute, Summary
from repro.rules import Decision


class Guard(Watcher):
    def __init__(self, fast: bool = False, verify: bool = False) -> None:
        for name, value in (("fast", fast), ("verify", verify)):
            if not isinstance(value, bool):
                raise TypeError(
                    f"{name} is {type(value).__name__}; expected True or False. The guard takes no model"
                )
        self.fast, self.verify = fast, verify
        self._counts: Counter[tuple[Request, Decision]] = Counter()
        super().__init__("guards")

    def count(self, asked: Request, decision: Decision) -> None:
        self._counts[asked, decision] += 1
        if self._counts[asked, decision] == 1:
            announce()

    @property
    def reroutes(self) -> tuple[Reroute, ...]:
        """Each kind of call that did not go to torch."""
        merged: Counter[tuple[Call, Decision]] = Counter()
        for (asked, decision), times in list(self._counts.items()):
            merged[asked.call, decision] += times
        return tuple(
            Reroute(str(call), d.backend, d.rule, d.reason, times) for (call, d), times in merged.items()
        )

    def summary(self) -> Summary:
        return Summary(reroutes=self.reroutes)


def guard(fast: bool = False, verify: bool = False) -> Guard:
    """Send the convolutions and matmuls that a rule forbids to kernels that are right at any size.

    All other results stay torch's, bit for bit. ``fast`` also takes the calls where ours are faster.
    ``verify`` checks the first result of each new kind of call, and reroutes a wrong one.
    """
    return Guard(fast, verify)
