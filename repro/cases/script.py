"""A user's script as a case: it shows its fault by exiting with a status other than 0."""

from __future__ import annotations

import hashlib
import os
import re
import shutil
import signal
from dataclasses import dataclass
from pathlib import Path

from repro.process.child import Environment
from repro.process.command import run_command
from repro.records import Case, Result, Verdict
from repro.system.loaded import Stack

CANNOT_TELL = 125  # the status by which a script skips itself, as under `git bisect run`
# With these errors the script never reached the fault.
_NOT_STARTED = ("ModuleNotFoundError", "SyntaxError", "IndentationError", "TabError")
_SUFFIXES = (".py", ".sh")


@dataclass(frozen=True)
class Script(Case):
    """Only a command line makes one. Its result holds a plain ``Case``, as files name no code to run."""

    path: str = ""
    digest: str = ""  # of its text, so that a bisection does not resume after an edit


def find(name: str) -> Script | None:
    """The script at this path: a .py or .sh file, or one that starts with "#!". None for anything else."""
    path = Path(name).expanduser()
    if path.suffix.lower() not in _SUFFIXES and not (path.is_file() and _has_shebang(path)):
        return None
    if not path.is_file():
        raise ValueError(f"there is no script {name}")
    label = re.sub(r"[^\w.-]", "_", path.name, flags=re.ASCII).lstrip("_.-")[:100]
    digest = hashlib.sha256(path.read_bytes()).hexdigest()
    return Script(label or "script", f"The script {name} fails", path=str(path.absolute()), digest=digest)


def run(script: Script, environment: Environment, stack: Stack, device: str | None, timeout: float) -> Result:
    """With a ``device``, the script sees only that GPU, or none. Without, it sees what this process sees."""
    if stack.torch_error:
        verdict, reason = Verdict.NOT_RUN, "torch does not import"
    elif device and device != "cpu" and not stack.has_gpu:
        verdict, reason = Verdict.NOT_RUN, f"needs a GPU: {stack.gpu_error}"
    else:
        verdict, reason = _judge(Path(script.path), environment, device, timeout)
    place = device or ("cuda" if stack.has_gpu else "cpu")
    case = Case(script.name, script.title, device="cpu" if place == "cpu" else "cuda")
    return Result(case, verdict, reason, stack, place)


def _has_shebang(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(2) == b"#!"


def _judge(path: Path, environment: Environment, device: str | None, timeout: float) -> tuple[Verdict, str]:
    python = os.path.abspath(str(shutil.which(environment.executable)))
    # A shell script's `python` is then the interpreter under test.
    search = os.pathsep.join([os.path.dirname(python), os.environ.get("PATH", os.defpath)])
    variables = {**environment.variables, "PATH": search, **_visible_devices(device)}
    try:
        done = run_command([*_interpreter(path, python), path], variables, timeout=timeout)
    except OSError as error:
        return Verdict.NOT_RUN, f"the script did not start: {error}"
    last_line = done.last_lines()[:400]
    reason = ": ".join(filter(None, [done.ending, last_line]))
    if done.ok:
        return Verdict.NOT_AFFECTED, done.ending
    if done.status is None:
        return Verdict.NOT_RUN, f"{done.ending}; --timeout allows more"
    if done.status in (CANNOT_TELL, -signal.SIGKILL) or last_line.startswith(_NOT_STARTED):
        return Verdict.NOT_RUN, reason
    return Verdict.AFFECTED, reason


def _interpreter(path: Path, python: str) -> list[str]:
    if path.suffix.lower() == ".py":
        return [python]
    if path.suffix.lower() == ".sh" and not (_has_shebang(path) and os.access(path, os.X_OK)):
        return ["bash"]
    return []


def _visible_devices(device: str | None) -> dict[str, str]:
    if device in (None, "cuda"):
        return {}
    if device == "cpu":
        return {"CUDA_VISIBLE_DEVICES": ""}
    index, inherited = str(device).partition(":")[2], os.environ.get("CUDA_VISIBLE_DEVICES")
    return {"CUDA_VISIBLE_DEVICES": inherited.split(",")[int(index)].strip() if inherited else index}
