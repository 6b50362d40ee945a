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
from repro.records import Case, Verdict

_ALIGNED_STACKS = 3  # up to this many, a fault's row also has a cell for each stack that did not run it


@dataclass(frozen=True)
class _StackSummary:
    column: Column
    label: str  # what sets this stack apart from the others
    affected: list[Entry]  # one for each case
    counts: str
    untested: list[str]  # the cases of a plain `repro check` that gave no verdict here
    measured: list[Entry]


@dataclass(frozen=True)
class _Row:
    fault: str
    case: Case
    cells: list[tuple[str, list[Entry]]]  # a stack's label, and its entries


def render(report: Report) -> str:
    stacks = list(map(_summarize, report.columns, _labels(report.columns)))
    stacks.sort(key=lambda stack: not stack.affected)
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    templates = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    return templates.get_template("report.html.jinja").render(
        report=report, stacks=stacks, rows=_rows(stacks), advice=advice, charts_of=_charts
    )


def _labels(columns: Sequence[Column]) -> list[str]:
    """Each stack, named by the parts in which the stacks differ, or else by its GPU."""
    shared = set.intersection(*(set(column.stack.items()) for column in columns)) if columns else set()
    differing = [{k: v for k, v in column.stack.items() if (k, v) not in shared} for column in columns]
    return [
        str(Column(parts, ())) or column.stack["GPU"]
        for parts, column in zip(differing, columns, strict=True)
    ]


def _summarize(column: Column, label: str) -> _StackSummary:
    counts = Counter(entry.result.verdict for entry in column.entries)
    affected = {
        (entry.result.case.name, entry.result.case.title): entry
        for entry in reversed(column.entries)
        if entry.result.verdict is Verdict.AFFECTED
    }
    tested = {e.result.case.name for e in column.entries if e.result.verdict is not Verdict.NOT_RUN}
    return _StackSummary(
        column,
        label,
        sorted(affected.values(), key=lambda entry: (entry.result.case.model, entry.notebook)),
        ", ".join(f"{counts[verdict]} {verdict.value}" for verdict in Verdict if counts[verdict]),
        [case.name for case in catalogue.CORE if case.name not in tested],
        [entry for entry in column.entries if entry.result.measurements],
    )


def _rows(stacks: Sequence[_StackSummary]) -> list[_Row]:
    """One for each fault, the affected ones first."""
    empty = range(len(stacks) if len(stacks) <= _ALIGNED_STACKS else 0)
    by_fault: dict[str, dict[int, list[Entry]]] = defaultdict(lambda: {index: [] for index in empty})
    cases, affected = {}, set()
    for index, stack in enumerate(stacks):
        for fault, entries in stack.column.by_fault().items():
            by_fault[fault][index], cases[fault] = entries, entries[0].result.case
            if any(entry.result.verdict is Verdict.AFFECTED for entry in entries):
                affected.add(fault)
    return [
        _Row(fault, cases[fault], [(stacks[index].label, each) for index, each in by_fault[fault].items()])
        for fault in sorted(by_fault, key=lambda fault: (fault not in affected, cases[fault].model))
    ]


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
