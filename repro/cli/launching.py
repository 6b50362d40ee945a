"""What the commands that run a user's job share."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, TypeVar

import typer

from repro.cli.common import reading_arguments
from repro.launcher import outside
from repro.process.command import run_in_foreground

T = TypeVar("T")

# Whatever follows the job's name is the job's.
SETTINGS = {"allow_interspersed_args": False, "ignore_unknown_options": True}

Command = Annotated[
    list[str],
    typer.Argument(
        help="A Python or shell script, a command on the PATH, or -m and a module; then its arguments.",
        metavar="COMMAND [ARGS]...",
    ),
]


def launch(
    command: Sequence[str],
    watcher: str,
    options: Mapping[str, Any],
    kind: type[T],
    *,
    python: str = sys.executable,
    variables: Mapping[str, str] | None = None,
) -> tuple[int, list[T]]:
    """Run the job on this terminal. Return its status, and a report from each process that imported torch.

    ``watcher`` is one of ``launcher.inside.WATCHERS``, and ``kind`` the class of its reports.
    """
    with contextlib.ExitStack() as exits:
        with reading_arguments():
            line = outside.command_line(command, python)
            watch = exits.enter_context(outside.watch(watcher, options))
            status = run_in_foreground(line, {**(variables or {}), **watch.variables})
        return status, watch.reports(kind)


@contextlib.contextmanager
def output_to_stderr() -> Iterator[None]:
    """For child processes too, which inherit the descriptor."""
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)
