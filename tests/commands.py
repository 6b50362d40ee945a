"""Runs the ``repro`` command as a user would."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
REPRO = [sys.executable, "-m", "repro"]


def environment(**variables):
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    return {**os.environ, "PYTHONPATH": path, **variables}


def command(folder, *arguments, **variables):
    words = [*REPRO, *map(str, arguments)]
    return subprocess.run(words, cwd=folder, env=environment(**variables), capture_output=True, text=True)
