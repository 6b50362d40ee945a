"""Errors for the likely slips in calling a public function, such as ``repro.audit(net)``."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")


def takes_no_model(instead: str) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Refuse a module or a function as an argument, and say what to do ``instead``."""

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        @functools.wraps(function)
        def checked(*args: P.args, **kwargs: P.kwargs) -> R:
            for each in (*args, *kwargs.values()):
                if callable(each):
                    got = f"repro.{function.__name__} takes no model or function, but got {name_of(each)}"
                    raise TypeError(f"{got}. {instead}")
            return function(*args, **kwargs)

        return checked

    return decorate


def name_of(function: object) -> str:
    """A function's name, or a module's class. A module's ``repr`` may take pages."""
    return str(getattr(function, "__name__", type(function).__name__))


def require_flags(**options: object) -> None:
    for name, value in options.items():
        if not isinstance(value, bool):
            raise TypeError(f"{name} is {type(value).__name__}; expected True or False")
