"""Options that several commands take."""

from __future__ import annotations

from typing import Annotated

import typer

from repro.cases import catalogue, script
from repro.records import Case

_YEAR = 365 * 24 * 3600


def find_case(name: str, *, has_target: bool) -> Case:
    """A CASE argument: a name from the catalogue, a case file or a script."""
    found = script.find(name)
    if found and has_target:
        raise ValueError(f"the script {name} chooses its own functions; expected no --op or --backend")
    return found or catalogue.find(name)


def positive(value: float | None) -> float | None:
    if value is not None and not 0 < value < _YEAR / 60:
        raise typer.BadParameter(f"expected a number above 0 and below {_YEAR // 60}, got {value}")
    return value


Json = Annotated[bool, typer.Option("--json", help="Print one JSON document and nothing else.")]
Download = Annotated[
    bool, typer.Option("--download", help="Fetch versions that are missing, 350 MB or more each.")
]
Function = Annotated[str, typer.Option("--op", help="Run the calls with this module:function.")]
Reference = Annotated[str, typer.Option(help="Judge the results of --op by this module:function.")]
Timeout = Annotated[
    float, typer.Option(help="Seconds that one call, or a script, may take.", callback=positive)
]
Pythons = Annotated[
    list[str] | None,
    typer.Option("--python", help="Run under this interpreter. Repeat it to compare several."),
]
