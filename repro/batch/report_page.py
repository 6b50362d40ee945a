"""A report as one HTML page: what to do, then every verdict, what changed, and the charts."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from markupsafe import Markup

from repro.batch import charts, templates
from repro.batch.report import Column, Entry, Report
from repro.cases import catalogue
from repro.cases.subjects import Subject, backend_note
from repro.display import with_code
from repro.records import Verdict

_ALIGNED_STACKS = 3  # up to this many, a fault's row also has a cell for each stack that did not run it


@dataclass(frozen=True)
class _StackSummary:
    column: Column
    label: str  # what sets this stack apart from the others, or else its GPU
    affected: list[Entry]  # one for each title, advice and backend
    counts: str
    untested: list[str]  # the cases of a plain `repro check` that gave no verdict here
    measured: list[Entry]


@dataclass(frozen=True)
class _Row:
    """One case on one backend."""

    subject: Subject
    cells: list[tuple[str, list[Entry]]]  # each stack's label, and its entries, the affected ones first
    verdicts: set[Verdict]

    @property
    def gives_advice(self) -> bool:
        """The advice for an affected case stands at the top of the page."""
        return Verdict.NOT_RUN in self.verdicts and Verdict.AFFECTED not in self.verdicts


def render(report: Report, nodes: tuple[str, str] | None = None, note: str = "") -> str:
    """``nodes`` is the headline of the report on nodes and the link to it, if there is one.

    A ``note`` opens the page.
    """
    stacks = [_summarize(column, report.columns) for column in report.columns]
    stacks.sort(key=lambda stack: not (stack.affected or stack.column.is_faulty))
    return templates.render(
        "report.html.jinja",
        title="repro report",
        headline=report.headline,
        report=report,
        nodes=nodes,
        note=with_code(note),
        stacks=stacks,
        rows=_rows(stacks),
        charts_of=_charts,
    )


def _summarize(column: Column, columns: Sequence[Column]) -> _StackSummary:
    own = {k: v for k, v in column.stack.items() if any(other.stack.get(k) != v for other in columns)}
    counts = Counter(entry.result.verdict for entry in column.entries for _ in range(entry.times))
    affected = {
        (
            entry.result.case.title,
            entry.result.case.advice,
            entry.result.case.source,
            entry.result.computed_by,
        ): entry
        for entry in reversed(column.entries)
        if entry.result.verdict is Verdict.AFFECTED
    }
    decided = (entry.result for entry in column.entries if entry.result.verdict is not Verdict.NOT_RUN)
    tested = {(result.case.name, result.case.title, result.computed_by) for result in decided}
    return _StackSummary(
        column,
        str(Column(own, ())) or column.stack["GPU"],
        sorted(affected.values(), key=lambda entry: (entry.result.case.model, entry.notebook)),
        ", ".join(f"{counts[verdict]} {verdict.value}" for verdict in Verdict if counts[verdict]) or "none",
        [case.name for case in catalogue.CORE if (case.name, case.title, case.backend) not in tested],
        [entry for entry in column.entries if entry.result.measurements],
    )


def _rows(stacks: Sequence[_StackSummary]) -> list[_Row]:
    """Affected cases come first."""
    rows: dict[Subject, _Row] = {}
    grouped = [(stack.label, stack.column.by_subject()) for stack in stacks]
    for subject in (subject for _, entries in grouped for subject in entries):
        rows.setdefault(subject, _Row(subject, [], set()))
    for label, entries in grouped:
        for subject in rows if len(stacks) <= _ALIGNED_STACKS else entries:
            own = sorted(entries.get(subject, ()), key=lambda x: x.result.verdict is not Verdict.AFFECTED)
            rows[subject].cells.append((label, own))
            rows[subject].verdicts.update(entry.result.verdict for entry in own)
    return sorted(
        rows.values(), key=lambda row: (Verdict.AFFECTED not in row.verdicts, row.subject.case.model)
    )


def _charts(entry: Entry, stack_label: str) -> list[Markup]:
    groups: dict[tuple[str, str], dict[str, float]] = defaultdict(dict)
    for each in entry.result.measurements:
        groups[each.group, each.unit][each.label] = each.value
    title = Markup("{}, {} ({})<small>{}</small>")
    source = f"{entry.notebook} with {entry.parameters or 'default parameters'}"
    name = entry.result.case.name + backend_note(entry.result.computed_by)
    return [
        charts.html(title.format(name, group, stack_label, source), values, unit)
        for (group, unit), values in groups.items()
    ]
