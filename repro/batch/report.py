"""The results of several batches, merged: verdicts by stack, speeds, and what changed between stacks."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import get_args
from urllib.parse import quote

from repro.batch import charts, folders, history
from repro.batch.history import STACK_LABELS, Run, State
from repro.batch.jobs import PAGE
from repro.cases import cluster, subjects
from repro.cases.checkup import Checkup
from repro.cases.subjects import Subject
from repro.display import counted
from repro.records import Result, Verdict
from repro.records.codec import OMIT_DEFAULT
from repro.system.diagnosis import Finding, diagnose
from repro.system.loaded import release

_NOTABLE_FACTOR = 1.2  # a measurement that changes by this factor is listed


@dataclass(frozen=True)
class Entry:
    """One result, and the job that it came from."""

    result: Result
    page: str  # a relative link to the job's page; empty if there is none
    notebook: str = ""
    parameters: str = ""  # in words, such as "cudnn=9.14, dtype=float16"
    times: int = field(default=1, metadata=OMIT_DEFAULT)  # how many results read like this one


@dataclass(frozen=True)
class Column:
    """The results on one stack."""

    stack: dict[str, str]
    entries: tuple[Entry, ...]
    findings: tuple[Finding, ...] = ()  # what is wrong with the stack itself

    def __str__(self) -> str:
        return ", ".join(text if name == "GPU" else f"{name} {text}" for name, text in self.stack.items())

    @property
    def is_faulty(self) -> bool:
        return any(finding.severity == "fault" for finding in self.findings)

    def by_subject(self) -> dict[Subject, list[Entry]]:
        grouped = defaultdict(list)
        for entry in self.entries:
            grouped[Subject.of(entry.result)].append(entry)
        return grouped

    def not_run(self) -> list[Subject]:
        """Those that a job has tried on this stack, and that none has decided."""
        verdicts = {subject: {x.result.verdict for x in own} for subject, own in self.by_subject().items()}
        return [subject for subject, each in verdicts.items() if each == {Verdict.NOT_RUN}]


@dataclass(frozen=True)
class Change:
    """What differs between two stacks that are neighbours in order of version."""

    before: str
    after: str
    stack: tuple[str, ...]
    results: tuple[str, ...]


@dataclass(frozen=True)
class Problem:
    text: str
    page: str = ""


@dataclass(frozen=True)
class ListedJob:
    title: str
    state: State
    time: str
    note: str
    page: str


@dataclass(frozen=True)
class Report:
    FORMAT = "repro.report"

    columns: tuple[Column, ...]
    changes: tuple[Change, ...]
    problems: tuple[Problem, ...]  # jobs that failed or did not finish, and what could not be read
    jobs: tuple[ListedJob, ...] = ()  # all of them

    @property
    def headline(self) -> str:
        counts = Counter(job.state for job in self.jobs)
        states = ", ".join(f"{counts[state]} {state}" for state in get_args(State) if counts[state])
        sentences = [f"{counted(len(self.jobs), 'job')}: {states}."] if states else []
        results = [entry.result for column in self.columns for entry in column.entries]
        faults = {Subject.of(r) for r in results if r.verdict is Verdict.AFFECTED and not r.case.model}
        if faults:
            sentences.append(f"Affected in {counted(len(faults), 'case')}.")
        if open_cases := {subject for column in self.columns for subject in column.not_run()}:
            sentences.append(f"{counted(len(open_cases), 'case')} did not run.")
        if faulty := sum(column.is_faulty for column in self.columns):
            sentences.append(f"{counted(faulty, 'faulty stack')}.")
        return " ".join(sentences)


def gather(places: Sequence[Path], page_folder: Path | None) -> Report:
    """Merge the jobs under these folders. Links to their pages are relative to ``page_folder``, if given."""
    found = folders.search(places)
    if not found.jobs:
        raise ValueError(
            f"there is no job under {', '.join(map(str, places))}; `repro run --out` writes them"
        )
    return merge(found, cluster.load(found.documents)[0].values(), page_folder)


def merge(found: folders.Contents, checkups: Iterable[Checkup], page_folder: Path | None) -> Report:
    """The report on these jobs. The results of ``repro check`` count for their stacks too."""
    entries, jobs, problems = list[Entry](), [], [Problem(text) for text in found.problems]
    for run in history.read(found.jobs):
        job, page = run.job, _link(run, page_folder)
        jobs.append(ListedJob(job.title, run.state, run.time, run.note, page))
        if run.note and run.state != "replaced":
            problems.append(Problem(run.note, page))
        if run.state != "replaced":
            entries += [Entry(result, page, job.notebook, job.parameters_in_words) for result in job.results]
    findings = defaultdict[tuple[str, ...], list[Finding]](list)
    for stack in dict.fromkeys(entry.result.stack for entry in entries):
        with contextlib.suppress(ValueError):  # a user's notebook may publish any text as a version
            findings[history.versions(stack)] += diagnose(stack) if stack else ()
    for each in (report for checkup in checkups for report in checkup.reports):
        findings[history.versions(each.stack)] += each.findings
        entries += [Entry(result, "", "repro check") for result in each.results]
    columns = tuple(_columns(entries, findings))
    changes = tuple(itertools.starmap(_change, itertools.pairwise(columns)))
    return Report(columns, changes, tuple(problems), tuple(jobs))


def _link(run: Run, page_folder: Path | None) -> str:
    html = run.folder / PAGE
    if not (page_folder and html.exists()):
        return ""
    return quote(os.fsencode(os.path.relpath(html, page_folder.resolve())))


def _columns(entries: Sequence[Entry], findings: dict[tuple[str, ...], list[Finding]]) -> Iterator[Column]:
    """The entries and the findings grouped by their stack, in order of GPU name and then of version."""
    by_stack = defaultdict[tuple[str, ...], list[Entry]](list, {key: [] for key in findings})
    for entry in entries:
        by_stack[history.versions(entry.result.stack)].append(entry)
    for key in sorted(by_stack, key=lambda key: [(release(v) if v[:1].isdecimal() else (), v) for v in key]):
        described = {name: value for name, value in zip(STACK_LABELS.values(), key, strict=True) if value}
        found = sorted(dict.fromkeys(findings.get(key, ())), key=lambda each: each.severity != "fault")
        yield Column({"GPU": "no GPU", **described}, _counted(by_stack[key]), tuple(found))


def _counted(entries: Sequence[Entry]) -> tuple[Entry, ...]:
    """Entries that would read the same, as those of many nodes do, become the first of them."""
    alike = defaultdict(list)
    for entry in entries:
        result, source = entry.result, (entry.page, entry.notebook, entry.parameters)
        outcome = result.verdict, result.reason, result.measurements, result.device.partition(":")[0]
        alike[Subject.of(result), outcome, source].append(entry)
    return tuple(replace(each[0], times=len(each)) for each in alike.values())


def _change(old: Column, new: Column) -> Change:
    pairs = [(x, old.stack.get(x, "none"), new.stack.get(x, "none")) for x in STACK_LABELS.values()]
    moved = tuple(f"{name}: {before} → {after}" for name, before, after in pairs if before != after)
    return Change(str(old), str(new), moved, tuple(_differences(old, new)))


def _differences(old: Column, new: Column) -> Iterator[str]:
    later = new.by_subject()
    labels = subjects.labels(entry.result for entry in old.entries)
    for fault, entries in old.by_subject().items():
        if fault not in later:
            continue
        name = labels[fault]
        if _verdicts(entries) != _verdicts(later[fault]):
            yield f"{name}: {_verdicts(entries)} → {_verdicts(later[fault])}"
        measured = _measurements(later[fault])
        for (group, label, unit), before in _measurements(entries).items():
            after = measured.get((group, label, unit), before)
            if max(before, after) > _NOTABLE_FACTOR * min(before, after):
                change = f"{charts.quantity(before, unit)} → {charts.quantity(after, unit)}"
                yield f"{name}, {group}, {label}: {change}"


def _verdicts(entries: Sequence[Entry]) -> str:
    return " / ".join(sorted({entry.result.verdict.value for entry in entries}))


def _measurements(entries: Sequence[Entry]) -> dict[tuple[str, str, str], float]:
    return {
        (each.group, each.label.removesuffix(charts.WRONG), each.unit): each.value
        for entry in entries
        for each in entry.result.measurements
    }
