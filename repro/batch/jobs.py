"""From notebooks, parameters and a grid to jobs, and the record that a job leaves."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import re
import socket
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from datetime import datetime, timezone
from pathlib import Path
from typing import Any, Literal

from repro import records
from repro.batch import grids, notebooks, parameters
from repro.records import RecordError, Result

RECORD, NOTEBOOK, PAGE = "job.json", "notebook.ipynb", "notebook.html"
# A job has files with this prefix until it ends. They replace an earlier run's only once all are whole.
UNFINISHED = "unfinished-"


@dataclass(frozen=True)
class Job:
    """The record of a job: the job.json beside its notebook."""

    FORMAT = "repro.job"

    notebook: str
    parameters: str  # as JSON
    status: Literal["done", "failed", "timed out", "unfinished"]
    error: str = ""
    gpu: str = ""  # as in CUDA_VISIBLE_DEVICES
    seconds: float = 0.0
    results: tuple[Result, ...] = ()
    source: str | None = None  # the path of a user's notebook, since names repeat; empty for one of ours
    host: str = ""
    time: str = ""  # when the record was made, in UTC

    @property
    def parameters_in_words(self) -> str:
        try:
            return ", ".join(f"{name}={value}" for name, value in dict(json.loads(self.parameters)).items())
        except (ValueError, TypeError, RecursionError):  # the file was edited
            return self.parameters

    @property
    def title(self) -> str:
        return f"{self.notebook} with {words}" if (words := self.parameters_in_words) else self.notebook

    @property
    def ending(self) -> str:
        """How a job went wrong, to follow its title in a sentence."""
        if self.status == "timed out":
            return f"timed out: {self.error}. Give it longer with --timeout."
        return f"failed{f' after {self.seconds:.0f} s' if self.seconds else ''}: {self.error.rstrip('.')}."


@dataclass(frozen=True)
class PlannedJob:
    """A job that is yet to run."""

    notebook: Path
    parameters: dict[str, Any]
    folder: Path

    def record(self, status: Any, error: str, **details: Any) -> Job:
        details |= {
            "source": "" if self.notebook in notebooks.ours().values() else os.path.realpath(self.notebook),
            "host": socket.gethostname(),
            "time": datetime.now(timezone.utc).isoformat(),
        }
        return Job(self.notebook.stem, json.dumps(self.parameters), status, error, **details)

    def announce(self) -> None:
        """Leave a record before the job starts, so that a report counts it even if it never does."""
        records.save(self.record("unfinished", ""), self.folder / (UNFINISHED + RECORD))

    def finished(self) -> Job | None:
        """The record of an earlier run of this job, if that run succeeded."""
        with contextlib.suppress(RecordError):
            job = records.load(Job, self.folder / RECORD)
            return job if job.status == "done" and (self.folder / PAGE).exists() else None
        return None


EndedJobs = Generator[tuple[PlannedJob, Job], None, None]


def plan(
    names: Sequence[str], given: Sequence[tuple[str, str]], grid: Path | None, out: Path
) -> list[PlannedJob]:
    """One job for each notebook and grid row. A parameter goes to each notebook that has it."""
    chosen = [notebooks.find(name) for name in names or notebooks.ours()]
    known = {name: kind for notebook in chosen for name, kind in notebook.parameters.items()}
    rows = grids.read(grid, known) if grid else [{}]
    fixed: dict[str, str] = {}
    for typed, value in given:
        if (name := parameters.match(typed, known)) is None:
            raise ValueError(parameters.unknown(typed, known))
        if name in fixed or any(name in row for row in rows):
            raise ValueError(f"parameter {name} is given twice; several values go in a grid file")
        fixed[name] = value
    planned_jobs = {}
    for notebook in chosen:
        for row in rows:
            texts = {**row, **fixed}
            values = {
                name: parameters.convert(name, texts[name], kind)
                for name, kind in notebook.parameters.items()
                if name in texts
            }
            digest = hashlib.sha256(json.dumps([notebook.digest, values]).encode()).hexdigest()[:8]
            folder = out.absolute() / f"{re.sub(r'[^A-Za-z0-9_-]', '_', notebook.path.stem)[:80]}-{digest}"
            planned_jobs[folder] = PlannedJob(notebook.path, values, folder)
    grids.check_size(len(planned_jobs))
    return list(planned_jobs.values())
