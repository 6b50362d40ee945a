"""What a forecast had to guess, why it could not go on, and at which of the script's lines."""

from __future__ import annotations

import contextlib
import linecache
import os
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from types import FrameType
from typing import NoReturn

import numpy
import torch

_REPRO = f"{Path(__file__).parents[2]}/"
_PLUMBING = (_REPRO, f"{torch.__path__[0]}/", f"{numpy.__path__[0]}/", contextlib.__file__, "<frozen")
_INSTALLED = (sysconfig.get_path("stdlib"), sysconfig.get_path("scripts"))
MOST_GUESSES = 20

guesses: dict[str, None] = {}  # in the order of their first times
on_stop: Callable[[str], NoReturn] = sys.exit  # the forecast puts its own way to end the job here


def _is_users(file: str) -> bool:
    folders = os.getcwd(), os.path.dirname(os.path.abspath(sys.argv[0]))
    return (
        os.path.abspath(file).startswith(folders)
        and not file.startswith(_INSTALLED)
        and "-packages" not in file
    )


def script_lines(frames: Iterable[tuple[FrameType, int]] | None = None) -> list[tuple[str, int]]:
    """The files and lines of a stack, by default the running one, from the inside out."""
    lines = (
        (frame.f_code.co_filename, line) for frame, line in frames or traceback.walk_stack(sys._getframe())
    )
    return [each for each in lines if not each[0].startswith(_PLUMBING)]


def where(frames: Iterable[tuple[FrameType, int]] | None = None) -> str:
    """The user's innermost line, and a library's if that is further in."""
    stack = script_lines(frames)
    named = dict.fromkeys([*[each for each in stack if _is_users(each[0])][:1], *stack[:1]])
    text = [f"{file}:{line}: {linecache.getline(file, line).strip()[:200]}" for file, line in named]
    return "\n    in ".join(text)


def callers() -> Iterator[FrameType]:
    """From the inside out: torch's frames, and then the one that called torch."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if not frame.f_code.co_filename.startswith(_REPRO):
            yield frame
        if not frame.f_code.co_filename.startswith(_PLUMBING):
            return


def guess(what: str) -> None:
    if len(guesses) < MOST_GUESSES:
        for frame in list(callers())[-1:]:
            guesses[f"{frame.f_code.co_filename}:{frame.f_lineno} {what}"] = None


def cannot_follow(reason: str) -> NoReturn:
    """It raises nothing, since the script could catch that and go on as it never would on a GPU."""
    on_stop(f"{reason}\n    at {where()}")
