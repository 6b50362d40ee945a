"""The launcher's side: what starts a job, the variables that watch it, and the reports that it leaves."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from repro import records
from repro.launcher.startup.repro_startup import ORDER

T = TypeVar("T")

_EXPECTED = "expected a script, a command on the PATH, or -m and a module"


def command_line(words: Sequence[str], python: str = sys.executable) -> list[str]:
    """What starts the job that the user has named. ``python`` runs a Python script, or -m and a module."""
    first, path = words[0], Path(words[0])
    if first == "-m":
        if len(words) == 1:
            raise ValueError("-m needs the name of a module")
        return [python, *words]
    if first.startswith("-"):
        raise ValueError(f"no such option: {first}; {_EXPECTED}")
    if path.is_file():
        return [*_starter(path, python), *words[1:]]
    if (path / "__main__.py").is_file():
        return [python, *words]
    if shutil.which(first):
        return list(words)
    raise ValueError(f"{first} {'is a folder' if path.is_dir() else 'does not exist'}; {_EXPECTED}")


def _starter(file: Path, python: str) -> list[str]:
    """A file need not be executable: its suffix or its first line says what runs it."""
    if file.suffix.lower() in (".py", ".pyc", ".pyz", ".zip"):
        return [python, str(file)]
    with file.open("rb") as stream:
        head = stream.readline(256)
    if head.startswith(b"#!"):
        return [*os.fsdecode(head[2:]).strip().split(maxsplit=1), str(file.absolute())]
    if head.startswith(b"\x7fELF"):
        return [str(file.absolute())]
    return ["bash" if file.suffix.lower() in (".sh", ".bash", ".sbatch", ".slurm") else python, str(file)]


@dataclass(frozen=True)
class Watch:
    variables: dict[str, str]  # for the job's environment
    folder: Path  # each of its processes keeps one report here

    def reports(self, kind: type[T]) -> list[T]:
        return [records.load(kind, file) for file in sorted(self.folder.glob("*.json"))]


@contextlib.contextmanager
def watch(watcher: str, options: Mapping[str, Any], within: str | None = None) -> Iterator[Watch]:
    """``watcher`` is one of ``inside.WATCHERS``, and ``options`` are its arguments, which JSON must hold."""
    with tempfile.TemporaryDirectory(prefix="repro-", dir=within, ignore_cleanup_errors=True) as folder:
        path = [str(Path(__file__).with_name("startup")), *filter(None, [os.environ.get("PYTHONPATH")])]
        variables = {
            "PYTHONPATH": os.pathsep.join(path),
            ORDER: json.dumps({"watcher": watcher, "options": options, "folder": folder}),
            "TORCH_DEVICE_BACKEND_AUTOLOAD": "1",
        }
        yield Watch(variables, Path(folder))
