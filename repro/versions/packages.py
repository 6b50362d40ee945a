"""Downloads of cuDNN, NVRTC and nvcc.

pip and conda find and fetch the packages, so the user's mirrors, proxies and certificates apply. They work in
a scratch folder, and the user's environment is not touched.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import shutil
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from rich.console import Console

from repro.process.command import run_command
from repro.system.loaded import release
from repro.versions.library import NAMES, VersionError, is_version

_PIP = (sys.executable, "-m", "pip", "--disable-pip-version-check", "--no-input")
# Older versions come from conda-forge. The nvcc wheels of CUDA 12 hold only the assembler.
FIRST_WHEEL = {"cudnn": (0,), "nvrtc": (11, 7), "nvcc": (13,)}


def published(kind: str, cuda: int) -> list[str]:
    """The versions of NVIDIA's wheel for one major version of CUDA, oldest first."""
    done = run_command([*_PIP, "index", "versions", _wheel(kind, cuda)], {"PIP_QUIET": "0"})
    listing = re.search("Available versions: (.*)", done.stdout)  # as JSON only from pip 25.1
    if listing is None:
        raise VersionError(f"pip lists no {NAMES[kind]} for CUDA {cuda}: {done.last_lines(3)}")
    return sorted(filter(is_version, listing[1].strip().split(", ")), key=release)


def download(kind: str, version: str, cuda: int, scratch: Path, folder: Path) -> str:
    """Put the newest release that starts with ``version`` in a new ``folder``; return its full version."""
    tree, label = scratch / "tree", f"{NAMES[kind]} {version}"
    if release(version) >= FIRST_WHEEL[kind]:
        name = _wheel(kind, cuda)
        wanted = ["cuda-toolkit[nvcc,cccl,cudart,crt,nvvm]"] if kind == "nvcc" else ["--no-deps", name]
        versions = _from_pip(label, [*wanted[:-1], f"{wanted[-1]}=={version}.*"], scratch, tree)
    else:
        name = "cuda-nvcc-impl" if kind == "nvcc" else "cudatoolkit"
        versions = _from_conda(label, f"{name}={version}", scratch, tree)
    if kind == "nvcc":
        (tree if (tree / "bin/nvcc").exists() else tree / f"nvidia/cu{cuda}").rename(folder)
    else:
        folder.mkdir()
        for path in list(tree.rglob(f"lib/lib{kind}*.so*")):
            if ".alt." not in path.name:
                path.rename(folder / path.name)
    return ".".join(map(str, release(versions[name])))


def find_conda() -> str | None:
    names = [os.environ.get("MAMBA_EXE"), "micromamba", "mamba", os.environ.get("CONDA_EXE"), "conda"]
    return next(filter(None, map(shutil.which, filter(None, names))), None)


def _wheel(kind: str, cuda: int) -> str:
    if kind == "cudnn":
        return f"nvidia-cudnn-cu{cuda}"
    return f"nvidia-cuda-{kind}" + ("" if cuda >= 13 else f"-cu{cuda}")


def _from_pip(label: str, requirement: Sequence[str], scratch: Path, tree: Path) -> dict[str, str]:
    """Unpack the wheels into ``tree``, and return their versions by name."""
    report = scratch / "report.json"
    options = ["--only-binary=:all:", "--no-cache-dir", "--no-user", "--target", tree, "--report", report]
    _run(label, [*_PIP, "install", *options, *requirement], {"TMPDIR": str(scratch)}, scratch)
    wheels = [each["metadata"] for each in json.loads(report.read_bytes())["install"]]
    return {each["name"].replace("_", "-"): each["version"] for each in wheels}


def _from_conda(label: str, requirement: str, scratch: Path, tree: Path) -> dict[str, str]:
    """The same for conda's packages. Dependencies that are not part of CUDA are left out."""
    if (conda := find_conda()) is None:
        raise VersionError(
            f"{label} comes from conda-forge: install micromamba, mamba or conda, "
            "or register a toolkit that you have with `repro versions add`"
        )
    options = ["--yes", "--download-only", "--override-channels", "--channel", "conda-forge"]
    # The packages stay out of the user's package cache, and need no driver.
    variables = {"CONDA_PKGS_DIRS": str(scratch / "pkgs"), "CONDA_OVERRIDE_CUDA": ""}
    _run(label, [conda, "create", *options, "--prefix", scratch / "unused", requirement], variables, scratch)
    versions = {}
    for index in (scratch / "pkgs").rglob("cuda*/info/index.json"):
        package = json.loads(index.read_bytes())
        versions[package["name"]] = package["version"]
        skipped = shutil.ignore_patterns("info")
        shutil.copytree(index.parents[1], tree, True, skipped, copy_function=os.link, dirs_exist_ok=True)
    return versions


def _run(label: str, command: Sequence[object], variables: Mapping[str, str], scratch: Path) -> None:
    """Run a download, and show how much has arrived."""

    def show_progress() -> None:
        with contextlib.suppress(OSError):  # files move while we look
            size = sum(path.lstat().st_size for path in scratch.rglob("*"))
            status.update(f"Fetching {label}: {size / 1e6:.0f} MB on disk")

    with Console(stderr=True).status(f"Fetching {label}", refresh_per_second=2) as status:
        done = run_command(command, variables, stop=show_progress)
    if not done.ok:
        raise VersionError(f"{label} could not be fetched: {done.last_lines(3) or done.ending}")
