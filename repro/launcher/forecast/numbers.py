"""What ``.item()`` gives where a forecast does not know the value."""

from __future__ import annotations

import ast
import functools
import linecache
from typing import Any

from repro.launcher.forecast import stops

STAND_IN = 1  # finite, and safe to divide by


def guessed() -> int:
    """For a caller that needs a plain number."""
    stops.guess(f"reads values that a forecast does not have, and got {STAND_IN} for each")
    return STAND_IN


def branch() -> bool:
    """The outcome of a test of an unknown value. Only a sanity check has one: it passes."""
    frame = stops.caller()
    outcome = _passing(frame.f_code.co_filename, frame.f_lineno) if frame else None
    if outcome is None:
        stops.cannot_follow("it branches on a tensor's values, which a forecast does not have")
    return outcome


@functools.cache
def _passing(file: str, line: int) -> bool | None:
    """The truth value that gets past an ``assert``, or past an ``if`` that only raises, at this line."""
    try:
        nodes = ast.walk(ast.parse("".join(linecache.getlines(file))))
    except SyntaxError:
        return None
    for node in nodes:
        if isinstance(node, ast.Assert | ast.If) and node.lineno <= line <= (node.test.end_lineno or 0):
            if isinstance(node, ast.If) and not isinstance(node.body[0], ast.Raise):
                return None
            test, wanted = node.test, isinstance(node, ast.Assert)
            while isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
                test, wanted = test.operand, not wanted
            return None if any(isinstance(x, ast.Not | ast.IfExp) for x in ast.walk(test)) else wanted
    return None


class Unknown(float):
    """A number that can be printed and added up, but not branched on. What is computed from it is unknown."""

    def __new__(cls, _: object = None) -> Unknown:
        return super().__new__(cls, STAND_IN)

    def __bool__(self) -> bool:
        return branch()

    def __index__(self) -> int:
        stops.cannot_follow("a size or an index depends on a tensor's values, which a forecast does not have")

    def __int__(self) -> int:
        return guessed()

    def __float__(self) -> float:
        return float(guessed())

    def __repr__(self) -> str:
        return "?"

    def __format__(self, _: str) -> str:
        return "?"

    def __round__(self, _: Any = None) -> Any:
        return self

    def _with(self, other: Any) -> Any:
        return self if isinstance(other, int | float) else NotImplemented

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = _with
    __floordiv__ = __rfloordiv__ = __mod__ = __rmod__ = __pow__ = __rpow__ = _with  # type: ignore[assignment]
    __lt__ = __le__ = __gt__ = __ge__ = __eq__ = __ne__ = _with
    __abs__ = __neg__ = __pos__ = __round__
    __hash__ = float.__hash__
