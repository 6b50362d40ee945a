"""``repro hunt``."""

from __future__ import annotations

import contextlib
import math
import os
import signal
import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, NoReturn

import typer
from rich.progress import BarColumn, Progress, TextColumn

from repro.cases.checkup import device_name
from repro.cases.target import BACKENDS, Target, signatures
from repro.cli.common import (
    console,
    errors,
    finish,
    not_run,
    print_entry,
    print_json,
    print_stack,
    reading_arguments,
    refuse,
)
from repro.cli.options import Json, Reference, Timeout, positive
from repro.hunt import search
from repro.hunt.journal import Journal, Plan
from repro.hunt.sketches import parameters, setup_of
from repro.records import FLOATS, Status
from repro.records.shorthand import dtype_named

_MINUTES = 3
_MOST_WORKERS = 16  # by default. On a GPU, each takes about half a gibibyte for its context.
_LOG_SECONDS = 20  # between lines of progress in a log
_SWEEP_HELP = "In place of random calls: every operator that is listed as safe, past every limit."
_COMPILED_HELP = "In place of single calls: short random programs, under torch.compile."
_WORKERS_HELP = (
    "Processes that run calls at once. Default: 1, and with --compiled one for each core, up to 16."
)


def hunt(
    op: Annotated[str, typer.Option(help="Test this module:function instead of a backend.")] = "",
    like: Annotated[
        str, typer.Option(help="Only calls of this operation, such as conv3d, linear or softmax.")
    ] = "",
    reference: Reference = "",
    dtypes: Annotated[
        list[str] | None, typer.Option("--dtype", help="Only calls in this dtype. Repeat it for several.")
    ] = None,
    backend: Annotated[str, typer.Option(help=f"One of {', '.join(BACKENDS)}.")] = "torch",
    device: Annotated[str, typer.Option(help="cpu, cuda or cuda:N.")] = "cuda",
    sweep: Annotated[bool, typer.Option("--sweep", help=_SWEEP_HELP)] = False,
    compiled: Annotated[bool, typer.Option("--compiled", help=_COMPILED_HELP)] = False,
    workers: Annotated[int | None, typer.Option(help=_WORKERS_HELP, min=1)] = None,
    minutes: Annotated[
        float | None,
        typer.Option(help="How long to hunt. Default: 3, and a sweep runs to its end.", callback=positive),
    ] = None,
    out: Annotated[
        Path | None, typer.Option(help="The folder to write, or to resume. Default: in out/.")
    ] = None,
    seed: Annotated[int, typer.Option(help="Another seed gives other calls.")] = 0,
    memory: Annotated[
        float | None, typer.Option(help="Use at most this many GiB.", callback=positive)
    ] = None,
    calls: Annotated[int | None, typer.Option(help="Stop searching after this many calls.", min=1)] = None,
    timeout: Timeout = search.Limits.timeout,
    as_json: Json = False,
    listing: Annotated[
        bool, typer.Option("--list", help="List the names for --like with their arguments, and run nothing.")
    ] = False,
) -> None:
    """Search for unknown faults, then confirm, shrink and write up each one."""
    if listing:
        for each in signatures():
            positional, keywords = parameters(each)
            typer.echo(f"{each}({', '.join([*positional, *(f'{name}=None' for name in keywords)])})")
        return
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # as a scheduler ends a job
    with reading_arguments():
        if op and not (like or reference):
            refuse("--op needs --like or --reference; `repro hunt --list` has the names for --like")
        if sweep and (op or reference or calls or seed or backend not in ("torch", "guard")):
            refuse("--sweep runs fixed calls on torch or the guard; expected no --op, --calls or --seed")
        if compiled and (sweep or op or like or backend not in ("torch", "guard")):
            refuse("--compiled runs programs on torch or the guard; expected no --op, --like or --sweep")
        target = Target(backend, op, "" if sweep else like, reference)  # type: ignore[arg-type]
        cap = int(memory * 2**30) if memory else None
        plan = Plan(target, device_name(device), seed, cap, _floats(dtypes or []), compiled)
        kind = "sweep" if sweep else "hunt-compiled" if compiled else "hunt"
        words = [kind, op or backend, like, reference, *plan.dtypes, plan.device, str(seed)]
        name = "-".join(filter(None, words)).replace(":", ".")
        workers = workers or (min(len(os.sched_getaffinity(0)), _MOST_WORKERS) if compiled else 1)
        limits = search.Limits(60 * (minutes or (math.inf if sweep else _MINUTES)), calls, timeout, workers)
        folder = out or Path("out", name[:200])
        try:
            if sweep:
                _sweep(plan, like, limits, folder, as_json)
            with _progress(limits.seconds) as show:
                journal = search.hunt(plan, limits, folder, show)
        except search.CannotHunt as error:
            not_run(error)
    if as_json:
        print_json(journal.hunt)
    else:
        _sum_up(journal)
    findings = journal.hunt.findings
    untested = not any(attempt.trial.status is Status.RIGHT for attempt in journal.attempts)
    all_small = plan.device != "cpu" and not journal.hunt.past_limit
    doubtful = untested or all_small or any(attempt.group for attempt in journal.attempts)
    finish(fault=any(finding.confirmed for finding in findings), incomplete=doubtful)


