"""Runs an unchanged script under a guard or an audit, with every process that it starts."""

from __future__ import annotations

import json
import os
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from repro import records
from repro.process.command import run_in_foreground
from repro.records.summary import Summary

VARIABLE = "REPRO_WATCH"  # read by startup/repro_startup.py


def run(arguments: Sequence[str], watcher: str, options: Mapping[str, Any]) -> tuple[int, list[Summary]]:
    """Run ``python ARGUMENTS`` under "guard" or "audit". Return its status and each process's summary."""
    with tempfile.TemporaryDirectory(prefix="repro-") as folder:
        path = [str(Path(__file__).with_name("startup")), *filter(None, [os.environ.get("PYTHONPATH")])]
        order = json.dumps({"watcher": watcher, "options": options, "folder": folder})
        variables = {
            "PYTHONPATH": os.pathsep.join(path),
            VARIABLE: order,
            "TORCH_DEVICE_BACKEND_AUTOLOAD": "1",
        }
        status = run_in_foreground([sys.executable, *arguments], variables)
        summaries = [records.load(Summary, file) for file in sorted(Path(folder).glob("*.json"))]
    return status, summaries
