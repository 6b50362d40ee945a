"""``repro versions``."""

from __future__ import annotations

from typing import Annotated

import typer

from repro.cli.common import console, reading_arguments
from repro.versions import cache
from repro.versions.environments import torch_cuda
from repro.versions.library import NAMES, Library

app = typer.Typer(
    no_args_is_help=True, help="Keep other versions of cuDNN, NVRTC and nvcc, apart from your environment."
)

Kind = Annotated[str, typer.Argument(help="cudnn, nvrtc or nvcc.", metavar="LIBRARY")]
Version = Annotated[str, typer.Argument(help="Such as 9.14, which means its newest release.")]


def _print(library: Library) -> None:
    console.print(f"{library!s:<18} CUDA {library.cuda:<3} {library.origin:<11} {library.folder}")


@app.command("list")
def list_() -> None:
    """Show the versions that need no download."""
    libraries = [library for kind in NAMES for library in cache.available(kind)]
    for library in libraries:
        _print(library)
    if not libraries:
        console.print("No cuDNN or NVRTC is installed, and the cache is empty.")


@app.command()
def fetch(
    kind: Kind,
    version: Version,
    cuda: Annotated[int | None, typer.Option(help="The major version of CUDA. Default: torch's.")] = None,
) -> None:
    """Download a version into the cache."""
    with reading_arguments():
        _print(cache.resolve(kind, version, download=True, cuda=cuda or torch_cuda()))


@app.command()
def add(kind: Kind, folder: str) -> None:
    """Register a folder that holds the library. It is used where it lies."""
    with reading_arguments():
        _print(cache.register(kind, folder))


@app.command()
def remove(kind: Kind, version: Annotated[str, typer.Argument(help="9.14 means every 9.14.x.")]) -> None:
    """Delete a download, or forget a registered folder."""
    with reading_arguments():
        for library in cache.remove(kind, version):
            console.print(f"{'Deleted' if library.origin == 'downloaded' else 'Forgot'} {library}")
