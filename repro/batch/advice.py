"""What to do about a verdict, in the same words in a notebook and in a report."""

from __future__ import annotations

from markupsafe import Markup

from repro.display import with_code
from repro.records import Case
from repro.records.result import model_note as model_note

IF_AFFECTED = "Fix, if affected"  # the label of the fix for a case that did not run


def fix(case: Case) -> str:
    if case.advice:
        return case.advice
    if case.function:
        return f"Correct {case.function}, and test it again with `repro check FILE --op {case.function}`."
    return (
        "None is recorded for this case. repro.guard(verify=True) checks each new kind of call, and "
        "reroutes one that is wrong. `repro bisect` looks for a cuDNN version without the fault."
    )


def upstream(case: Case) -> Markup:
    """A link to the upstream report. A case file may hold anything, so only a web address becomes one."""
    link = Markup('<a href="{0}">{0}</a>')
    if case.source.startswith(("https://", "http://")):
        return Markup("Upstream report: ") + link.format(case.source)
    if case.source:
        return Markup("Upstream report: {}").format(case.source)
    if case.function:
        return Markup("No upstream report is known. Tell the authors of {}.").format(case.function)
    tracker = link.format("https://github.com/pytorch/pytorch/issues")
    return Markup("No upstream report is known. Search for one, or file it, at ") + tracker


def lines(case: Case, label: str = "Fix") -> tuple[Markup, Markup]:
    """The fix and the upstream report."""
    return Markup("<b>{}:</b> {}").format(label, with_code(fix(case))), upstream(case)


def html(case: Case, label: str = "Fix") -> Markup:
    return Markup("<br>").join(lines(case, label))
