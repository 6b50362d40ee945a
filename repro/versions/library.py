"""One copy of cuDNN, NVRTC or nvcc on disk, and how to make a child process load it."""

from __future__ import annotations

import json
import os
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from repro.process.command import run_command
from repro.system import native_build
from repro.system.loaded import CHOSEN_CUDNN, release

NAMES = {"cudnn": "cuDNN", "nvrtc": "NVRTC", "nvcc": "nvcc"}
SKIP_CHECK = "PYTORCH_SKIP_CUDNN_COMPATIBILITY_CHECK"
_CHILD_SECONDS = 600


class VersionError(ValueError):
    """A version cannot be found, fetched or loaded. The message says why, and what to do."""


def check_kind(kind: str) -> None:
    if kind not in NAMES:
        raise VersionError(f"unknown library {kind!r}: choose from {', '.join(NAMES)}")


def is_version(text: object) -> bool:
    """Whether ``text`` is a version and not a folder. A number is refused: 9.10 would read as 9.1."""
    if not isinstance(text, str | os.PathLike):
        raise VersionError(f"write the version {text!r} as a string: as a number, 9.10 is the same as 9.1")
    return isinstance(text, str) and re.fullmatch(r"[0-9]+(\.[0-9]+)*", text) is not None


def agree(first: str, second: str) -> bool:
    """Whether two versions are equal as far as both go: 9.14 and 9.14.0.64, but not 9.1 and 9.10."""
    return all(a == b for a, b in zip(release(first), release(second), strict=False))


@dataclass(frozen=True)
class Library:
    kind: str  # a key of NAMES
    version: str  # the package's for a download ("9.14.0.64"), else what the library reports
    cuda: int  # the major version of CUDA that it was built for
    folder: Path  # of the shared libraries; for nvcc, the toolkit's root
    origin: str  # "downloaded", "registered", "installed" or "folder"

    def __str__(self) -> str:
        return f"{NAMES[self.kind]} {self.version}"

    def matches(self, reported: str | None) -> bool:
        """Whether a process that reports this run-time version really ran this library."""
        return reported is not None and agree(self.version, reported)

    def environment(self, *, skip_check: bool = False) -> dict[str, str]:
        """The variables to add to a child's, so that it loads this copy in place of any other.

        ``skip_check`` also turns off torch's refusal of a cuDNN older than it was built with.
        """
        chosen = {CHOSEN_CUDNN: str(self.folder)} if self.kind == "cudnn" else {}
        return _environment(self.kind, self.folder) | chosen | ({SKIP_CHECK: "1"} if skip_check else {})


def _environment(kind: str, folder: Path) -> dict[str, str]:
    if re.search("[:;$]", str(folder)):
        raise VersionError(f"the dynamic loader cannot use a path with ':', ';' or '$' in it: {folder}")
    search = os.pathsep.join(filter(None, [str(folder), os.environ.get("LD_LIBRARY_PATH")]))
    if kind == "nvrtc":  # it opens its builtins library by name
        return {"LD_LIBRARY_PATH": search}
    # torch's RPATH beats LD_LIBRARY_PATH, and a system folder there would swap other libraries too.
    major = main_file(kind, folder).name.split(".")[2]
    parts = sorted(folder.glob(f"libcudnn*.so.{major}")) or sorted(folder.glob(f"libcudnn*.so.{major}.*"))
    others = [entry for entry in re.split("[: ]", os.environ.get("LD_PRELOAD", "")) if entry]
    others = [entry for entry in others if not os.path.basename(entry).startswith("libcudnn")]
    if " " in str(folder):  # a space ends an entry of LD_PRELOAD
        return {"LD_PRELOAD": ":".join([part.name for part in parts] + others), "LD_LIBRARY_PATH": search}
    return {"LD_PRELOAD": ":".join([str(part) for part in parts] + others)}


def main_file(kind: str, folder: Path) -> Path:
    """The file to open: of the newest major, the one with the shortest name."""
    files = [path for path in folder.glob(f"lib{kind}.so.[0-9]*") if path.is_file()]
    if not files:
        raise VersionError(f"{folder} holds no lib{kind}.so.*")
    return min(files, key=lambda path: (-release(path.name.partition(".so.")[2])[0], len(path.name)))


def probe(kind: str, folder: Path, jobs: Sequence[Mapping[str, Any]] = ()) -> dict[str, Any]:
    """Load the library in a child process, which reports its version and compiles ``jobs``."""
    path = main_file(kind, folder)
    command = [sys.executable, "-I", "-S", str(Path(__file__).with_name("probe.py"))]
    request = json.dumps({"kind": kind, "path": str(path), "jobs": jobs})
    done = run_command(command, _environment(kind, folder), stdin=request, timeout=_CHILD_SECONDS)
    if not done.ok:
        raise VersionError(f"{path} does not run: {done.last_lines() or done.ending}")
    return dict(json.loads(done.stdout.splitlines()[-1]))


def inspect(kind: str, folder: str | os.PathLike[str], origin: str = "folder") -> Library:
    """The library in ``folder``, or in its usual subfolders, with the version that it reports."""
    check_kind(kind)
    root = Path(folder).expanduser().absolute()
    if not root.is_dir():
        raise VersionError(f"{str(folder)!r} is neither a folder nor a version such as '9.10'")
    if kind == "nvcc":
        if not (version := native_build.nvcc_version(str(root / "bin/nvcc"))):
            raise VersionError(f"{root} holds no bin/nvcc that runs")
        return Library(kind, ".".join(map(str, version)), version[0], root, origin)
    places = [root, root / "lib", root / "lib64", *sorted(root.glob("nvidia/*/lib"))]
    place = next((place for place in places if any(place.glob(f"lib{kind}.so.[0-9]*"))), root)
    answer = probe(kind, place)
    return Library(kind, answer["version"], answer["cuda"], place, origin)
