"""A finding as a case file, a script and a bug report."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path

import jinja2

from repro.cases.source import expression
from repro.cases.target import Target
from repro.hunt.journal import Attempt, Finding, Hunt
from repro.hunt.sketches import setup_of, table
from repro.records import Case, Setup, Status, Trial, save, write_atomically
from repro.records.codec import encode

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
    loader=jinja2.FileSystemLoader([Path(__file__).parent, Path(__file__).parents[1] / "ops"]),
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
    undefined=jinja2.StrictUndefined,
)
_templates.filters.update(repr=repr, fenced=_fenced)


def _is_exact(setup: Setup, target: Target) -> bool:
    return setup.is_exact and not (setup.real or target.reference)


def script(setup: Setup, trial: Trial, target: Target, device: str, timeout: float) -> str:
    """A program that repeats the call in a fresh process.

    On exact values it needs only torch, and checks by a method of its own.
    """
    module, source = expression(setup.call, target)
    function, exact = table().operation_for(setup.call.op).function, _is_exact(setup, target)
    plain = target.function or target.backend in ("torch", "guard") or function.script
    return _templates.get_template(function.script if exact else "reproducer.py.jinja").render(
        setup=setup,
        call=setup.call.stored,
        tensors=dict(setup.call.tensors()),
        encoded=encode(setup),
        exact=exact,
        leaf=function.gradient(setup.call) if plain else None,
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
    what = (
        str(trigger.call).partition(f" {trigger.call.dtype}")[0]
        if trigger.call.dtype
        else trigger.call.stored.function
    )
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
        reference=target.reference,
    )


def write(folder: Path, finding: Finding, hunt: Hunt, source: str, members: Sequence[Attempt]) -> None:
    case = case_of(finding, hunt)
    others = [f"{setup_of(each.sketch)}" for each in members if each.sketch != finding.sketch]
    report = _templates.get_template("report.md.jinja").render(
        case=case,
        finding=finding,
        stack=hunt.stack,
        source=source,
        others=others,
        exact=_is_exact(setup_of(finding.sketch), hunt.plan.target),
    )
    save(case, folder / f"{finding.name}.json")
    write_atomically(folder / f"{finding.name}.py", source)
    write_atomically(folder / f"{finding.name}.md", report)
