"""A child's environment with another cuDNN in it."""

from __future__ import annotations

import functools
from dataclasses import replace
from pathlib import Path

from repro.process.child import Environment
from repro.process.command import run_command
from repro.versions import cache
from repro.versions.library import Library, is_version

# torch/version.py is plain assignments, so this takes no import of torch, which may be broken.
_ASK_CUDA = (
    "import importlib.util, runpy; folder = importlib.util.find_spec('torch').submodule_search_locations[0]; "
    "print(runpy.run_path(folder + '/version.py')['cuda'])"
)


@functools.cache
def torch_cuda(python: str | Path | None = None) -> int | None:
    """The major version of the CUDA that an interpreter's torch was built with, if it has one."""
    major = run_command([Environment(python).executable, "-c", _ASK_CUDA]).stdout.strip().partition(".")[0]
    return int(major) if major.isdecimal() else None


def loading(environment: Environment, library: Library) -> Environment:
    """The environment with this library loaded, and with torch's refusal of an older cuDNN turned off."""
    return replace(environment, variables={**environment.variables, **library.environment(skip_check=True)})


def with_cudnn(environment: Environment, version: str, download: bool = False) -> Environment:
    """The same for the cuDNN of that version, or in that folder."""
    cuda = torch_cuda(environment.python) if is_version(version) else None
    return loading(environment, cache.resolve("cudnn", version, download=download, cuda=cuda))
