"""Turning guards and audits on and off, in any order and from any thread."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from repro.intercept import hooks, inductor, replays
from repro.intercept.state import state
from repro.runtime import settings
from repro.runtime.bypass import interrupt_safe

W = TypeVar("W", bound="Watcher")
Method = TypeVar("Method", bound=Callable[..., Any])


@interrupt_safe
def apply_state(may_unhook: bool = True) -> None:
    """Bring torch in line with the state. It also finishes what an interrupted run of it has left undone."""
    with state.lock:
        while True:
            state.guarded_backward = tuple(each for each in state.guarded_backward if each.span())
            replays.update()
            hooks.update(may_unhook)
            inductor.update()
            if all(each.span() for each in state.guarded_backward):  # or else a graph has gone meanwhile
                return


state.apply = apply_state
settings.on_change.append(apply_state)


def _off_if_interrupted(method: Method) -> Method:
    """Whoever is interrupted while entering has no ``with`` to turn the watcher off again."""

    # The call stands on the line of the `try`, or else a debugger could interrupt between the two.
    # fmt: off
    @functools.wraps(method)
    def wrapper(self: Watcher, *args: Any) -> Any:
        try: return method(self, *args)  # noqa: E701
        except BaseException:
            self._switch(on=False)
            apply_state()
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

    def _before_switch(self, on: bool) -> None:
        """Hook for subclasses: runs before the watcher is turned on or off, and again after an interrupt."""

    @interrupt_safe
    def _switch(self, on: bool) -> None:
        # A new guard waits for a compilation that another thread has begun without it.
        new_guard = on and self._group == "guards" and not self.active
        with inductor.compile_lock() if new_guard else contextlib.nullcontext(), state.lock:
            if on == self.active:
                return
            self._before_switch(on)
            others = [other for other in getattr(state, self._group) if other is not self]
            setattr(state, self._group, (*others, self) if on else tuple(others))
            apply_state()
            if on:
                hooks.rescan()
            if new_guard:
                inductor.drop_other_graphs()
