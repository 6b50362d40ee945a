"""The job's side: turns the watcher on, and keeps this process's report in a file."""

from __future__ import annotations

import atexit
import contextlib
import multiprocessing.util
import os
import pkgutil
import uuid
from pathlib import Path
from typing import Any

from repro import records
from repro.intercept.state import state

# Each takes the launcher's options and turns a watcher on. A watcher has ``summary()``, which gives a record,
# and ``remove()``. A forked process gets a new one, unless the old one has ``forked()`` to carry on there.
# One that has ``close()`` gets that call as the process ends.
WATCHERS = {
    "guard": "repro.watch.guards:guard",
    "audit": "repro.watch.audits:audit",
    "record": "repro.watch.recordings:Recording",
    "forecast": "repro.launcher.forecast.script:ScriptForecast",
}


def start(watcher: str, options: dict[str, Any], folder: str) -> None:
    turn_on = pkgutil.resolve_name(WATCHERS[watcher])
    watching = turn_on(**options)
    file = Path(folder, f"{uuid.uuid4().hex}.json")

    def write() -> None:
        with contextlib.suppress(OSError):
            if file.parent.is_dir():  # a daemon may outlive the launcher
                records.save(watching.summary(), file)

    def end() -> None:
        if hasattr(watching, "close"):
            watching.close()
        write()

    def after_fork() -> None:
        nonlocal watching, file
        if hasattr(watching, "forked"):
            watching.forked()
        else:
            inherited, watching = watching, turn_on(**options)
            inherited.remove()
        file = Path(folder, f"{uuid.uuid4().hex}.json")

    # A process that is killed still leaves each kind of call behind, if not its final count.
    state.on_news = write
    write()
    atexit.register(end)
    os.register_at_fork(after_in_child=after_fork)
    # multiprocessing's forks end without atexit.
    multiprocessing.util.register_after_fork(
        state, lambda _: multiprocessing.util.Finalize(None, end, exitpriority=0)
    )
