"""Running one job under a time limit, and writing its folder."""

from __future__ import annotations

import json
import os
import sys
import threading
import time
from typing import Any

import nbformat

from repro import records
from repro.batch import job_page
from repro.batch.jobs import NOTEBOOK, PAGE, RECORD, UNFINISHED, Job, PlannedJob
from repro.process.child import BOOTSTRAP
from repro.process.command import Finished, run_command
from repro.records import RecordError, Result
from repro.records.files import NO_ROOM, RESULT_MIME_TYPE


def run(
    planned: PlannedJob, gpu: str | None, timeout: float, stop: threading.Event | None = None
) -> Job | None:
    """Run a job on ``gpu``, or else on this process's GPUs. A stopped job has no record, and gives None."""
    planned.folder.mkdir(parents=True, exist_ok=True)
    drafts = {name: planned.folder / (UNFINISHED + name) for name in (NOTEBOOK, PAGE, RECORD)}
    drafts[NOTEBOOK].unlink(missing_ok=True)
    order = {"notebook": str(planned.notebook), "output": str(drafts[NOTEBOOK]), "values": planned.parameters}
    command = [sys.executable, BOOTSTRAP, "-m", "repro.batch.papermill_process", json.dumps(order)]
    variables = {} if gpu is None else {"CUDA_VISIBLE_DEVICES": gpu}
    start, stop = time.monotonic(), stop or threading.Event()
    process = run_command(command, variables, timeout=timeout, stop=stop.is_set, detached=True)
    seconds = round(time.monotonic() - start, 1)
    for leftover in planned.folder.glob(".*.tmp"):
        leftover.unlink()
    if stop.is_set() and not process.ok:
        return None
    if process.status in NO_ROOM:
        raise OSError(process.status, os.strerror(process.status), str(drafts[NOTEBOOK]))
    if not drafts[NOTEBOOK].exists():
        records.write_atomically(drafts[NOTEBOOK], nbformat.writes(nbformat.v4.new_notebook()))
    notebook = nbformat.reads(drafts[NOTEBOOK].read_text("utf-8"), as_version=4)
    used = os.environ.get("CUDA_VISIBLE_DEVICES", "") if gpu is None else gpu
    results, error = _outcome(notebook, process)
    status = "timed out" if process.status is None else "failed" if error else "done"
    job = planned.record(status, error, gpu=used, seconds=seconds, results=results)
    records.write_atomically(drafts[PAGE], job_page.render(notebook, job))
    records.save(job, drafts[RECORD])
    for name, draft in drafts.items():
        draft.replace(planned.folder / name)
    return job


def _outcome(notebook: Any, process: Finished) -> tuple[tuple[Result, ...], str]:
    """The results that the notebook published, and why the job failed, if it did."""
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    outputs = [output for cell in cells for output in cell.outputs]
    error = _error(cells, outputs, process)
    published = [o.data[RESULT_MIME_TYPE] for o in outputs if RESULT_MIME_TYPE in o.get("data", ())]
    try:
        return tuple(records.from_document(Result, each) for each in published), error
    except RecordError as problem:
        return (), error or f"it published a damaged result: {problem}"


def _error(cells: list[Any], outputs: list[Any], process: Finished) -> str:
    # papermill takes sys.exit(0) for success, although the later cells never ran.
    unfinished = any(
        cell.source.strip() and cell.metadata.get("papermill", {}).get("status") == "pending"
        for cell in cells
    )
    if process.ok and not unfinished:
        return ""
    if process.status is None or process.status < 0:
        return process.ending
    if raised := [output for output in outputs if output.output_type == "error"]:
        return f"{raised[-1].ename}: {raised[-1].evalue}"
    if "DeadKernelError" in process.last_lines():
        return "its Python process died, as after a crash or when the machine runs out of memory"
    return process.last_lines() or process.ending
