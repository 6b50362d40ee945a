"""The ``repro`` command. Its modules import torch only once they run."""

from __future__ import annotations

import os
from typing import Annotated

import typer

import repro
from repro.cli import batch, bench, bisect, build, check, compare, forecast, hunt, launching, versions, watch
from repro.launcher.startup.repro_startup import GUARD

app = typer.Typer(
    add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None
)


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(f"repro {repro.__version__}")
        raise typer.Exit


Version = Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")]


@app.callback()
def options(version: Version = False) -> None:
    """Find, show and get round silent faults in a PyTorch GPU stack.

    Exit status: 0 all ran and nothing is wrong; 1 a fault is present or a job failed;
    2 wrong usage; 3 nothing found, but something could not run.
    """


# The commands, in the order of the help.
app.command()(check.check)
app.command(context_settings=launching.SETTINGS)(watch.guard)
app.command(context_settings=launching.SETTINGS)(watch.audit)
app.command(context_settings=launching.SETTINGS)(forecast.forecast)
app.command(context_settings=launching.SETTINGS)(compare.record)
app.command(context_settings=launching.SETTINGS)(compare.compare)
app.command(context_settings=batch.SETTINGS)(batch.run)
app.command()(batch.report)
app.command()(hunt.hunt)
app.command()(bisect.bisect)
app.command()(build.build)
app.add_typer(bench.app, name="bench")
app.add_typer(versions.app, name="versions")


def main() -> None:
    os.environ.pop(GUARD, None)  # a check or a benchmark must see torch as it is
    app(prog_name="repro")
