"""Which guards and audits are on."""

from __future__ import annotations

import threading
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch

from repro.intercept import layers
from repro.intercept.ledger import Ledger
from repro.intercept.leftovers import Leftover
from repro.internals import threads
from repro.oracle import Check
from repro.records import Call
from repro.records.summary import Finding, Unchecked
from repro.runtime import native
from repro.runtime.plan import Plan

_CPU = torch.device("cpu")


class CoverageWarning(UserWarning):
    """Something runs that the guard or the audit cannot see."""


class WrongResultWarning(UserWarning):
    """A check found a wrong result."""


class Guard(Protocol):
    """What the hook needs of a ``repro.guard``."""

    fast: bool
    fuse: bool
    fused: Counter[tuple[str, str]]  # how often each chain has run, by its calls and by what ended it
    strict: bool
    ledger: Ledger | None  # only under verify=True
    verdicts: dict[Hashable, Plan]  # new plans for the kinds of call that verify=True found wrong
    findings: list[Finding]
    gaps: dict[Hashable, Unchecked]  # what it should have checked, and could not

    def count(self, plan: Plan, times: int = 1) -> None: ...

    def leave(self, leftovers: Iterable[Leftover]) -> None: ...


class Audit(Protocol):
    """What the hook needs of a ``repro.audit``."""

    strict: bool
    save_values: bool
    ledger: Ledger
    findings: list[Finding]

    def notice(self, call: Call, plan: Plan) -> bool: ...

    def report(
        self, plan: Plan, check: Check, call: Call | None = None, outputs: Sequence[Any] = ()
    ) -> None: ...

    def has(self, finding: Finding) -> bool: ...

    def with_retest_script(self, finding: Finding, call: Call) -> Finding: ...

    def with_kernel_script(self, finding: Finding, draft: Callable[[], Any]) -> Finding: ...


@dataclass
class State:
    guards: tuple[Guard, ...] = ()
    audits: tuple[Audit, ...] = ()
    warned: set[str] = field(default_factory=set)
    on_news: Callable[[], None] | None = None  # called when a guard or an audit has something new to report
    lock: threading.RLock = field(default_factory=threading.RLock)  # held while any of this changes

    @property
    def watched(self) -> bool:
        return bool(self.guards or self.audits)

    @property
    def fast(self) -> bool:
        return any(guard.fast for guard in self.guards)

    @property
    def fuses(self) -> bool:
        """One fast guard with ``fuse=False`` is enough to turn fusion off."""
        return self.fast and all(guard.fuse for guard in self.guards if guard.fast)

    @property
    def ledgers(self) -> list[Ledger]:
        return [each for each in (*(g.ledger for g in self.guards), *(a.ledger for a in self.audits)) if each]

    @property
    def checking(self) -> bool:
        """Whether a watcher that is on wants to see the results of all operators."""
        return bool(self.audits) or any(guard.ledger for guard in self.guards)


state = State()
threads.locks.add(state.lock)


def binding() -> Any:
    """The native build, which has the hooks in C++. None if there is none."""
    return None if native.refusal(_CPU) else native.load()


def cannot_cover(message: str, guards: Sequence[Guard] | None = None) -> None:
    """Emit a CoverageWarning, once for each message. If one of the guards is strict, raise it each time."""
    strict = [guard for guard in (state.guards if guards is None else guards) if guard.strict]
    lists = [guard.gaps for guard in strict] + [a.ledger.unchecked for a in state.audits if a.strict]
    for unchecked in lists:  # so that the run does not count as complete
        if not any(each.reason in message for each in list(unchecked.values())):
            unchecked[message] = Unchecked(layers.current(), "torch", message, False)
            announce()
    if strict:
        raise CoverageWarning(f"repro: {message}")
    if message not in state.warned:
        state.warned.add(message)
        warnings.warn(f"repro: {message}", CoverageWarning, stacklevel=3)


def announce() -> None:
    if state.on_news:
        state.on_news()
