"""A finding as a case file, a script and a bug report."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

import jinja2

from repro.cases.target import Target
from repro.hunt.jobs import Recipe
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
    loader=jinja2.FileSystemLoader(Path(__file__).parent),
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
    undefined=jinja2.StrictUndefined,
)
_templates.filters.update(fenced=_fenced)


def _is_exact(setup: Setup, target: Target) -> bool:
    return setup.is_exact and not (setup.real or target.reference)


def checks_by_itself(setup: Setup, target: Target) -> bool:
    """Whether its script has a reference of its own. Any other needs a ``jobs.Recipe``."""
    return _is_exact(setup, target) or setup.is_program


def script(sketch: Sketch, trial: Trial, plan: Plan, timeout: float, recipe: Recipe | None = None) -> str:
    """A program that repeats the call in a fresh process. It needs only torch, and what is on trial."""
    from repro.cases.functions import expression  # they import torch
    from repro.reproducers import scripts

    setup, target = setup_of(sketch, plan.memory), plan.target
    call = recipe.call if recipe else setup.call
    module, source = expression(call, target)
    function = table().operation_for(call.op).function
    plain = target.function or target.backend in ("torch", "guard") or function.script
    modules = {module, *["repro"] * (target.backend == "guard")} - {"torch", "torch.nn.functional"}
    given: dict[str, Any] = {
        "expression": source,
        "leaf": function.gradient(call) if plain else None,
        "modules": modules,
        "guarded": target.backend == "guard",
        "is_users": bool(target.function),
        "errors_count": trial.status in (Status.CRASHED, Status.REFUSED, Status.TIMED_OUT),
        "timeout": timeout,
    }
    if checks_by_itself(setup, target):
        suspects = [index for index in (trial.first_wrong, trial.last_wrong) if index is not None]
        given |= {
            "function": function,
            "call": call.stored,
            "tensors": dict(call.tensors()),
            "module": module,
        }
        given["errors_count"] &= trial.status is not Status.TIMED_OUT
        template = scripts.templates().get_template(function.script)
        return str(template.render(given, setup=setup, device=plan.device, suspects=suspects, title=""))
    if not plain:
        given |= {"subject": (encode(setup), target.backend), "compares": False}
    elif target.function:
        other, given["reference"] = expression(call, Target(function=target.reference, like=target.like))
        modules |= {other} - {"torch", "torch.nn.functional"}
    if recipe:
        given |= {"call": call, "operands": recipe.operands, "on_host": recipe.on_host}
    given["errors_count"] &= bool(recipe and not recipe.is_blind)
    return scripts.of_call(setup, plan.device, recipe.sign if recipe else None, **given)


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
