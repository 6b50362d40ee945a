"""``repro guard`` and ``repro audit``."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from repro import launcher
from repro.cli.common import Exit, errors, print_json, refuse
from repro.records.summary import Summary

# Whatever follows the script is the script's.
SETTINGS = {"allow_interspersed_args": False, "ignore_unknown_options": True}

Command = Annotated[
    list[str],
    typer.Argument(help="A script, or -m and a module; then its arguments.", metavar="SCRIPT [ARGS]..."),
]
Cases = Annotated[Path, typer.Option(file_okay=False, help="The folder for the cases.")]


def guard(
    command: Command,
    fast: Annotated[bool, typer.Option("--fast", help="Also take the calls where ours are faster.")] = False,
    verify: Annotated[
        bool, typer.Option("--verify", help="Check each new kind of call; reroute a wrong one.")
    ] = False,
    strict: Annotated[bool, typer.Option("--strict", help="Stop at a call that is not covered.")] = False,
) -> None:
    """Run a script under repro.guard(), and list the calls that were rerouted.

    The exit status is the script's, or 3 if --strict has met a call that is not covered.
    """
    status, summary = _run(command, "guard", fast=fast, verify=verify, strict=strict)
    stopped = strict and summary.unchecked and status in (0, 1)  # Python exits with 1 after an exception
    raise typer.Exit(Exit.INCOMPLETE if stopped else status)


def audit(
    command: Command,
    out: Cases = Path("repro-cases"),
    every: Annotated[
        int | None, typer.Option(min=1, help="Check each kind again after so many calls.")
    ] = None,
    save_all: Annotated[bool, typer.Option("--save-all", help="Save every distinct call as a case.")] = False,
    strict: Annotated[bool, typer.Option("--strict", help="Exit with 3 if any call is unjudged.")] = False,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print the summary as JSON, and the script's output to stderr.")
    ] = False,
) -> None:
    """Run a script under repro.audit(), and list its wrong results.

    The exit status is the script's if that is not 0, else 1 for a wrong result, and 3 if nothing was checked
    or a large call could not be (any call, under --strict).
    """
    options = {"out": str(out.absolute()), "every": every, "save_all": save_all, "strict": strict}
    with _output_to_stderr() if as_json else contextlib.nullcontext():
        status, summary = _run(command, "audit", **options)
    if as_json:
        print_json(summary)
    complete = summary.checked and not any(strict or each.large for each in summary.unchecked)
    raise typer.Exit(status or (Exit.FAULT if summary.findings else Exit.OK if complete else Exit.INCOMPLETE))


@contextlib.contextmanager
def _output_to_stderr() -> Iterator[None]:
    """For child processes too, which inherit the descriptor."""
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)


def _run(command: list[str], watcher: str, **options: Any) -> tuple[int, Summary]:
    first = command[0]
    if first == "-m" and len(command) == 1:
        refuse("-m needs the name of a module")
    if first.startswith("-") and first != "-m":
        refuse(f"no such option: {first}; expected a script, or -m and a module")
    if first != "-m" and not Path(first).exists():
        hint = " For torchrun, use -m torch.distributed.run." if first == "torchrun" else ""
        refuse(f"{first} does not exist; expected a Python script, or -m and a module.{hint}")
    status, summaries = launcher.run(command, watcher, options)
    summary = Summary.merged(summaries)
    text = f"processes: {len(summaries)}, {summary}" if summaries else "no process imported torch"
    errors.print(f"repro {watcher}: {text}")
    return status, summary
