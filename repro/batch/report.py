"""The results of several batches, merged: verdicts by stack, speeds, and what changed between stacks."""

from __future__ import annotations

import itertools
import math
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

import jinja2

from repro import records
from repro.batch.jobs import PAGE, RECORD, Job
from repro.records import Measurement, RecordError, Result
from repro.system.loaded import Stack, release

_FIELDS = {"gpu": "GPU", "torch": "torch", "cuda": "CUDA", "cudnn": "cuDNN", "driver": "driver"}
_NOTABLE = 1.2  # a figure that changes by this factor is listed


@dataclass(frozen=True)
class Entry:
    result: Result
    page: str  # its notebook, from the report's folder; empty if that is missing
    notebook: str = ""

    @property
    def fault(self) -> str:
        case = self.result.case
        return f"{case.name}: {case.trigger}" if case.trigger else case.name


@dataclass(frozen=True)
class Column:
    """One GPU and stack."""

    stack: dict[str, str]
    entries: tuple[Entry, ...]

    def __str__(self) -> str:
        return ", ".join(text if name == "GPU" else f"{name} {text}" for name, text in self.stack.items())

    def of(self, fault: str) -> list[Entry]:
        return [entry for entry in self.entries if entry.fault == fault]

    def verdicts(self, fault: str) -> str:
        return " / ".join(sorted({entry.result.verdict.value for entry in self.of(fault)}))

    def figures(self) -> dict[tuple[str, str, str, str], float]:
        return {
            (e.fault, m.group, m.label, m.unit): m.value for e in self.entries for m in e.result.measurements
        }


@dataclass(frozen=True)
class Change:
    """Between two neighbouring columns."""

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

    def faults(self) -> dict[str, records.Case]:
        return {entry.fault: entry.result.case for column in self.columns for entry in column.entries}


def gather(folders: Sequence[Path], place: Path) -> Report:
    """``place`` is the folder that the page will lie in."""
    for folder in folders:
        if not folder.is_dir():
            raise ValueError(f"{folder} is not a folder")
    paths = sorted({path.resolve() for folder in folders for path in folder.rglob(RECORD)})
    if not paths:
        raise ValueError(
            f"there is no {RECORD} under {', '.join(map(str, folders))}; `repro run --out` writes them"
        )
    by_stack, problems = defaultdict(list), []
    for path in paths:
        page = (
            quote(os.path.relpath(path.with_name(PAGE), place.resolve()))
            if path.with_name(PAGE).exists()
            else ""
        )
        try:
            job = records.load(Job, path)
        except RecordError as error:
            problems.append(Problem(f"damaged: {error}", page))
            continue
        if job.status != "done":
            given = "" if job.parameters == "{}" else f" {job.parameters}"
            problems.append(Problem(f"{job.notebook}{given} {job.status}: {job.error}", page))
        for result in job.results:
            stack = result.stack or Stack()
            by_stack[tuple(getattr(stack, field) for field in _FIELDS)].append(
                Entry(result, page, job.notebook)
            )
    columns = []
    for key in sorted(
        by_stack,
        key=lambda key: [release(v) if v and v[0].isdecimal() else (0, *map(ord, v or "")) for v in key],
    ):
        described = {name: value for name, value in zip(_FIELDS.values(), key, strict=True) if value}
        columns.append(Column({"GPU": "no GPU", **described}, tuple(by_stack[key])))
    return Report(
        tuple(columns), tuple(itertools.starmap(_change, itertools.pairwise(columns))), tuple(problems)
    )


def _change(old: Column, new: Column) -> Change:
    pairs = {name: (old.stack.get(name, "none"), new.stack.get(name, "none")) for name in _FIELDS.values()}
    return Change(
        str(old),
        str(new),
        tuple(f"{name}: {a} → {b}" for name, (a, b) in pairs.items() if a != b),
        tuple(_differences(old, new)),
    )


def _differences(old: Column, new: Column) -> Iterator[str]:
    for fault in dict.fromkeys(entry.fault for entry in old.entries):
        if new.of(fault) and old.verdicts(fault) != new.verdicts(fault):
            yield f"{fault.partition(':')[0]}: {old.verdicts(fault)} → {new.verdicts(fault)}"
    later = new.figures()
    for key, before in old.figures().items():
        after = later.get(key, before)
        if max(before, after) > _NOTABLE * min(before, after):
            yield f"{key[0].partition(':')[0]}, {key[1]}, {key[2]}: {before:.3g} → {after:.3g} {key[3]}"


def _plots(entry: Entry) -> dict[tuple[str, str], list[tuple[Measurement, float]]]:
    """Each bar with its length in percent."""
    groups = defaultdict(list)
    for each in entry.result.measurements:
        if math.isfinite(each.value) and each.value >= 0:
            groups[each.group, each.unit].append(each)
    return {
        key: [(m, 100 * m.value / (max(o.value for o in bars) or 1)) for m in bars]
        for key, bars in groups.items()
    }


def page(report: Report) -> str:
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    templates = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    return templates.get_template("report.html.jinja").render(report=report, plots=_plots)
