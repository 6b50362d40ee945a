"""``repro check``."""

from __future__ import annotations

from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

from repro.batch.advice import model_note
from repro.cases import catalogue, checkup, junit
from repro.cases.checkup import Report
from repro.cases.runner import TIMEOUT
from repro.cases.target import BACKENDS, Target
from repro.cli.common import STYLES, console, finish, print_entry, print_json, print_stack, reading_arguments
from repro.cli.options import Download, Function, Json, Pythons, Reference, Timeout, find_case
from repro.process.child import Environment
from repro.records import Case, Result, Verdict, write_atomically
from repro.versions.environments import with_cudnn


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
            console.print(f"{case.name:<{width}}  {case.title}")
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
    show = (lambda _: None) if as_json else _show
    outcome = checkup.check(chosen, environments, device, target, timeout, show)
    if as_json:
        print_json(outcome)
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
        _print_result(item)


def _print_result(result: Result) -> None:
    case, affected = result.case, result.verdict is Verdict.AFFECTED
    control = f"control ({case.difference})" if case.difference else "control"
    shows_control = result.control and result.verdict is not Verdict.NOT_AFFECTED
    shows_fix = case.advice and (affected or case.symptom == "rounding") and result.trigger
    print_entry(
        result.verdict.value,
        STYLES[result.verdict],
        f"{case.name}: {case.title}{model_note(case)}",
        f"call: {case.trigger}" if affected else None,
        result.reason if result.computed_by == "torch" else f"with {result.computed_by}: {result.reason}",
        f"{control}: {result.control}" if shows_control else None,
        f"report: {case.source}" if affected and case.source else None,
        f"fix: {case.advice}" if shows_fix else None,
    )


def _print_summary(reports: tuple[Report, ...]) -> None:
    console.print()
    for report in reports:
        counts = Counter(result.verdict for result in report.results)
        parts = [f"{counts[verdict]} {verdict.value}" for verdict in Verdict if counts[verdict]]
        if faults := sum(finding.severity == "fault" for finding in report.findings):
            parts.append(f"{faults} wrong with the stack")
        where = f"{report.stack.executable} on {report.device}: " if len(reports) > 1 else ""
        console.print(where + ", ".join(parts), style="bold")
    for results in zip(*(report.results for report in reports), strict=True):
        if len({result.verdict for result in results}) > 1:
            verdicts = " / ".join(result.verdict.value for result in results)
            console.print(f"They differ on {results[0].case.name}: {verdicts}")
