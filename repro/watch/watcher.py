"""Turning guards and audits on and off, in any order and from any thread."""

from __future__ import annotations

import functools
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar, cast

from repro import display
from repro.compiled import install
from repro.intercept import fusing, hooks
from repro.intercept.state import state
from repro.internals.threads import interrupt_safe
from repro.records.summary import Summary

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


class Watcher(display.Displayed):
    """On from its creation, for all threads, until ``remove()`` or the end of a ``with``."""

    _group: str  # the field of the state that lists it
    _name: str  # of the public function that makes it
    _defaults: Mapping[str, bool]  # of that function's options, which are shown where they differ
    _since = 0.0  # when it was last turned on
    _mentioned = False  # by a warning that it is still on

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

    @property
    def call(self) -> str:
        """Such as "repro.guard(fast=True)"."""
        changed = (
            f"{x}={not usual}" for x, usual in self._defaults.items() if bool(getattr(self, x)) != usual
        )
        return f"repro.{self._name}({', '.join(changed)})"

    @property
    def status(self) -> str:
        return time.strftime("on since %H:%M:%S", time.localtime(self._since)) if self.active else "off"

    def summary(self) -> Summary:
        raise NotImplementedError

    def __repr__(self) -> str:
        return f"<{self.call}, {self.status}>"

    def __str__(self) -> str:
        return f"{self.call} is {self.status}; {self.summary()}"

    def _display(self) -> Iterator[display.Html]:
        status = f"`{self.call}` is {self.status}."
        if others := [each for each in switched_on() if each is not self]:
            status += f" Others that are on: {len(others)}. `repro.active()` lists them."
        return self.summary().shown(status)

    @classmethod
    def warn_if_on_already(cls) -> None:
        """A cell that runs twice makes a second watcher, and its variable lets go of the first.

        For the public functions to call. It warns once of each, and only in a notebook or at a prompt.
        """
        caller = 3  # above the public function, and its check of the arguments
        if not hasattr(sys, "ps1") or sys._getframe(caller).f_globals.get("__name__") != "__main__":
            return
        if earlier := [each for each in getattr(state, cls._group) if not each._mentioned]:
            for each in earlier:
                each._mentioned = True
            warnings.warn(
                f"{earlier[-1].call} has been {earlier[-1].status}, and stays on beside this one. "
                "repro.active() lists all that are on, and repro.active().remove() turns them off",
                stacklevel=caller + 1,
            )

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
            self._since = time.time()
            install.update()


def switched_on() -> tuple[Watcher, ...]:
    return cast(tuple[Watcher, ...], (*state.guards, *state.audits))
