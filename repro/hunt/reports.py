"""A finding as a case file, a script and a bug report."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path

import jinja2

from repro.cases.source import expression
from repro.cases.target import Target
from repro.hunt.journal import Attempt, Finding, Hunt
from repro.hunt.sketches import setup_of
from repro.records import Case, Op, Setup, Status, Trial, save, write_atomically

_SYMPTOMS = {
    Status.WRONG: "gives wrong values",
    Status.CRASHED: "crashes",
    Status.TIMED_OUT: "hangs",
    Status.REFUSED: "raises an error",
}


def _fenced(text: object, language: str = "text") -> str:
    """A code block that nothing in the text can end."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", str(text)))])
    return f"{fence}{language}\n{str(text).rstrip()}\n{fence}"


_templates = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent),
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
    undefined=jinja2.StrictUndefined,
)
_templates.filters.update(repr=repr, fenced=_fenced)


def script(setup: Setup, trial: Trial, target: Target, device: str, timeout: float) -> str:
    """A program that repeats the call in a fresh process.

    For a convolution, matmul or permute it needs only torch, and checks by a method that is not the oracle's.
    """
    module, source = expression(setup.call, target)
    return _templates.get_template("reproducer.py.jinja").render(
        setup=setup,
        call=setup.call,
        Op=Op,
        exact=isinstance(setup.call.op, Op),
        target=target,
        module=module,
        expression=source,
        device=device,
        suspects=[index for index in (trial.first_wrong, trial.last_wrong) if index is not None],
        errors_count=trial.status in (Status.CRASHED, Status.REFUSED),
        timeout=timeout,
    )


def case_of(finding: Finding, hunt: Hunt) -> Case:
    target, memory = hunt.plan.target, hunt.plan.memory
    trigger = setup_of(finding.sketch, memory)
    what = str(trigger.call).partition(f" {trigger.call.dtype}")[0]
    return Case(
        finding.name,
        f"{what} by {target} {_SYMPTOMS[finding.trial.status]}",
        trigger,
        setup_of(finding.neighbour, memory) if finding.neighbour else None,
        finding.difference,
        device="cuda" if hunt.plan.device.startswith("cuda") else "cpu",
        backend=target.backend,
        function=target.function,
        like=target.like if target.function else "",
    )


def write(folder: Path, finding: Finding, hunt: Hunt, source: str, members: Sequence[Attempt]) -> None:
    case = case_of(finding, hunt)
    others = [f"{setup_of(each.sketch)}" for each in members if each.sketch != finding.sketch]
    report = _templates.get_template("report.md.jinja").render(
        case=case, finding=finding, stack=hunt.stack, source=source, others=others
    )
    save(case, folder / f"{finding.name}.json")
    write_atomically(folder / f"{finding.name}.py", source)
    write_atomically(folder / f"{finding.name}.md", report)
