"""Ending all that a job started. Kernels and ranks leave their process group, but keep their environment."""

from __future__ import annotations

import contextlib
import os

import psutil

MARK = "REPRO_JOB"


def kill_marked(mark: str) -> None:
    """Every other process whose environment has this mark."""
    for _ in range(10):  # one may fork as it is found
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.pid != os.getpid() and process.environ().get(MARK) == mark:
                    process.kill()
                    found.append(process)
        if not found:
            return
        psutil.wait_procs(found, timeout=0.2)
