"""What ``.item()`` gives where a forecast does not know the value."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

from repro.launcher.forecast import source, stops

STAND_IN = 1  # finite, and safe to divide by


def guessed() -> int:
    """For a caller that needs a plain number."""
    stops.guess(f"reads values that a forecast does not have, and got {STAND_IN} for each")
    return STAND_IN


def branch() -> bool:
    """The outcome of a test of an unknown value. A sanity check passes."""
    lines = [(frame.f_code.co_filename, frame.f_lineno) for frame in stops.callers()]
    for line in lines:
        if (outcome := source.passing(*line)) is not None:
            return outcome
    if lines and source.only_picks_a_number(*lines[0]):
        stops.guess("takes the min or max of values that a forecast does not have, and got the first")
        return False
    stops.cannot_follow("it branches on a tensor's values, which a forecast does not have")


def _comparison(compare: Callable[[Any, Any], bool]) -> Any:
    def method(self: Unknown, other: Any) -> Any:
        """All that is known of it is that it is finite, and equal to itself."""
        if not isinstance(other, int | float):
            return NotImplemented
        if other is self or not math.isfinite(other):
            return compare(STAND_IN, STAND_IN if other is self else other)
        return Unknown()

    return method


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
        return Unknown()

    def _with(self, other: Any) -> Any:
        return Unknown() if isinstance(other, int | float) else NotImplemented

    __abs__ = __neg__ = __pos__ = __round__
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = _with
    __floordiv__ = __rfloordiv__ = __mod__ = __rmod__ = __pow__ = __rpow__ = _with  # type: ignore[assignment]
    __lt__, __le__, __gt__, __ge__, __eq__, __ne__ = map(
        _comparison, (operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne)
    )
    __hash__ = float.__hash__
