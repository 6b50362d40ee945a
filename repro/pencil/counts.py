"""The range check for every value that is passed to a 32-bit argument."""

from __future__ import annotations

MAX_COUNT = 2**31 - 1


def narrow(value: int, what: str) -> int:
    if not 0 <= value <= MAX_COUNT:
        raise OverflowError(f"{what} is {value:,}, which does not fit 32 bits")
    return value
