"""``repro guard`` and ``repro audit``."""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import Annotated, Any

import typer

from repro.cli.common import Exit, errors, print_json
from repro.cli.launching import Command, launch, output_to_stderr
from repro.records.summary import Summary

Cases = Annotated[Path, typer.Option(file_okay=False, help="The folder for the cases.")]
SaveValues = Annotated[
    bool, typer.Option("--save-values", help="Keep a finding's inputs, which are your data, for its script.")
]


def guard(
    command: Command,
    fast: Annotated[bool, typer.Option("--fast", help="Also take the calls where ours are faster.")] = False,
    verify: Annotated[
        bool, typer.Option("--verify", help="Check each new kind of call; reroute a wrong one.")
    ] = False,
    strict: Annotated[bool, typer.Option("--strict", help="Stop at a call that is not covered.")] = False,
) -> None:
    """Run a script or a command under repro.guard(), and list the calls that were rerouted.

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
    nan: Annotated[
        bool, typer.Option("--nan", help="Also find the first call that makes a harmful NaN or infinity.")
    ] = False,
    save_values: SaveValues = False,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print the summary as JSON, and the script's output to stderr.")
    ] = False,
) -> None:
    """Run a script or a command under repro.audit(), and list its wrong results.

    The exit status is the script's if that is not 0, else 1 for a finding, and 3 if nothing was checked
    or a large call could not be (any call, under --strict), or if --nan had to give up.
    """
    options = {"out": str(out.absolute()), "every": every, "save_all": save_all, "strict": strict}
    options |= {"nan": nan, "save_values": save_values}
    with output_to_stderr() if as_json else contextlib.nullcontext():
        status, summary = _run(command, "audit", **options)
    if as_json:
        print_json(summary)
    # What has no layer stands for the whole rest of the run.
    complete = summary.checked and not any(strict or x.large or not x.layer for x in summary.unchecked)
    raise typer.Exit(status or (Exit.FAULT if summary.findings else Exit.OK if complete else Exit.INCOMPLETE))


def _run(command: list[str], watcher: str, **options: Any) -> tuple[int, Summary]:
    status, summaries = launch(command, watcher, options, Summary)
    summary = Summary.merged(summaries)
    text = f"processes: {len(summaries)}, {summary}" if summaries else "no process imported torch"
    errors.print(f"repro {watcher}: {text}")
    return status, summary
