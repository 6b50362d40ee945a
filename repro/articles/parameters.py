"""Checks and conversions of a notebook's parameters, which plain papermill passes as text or numbers."""

from __future__ import annotations

from typing import Any

from repro.batch.parameters import convert
from repro.pencil.launcher import MAX_RANKS
from repro.pencil.layout import integers


def sizes(name: str, value: Any, count: int) -> tuple[int, ...]:
    return integers(name, convert(name, value, list) if isinstance(value, str) else value, count, 1)


def flag(name: str, value: Any) -> bool:
    """papermill passes ``-p download false`` as text, which Python would take for true."""
    return bool(convert(name, str(value), bool))


def grid(value: Any, ranks: int) -> tuple[int, ...]:
    """Rows and columns of ranks. By default there is one column."""
    if type(ranks) is not int or not 1 <= ranks <= MAX_RANKS:
        raise ValueError(f"ranks is {ranks!r}; expected a whole number from 1 to {MAX_RANKS}")
    rows, columns = sizes("grid", value or (ranks, 1), 2)
    if rows * columns != ranks:
        raise ValueError(f"grid {(rows, columns)} needs {rows * columns} ranks, but ranks is {ranks}")
    return rows, columns


def version(name: str, value: Any) -> str:
    """A version or a folder, as text. papermill reads ``-p cudnn 9.10`` as the number 9.1."""
    if isinstance(value, float) and len(str(value).partition(".")[2]) == 1:
        raise ValueError(
            f"{name} is the number {value}, which may have been {value}0; pass it as text, with -r"
        )
    return "" if value is None else str(value)


def versions(name: str, value: Any) -> list[str]:
    listed = value.split(",") if isinstance(value, str) else value
    parts = listed if isinstance(listed, list | tuple) else [listed]
    return [text for part in parts if (text := version(name, part).strip())]


def one_of(name: str, value: Any, choices: tuple[str, ...]) -> str:
    if value not in choices:
        raise ValueError(f"{name} is {value!r}; expected one of {', '.join(choices)}")
    return str(value)
