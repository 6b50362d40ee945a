"""Run functions in a child process, under a time limit. A crash comes back as a ``Reply``.

Importing torch takes seconds, so a supervisor does that once, never touches CUDA, and forks a
worker. One worker serves many jobs. It is replaced after a job has killed it, hung it or broken
its CUDA context, and on request.
"""

from __future__ import annotations

import contextlib
import json
import os
import pickle
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from typing import Any

# It stands before the "-m" of every Python that we start to run our own code.
BOOTSTRAP = str(Path(__file__).with_name("bootstrap.py"))
PICKLE_PROTOCOL = 5  # every supported Python reads it, and the child may be another one
_OUTPUT_TAIL_BYTES = 8000
_START_SECONDS = 300  # torch can take minutes to import from a network file system
_KILL_SECONDS = 30  # a process that is stuck in a driver cannot die


class Ending(str, Enum):
    RETURNED = "returned"
    RAISED = "raised"
    OUT_OF_MEMORY = "out of memory"  # this and the next two are values of a trial's ``Status`` too
    CRASHED = "crashed"
    TIMED_OUT = "timed out"


@dataclass(frozen=True)
class Reply:
    ending: Ending
    value: Any = None  # what the function returned
    detail: str = ""  # one line on why it did not
    output: str = ""  # the end of what the job printed, with any traceback
    stage: str = ""  # the last one that the job announced with ``worker.announce``
    progress: int = 0  # how many of its parts it had announced as done

    @property
    def ok(self) -> bool:
        return self.ending is Ending.RETURNED

    @property
    def failure(self) -> str:
        """How a job that did not return ended, such as "timed out: no answer within 60 s"."""
        return f"{self.ending.value}: {self.detail}"


@dataclass(frozen=True)
class Environment:
    """Which Python and which libraries a child gets. The default is this process's own."""

    python: str | Path | None = None
    variables: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.python and not shutil.which(self.executable):
            raise ValueError(f"{str(self.python)!r} is not a program; expected a Python interpreter")

    @property
    def executable(self) -> str:
        return os.path.expanduser(self.python or sys.executable)


