"""Which guards and audits are on, and which backward passes removed guards still cover."""

from __future__ import annotations

import sys
import threading
import warnings
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from repro.runtime import bypass, native

if TYPE_CHECKING:
    from repro.intercept.audits import Audit
    from repro.intercept.guards import Guard
    from repro.intercept.inspection import Ledger

MAX_BACKWARD_RANGES = 256
_CPU = torch.device("cpu")
_LIBRARIES = f"{Path(torch.__file__).parent}/", f"{Path(__file__).parents[1]}/"


class CoverageWarning(UserWarning):
    """Something runs that the guard or the audit cannot see."""


class WrongResultWarning(UserWarning):
    """A check found a wrong result."""


@dataclass(eq=False)
class Span:
    """Autograd nodes that one thread has made under a guard, by their sequence numbers."""

    thread: int
    start: int
    stop: int


class GuardedNodes(NamedTuple):
    """What a removed guard still covers. The graph holds the span: see backward.py."""

    span: weakref.ref[Span]
    guard: Guard


def binding() -> Any:
    """The native build, which has the hooks in C++. None if there is none."""
    return None if native.refusal(_CPU) else native.load()


@dataclass
class State:
    guards: tuple[Guard, ...] = ()
    audits: tuple[Audit, ...] = ()
    guarded_backward: tuple[GuardedNodes, ...] = ()
    warned: set[str] = field(default_factory=set)
    on_news: Callable[[], None] | None = None  # called when a guard or an audit has something new to report
    apply: Callable[..., None] = field(init=False)  # watcher.py's apply_state, for the modules below it
    lock: threading.RLock = field(default_factory=threading.RLock)  # held while any of this changes

    @property
    def watched(self) -> bool:
        return bool(self.guards or self.audits)

    @property
    def ledgers(self) -> list[Ledger]:
        return [each for each in (*(g.ledger for g in self.guards), *(a.ledger for a in self.audits)) if each]

    @property
    def checking(self) -> bool:
        """Whether a watcher that is on wants to see the results of all operators."""
        return bool(self.audits) or any(guard.verify for guard in self.guards)

    def guards_here(self) -> tuple[Guard, ...]:
        """Those that are on, and the removed ones whose backward pass this thread is running."""
        node = torch._C._current_autograd_node() if self.guarded_backward else None
        if node is None:
            return self.guards
        # Only C++ can tell which thread has made a node.
        number, thread = node._sequence_nr(), (cpp := binding()) and cpp.thread_of_current_node()
        removed = [
            guard
            for reference, guard in self.guarded_backward
            if (span := reference()) and span.start <= number < span.stop and thread in (None, span.thread)
        ]
        return tuple(dict.fromkeys([*self.guards, *removed]))


state = State()
bypass.locks.add(state.lock)


@bypass.interrupt_safe
def expire(_: object = None) -> None:
    """A graph that a removed guard had to cover is gone. That can happen on any thread, at any moment."""
    # It must not wait, and whoever holds the lock is about to apply the state anyway.
    if sys.is_finalizing() or state.lock._is_owned() or not state.lock.acquire(blocking=False):  # type: ignore[attr-defined]
        return
    try:
        state.apply(may_unhook=not is_in_torch(sys._getframe(1).f_back))
    except KeyboardInterrupt:  # nobody else would finish the work
        state.apply(may_unhook=not is_in_torch(sys._getframe(1).f_back))
        raise
    finally:
        state.lock.release()


def is_in_torch(frame: FrameType | None) -> bool:
    """Whether torch or a hook is on this stack, so that a call may be on its way through the dispatcher."""
    while frame and not frame.f_code.co_filename.startswith(_LIBRARIES):
        frame = frame.f_back
    return frame is not None


def cannot_cover(message: str) -> None:
    """Emit a CoverageWarning, once for each message."""
    if message not in state.warned:
        state.warned.add(message)
        warnings.warn(f"repro: {message}", CoverageWarning, stacklevel=3)


def announce() -> None:
    if state.on_news:
        state.on_news()
