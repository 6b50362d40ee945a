"""Turning guards and audits on and off, in any order and from any thread."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from repro.compiled import install
from repro.intercept import fusing, hooks
from repro.intercept.state import state
from repro.internals.threads import interrupt_safe

W = TypeVar("W", bound="Watcher")
Method = TypeVar("Method", bound=Callable[..., Any])


def _off_if_interrupted(method: Method) -> Method:
    """Whoever is interrupted while entering has no ``with`` to turn the watcher off again."""

    # The call stands on the line of the `try`, or else a debugger could interrupt between the two.
    # fmt: off
    @functools.wraps(method)
    def wrapper(self: Watcher, *args: Any) -> Any:
        try: return method(self, *args)  # noqa: E701
        except BaseException:
            self._switch(on=False)
            raise
    # fmt: on

    return cast(Method, wrapper)


class Watcher:
    """On from its creation, for all threads, until ``remove()`` or the end of a ``with``."""

    _group: str  # the field of the state that lists it

    @_off_if_interrupted
    def __init__(self) -> None:
        self._switch(on=True)

    @_off_if_interrupted
    def __enter__(self: W) -> W:
        if not self.active:
            self._switch(on=True)
        return self

    @_off_if_interrupted
    def __exit__(self, *_: object) -> None:
        self._switch(on=False)

    @property
    def active(self) -> bool:
        return self in getattr(state, self._group)

    @_off_if_interrupted
    def remove(self) -> None:
        """Turn it off. Doing so again changes nothing."""
        self._switch(on=False)

    @interrupt_safe
    def _switch(self, on: bool) -> None:
        """It also finishes whatever an interrupted switch has left undone."""
        try:
            fusing.compute_pending("a guard's or an audit's start or end")
        finally:  # that may run out of memory
            with state.lock:
                hooks.collect_summaries()
                others = [other for other in getattr(state, self._group) if other is not self]
                setattr(state, self._group, (*others, self) if on else tuple(others))
                hooks.update()
        if on:
            install.update()