class Child(contextlib.AbstractContextManager["Child"]):
    """A process that starts with the first job. Use it in a ``with``.

    The modules in ``preload`` are imported once for all workers, and must not start CUDA.
    """

    def __init__(self, environment: Environment | None = None, preload: Sequence[str] = ()) -> None:
        self.environment = environment or Environment()
        self._preload = preload
        self._shared: set[str] = set()
        self._supervisor: subprocess.Popen[bytes] | None = None
        self._worker: tuple[int, Connection] | None = None

    def __exit__(self, *_: object) -> None:
        self.close()

    def call(self, function: str | Callable[..., Any], /, *args: Any, timeout: float, **kwargs: Any) -> Reply:
        """Run ``function(*args, **kwargs)``, a module-level function or its "module:name".

        Arguments and the value are pickled. Return records and plain data, never tensors.
        """
        if not isinstance(function, str):
            function = f"{function.__module__}:{function.__qualname__}"
        job = pickle.dumps((function, args, kwargs), PICKLE_PROTOCOL)
        try:
            connection = self._connect()
            printed_before = os.fstat(self._log.fileno()).st_size
            reply = self._exchange(connection, job, timeout)
        except OSError as error:
            self.close()
            return Reply(Ending.CRASHED, detail=f"could not start: {error}")
        except BaseException:  # such as Ctrl-C: the late answer must not go to the next job
            self.close()
            raise
        reply = replace(reply, output=self._output_since(printed_before))
        if reply.ending in (Ending.CRASHED, Ending.TIMED_OUT):
            self.renew()
        return reply

    def start(self) -> None:
        """Start importing in the background, if that has not begun. ``call`` does this too."""
        if self._supervisor is not None:
            return
        own_path = [] if self.environment.python else [os.path.abspath(entry) for entry in sys.path]
        self._control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115 (it lives as long as the process)
        command = [self.environment.executable, "-u", BOOTSTRAP, "-m", "repro.process.supervisor"]
        with theirs:
            self._supervisor = subprocess.Popen(
                [*command, str(theirs.fileno()), json.dumps(own_path), *self._preload],
                # A job must see torch as it is, also where the environment guards every process.
                env={**os.environ, "REPRO_GUARD": "0", **self.environment.variables},
                stdin=subprocess.PIPE,  # never written: the worker exits when it closes
                stdout=self._log,
                stderr=subprocess.STDOUT,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )

    def share(self, module: str) -> None:
        """Preload one more module for later workers, once a job has shown that each would import it."""
        self._shared.add(module)

    def renew(self) -> None:
        """End the worker and all that it started. The next job gets a fresh CUDA context."""
        if self._worker is not None:
            self._kill_worker()
            if self._read_supervisor(_KILL_SECONDS) is None:
                self.close()

    def close(self) -> None:
        """End all processes. A later job starts new ones."""
        self.renew()
        if self._supervisor is None:
            return
        supervisor, self._supervisor = self._supervisor, None
        with contextlib.suppress(ProcessLookupError):
            os.killpg(supervisor.pid, signal.SIGKILL)
        with contextlib.suppress(subprocess.TimeoutExpired):
            supervisor.communicate(timeout=_KILL_SECONDS)
        self._control.close()
        self._log.close()

    def _kill_worker(self) -> None:
        assert self._worker is not None
        (pid, connection), self._worker = self._worker, None
        with contextlib.suppress(ProcessLookupError):
            os.killpg(pid, signal.SIGKILL)
        connection.close()

    def _read_supervisor(self, timeout: float) -> int | None:
        """The supervisor's next number: a new worker's pid, or the exit code of the last."""
        with contextlib.suppress(OSError, ValueError):
            if wait([self._control], timeout):
                return int(self._control.recv(32))
        return None

    def _connect(self) -> Connection:
        if self._worker is not None and wait([self._control], 0):  # it died while idle
            self.renew()
        if self._worker is None:
            self.start()
            ours, theirs = Pipe()
            with theirs, contextlib.suppress(OSError):
                socket.send_fds(self._control, [json.dumps(sorted(self._shared)).encode()], [theirs.fileno()])
            if (pid := self._read_supervisor(_START_SECONDS)) is None:
                ours.close()
                raise OSError(self._why_no_worker())
            self._worker = pid, ours
        return self._worker[1]

    def _why_no_worker(self) -> str:
        assert self._supervisor is not None
        try:
            cause = describe_exit(self._supervisor.wait(1))
        except subprocess.TimeoutExpired:
            cause = f"no answer within {_START_SECONDS} s"
        return "; ".join([cause, *self._output_since(0).strip().splitlines()[-1:]])

    def _exchange(self, connection: Connection, job: bytes, timeout: float) -> Reply:
        deadline, news = time.monotonic() + timeout, dict[str, Any]()
        with contextlib.suppress(EOFError, OSError):
            connection.send_bytes(job)
            # A grandchild may hold the pipe open, so only the supervisor can tell that the worker has died.
            while connection in wait([connection, self._control], max(deadline - time.monotonic(), 0)):
                news |= pickle.loads(connection.recv_bytes())
                if "ending" in news:
                    return Reply(**news)
        code = self._read_supervisor(max(deadline - time.monotonic(), 0))
        if code is None:
            return Reply(Ending.TIMED_OUT, detail=f"no answer within {timeout:.3g} s", **news)
        self._kill_worker()
        ending = Ending.OUT_OF_MEMORY if code == -signal.SIGKILL else Ending.CRASHED
        return Reply(ending, detail=describe_exit(code), **news)

    def _output_since(self, start: int) -> str:
        start = max(start, os.fstat(self._log.fileno()).st_size - _OUTPUT_TAIL_BYTES)
        return os.pread(self._log.fileno(), _OUTPUT_TAIL_BYTES, start).decode(errors="replace")


def describe_exit(code: int) -> str:
    """A process's exit code in words. A negative one is a signal."""
    if code == -signal.SIGKILL:
        return "killed by SIGKILL, as when the host runs out of memory"
    if code < 0:
        return f"killed by signal {-code} ({signal.strsignal(-code)})"
    return f"exited with status {code}"
