"""Who is watching: the guards and audits that are on, and what removed guards still owe a backward pass."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from repro.ops.requests import Request
from repro.records import Call
from repro.rules import Decision, shapes

if TYPE_CHECKING:
    from repro.intercept.auditing import Audit
    from repro.intercept.guarding import Guard


class CoverageWarning(UserWarning):
    """Something runs that the guard or the audit cannot see."""


class WrongResultWarning(UserWarning):
    """A check found a wrong result."""


@dataclass
class State:
    guards: tuple[Guard, ...] = ()
    audits: tuple[Audit, ...] = ()
    # Kinds of call that go to torch with nothing more to do. Any change of watchers empties it.
    settled: set[Hashable] = field(default_factory=set)
    # What verify=True decided for each kind that it has checked.
    verified: dict[Request, Decision] = field(default_factory=dict)
    # The layers whose forward pass was guarded and whose backward pass needs to be, by ``family``.
    owed: dict[Hashable, Guard] = field(default_factory=dict)
    warned: set[str] = field(default_factory=set)
    on_news: Callable[[], None] | None = None  # called when a watcher has something new to report

    @property
    def watched(self) -> bool:
        return bool(self.guards or self.audits)

    @property
    def only_rules(self) -> bool:
        """Whether nothing but a call's sizes decide what happens to it."""
        return not self.audits and not any(guard.fast or guard.verify for guard in self.guards)


state = State()


def family(call: Call) -> Hashable:
    """The same for a call and for the calls of its backward pass."""
    assert call.weight is not None
    if call.conv:
        return call.input.shape, call.weight.shape, call.conv
    gemm = shapes.as_gemm(call)
    return gemm.batch, *sorted((gemm.m, gemm.n, gemm.k))


def cannot_cover(message: str) -> None:
    """Say so, once."""
    if message not in state.warned:
        state.warned.add(message)
        warnings.warn(f"repro: {message}", CoverageWarning, stacklevel=3)


def announce() -> None:
    if state.on_news:
        state.on_news()
