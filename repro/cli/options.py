"""Options that several commands take."""

from __future__ import annotations

from typing import Annotated

import typer

_YEAR = 365 * 24 * 3600


def positive(value: float | None) -> float | None:
    if value is not None and not 0 < value < _YEAR / 60:
        raise typer.BadParameter(f"expected a number above 0 and below {_YEAR // 60}, got {value}")
    return value


Json = Annotated[bool, typer.Option("--json", help="Print one JSON document and nothing else.")]
Download = Annotated[
    bool, typer.Option("--download", help="Fetch versions that are missing, 350 MB or more each.")
]
Timeout = Annotated[float, typer.Option(help="Seconds that one call may take.", callback=positive)]
Pythons = Annotated[
    list[str] | None,
    typer.Option("--python", help="Run under this interpreter. Repeat it to compare several."),
]
