"""``repro bisect``."""

from __future__ import annotations

from typing import Annotated

import typer

from repro.cases.checkup import device_name
from repro.cases.runner import TIMEOUT
from repro.cases.target import Target
from repro.cli.common import STYLES, console, finish, print_entry, print_json, reading_arguments, refuse
from repro.cli.options import Download, Function, Json, Pythons, Reference, Timeout, find_case
from repro.process.child import Environment
from repro.records import Verdict
from repro.versions import bisection

_CASE_HELP = "A name from the catalogue, a case file, or a script that exits non-zero on the fault."


def bisect(
    name: Annotated[str, typer.Argument(help=_CASE_HELP, metavar="CASE")],
    cudnn: Annotated[
        list[str] | None, typer.Option(help="A version or a folder to test; repeat it. Default: all at hand.")
    ] = None,
    download: Download = False,
    pythons: Pythons = None,
    device: Annotated[str | None, typer.Option(help="cpu, cuda or cuda:N.")] = None,
    restart: Annotated[bool, typer.Option("--restart", help="Ignore an interrupted run's verdicts.")] = False,
    timeout: Timeout = TIMEOUT,
    as_json: Json = False,
    op: Function = "",
    reference: Reference = "",
) -> None:
    """Find the first bad and the first fixed cuDNN for a case.

    With two or more --python, oldest first, it compares those environments instead.
    """
    with reading_arguments():
        case, device = find_case(name, has_target=bool(op)), device and device_name(device)
        target = Target(function=op, reference=reference) if op or reference else None
        if pythons and len(pythons) > 1:
            if cudnn or download:
                refuse("several --python are compared as they are; expected no --cudnn or --download")
            candidates = bisection.python_candidates(pythons)
        else:
            base = Environment(pythons[0] if pythons else None)
            candidates = bisection.cudnn_candidates(base, cudnn or (), download)
    if not as_json:
        console.print(f"{case.name}: {case.title}", style="bold")
        console.print(f"Testing {', '.join(each.label for each in candidates)}\n")
    show = (lambda _: None) if as_json else _show
    outcome = bisection.bisect(case, candidates, device, timeout, show, restart, target)
    missing = [step.label for step in outcome.steps if step.result.verdict is Verdict.NOT_RUN]
    if as_json:
        print_json(outcome)
    else:
        clear = "Nothing ran." if len(missing) == len(candidates) else "No version that ran has the fault."
        lines = [*map(str, outcome.windows)] or [clear]
        lines += [f"Not run, so unknown: {', '.join(missing)}."] * bool(missing)
        console.print("\n" + "\n".join(lines), style="bold")
    finish(fault=bool(outcome.windows), incomplete=bool(missing))


def _show(step: bisection.Step) -> None:
    result = step.result
    stack = f" (torch {result.stack.torch})" if result.stack and result.stack.torch else ""
    head = step.label + stack + (f", as run on {result.created}" if step.resumed else "")
    print_entry(result.verdict.value, STYLES[result.verdict], head, result.reason)
