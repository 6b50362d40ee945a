"""What the commands share: exit statuses, errors of usage, and printing."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from enum import IntEnum
from typing import NoReturn

import typer
from rich.console import Console
from rich.text import Text

from repro.records import Verdict, dumps
from repro.records.files import NO_ROOM
from repro.system.diagnosis import Finding
from repro.system.loaded import Stack

# Markup is off, so that text from users, files and libraries is printed as it is.
console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
errors = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)
STYLES = {Verdict.AFFECTED: "bold red", Verdict.NOT_AFFECTED: "green", Verdict.NOT_RUN: "yellow"}
_MARGIN = 14


class Exit(IntEnum):
    OK = 0  # all ran, and nothing is wrong
    FAULT = 1  # a fault is present, or a job failed
    USAGE = 2
    INCOMPLETE = 3  # nothing was found, but something could not run


def finish(*, fault: bool, incomplete: bool = False) -> NoReturn:
    raise typer.Exit(Exit.FAULT if fault else Exit.INCOMPLETE if incomplete else Exit.OK)


def refuse(problem: object, status: Exit = Exit.USAGE) -> NoReturn:
    errors.print(f"error: {problem}", style="red")
    raise typer.Exit(status)


def not_run(reason: object) -> NoReturn:
    errors.print(f"not run: {reason}", style="yellow")
    raise typer.Exit(Exit.INCOMPLETE)


@contextmanager
def reading_arguments() -> Iterator[None]:
    """Report a ``ValueError`` or an ``OSError`` from this block as wrong usage, with no traceback.

    A full disk gets none either, but is a failure and not wrong usage.
    """
    try:
        yield
    except (ValueError, OSError) as error:
        if isinstance(error, OSError) and error.errno in NO_ROOM:
            refuse(f"cannot write {error.filename or 'a temporary file'}: {error.strerror}", Exit.FAULT)
        refuse(error)


def print_json(record: object) -> None:
    typer.echo(dumps(record), nl=False)


def print_entry(label: str, style: str, head: str, *lines: str | None) -> None:
    console.print(Text.assemble((label.ljust(_MARGIN), style), head))
    for line in filter(None, lines):
        console.print(" " * _MARGIN + line)


def print_stack(stack: Stack, device: str, findings: Sequence[Finding] = ()) -> None:
    console.print(f"\n{stack.executable or 'Python'} on {device}", style="bold")
    console.print(f"{stack}\n")
    for finding in findings:
        style = "bold red" if finding.severity == "fault" else "yellow"
        print_entry(finding.severity, style, finding.message, finding.fix and f"fix: {finding.fix}")
