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
    # Kinds of call that go to torch with nothing more to do. Any change of watchers unsettles them.
    settled: set[Request] = field(default_factory=set)
    # The same for convolutions, by a cheaper key. Their other arguments hold lists, so those are compared.
    glanced: dict[Hashable, list[tuple]] = field(default_factory=dict)
    # What verify=True decided for each kind that it has checked.
    verified: dict[Request, Decision] = field(default_factory=dict)
    # The layers whose forward pass was guarded and whose backward pass needs to be, by ``family``.
    owed: dict[Hashable, Guard] = field(default_factory=dict)
    warned: set[str] = field(default_factory=set)
    on_news: Callable[[], None] | None = None  # called when a watcher has something new to report

    @property
    def watched(self) -> bool:
        return bool(self.guards or self.audits)

    def let_pass(self, glance: Hashable, arguments: tuple) -> None:
        """Remember a settled convolution, unless more than the rules decides what happens to it."""
        if not self.audits and not any(guard.fast or guard.verify for guard in self.guards):
            self.glanced.setdefault(glance, []).append(arguments)

    def unsettle(self) -> None:
        self.settled.clear()
        self.glanced.clear()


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
