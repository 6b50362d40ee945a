"""Turning watchers on and off, in any order."""

from __future__ import annotations

import threading
from typing import TypeVar

from repro.intercept import compiling, dispatcher, replays
from repro.intercept.watching import state

W = TypeVar("W", bound="Watcher")

_lock = threading.RLock()


class Watcher:
    """On from its creation, for all threads, until ``remove()`` or the end of a ``with``."""

    def __init__(self, group: str) -> None:
        self._group = group  # the field of the state that lists it
        self._switch(on=True)

    def __enter__(self: W) -> W:
        self._switch(on=True)
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()

    @property
    def active(self) -> bool:
        return self in getattr(state, self._group)

    def remove(self) -> None:
        """Turn it off. Doing so again changes nothing."""
        self._switch(on=False)

    def _switch(self, on: bool) -> None:
        with _lock:
            if on == self.active:
                return
            if on:
                dispatcher.install()
                replays.install()
                if self._group == "guards":
                    compiling.install()
            elif self._group == "guards":
                compiling.check_in_place()
            others = [other for other in getattr(state, self._group) if other is not self]
            setattr(state, self._group, (*others, self) if on else tuple(others))
            state.unsettle()
            # A backward pass that is still owed may yet be run, and compiled.
            if not (state.guards or state.owed):
                compiling.uninstall()
                if not state.audits:
                    dispatcher.uninstall()
