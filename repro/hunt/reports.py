"""A finding as a case file, a script and a bug report."""

from __future__ import annotations

import re
from pathlib import Path

import jinja2

from repro.cases.target import Target
from repro.hunt.journal import Finding, Journal, Plan
from repro.hunt.sketches import setup_of, table
from repro.records import Case, Setup, Sketch, Status, Trial, save, write_atomically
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


def script(sketch: Sketch, trial: Trial, plan: Plan, timeout: float) -> str:
    """A program that repeats the call in a fresh process.

    On exact values, and for a compiled program, it needs only torch, and checks by a method of its own.
    """
    from repro.cases.functions import expression  # it imports torch

    setup, target = setup_of(sketch, plan.memory), plan.target
    module, source = expression(setup.call, target)
    function, exact = table().operation_for(setup.call.op).function, _is_exact(setup, target)
    plain = target.function or target.backend in ("torch", "guard") or function.script
    template = function.script if exact or setup.is_program else "reproducer.py.jinja"
    return _templates.get_template(template).render(
        setup=setup,
        function=function,
        call=setup.call.stored,
        tensors=dict(setup.call.tensors()),
        encoded=encode(setup),
        exact=exact,
        leaf=function.gradient(setup.call) if plain else None,
        target=target,
        module=module,
        expression=source,
        device=plan.device,
        suspects=[index for index in (trial.first_wrong, trial.last_wrong) if index is not None],
        errors_count=trial.status in (Status.CRASHED, Status.REFUSED),
        timeout=timeout,
    )


def case_of(finding: Finding, plan: Plan) -> Case:
    target, memory = plan.target, plan.memory
    trigger = setup_of(finding.sketch, memory)
    call = trigger.call
    what = str(call).partition(f" {call.dtype}")[0] if call.dtype else call.stored.function
    what = "A program compiled" if trigger.is_program else what
    return Case(
        finding.name,
        f"{what} by {target} {_SYMPTOMS[finding.trial.status]}",
        trigger,
        setup_of(finding.neighbour, memory) if finding.neighbour else None,
        finding.difference,
        device="cuda" if plan.device.startswith("cuda") else "cpu",
        backend=target.backend,
        function=target.function,
        like=target.like if target.function else "",
        reference=target.reference,
    )


def write(journal: Journal, finding: Finding, source: str) -> None:
    """Write the finding's three files, and enter it in the journal. ``source`` is its script."""
    hunt, case = journal.hunt, case_of(finding, journal.hunt.plan)
    others = [str(setup_of(x.sketch)) for x in journal.members(finding.group) if x.sketch != finding.sketch]
    exact = _is_exact(setup_of(finding.sketch), hunt.plan.target)
    facts = {"case": case, "finding": finding, "stack": hunt.stack, "others": others, "exact": exact}
    report = _templates.get_template("report.md.jinja").render(facts, source=source)
    save(case, journal.folder / f"{finding.name}.json")
    write_atomically(journal.folder / f"{finding.name}.py", source)
    write_atomically(journal.folder / f"{finding.name}.md", report)
    journal.put(finding)
