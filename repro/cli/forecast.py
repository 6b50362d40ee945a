"""``repro forecast``."""

from __future__ import annotations

import sys
import tempfile
from dataclasses import replace
from typing import Annotated

import typer

from repro.cli.common import console, errors, finish, not_run, print_json, reading_arguments
from repro.cli.launching import Command
from repro.cli.options import Json, positive
from repro.launcher import outside
from repro.launcher.forecast import files, landlock
from repro.process.command import Finished, run_command
from repro.system import machines
from repro.system.loaded import Stack
from repro.watch.forecast_report import Report

_VARIABLES = {
    "CUDA_VISIBLE_DEVICES": "",  # a forecast leaves a real GPU alone
    "TORCHDYNAMO_DISABLE": "1",  # a compiled model is forecast as the eager one
    "WANDB_MODE": "disabled",  # a run with no values is no experiment
    "PYTHONUNBUFFERED": "1",
}
_LAST_LINES = 15
_UNCONFINED = (
    "this kernel has no Landlock, so only what Python writes after `import torch` is kept from your files"
)
_DENIED = "a forecast refuses the writes of shell commands, of native code, and before `import torch`"


def forecast(
    command: Command,
    gpu: Annotated[str, typer.Option(help="Its name, as nvidia-smi prints it or shorter: 'A100 80GB'.")],
    cudnn: Annotated[str | None, typer.Option(help="The version of cuDNN there.")] = None,
    torch: Annotated[str | None, typer.Option(help="The version of torch there.")] = None,
    fast: Annotated[bool, typer.Option("--fast", help="Also list the calls where ours are faster.")] = False,
    steps: Annotated[
        int | None, typer.Option(min=1, help="Stop after so many steps in a row with nothing new.")
    ] = None,
    timeout: Annotated[float, typer.Option(help="Seconds that it may take.", callback=positive)] = 600,
    show_output: Annotated[
        bool, typer.Option("--show-output", help="Print what the script printed.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Run a script with no GPU, and tell which layers are at risk and whether it fits in memory.

    The exit status is 1 if a layer is at risk or it does not fit, else 3 if the script could not be followed.
    """
    with (
        reading_arguments(),
        tempfile.TemporaryDirectory(prefix="repro-", ignore_cleanup_errors=True) as scratch,
    ):
        machines.describe(Stack(cudnn="9.0"), gpu, cudnn, torch)  # a wrong name is refused before torch loads
        line = outside.command_line(command)
        caches = files.download_caches()
        if landlock.is_available():
            line = landlock.confined(line, [scratch, *caches])
        else:
            errors.print(f"warning: {_UNCONFINED}", style="yellow")
        machine = {"gpu": gpu, "cudnn": cudnn, "torch": torch}
        options = {"machine": machine, "fast": fast, "steps": steps, "scratch": scratch, "caches": caches}
        with outside.watch("forecast", options, within=scratch) as watch:
            done = run_command(
                line,
                {**_VARIABLES, **watch.variables, "TMPDIR": scratch},
                timeout=timeout,
                stop=lambda: any(each.stopped for each in watch.reports(Report)),
            )
            reports = watch.reports(Report)
    failed = not done.ok and not any(each.stopped for each in reports)
    if show_output:
        sys.stderr.write(done.stdout + done.stderr)
    elif failed and done.last_lines():
        errors.print(done.last_lines(_LAST_LINES))
    if failed and "Permission denied" in done.stderr:
        errors.print(f"note: {_DENIED}", style="yellow")
    if not reports:
        not_run(f"no process finished importing torch ({done.ending})")
    report = _of_job(reports, done if failed else None)
    if as_json:
        print_json(report)
    else:
        console.print(str(report))
    finish(
        fault=bool(report.layers) or report.fits is False,
        incomplete=bool(report.problem) or not report.uses_gpu,
    )


def _of_job(reports: list[Report], failure: Finished | None) -> Report:
    """Each process is taken to have a GPU of its own, so the job's peak is that of the largest."""
    reports = sorted(reports, key=lambda each: (each.peak_bytes, each.calls), reverse=True)  # a launcher last
    problem = next((each.problem for each in reports if each.problem), None)
    if failure and not problem:
        problem = failure.ending + "; --timeout allows more" * (failure.status is None)
    findings = {replace(x, times=0): x for each in reports for x in each.findings}
    return replace(
        reports[0],
        findings=tuple(findings.values()),
        repeated=next((each.repeated for each in reports if each.repeated), None),
        problem=problem,
        guesses=tuple(dict.fromkeys(x for each in reports for x in each.guesses)),
        unwritten=tuple(dict.fromkeys(x for each in reports for x in each.unwritten)),
    )
