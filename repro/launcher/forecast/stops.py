"""What a forecast had to guess, why it could not go on, and at which of the script's lines."""

from __future__ import annotations

import linecache
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterable
from pathlib import Path
from types import FrameType
from typing import NoReturn

import torch

_OURS = (str(Path(torch.__file__).parent), str(Path(__file__).parents[2]), "<frozen")
_INSTALLED = (sysconfig.get_path("stdlib"), sysconfig.get_path("scripts"))
MOST_GUESSES = 20

guesses: dict[str, None] = {}  # in the order of their first times
on_stop: Callable[[str], NoReturn] = sys.exit  # the forecast puts its own way to end the job here


def _is_users(file: str) -> bool:
    return not file.startswith(_INSTALLED) and "-packages" not in file


def where(lines: Iterable[tuple[FrameType, int]] | None = None) -> str:
    """The user's innermost line, and a library's if that is further in. ``lines`` go from the inside out."""
    stack = [
        (frame.f_code.co_filename, line) for frame, line in lines or traceback.walk_stack(sys._getframe())
    ]
    stack = [each for each in stack if not each[0].startswith(_OURS)]
    named = dict.fromkeys([*[each for each in stack if _is_users(each[0])][:1], *stack[:1]])
    text = [f"{file}:{line}: {linecache.getline(file, line).strip()[:200]}" for file, line in named]
    return "\n    in ".join(text)


def caller() -> FrameType | None:
    """The innermost frame that is neither torch's nor ours."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return next((frame for frame in frames if not frame.f_code.co_filename.startswith(_OURS)), None)


def guess(what: str) -> None:
    if len(guesses) < MOST_GUESSES and (frame := caller()):
        guesses[f"{frame.f_code.co_filename}:{frame.f_lineno} {what}"] = None


def cannot_follow(reason: str) -> NoReturn:
    """It raises nothing, since the script could catch that and go on as it never would on a GPU."""
    on_stop(f"{reason}\n    at {where()}")
