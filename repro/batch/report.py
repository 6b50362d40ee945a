"""The results of several batches, merged: verdicts by stack, speeds, and what changed between stacks."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from repro import records
from repro.batch import charts
from repro.batch.jobs import PAGE, RECORD, Job
from repro.cases.checkup import Checkup
from repro.records import RecordError, Result
from repro.system.loaded import Stack, release

_STACK_LABELS = {"gpu": "GPU", "torch": "torch", "cuda": "CUDA", "cudnn": "cuDNN", "driver": "driver"}
_NOTABLE_FACTOR = 1.2  # a measurement that changes by this factor is listed


@dataclass(frozen=True)
class Entry:
    """One result, and the job that it came from."""

    result: Result
    page: str  # a relative link to the job's page; empty if there is none
    notebook: str = ""
    parameters: str = ""  # in words, such as "cudnn=9.14, dtype=float16"

    @property
    def fault(self) -> str:
        case = self.result.case
        return f"{case.name}: {case.trigger}" if case.trigger else case.name


@dataclass(frozen=True)
class Column:
    """The results on one stack."""

    stack: dict[str, str]
    entries: tuple[Entry, ...]

    def __str__(self) -> str:
        return ", ".join(text if name == "GPU" else f"{name} {text}" for name, text in self.stack.items())

    def by_fault(self) -> dict[str, list[Entry]]:
        grouped = defaultdict(list)
        for entry in self.entries:
            grouped[entry.fault].append(entry)
        return grouped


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
class Report:
    FORMAT = "repro.report"

    columns: tuple[Column, ...]
    changes: tuple[Change, ...]
    problems: tuple[Problem, ...]  # failed jobs and damaged records


def gather(folders: Sequence[Path], page_folder: Path | None) -> Report:
    """Merge the jobs under ``folders``. Links to their pages are relative to ``page_folder``, if given."""
    for folder in folders:
        if not folder.is_dir():
            raise ValueError(f"{folder} is not a folder")
    paths = sorted({path.resolve() for folder in folders for path in folder.rglob(RECORD)})
    if not paths:
        places = ", ".join(map(str, folders))
        raise ValueError(f"there is no {RECORD} under {places}; `repro run --out` writes them")
    entries, problems = list[Entry](), list[Problem]()
    for path in paths:
        html = path.with_name(PAGE)
        page = quote(os.path.relpath(html, page_folder.resolve())) if page_folder and html.exists() else ""
        try:
            job = records.load(Job, path)
        except RecordError as error:
            problems.append(Problem(f"A result is damaged: {error}", page))
            continue
        if job.status != "done":
            problems.append(Problem(f"{job.title} {job.ending}", page))
        entries += [Entry(result, page, job.notebook, job.parameters_in_words) for result in job.results]
    columns = tuple(_columns([*entries, *_checked(folders)]))
    return Report(columns, tuple(itertools.starmap(_change, itertools.pairwise(columns))), tuple(problems))


def _columns(entries: Sequence[Entry]) -> Iterator[Column]:
    """The entries grouped by their stack, in order of GPU name and then of version."""
    by_stack = defaultdict(list)
    for entry in entries:
        stack = entry.result.stack or Stack()
        by_stack[tuple(getattr(stack, field) or "" for field in _STACK_LABELS)].append(entry)
    for key in sorted(by_stack, key=lambda key: [(release(v) if v[:1].isdecimal() else (), v) for v in key]):
        described = {name: value for name, value in zip(_STACK_LABELS.values(), key, strict=True) if value}
        yield Column({"GPU": "no GPU", **described}, tuple(by_stack[key]))


def _checked(folders: Sequence[Path]) -> Iterator[Entry]:
    """The results in any ``repro check --json`` files. Damaged ones are left to the report on nodes."""
    paths = {path.resolve() for folder in folders for path in folder.rglob("*.json") if path.name != RECORD}
    for path in sorted(paths):
        with contextlib.suppress(RecordError):
            for each in records.load(Checkup, path).reports:
                yield from (Entry(result, "", "repro check") for result in each.results)


def _change(old: Column, new: Column) -> Change:
    pairs = [(x, old.stack.get(x, "none"), new.stack.get(x, "none")) for x in _STACK_LABELS.values()]
    moved = tuple(f"{name}: {before} → {after}" for name, before, after in pairs if before != after)
    return Change(str(old), str(new), moved, tuple(_differences(old, new)))


def _differences(old: Column, new: Column) -> Iterator[str]:
    later = new.by_fault()
    for fault, entries in old.by_fault().items():
        if fault not in later:
            continue
        name = entries[0].result.case.name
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
