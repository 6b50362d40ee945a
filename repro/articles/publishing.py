"""How a notebook hands its results to ``repro report``: as outputs of the notebook itself."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from IPython.display import display

from repro.articles.page import Tone, say
from repro.records import Result, Verdict, to_document
from repro.records.files import RESULT_MIME_TYPE

_TONES: Mapping[Verdict, Tone] = {
    Verdict.AFFECTED: "bad",
    Verdict.NOT_AFFECTED: "good",
    Verdict.NOT_RUN: "muted",
}


def publish(*results: Result) -> None:
    """Show each verdict, and store the whole result beside it."""
    for result in results:
        label = " (a model, not a fault of this machine)" if result.case.model else ""
        text = f"{result.case.title}{label}\n{result.verdict.value.capitalize()}: {result.reason}"
        say(text, _TONES[result.verdict])
        stored: dict[str, Any] = {RESULT_MIME_TYPE: to_document(result), "text/plain": ""}
        display(stored, raw=True)
