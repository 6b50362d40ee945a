"""Run a program under a time limit, and leave none of its processes behind."""

from __future__ import annotations

import contextlib
import math
import os
import signal
import subprocess
import tempfile
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import psutil

from repro.process.child import describe_exit

# Notebook kernels and ranks leave their process group but keep their environment, so we find them by this.
MARK = "REPRO_JOB"
_POLL_SECONDS = 0.1


@dataclass(frozen=True)
class Finished:
    status: int | None  # negative for a signal; None if it was stopped before its end
    ending: str  # the same in words
    stdout: str
    stderr: str

    @property
    def ok(self) -> bool:
        return self.status == 0

    def last_lines(self, count: int = 1) -> str:
        """The end of its error output, or else of its output."""
        return "\n".join((self.stderr.strip() or self.stdout.strip()).splitlines()[-count:])


def run_command(
    command: Sequence[object],
    variables: Mapping[str, str] | None = None,
    *,
    timeout: float = math.inf,
    stdin: str = "",
    stop: Callable[[], bool | None] = lambda: False,
    detached: bool = False,
) -> Finished:
    """Run ``command`` with ``variables`` added to this process's environment, and collect its output.

    ``stop`` is called ten times a second, and ends the program by returning true. A ``detached`` program gets
    no Ctrl-C from the terminal, and its standard input stays open for as long as this process lives.
    """
    # It extends an inherited mark, so that the end of an outer job also ends this one.
    mark = os.environ.get(MARK, "") + uuid.uuid4().hex
    deadline, status = time.monotonic() + timeout, None
    # The streams are files, since a surviving grandchild could hold a pipe open.
    file = partial(tempfile.TemporaryFile, "w+", errors="replace")
    with file() as given, file() as stdout, file() as stderr:
        given.write(stdin)
        given.seek(0)
        with subprocess.Popen(
            list(map(str, command)),
            env={**os.environ, **(variables or {}), MARK: mark},
            stdin=subprocess.PIPE if detached else given,
            stdout=stdout,
            stderr=stderr,
            start_new_session=detached,
        ) as process:
            try:
                while status is None and time.monotonic() < deadline and not stop():
                    with contextlib.suppress(subprocess.TimeoutExpired):
                        status = process.wait(_POLL_SECONDS)
            finally:
                process.kill()
                kill_marked(mark)
        stdout.seek(0)
        stderr.seek(0)
        stopped = "stopped" if time.monotonic() < deadline else f"no end within {timeout:g} s"
        ending = stopped if status is None else describe_exit(status)
        return Finished(status, ending, stdout.read(), stderr.read())


def run_in_foreground(command: Sequence[str], variables: Mapping[str, str]) -> int:
    """Run a program on this terminal as if it stood in our place, and return its status as a shell would.

    The terminal sends Ctrl-C to the program by itself. A scheduler's signals are passed on.
    """
    process = subprocess.Popen(command, env={**os.environ, **variables})
    before = {signal.SIGINT: signal.signal(signal.SIGINT, lambda *_: None)}
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        before[number] = signal.signal(number, lambda number, _: process.send_signal(number))
    try:
        status = process.wait()
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
    return 128 - status if status < 0 else status


def kill_marked(mark: str) -> None:
    """Kill every other process that descends from the command with this mark."""
    for _ in range(10):  # one may fork just as it is found
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.pid != os.getpid() and process.environ().get(MARK, "").startswith(mark):
                    process.kill()
                    found.append(process)
        if not found:
            return
        psutil.wait_procs(found, timeout=0.2)
