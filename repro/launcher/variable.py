"""``REPRO_GUARD=1`` or ``fast``: the guard for a job whose command cannot be changed."""

from __future__ import annotations

import atexit
import multiprocessing
import sys

from repro.watch.guards import guard

_IS_FAST = {"1": False, "fast": True}


def start(value: str) -> None:
    """No launcher collects the summaries, so each process prints its own as it ends."""
    if value not in _IS_FAST:  # a job that is believed to be guarded must not run without the guard
        raise SystemExit(f"error: REPRO_GUARD is {value[:80]!r}; expected 1, fast or 0")
    watching = guard(fast=_IS_FAST[value])

    def report() -> None:
        summary = watching.summary()
        is_worker = multiprocessing.parent_process() is not None  # such as a data loader's
        if summary.reroutes or summary.findings or summary.unchecked or not is_worker:
            print(f"repro guard (REPRO_GUARD={value}): {summary}", file=sys.stderr)

    atexit.register(report)
