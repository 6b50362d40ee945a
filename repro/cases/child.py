"""Run functions in a child process, under a time limit. A dead child is a reply, not an exception.

One child serves many jobs, since starting Python and CUDA takes seconds. It is replaced only
after a job has killed it, hung it or broken its CUDA context.
"""

from __future__ import annotations

import contextlib
import json
import os
import pickle
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum
from multiprocessing import Pipe
from pathlib import Path
from typing import Any

PICKLE_PROTOCOL = 5  # every supported Python reads it, and the child may be another one
_OUTPUT_TAIL_BYTES = 8000
_POLL_SECONDS = 0.2


class Ending(str, Enum):
    RETURNED = "returned"
    RAISED = "raised"
    OUT_OF_MEMORY = "out of memory"
    CRASHED = "crashed"
    TIMED_OUT = "timed out"


@dataclass(frozen=True)
class Reply:
    ending: Ending
    value: Any = None  # what the function returned
    detail: str = ""  # one line on why it did not
    output: str = ""  # the end of what the job printed, with any traceback
    stage: str = ""  # the last one that the job announced with ``worker.announce``

    @property
    def ok(self) -> bool:
        return self.ending is Ending.RETURNED

    def unwrap(self) -> Any:
        """The value, for callers to whom any other ending is an error."""
        if not self.ok:
            raise ChildProcessError(f"{self.ending.value}: {self.detail}\n{self.output}".strip())
        return self.value


@dataclass(frozen=True)
class Environment:
    """Which Python and which libraries a child gets. The default is this process's own."""

    python: str | Path | None = None
    cudnn: str | Path | None = None  # a folder that holds libcudnn*.so.N
    variables: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.python and not shutil.which(os.path.expanduser(self.python)):
            raise ValueError(f"{str(self.python)!r} is not a program; expected a Python interpreter")
        if self.cudnn:
            cudnn_libraries(self.cudnn)

    def environ(self) -> dict[str, str]:
        environ = dict(os.environ)
        if self.cudnn:
            preload = [*map(str, cudnn_libraries(self.cudnn)), environ.get("LD_PRELOAD", "")]
            environ["LD_PRELOAD"] = ":".join(filter(None, preload))
            # Otherwise torch refuses a cuDNN older than its own, which is the usual one to test.
            environ["PYTORCH_SKIP_CUDNN_COMPATIBILITY_CHECK"] = "1"
        return {**environ, **self.variables}


def cudnn_libraries(folder: str | Path) -> list[Path]:
    """The parts of the cuDNN in ``folder`` or its ``lib``, in an order in which they can load."""
    root = Path(folder).expanduser().absolute()
    if not root.is_dir():
        raise ValueError(f"{root} is not a folder; expected one that holds libcudnn.so.9")
    if set(str(root)) & {" ", ":"}:
        raise ValueError(f"LD_PRELOAD cannot name {root}; expected a path with no space or colon")
    for place in (root, root / "lib", root / "lib64"):
        if found := sorted(place.glob("libcudnn*.so.[0-9]")):
            return found
    raise ValueError(f"{root} holds no cuDNN; expected libcudnn.so.9 in it or in its lib folder")


class Child:
    """A process that starts with the first job. Use it in a ``with``."""

    def __init__(self, environment: Environment | None = None) -> None:
        self.environment = environment or Environment()
        self._process: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Child:
        return self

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
            self.start()
        except OSError as error:
            return Reply(Ending.CRASHED, detail=f"could not start: {error}")
        printed_before = os.fstat(self._log.fileno()).st_size
        try:
            ending, payload, stage = self._exchange(job, timeout)
        except BaseException:  # such as Ctrl-C: the late answer must not go to the next job
            self.close()
            raise
        output = self._output_since(printed_before)
        if ending is Ending.RETURNED:
            return Reply(ending, value=payload, output=output, stage=stage)
        if ending in (Ending.CRASHED, Ending.TIMED_OUT):
            self.close()
        return Reply(ending, detail=payload, output=output, stage=stage)

    def start(self) -> None:
        """Start the process if there is none. ``call`` does this too."""
        if self._process is not None and self._process.poll() is None:
            return
        self.close()
        python = self.environment.python
        own_path = [] if python else [os.path.abspath(entry) for entry in sys.path]
        self._connection, theirs = Pipe()
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115 (it lives as long as the process)
        script = Path(__file__).with_name("bootstrap.py")
        with theirs:
            self._process = subprocess.Popen(
                [
                    os.path.expanduser(python or sys.executable),
                    "-u",
                    script,
                    str(theirs.fileno()),
                    json.dumps(own_path),
                ],
                env=self.environment.environ(),
                stdin=subprocess.PIPE,  # never written: its end tells the child that we are gone
                stdout=self._log,
                stderr=subprocess.STDOUT,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )

    def close(self) -> None:
        """End the process and all that it started. A later job gets a fresh one."""
        if self._process is None:
            return
        process, self._process = self._process, None
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        with contextlib.suppress(subprocess.TimeoutExpired):  # stuck in a driver, it cannot die
            process.communicate(timeout=30)
        self._connection.close()
        self._log.close()

    def _exchange(self, job: bytes, timeout: float) -> tuple[Ending, Any, str]:
        assert self._process is not None
        deadline, stage = time.monotonic() + timeout, ""
        with contextlib.suppress(EOFError, OSError):
            self._connection.send_bytes(job)
            # A grandchild may hold the pipe open, so its end alone does not show a death.
            while self._process.poll() is None or self._connection.poll():
                if self._connection.poll(_POLL_SECONDS):
                    kind, payload = pickle.loads(self._connection.recv_bytes())
                    if kind != "stage":
                        return Ending(kind), payload, stage
                    stage = payload
                elif time.monotonic() > deadline:
                    break
        try:
            code = self._process.wait(max(deadline - time.monotonic(), _POLL_SECONDS))
        except subprocess.TimeoutExpired:
            return Ending.TIMED_OUT, f"no answer within {timeout:g} s", stage
        if code == -signal.SIGKILL:
            return Ending.OUT_OF_MEMORY, "killed by SIGKILL, as when the host runs out", stage
        if code < 0:
            return Ending.CRASHED, f"killed by signal {-code} ({signal.strsignal(-code)})", stage
        return Ending.CRASHED, f"exited with status {code}", stage

    def _output_since(self, start: int) -> str:
        start = max(start, os.fstat(self._log.fileno()).st_size - _OUTPUT_TAIL_BYTES)
        return os.pread(self._log.fileno(), _OUTPUT_TAIL_BYTES, start).decode(errors="replace")
