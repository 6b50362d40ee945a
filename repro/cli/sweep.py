"""``repro hunt --sweep``."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

import typer

from repro.cli.common import LOG_SECONDS, console, errors, finish
from repro.cli.printing import print_entry, print_stack
from repro.hunt.journal import Plan
from repro.hunt.search import Limits
from repro.hunt.sweep import running
from repro.hunt.sweep.running import Row, Sweep
from repro.records import dumps


def run(plan: Plan, names: Sequence[str], limits: Limits, folder: Path) -> Sweep:
    logged, faults = time.monotonic(), 0

    def show(row: Row, share: float) -> None:
        nonlocal logged, faults
        faults += row.is_fault
        if time.monotonic() - logged >= LOG_SECONDS:
            logged = time.monotonic()
            errors.print(f"{share:.0%} done, faults: {faults}; at {row.probe}")

    return running.sweep(plan, names, limits, folder, show)


def report(found: Sweep, folder: Path, as_json: bool) -> NoReturn:
    faults, gaps = [row for row in found.rows if row.is_fault], [row for row in found.rows if row.is_gap]
    if as_json:
        typer.echo(dumps(found), nl=False)
        finish(fault=bool(faults), incomplete=bool(gaps))
    print_stack(found.stack, found.plan.device)
    for row in faults:
        cover = f"the guard's rule {row.rule} covers it" if row.rule else "no rule of the guard covers it"
        print_entry(
            row.trial.status.value, "bold red", row.probe, row.trial.detail, cover, f"case: {row.case}"
        )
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
        soft_wrap=True,
    )
    finish(fault=bool(faults), incomplete=bool(gaps))
