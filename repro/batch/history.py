"""What became of each job in a folder, and which runs a later run has replaced."""

from __future__ import annotations

import os
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timezone
from pathlib import Path
from typing import Literal

from repro import records
from repro.batch.jobs import NOTEBOOK, RECORD, UNFINISHED, Job
from repro.records import RecordError, Result, Verdict
from repro.system.loaded import Stack

State = Literal["failed", "timed out", "unfinished", "damaged", "gave no verdict", "done", "replaced"]
STACK_LABELS = {"gpu": "GPU", "torch": "torch", "cuda": "CUDA", "cudnn": "cuDNN", "driver": "driver"}


@dataclass(frozen=True)
class Run:
    """One job's folder."""

    folder: Path
    job: Job  # only the folder's name, if it has no record that opens
    state: State
    time: str  # when it ended, in UTC
    note: str = ""  # a sentence about its state, unless all went well


def versions(stack: Stack | None) -> tuple[str, ...]:
    """What a report tells stacks apart by, in the order of ``STACK_LABELS``."""
    return tuple(getattr(stack or Stack(), name) or "" for name in STACK_LABELS)


def read(folders: Sequence[Path]) -> list[Run]:
    """One run for each job's folder, in the same order."""
    runs = [_read(folder) for folder in folders]
    replaced, latest = {}, dict[Hashable, Run]()
    for run in sorted(runs, key=lambda run: run.time, reverse=True):
        candidates = (latest.get(key) for key in _keys(run, run.job.source, versions_known=True))
        if later := next((each for each in candidates if each and _replaces(each, run)), None):
            where = Path(later.folder.parent.name, later.folder.name)  # a job has one name in every --out
            note = f"It {_outcome(run)}. The later run in {where} counts in its place."
            replaced[run.folder] = replace(run, state="replaced", note=note)
        elif run.state not in ("unfinished", "damaged"):
            for source in (run.job.source, None):  # a record that names no source matches any
                for key in (*_keys(run, source, True), *_keys(run, source, False)):
                    latest.setdefault(key, run)
    return [replaced.get(run.folder, run) for run in runs]


def _read(folder: Path) -> Run:
    unnamed, record, draft = (
        Job(folder.name, "{}", "unfinished"),
        folder / RECORD,
        folder / (UNFINISHED + RECORD),
    )
    has_ended, has_begun = os.path.lexists(record), (folder / (UNFINISHED + NOTEBOOK)).exists()
    try:
        job = records.load(Job, record if has_ended else draft) if has_ended or draft.exists() else unnamed
    except RecordError as error:
        return Run(folder, unnamed, "damaged", "", f"A result is damaged: {error}")
    times = [result.created for result in job.results]
    modified = datetime.fromtimestamp((record if has_ended else folder).stat().st_mtime, timezone.utc)
    time = job.time or max(times, default=modified.isoformat())
    if not has_ended:
        cause = "was interrupted, or is still running" if has_begun else "has not started"
        return Run(folder, replace(job, results=()), "unfinished", time, f"{job.title} {cause}.")
    if job.status != "done":
        return Run(folder, job, job.status, time, f"{job.title} {job.ending}")
    was_repeated = has_begun or draft.exists()
    note = f"A later run of {job.title} did not finish, so its earlier result is shown." * was_repeated
    return Run(folder, job, "done" if job.results else "gave no verdict", time, note)


def _keys(run: Run, source: str | None, versions_known: bool) -> Iterator[Hashable]:
    """Two runs with a key in common ran one job on one stack, into one ``--out`` or on one host.

    A run that left no result names no stack, and so matches any.
    """
    job = run.job
    stacks = frozenset(versions(result.stack) for result in job.results if versions_known)
    same_job, out = (job.notebook, source, job.parameters_in_words), run.folder.resolve().parent
    yield same_job, out, stacks
    if job.host:
        yield same_job, job.host, stacks
        yield same_job, out, job.host  # whatever the stack, as when `--again` overwrites a result


def _replaces(later: Run, earlier: Run) -> bool:
    """A failure replaces no verdict, and only a verdict on the same call replaces "affected"."""
    if earlier.job.results and later.job.status != "done":
        return False
    decided = {_tested(each) for each in later.job.results if each.verdict is not Verdict.NOT_RUN}
    return all(_tested(each) in decided for each in earlier.job.results if each.verdict is Verdict.AFFECTED)


def _tested(result: Result) -> Hashable:
    """It leaves out the case's title, which an edit of the notebook may reword."""
    return result.case.name, result.case.trigger, result.computed_by


def _outcome(run: Run) -> str:
    if run.state != "done":
        return "did not finish" if run.state == "unfinished" else run.state
    return "gave " + ", ".join(dict.fromkeys(f'"{result.verdict.value}"' for result in run.job.results))
