"""What the commands under ``repro bench`` share."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from repro.cli.common import errors, finish
from repro.system.loaded import Stack

Device = Annotated[str, typer.Option(help="cuda, cuda:N or cpu.")]
Rounds = Annotated[int, typer.Option(min=1, max=1000, help="Samples of each variant.")]
Out = Annotated[Path | None, typer.Option(dir_okay=False, help="Write the JSON to this file too.")]


def sizes(name: str, text: str | None) -> tuple[int, ...]:
    try:
        return tuple(int(part) for part in (text or "").strip("()[] ").replace("x", ",").split(","))
    except ValueError:
        raise ValueError(f"--{name} is {text!r}; expected integers such as 2,64,128") from None


def require_device(here: Stack, device: str) -> None:
    if not device.startswith("cpu") and not here.has_gpu:
        errors.print(
            f"not run: no GPU ({here.gpu_error}). Try --device cpu with a small shape.", soft_wrap=True
        )
        finish(fault=False, incomplete=True)
