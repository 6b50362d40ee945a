"""``repro build``."""

from __future__ import annotations

import os
from typing import Annotated

import typer

from repro.cli.common import Exit, console, not_run, reading_arguments, refuse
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
    with reading_arguments():
        if stack().torch_error:
            not_run("torch does not import; `repro check` says why")
        if native_build.find_cxx() is None:
            not_run(f"there is no C++ compiler, which nvcc needs; install {os.environ.get('CXX') or 'g++'}")
        if (nvcc := toolkit.find_nvcc(stack(), download)) is None:
            not_run("there is no nvcc; `repro build --download` fetches one")
        console.print(f"Building with {nvcc}")
        try:
            folder = native.build(nvcc)
        except RuntimeError as error:
            refuse(error, Exit.FAULT)
        console.print(f"Built {', '.join(native.architectures())} in {folder}")