def _floats(given: list[str]) -> tuple[str, ...]:
    dtypes = tuple(dict.fromkeys(dtype_named(name) for each in given for name in each.split(",")))
    if others := [name for name in dtypes if name not in FLOATS]:
        raise ValueError(f"cannot hunt in {others[0]}; expected one of {', '.join(FLOATS)}")
    return dtypes


@contextlib.contextmanager
def _progress(seconds: float) -> Iterator[Callable[[Journal, float], None]]:
    columns = BarColumn(), TextColumn("{task.description}", markup=False)
    with Progress(*columns, console=errors, transient=True, disable=not errors.is_terminal) as bar:
        task, logged = bar.add_task("starting", total=seconds), 0.0

        def show(journal: Journal, used: float) -> None:
            nonlocal logged
            confirmed = sum(finding.confirmed for finding in journal.hunt.findings)
            text = f"{used:.0f} of {seconds:.0f} s: {len(journal.attempts):,} calls, {confirmed} confirmed"
            bar.update(task, completed=used, description=text)
            if bar.disable and used - logged >= _LOG_SECONDS:
                logged = used
                errors.print(text)

        yield show


def _sum_up(journal: Journal) -> None:
    hunt, trials = journal.hunt, [attempt.trial for attempt in journal.attempts]
    print_stack(hunt.stack, hunt.plan.device)
    for finding in hunt.findings:
        print_entry(
            *(("confirmed", "bold red") if finding.confirmed else ("unconfirmed", "yellow")),
            f"{finding.group} ({len(journal.members(finding.group))} of the calls)",
            f"call: {setup_of(finding.sketch)}" + ("" if finding.shrunk else "; not fully shrunk"),
            finding.trial.detail,
            f"in a fresh process: {finding.second_opinion}",
            f"right with {finding.difference}" if finding.neighbour else None,
            f"files: {journal.folder / finding.name}.json, .py and .md",
        )
    others = (attempt.trial for attempt in journal.attempts if not attempt.group)
    unjudged = Counter((t.status, t.detail) for t in others if t.status in (Status.REFUSED, Status.NOT_RUN))
    for (status, detail), count in unjudged.most_common(5):
        print_entry(status.value, "yellow", f"{count} of the calls: {detail}")
    counts = ", ".join(f"{count:,} {status}" for status, count in (hunt.statuses or {}).items())
    kernels = len({kernel for trial in trials for kernel in trial.kernels})
    reached = f" and {kernels} kernels" if kernels and hunt.plan.device != "cpu" else ""
    lines = [f"{hunt.calls:,} calls to {hunt.plan.target}: {counts or 'none'}."]
    lines.append(f"The checked results include {hunt.large_calls} large calls{reached}.")
    if not hunt.past_limit:
        lines.append("No size past 2^31 was tried, so nothing is known of those.")
    if not any(trial.status in (Status.RIGHT, Status.WRONG) for trial in trials):
        lines.append("No call gave a result, so this is not a pass.")
    elif not any(attempt.group for attempt in journal.attempts):
        lines.append("No fault was found." if hunt.past_limit else "No fault was found at the smaller sizes.")
    console.print("\n" + " ".join(lines), style="bold")


def _sweep(plan: Plan, like: str, limits: search.Limits, folder: Path, as_json: bool) -> NoReturn:
    from repro.hunt.sweep import running  # it imports torch

    logged, seen = time.monotonic(), 0

    def show(row: running.Row, share: float) -> None:
        nonlocal logged, seen
        seen += row.is_fault
        if time.monotonic() - logged >= _LOG_SECONDS:
            logged = time.monotonic()
            errors.print(f"{share:.0%} done, faults: {seen}; at {row.probe}")

    names = [each.strip() for each in like.split(",") if each.strip()]
    found = running.sweep(plan, names, limits, folder, show)
    faults, gaps = [row for row in found.rows if row.is_fault], [row for row in found.rows if row.is_gap]
    if as_json:
        print_json(found)
        finish(fault=bool(faults), incomplete=bool(gaps))
    print_stack(found.stack, found.plan.device)
    for row in faults:
        cover = f"the guard's rule {row.rule} covers it" if row.rule else "no rule of the guard covers it"
        status = row.trial.status.value
        print_entry(status, "bold red", row.probe, row.trial.detail, cover, f"case: {row.case}")
    reasons = [
        f"{row.too_large} of its sizes did not fit the memory" if row.too_large else row.trial.detail
        for row in gaps
    ]
    for reason, count in Counter(reasons).most_common(20):
        first = gaps[reasons.index(reason)].probe
        print_entry("not run", "yellow", first + f" and {count - 1} more" * (count > 1), reason)
    console.print(
        f"\n{len(found.rows):,} probes of {found.plan.target} took {found.seconds:.0f} s. "
        f"Large calls that are right: {sum(row.right for row in found.rows):,}. "
        f"Probes with a fault: {len(faults)}; not run in full: {len(gaps)}. "
        f"The record is {folder / 'sweep.json'}.",
        style="bold",
    )
    finish(fault=bool(faults), incomplete=bool(gaps))
