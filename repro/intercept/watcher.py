"""Turning guards and audits on and off, in any order."""

from __future__ import annotations

from typing import TypeVar

from repro.intercept import hooks, inductor, replays
from repro.intercept.state import state
from repro.runtime import settings

W = TypeVar("W", bound="Watcher")


def apply_state() -> None:
    """Bring the hooks in line with the state."""
    with state.lock:
        if state.watched:
            replays.install()
        hooks.update()
        inductor.update()


settings.on_change.append(apply_state)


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

    def _switching(self, on: bool) -> None:
        """Called just before."""

    def _switch(self, on: bool) -> None:
        with state.lock:
            if on != self.active:
                self._switching(on)
                others = [other for other in getattr(state, self._group) if other is not self]
                setattr(state, self._group, (*others, self) if on else tuple(others))
                apply_state()
