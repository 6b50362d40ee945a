"""A job's executed notebook as an HTML page, which opens with how the job ended."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from markupsafe import Markup
from nbconvert import HTMLExporter
from papermill.execute import remove_error_markers

from repro.batch import advice
from repro.batch.jobs import Job
from repro.cases.subjects import backend_note
from repro.records import Verdict


def render(notebook: Any, job: Job) -> str:
    """The page's HTML. It also edits ``notebook``, to remove papermill's own error banners."""
    cells = remove_error_markers(notebook).cells
    stopped = next(filter(_did_not_finish, cells), None) if job.error else None
    if stopped:
        stopped.metadata["repro_stopped"] = True
    notebook.metadata["title"] = job.title
    exporter = HTMLExporter(
        raw_template=Path(__file__).with_name("job_page.html.jinja").read_text(),
        exclude_input_prompt=not job.error,  # a traceback cites the cells' numbers
        exclude_output_prompt=True,
        require_js_url="",
        mathjax_url="",
    )
    return str(exporter.from_notebook_node(notebook, {"banner": _banner(job, bool(stopped))})[0])


def _did_not_finish(cell: Any) -> bool:
    raised = any(output.output_type == "error" for output in cell.get("outputs", ()))
    return raised or cell.metadata.get("papermill", {}).get("status") in ("running", "failed")


def _banner(job: Job, has_stopped_cell: bool) -> Markup:
    lines = [Markup("<b>{}</b>").format(job.title)]
    if job.error:
        link = Markup(' <a href="#stopped">Go to the cell where it stopped.</a>') if has_stopped_cell else ""
        lines.append(Markup("This job {}{}").format(job.ending, link))
    for result in job.results:
        case, verdict = result.case, result.verdict.value.capitalize()
        cudnn = f" with cuDNN {result.stack.cudnn}" if result.stack and result.stack.cudnn else ""
        subject = case.name + backend_note(result.computed_by) + advice.model_note(case)
        lines.append(Markup("<b>{}</b>{}: {}").format(verdict, cudnn, subject))
        if result.verdict is Verdict.AFFECTED:
            lines.append(advice.html(case))
    bad = job.error or any(result.tone == "bad" for result in job.results)
    return Markup('<p class="banner {}">{}</p>').format("bad" if bad else "", Markup("<br>").join(lines))
