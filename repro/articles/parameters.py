"""Plain papermill hands over text or a number for any parameter. These read what was meant."""

from __future__ import annotations

import re
from typing import Any


def sizes(name: str, value: Any, count: int) -> tuple[int, ...]:
    parts = re.split(r"[,x\s]+", value.strip("()[] ,")) if isinstance(value, str) else value
    try:
        numbers = tuple(int(str(part)) for part in parts)
    except (TypeError, ValueError):
        numbers = ()
    if len(numbers) != count or min(numbers) < 1:
        raise ValueError(f"{name} is {value!r}; expected {count} positive integers")
    return numbers


def grid(value: Any, ranks: int) -> tuple[int, ...]:
    rows, columns = sizes("grid", value or (ranks, 1), 2)
    if rows * columns != ranks:
        raise ValueError(f"grid {(rows, columns)} needs {rows * columns} ranks, but ranks is {ranks}")
    return rows, columns


def version(name: str, value: Any) -> str:
    """Or a folder. papermill reads ``-p cudnn 9.10`` as the number 9.1."""
    if isinstance(value, float) and len(str(value).partition(".")[2]) == 1:
        raise ValueError(
            f"{name} is the number {value}, which may have been {value}0; pass it as text, with -r"
        )
    return "" if value is None else str(value)


def versions(name: str, value: Any) -> list[str]:
    parts = (
        value.split(",") if isinstance(value, str) else value if isinstance(value, list | tuple) else [value]
    )
    return [text for part in parts if (text := version(name, part).strip())]


def one_of(name: str, value: Any, choices: tuple[str, ...]) -> str:
    if value not in choices:
        raise ValueError(f"{name} is {value!r}; expected one of {', '.join(choices)}")
    return str(value)
