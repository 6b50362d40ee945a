"""A report as one HTML page: what to do, then every verdict, what changed, and the charts."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import jinja2
from markupsafe import Markup

from repro.batch import advice, charts
from repro.batch.report import Column, Entry, Report
from repro.cases import catalogue
from repro.records import Verdict

_ALIGNED_STACKS = 3  # up to this many, a fault's row also has a cell for each stack that did not run it


@dataclass(frozen=True)
class _StackSummary:
    column: Column
    label: str  # what sets this stack apart from the others, or else its GPU
    affected: list[Entry]  # one for each case
    counts: str
    untested: list[str]  # the cases of a plain `repro check` that gave no verdict here
    measured: list[Entry]


def render(report: Report) -> str:
    stacks = [_summarize(column, report.columns) for column in report.columns]
    stacks.sort(key=lambda stack: not stack.affected)
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    templates = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    return templates.get_template("report.html.jinja").render(
        report=report, stacks=stacks, rows=_rows(stacks), advice=advice, charts_of=_charts
    )


def _summarize(column: Column, columns: Sequence[Column]) -> _StackSummary:
    own = {k: v for k, v in column.stack.items() if any(other.stack.get(k) != v for other in columns)}
    counts = Counter(entry.result.verdict for entry in column.entries)
    affected = {
        (entry.result.case.name, entry.result.case.title): entry
        for entry in reversed(column.entries)
        if entry.result.verdict is Verdict.AFFECTED
    }
    tested = {e.result.case.name for e in column.entries if e.result.verdict is not Verdict.NOT_RUN}
    return _StackSummary(
        column,
        str(Column(own, ())) or column.stack["GPU"],
        sorted(affected.values(), key=lambda entry: (entry.result.case.model, entry.notebook)),
        ", ".join(f"{counts[verdict]} {verdict.value}" for verdict in Verdict if counts[verdict]),
        [case.name for case in catalogue.CORE if case.name not in tested],
        [entry for entry in column.entries if entry.result.measurements],
    )


def _rows(stacks: Sequence[_StackSummary]) -> list[tuple[Entry, list[tuple[str, list[Entry]]]]]:
    """For each fault, one of its entries and each stack's label and entries. Affected faults come first."""
    grouped = [(stack.label, stack.column.by_fault()) for stack in stacks]
    samples = {fault: entries[0] for _, faults in grouped for fault, entries in faults.items()}
    affected = {e.fault for s in stacks for e in s.column.entries if e.result.verdict is Verdict.AFFECTED}
    rows, aligned = [], len(stacks) <= _ALIGNED_STACKS
    for fault in sorted(samples, key=lambda name: (name not in affected, samples[name].result.case.model)):
        cells = [(label, faults.get(fault, [])) for label, faults in grouped if aligned or fault in faults]
        rows.append((samples[fault], cells))
    return rows


def _charts(entry: Entry, stack_label: str) -> list[Markup]:
    groups: dict[tuple[str, str], dict[str, float]] = defaultdict(dict)
    for each in entry.result.measurements:
        groups[each.group, each.unit][each.label] = each.value
    title = Markup("{}, {} ({})<small>{}</small>")
    source = f"{entry.notebook} with {entry.parameters or 'default parameters'}"
    return [
        charts.html(title.format(entry.result.case.name, group, stack_label, source), values, unit)
        for (group, unit), values in groups.items()
    ]
