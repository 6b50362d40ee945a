"""Stacks and verdicts on the terminal."""

from __future__ import annotations

from collections.abc import Sequence

from rich.text import Text

from repro.cli.common import console
from repro.records import Result, Verdict
from repro.system.diagnosis import Finding
from repro.system.loaded import Stack

STYLES = {Verdict.AFFECTED: "bold red", Verdict.NOT_AFFECTED: "green", Verdict.NOT_RUN: "yellow"}
_MARGIN = 14


def print_entry(label: str, style: str, head: str, *lines: str | None) -> None:
    console.print(Text.assemble((label.ljust(_MARGIN), style), head), soft_wrap=True)
    for line in filter(None, lines):
        console.print(" " * _MARGIN + line, soft_wrap=True)


def print_stack(stack: Stack, device: str, findings: Sequence[Finding] = ()) -> None:
    console.print(f"\n{stack.executable or 'Python'} on {device}", style="bold", soft_wrap=True)
    console.print(f"{stack}\n", soft_wrap=True)
    for finding in findings:
        style = "bold red" if finding.severity == "fault" else "yellow"
        print_entry(finding.severity, style, finding.message, finding.fix and f"fix: {finding.fix}")


def print_result(result: Result) -> None:
    case, affected = result.case, result.verdict is Verdict.AFFECTED
    control = f"control ({case.difference}): " if case.difference else "control: "
    print_entry(
        result.verdict.value,
        STYLES[result.verdict],
        f"{case.name}: {case.title}" + " (a model, not a fault of this machine)" * case.model,
        f"call: {case.trigger}" if affected else None,
        result.reason if result.backend == "torch" else f"with {result.backend}: {result.reason}",
        f"{control}{result.control}"
        if result.control and result.verdict is not Verdict.NOT_AFFECTED
        else None,
        f"report: {case.source}" if affected and case.source else None,
        f"fix: {case.advice}"
        if case.advice and (affected or case.symptom == "rounding") and result.trigger
        else None,
    )
