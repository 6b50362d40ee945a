"""How a notebook hands its results to ``repro report``: as outputs of the notebook itself."""

from __future__ import annotations

from typing import Any

from IPython.display import display as show_output
from markupsafe import Markup

from repro.articles.page import say
from repro.batch import advice
from repro.cases.subjects import backend_note
from repro.display import with_code
from repro.records import Result, Verdict, to_document
from repro.records.files import RESULT_MIME_TYPE


def publish(*results: Result) -> None:
    """Show each verdict with what to do about it, and store the whole result beside it."""
    cudnns = [result.stack.cudnn if result.stack else None for result in results]
    affected = (result.case for result in results if result.verdict is Verdict.AFFECTED)
    given = {line for case in affected for line in advice.lines(case, advice.IF_AFFECTED)}
    for result, cudnn in zip(results, cudnns, strict=True):
        where = f" with cuDNN {cudnn}" if cudnn and len(set(cudnns)) > 1 else ""
        say(_verdict(result, where, given), result.tone)
        stored: dict[str, Any] = {RESULT_MIME_TYPE: to_document(result), "text/plain": ""}
        show_output(stored, raw=True)


def _verdict(result: Result, where: str, given: set[Markup]) -> Markup:
    """``given`` is the advice that other verdicts show, which a "Not run" box does not repeat."""
    case, word = result.case, result.verdict.value.capitalize()
    notes = backend_note(result.computed_by, ", run") + advice.model_note(case)
    lines = [
        Markup("<b>{}{}:</b> {}").format(word, where, with_code(result.reason)),
        f"The fault in question: {case.title}{notes}",
    ]
    if result.verdict is Verdict.AFFECTED:
        lines.append(advice.html(case))
    elif result.verdict is Verdict.NOT_AFFECTED:
        scope = "This holds only for what ran here. `repro check --all` runs every known fault."
        lines.append(with_code(scope))
    else:
        new = [line for line in advice.lines(case, advice.IF_AFFECTED) if line not in given]
        given.update(new)
        lines += new
    return Markup("<br>").join(lines)
