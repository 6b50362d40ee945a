"""How a notebook hands its results to ``repro report``: as outputs of the notebook itself."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from IPython.display import display

from repro.articles.page import Tone, say
from repro.records import Result, Verdict, to_document
from repro.records.files import RESULT_MIME_TYPE

TONES: Mapping[Verdict, Tone] = {
    Verdict.AFFECTED: "bad",
    Verdict.NOT_AFFECTED: "good",
    Verdict.NOT_RUN: "muted",
}


def publish(*results: Result) -> None:
    """Show each verdict, and store the whole result beside it."""
    cudnns = [result.stack.cudnn if result.stack else None for result in results]
    for result, cudnn in zip(results, cudnns, strict=True):
        label = " (a model, not a fault of this machine)" if result.case.model else ""
        where = f" with cuDNN {cudnn}" if cudnn and len(set(cudnns)) > 1 else ""
        verdict = f"{result.verdict.value.capitalize()}{where}: {result.reason}"
        text = f"{verdict}\nThe fault in question: {result.case.title}{label}"
        say(text, TONES[result.verdict])
        stored: dict[str, Any] = {RESULT_MIME_TYPE: to_document(result), "text/plain": ""}
        display(stored, raw=True)
