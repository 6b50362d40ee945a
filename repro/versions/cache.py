"""The versions that are available: downloaded, registered, or already installed on this machine.

Each entry is a folder with a ``library.json``. It is put together under a hidden name and a lock,
then renamed, so an entry that exists is whole.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from filelock import FileLock

from repro.process.command import run_command
from repro.system.folders import cache_dir
from repro.system.loaded import release
from repro.versions import packages
from repro.versions.library import NAMES, Library, VersionError, check_kind, inspect, is_version, main_file

FORMAT = 1


def resolve(
    kind: str, version: str | os.PathLike[str], *, download: bool = False, cuda: int | None = None
) -> Library:
    """The newest available library whose version starts with ``version``, or the one in that folder.

    Only ``download=True`` uses the network. ``cuda`` is the major version of CUDA that a cuDNN
    must be built for; with none, any will do.
    """
    check_kind(kind)
    if not is_version(version):
        return inspect(kind, version)
    version = str(version)
    if kind == "nvcc":  # nvcc numbers its patches differently from its toolkit
        version = ".".join(version.split(".")[:2])
    cuda = cuda if kind == "cudnn" else release(version)[0]
    if found := _newest(kind, version, cuda):
        return found
    if not download:
        raise VersionError(
            f"{NAMES[kind]} {version} is not on this machine: download it with `repro versions fetch "
            f"{kind} {version}`, or register a copy with `repro versions add {kind} FOLDER`"
        )
    if cuda is None:
        raise VersionError(
            "this torch has no CUDA, so say which one the cuDNN is for: "
            f"repro versions fetch cudnn {version} --cuda 13"
        )
    return _fetch(kind, version, cuda)


def available(kind: str, cuda: int | None = None) -> list[Library]:
    """Every version that needs no download, oldest first, each once."""
    check_kind(kind)
    found: list[Library] = []
    entries = [library for library in stored(kind).values() if library.folder.is_dir()]
    for library in entries + _installed(kind):
        if not any(known.cuda == library.cuda and known.matches(library.version) for known in found):
            found.append(library)
    return sorted((x for x in found if cuda in (None, x.cuda)), key=lambda x: release(x.version))


def _newest(kind: str, version: str, cuda: int | None) -> Library | None:
    return next((each for each in reversed(available(kind, cuda)) if each.matches(version)), None)


def _fetch(kind: str, version: str, cuda: int) -> Library:
    with _locked(kind) as draft:
        if found := _newest(kind, version, cuda):  # another process fetched it while we waited
            return found
        packaged = packages.download(kind, version, cuda, draft.parent, draft / "lib")
        found = inspect(kind, draft / "lib", "downloaded")
        if not found.matches(packaged):
            raise VersionError(f"the package of {NAMES[kind]} {packaged} holds {found}, so it was not kept")
        library = replace(found, version=packaged)
        return replace(library, folder=_commit(library, "lib", draft) / "lib")


def register(kind: str, folder: str | os.PathLike[str]) -> Library:
    """Remember a folder that holds the library. It is used where it lies, and never changed."""
    library = inspect(kind, folder, "registered")
    if _root(kind).resolve() in library.folder.resolve().parents:
        raise VersionError(f"{library.folder} is in the cache already")
    with _locked(kind) as draft:
        _commit(library, str(library.folder), draft)
    return library


def remove(kind: str, version: str) -> list[Library]:
    """Delete the downloads, and forget the registered folders, whose version starts with ``version``."""
    check_kind(kind)
    if not is_version(version):
        raise VersionError(f"{version!r} is not a version such as '9.10'")
    matching = {entry: library for entry, library in stored(kind).items() if library.matches(version)}
    if not matching:
        raise VersionError(f"the cache holds no {NAMES[kind]} {version}")
    for entry in matching:
        with _locked(kind) as draft:
            entry.rename(draft.with_name("old"))
    return list(matching.values())


def stored(kind: str) -> dict[Path, Library]:
    """The cache's entries. A registered folder among them may have gone since."""
    entries = {entry: _read(kind, entry) for entry in sorted(_root(kind).glob("[0-9]*"))}
    return {entry: library for entry, library in entries.items() if library}


def _root(kind: str) -> Path:
    return cache_dir() / "versions" / kind


@contextlib.contextmanager
def _locked(kind: str) -> Iterator[Path]:
    """Lock this library's entries, and yield an empty draft of one. Its parent is a scratch folder."""
    root = _root(kind)
    try:
        root.mkdir(parents=True, exist_ok=True)
        with FileLock(root / ".lock"):
            for abandoned in root.glob(".*partial-*"):
                shutil.rmtree(abandoned, ignore_errors=True)
            with tempfile.TemporaryDirectory(None, ".partial-", root, True) as scratch:
                (draft := Path(scratch, "entry")).mkdir()
                yield draft
    except OSError as error:
        advice = "Set REPRO_CACHE to use another folder"
        raise VersionError(f"cannot write to the cache: {error}. {advice}") from None


def _commit(library: Library, folder: str, draft: Path) -> Path:
    entry = _root(library.kind) / f"{library.version}-cu{library.cuda}"
    fields = {"version": library.version, "cuda": library.cuda, "folder": folder, "origin": library.origin}
    (draft / "library.json").write_text(json.dumps({"format": FORMAT, **fields}))
    if entry.exists():
        entry.rename(draft.with_name("old"))
    return draft.rename(entry)


def _read(kind: str, entry: Path) -> Library | None:
    """An entry's library. None if it is absent, damaged or of another format; a fetch replaces it."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        data = json.loads((entry / "library.json").read_text())
        if data["format"] == FORMAT and is_version(data["version"]):
            return Library(kind, data["version"], int(data["cuda"]), entry / data["folder"], data["origin"])
    return None


def _installed(kind: str) -> list[Library]:
    """Copies in the usual folders. nvcc is left out, so that `repro build --download` gets its own."""
    files: dict[Path, Path] = {}
    for folder in _usual_folders() if kind != "nvcc" else ():
        with contextlib.suppress(VersionError, OSError):
            files.setdefault(main_file(kind, folder).resolve(), folder)
    return [library for folder in files.values() if (library := _inspect_installed(kind, folder))]


@functools.cache
def _inspect_installed(kind: str, folder: Path) -> Library | None:
    try:
        return inspect(kind, folder, "installed")
    except VersionError:  # a stub, or a library for another processor
        return None


def _usual_folders() -> list[Path]:
    """Where pip, conda, environment modules and system packages put NVIDIA's libraries."""
    folders = [folder for entry in sys.path for folder in sorted(Path(entry).glob("nvidia/*/lib"))]
    folders.append(Path(sys.prefix, "lib"))
    folders += [Path(entry) for entry in os.environ.get("LD_LIBRARY_PATH", "").split(":") if entry]
    folders += [Path(home, "lib64") for name in ("CUDA_HOME", "CUDA_PATH") if (home := os.environ.get(name))]
    folders += sorted(Path("/usr/local").glob("cuda*/lib64"))
    with contextlib.suppress(OSError):
        listing = run_command(["/sbin/ldconfig", "-p"]).stdout
        folders += [Path(path).parent for path in re.findall(r"lib(?:cudnn|nvrtc)\.so.* => (.*)", listing)]
    return folders
