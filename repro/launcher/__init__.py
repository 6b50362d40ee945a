"""Runs an unchanged script under a guard or an audit, with every process that it starts."""

from __future__ import annotations

import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from repro import records
from repro.records.summary import Summary

VARIABLE = "REPRO_WATCH"  # read by sitecustomize.py, in a folder of its own beside this file


def run(arguments: Sequence[str], watcher: str, options: Mapping[str, Any]) -> tuple[int, list[Summary]]:
    """``python ARGUMENTS`` under "guard" or "audit". Gives its status, and each process's summary."""
    with tempfile.TemporaryDirectory(prefix="repro-") as folder:
        path = [str(Path(__file__).with_name("startup")), *filter(None, [os.environ.get("PYTHONPATH")])]
        order = json.dumps({"watcher": watcher, "options": options, "folder": folder})
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join(path), VARIABLE: order}
        status = _wait(subprocess.Popen([sys.executable, *arguments], env=environment))
        summaries = [records.load(Summary, file) for file in sorted(Path(folder).glob("*.json"))]
    return 128 - status if status < 0 else status, summaries


def _wait(process: subprocess.Popen[bytes]) -> int:
    """A terminal sends Ctrl-C to the script by itself. A scheduler's signals are passed on."""
    before = {signal.SIGINT: signal.signal(signal.SIGINT, lambda *_: None)}
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        before[number] = signal.signal(number, lambda number, _: process.send_signal(number))
    try:
        return process.wait()
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
