"""``repro check``."""

from __future__ import annotations

from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

from repro.cases import catalogue, checkup, junit
from repro.cases.checkup import Report
from repro.cases.runner import TIMEOUT
from repro.cases.target import BACKENDS, Target
from repro.cli.common import console, finish, reading_arguments
from repro.cli.options import Download, Function, Json, Pythons, Timeout, find_case
from repro.cli.printing import print_result, print_stack
from repro.process.child import Environment
from repro.records import Case, Result, Verdict, dumps, write_atomically
from repro.versions.environments import with_cudnn

Reference = Annotated[str, typer.Option(help="Judge the results of --op by this module:function.")]


def check(
    cases: Annotated[
        list[str] | None,
        typer.Argument(
            help="Names from the catalogue, case files, or scripts that exit non-zero on a fault.",
            metavar="[CASE]...",
        ),
    ] = None,
    everything: Annotated[bool, typer.Option("--all", help="Run the whole catalogue.")] = False,
    listing: Annotated[bool, typer.Option("--list", help="List the catalogue, and run nothing.")] = False,
    device: Annotated[str | None, typer.Option(help="cpu, cuda, cuda:N, or all for every GPU.")] = None,
    backend: Annotated[str | None, typer.Option(help=f"What runs the calls: {', '.join(BACKENDS)}.")] = None,
    op: Function = "",
    reference: Reference = "",
    cudnn: Annotated[str | None, typer.Option(help="Load this cuDNN: a version or a folder.")] = None,
    download: Download = False,
    pythons: Pythons = None,
    timeout: Timeout = TIMEOUT,
    as_json: Json = False,
    junit_file: Annotated[
        Path | None, typer.Option("--junit", dir_okay=False, help="Also write JUnit XML to this file.")
    ] = None,
) -> None:
    """Diagnose this machine's stack, and run the known faults on it."""
    if listing:
        width = max(len(case.name) for case in catalogue.ALL)
        for case in (*catalogue.ALL, *catalogue.MODELS):
            console.print(f"{case.name:<{width}}  {case.title}", soft_wrap=True)
        return

    def target(case: Case) -> Target:
        return Target(backend or ("torch" if op else case.backend), op, reference=reference)  # type: ignore[arg-type]

    with reading_arguments():
        named = [find_case(name, has_target=bool(op or backend)) for name in cases or ()]
        chosen = [*(catalogue.ALL if everything else ()), *named]
        chosen = list(dict.fromkeys(chosen or catalogue.CORE))
        target(chosen[0])
        if device not in (None, "all"):
            device = checkup.device_name(str(device))
        environments = [Environment(python) for python in pythons or ()] or [Environment()]
        if cudnn is not None:
            environments = [with_cudnn(each, cudnn, download) for each in environments]
        if junit_file:
            junit_file.parent.mkdir(parents=True, exist_ok=True)
    outcome = checkup.check(
        chosen, environments, device, target, timeout, (lambda _: None) if as_json else _show
    )
    if as_json:
        typer.echo(dumps(outcome), nl=False)
    else:
        _print_summary(outcome.reports)
    if junit_file:
        with reading_arguments():
            write_atomically(junit_file, junit.render(outcome))
    finish(fault=outcome.fault, incomplete=outcome.incomplete)


def _show(item: Report | Result) -> None:
    if isinstance(item, Report):
        print_stack(item.stack, item.device, item.findings)
    else:
        print_result(item)


def _print_summary(reports: tuple[Report, ...]) -> None:
    console.print()
    for report in reports:
        counts = Counter(result.verdict for result in report.results)
        parts = [f"{counts[verdict]} {verdict.value}" for verdict in Verdict if counts[verdict]]
        if faults := sum(finding.severity == "fault" for finding in report.findings):
            parts.append(f"{faults} wrong with the stack")
        where = f"{report.stack.executable} on {report.device}: " if len(reports) > 1 else ""
        console.print(where + ", ".join(parts), style="bold", soft_wrap=True)
    for results in zip(*(report.results for report in reports), strict=True):
        if len({result.verdict for result in results}) > 1:
            verdicts = " / ".join(result.verdict.value for result in results)
            console.print(f"They differ on {results[0].case.name}: {verdicts}", soft_wrap=True)
