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
from repro.batch.jobs import NOTEBOOK, PAGE, RECORD, Job, Order
from repro.process.command import run_command
from repro.records import RecordError, Result
from repro.records.files import RESULT_MIME_TYPE


def run(order: Order, gpu: str | None, timeout: float, stop: threading.Event | None = None) -> Job | None:
    """``gpu`` None keeps the inherited ones. A job that is stopped leaves no record, and gives None."""
    order.folder.mkdir(parents=True, exist_ok=True)
    for name in (RECORD, PAGE, NOTEBOOK):
        (order.folder / name).unlink(missing_ok=True)
    start = time.monotonic()
    code, printed = _execute(order, gpu, timeout, stop or threading.Event())
    seconds = round(time.monotonic() - start, 1)
    for draft in order.folder.glob(".*.tmp"):
        draft.unlink()
    if stop and stop.is_set() and code != 0:
        return None
    path = order.folder / NOTEBOOK
    notebook = (
        nbformat.reads(path.read_text("utf-8"), as_version=4) if path.exists() else nbformat.v4.new_notebook()
    )
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    outputs = [output for cell in cells for output in cell.outputs]
    error = f"no end within {timeout:g} s" if code is None else _error(cells, outputs, code, printed)
    try:
        results = tuple(
            records.from_document(Result, o.data[RESULT_MIME_TYPE])
            for o in outputs
            if RESULT_MIME_TYPE in o.get("data", ())
        )
    except RecordError as problem:
        results, error = (), error or f"it published a damaged result: {problem}"
    status: Any = "timed out" if code is None else "failed" if error else "done"
    used = os.environ.get("CUDA_VISIBLE_DEVICES", "") if gpu is None else gpu
    job = Job(order.notebook.stem, json.dumps(order.parameters), status, error, used, seconds, results)
    records.write_atomically(order.folder / PAGE, _page(notebook, str(order)))
    records.save(job, order.folder / RECORD)
    return job


def _execute(order: Order, gpu: str | None, timeout: float, stop: threading.Event) -> tuple[int | None, str]:
    arguments = {
        "notebook": str(order.notebook),
        "output": str(order.folder / NOTEBOOK),
        "parameters": order.parameters,
    }
    command = [sys.executable, "-m", "repro.batch.executing", json.dumps(arguments)]
    variables = {} if gpu is None else {"CUDA_VISIBLE_DEVICES": gpu}
    done = run_command(command, variables, timeout=timeout, stop=stop.is_set, detached=True)
    return done.status, done.last_lines()


def _error(cells: list[Any], outputs: list[Any], code: int, printed: str) -> str:
    """papermill takes sys.exit(0) for success, although the later cells never ran."""
    raised = [f"{output.ename}: {output.evalue}" for output in outputs if output.output_type == "error"]
    unfinished = any(
        cell.source.strip() and cell.metadata.get("papermill", {}).get("status") == "pending"
        for cell in cells
    )
    if code == 0 and not unfinished:
        return ""
    if raised:
        return raised[-1]
    return f"killed by signal {-code}" if code < 0 else printed or f"exit status {code}"


def _page(notebook: Any, title: str) -> str:
    from nbconvert import HTMLExporter

    exporter = HTMLExporter(
        exclude_input_prompt=True, exclude_output_prompt=True, require_js_url="", mathjax_url=""
    )
    notebook.metadata["title"] = title
    return str(exporter.from_notebook_node(notebook)[0])
