"""Which guards and audits are on, and which backward passes removed guards still cover."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import torch

if TYPE_CHECKING:
    from repro.intercept.audits import Audit
    from repro.intercept.guards import Guard
    from repro.intercept.inspection import Ledger

MAX_BACKWARD_RANGES = 256


class CoverageWarning(UserWarning):
    """Something runs that the guard or the audit cannot see."""


class WrongResultWarning(UserWarning):
    """A check found a wrong result."""


class GuardedNodes(NamedTuple):
    """Autograd nodes that were made under a guard, by their sequence numbers."""

    start: int
    stop: int
    guard: Guard


@dataclass
class State:
    guards: tuple[Guard, ...] = ()
    audits: tuple[Audit, ...] = ()
    guarded_backward: tuple[GuardedNodes, ...] = ()
    warned: set[str] = field(default_factory=set)
    on_news: Callable[[], None] | None = None  # called when a guard or an audit has something new to report
    lock: threading.RLock = field(default_factory=threading.RLock)  # held while any of this changes

    @property
    def watched(self) -> bool:
        return bool(self.guards or self.audits)

    @property
    def ledgers(self) -> list[Ledger]:
        return [each for each in (*(g.ledger for g in self.guards), *(a.ledger for a in self.audits)) if each]

    @property
    def checking(self) -> bool:
        """Whether anybody wants to see the results of all operators."""
        guards = (*self.guards, *(each.guard for each in self.guarded_backward))
        return bool(self.audits) or any(guard.verify for guard in guards)

    def guards_here(self) -> tuple[Guard, ...]:
        """Those that are on, and the removed one whose backward pass this thread is running."""
        node = torch._C._current_autograd_node() if self.guarded_backward else None
        number = -1 if node is None else node._sequence_nr()
        removed = next(
            (each.guard for each in self.guarded_backward[::-1] if each.start <= number < each.stop), None
        )
        return self.guards if removed is None or removed in self.guards else (*self.guards, removed)


state = State()


def cannot_cover(message: str) -> None:
    """Emit a CoverageWarning, once for each message."""
    if message not in state.warned:
        state.warned.add(message)
        warnings.warn(f"repro: {message}", CoverageWarning, stacklevel=3)


def announce() -> None:
    if state.on_news:
        state.on_news()
