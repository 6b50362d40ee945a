"""``repro build``."""

from __future__ import annotations

import os
from typing import Annotated

import typer

from repro.cli.common import console, errors, finish, reading_arguments
from repro.system import native, native_build
from repro.system.loaded import stack
from repro.versions import toolkit


def build(
    download: Annotated[
        bool, typer.Option("--download", help="Fetch an nvcc that fits torch's CUDA into the cache.")
    ] = False,
) -> None:
    """Compile the GPU kernels into the cache. It takes a few minutes, and changes no installed package.

    TORCH_CUDA_ARCH_LIST chooses the GPUs, and MAX_JOBS the number of compilers that run at once.
    """
    problem = None
    with reading_arguments():
        if stack().torch_error:
            problem = "torch does not import; `repro check` says why"
        elif native_build.find_cxx() is None:
            problem = f"there is no C++ compiler, which nvcc needs; install {os.environ.get('CXX') or 'g++'}"
        elif (nvcc := toolkit.find_nvcc(stack(), download)) is None:
            problem = "there is no nvcc; `repro build --download` fetches one"
        else:
            try:
                console.print(f"Building with {nvcc}", soft_wrap=True)
                folder = native.build(nvcc)
            except RuntimeError as error:
                errors.print(f"error: {error}", style="red", soft_wrap=True)
                finish(fault=True)
            console.print(f"Built {', '.join(native.architectures())} in {folder}", soft_wrap=True)
    if problem:
        errors.print(f"Nothing was built: {problem}.", style="yellow", soft_wrap=True)
    finish(fault=False, incomplete=bool(problem))
