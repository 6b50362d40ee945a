"""What the commands share: exit statuses, consoles and errors of usage."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from typing import NoReturn

import typer
from rich.console import Console

from repro.records.files import NO_ROOM

# Markup is off, so that text from users, files and libraries is printed as it is.
console = Console(markup=False, highlight=False, emoji=False)
errors = Console(markup=False, highlight=False, emoji=False, stderr=True)
LOG_SECONDS = 20  # between lines of progress in a log


class Exit(IntEnum):
    OK = 0  # all ran, and nothing is wrong
    FAULT = 1  # a fault is present, or a job failed
    USAGE = 2
    INCOMPLETE = 3  # nothing was found, but something could not run


def finish(*, fault: bool, incomplete: bool = False) -> NoReturn:
    raise typer.Exit(Exit.FAULT if fault else Exit.INCOMPLETE if incomplete else Exit.OK)


def refuse(problem: object) -> NoReturn:
    errors.print(f"error: {problem}", style="red", soft_wrap=True)
    raise typer.Exit(Exit.USAGE)


@contextmanager
def reading_arguments() -> Iterator[None]:
    """Report a ``ValueError`` or an ``OSError`` from this block as wrong usage, with no traceback.

    A full disk gets none either, but is a failure and not wrong usage.
    """
    try:
        yield
    except (ValueError, OSError) as error:
        if isinstance(error, OSError) and error.errno in NO_ROOM:
            place = error.filename or "a temporary file"
            errors.print(f"error: cannot write {place}: {error.strerror}", style="red", soft_wrap=True)
            finish(fault=True)
        refuse(error)
