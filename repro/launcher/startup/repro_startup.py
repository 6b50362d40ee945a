"""Starts a launcher's watcher, or the guard of REPRO_GUARD, in a process, at the end of ``import torch``.

torch then calls the entry points of the group "torch.backends". Installing repro declares one, and so does
the folder beside this file, for a job in another environment. So a script can first set variables such as
CUDA_VISIBLE_DEVICES, and a process with no torch pays nothing.
"""

from __future__ import annotations

import importlib.util
import json
import os
import sys
from pathlib import Path
from types import FrameType

ORDER = "REPRO_WATCH"  # a launcher's order, as JSON
GUARD = "REPRO_GUARD"


def start() -> None:
    if ORDER not in os.environ and os.environ.get(GUARD, "") in ("", "0"):
        return
    if not _finds_the_package():
        if theirs := sys.modules.get("repro"):
            raise SystemExit(
                f"error: the job has imported {theirs}, which hides the repro package; rename it"
            )
        spec = importlib.util.spec_from_file_location("repro", Path(__file__).parents[2] / "__init__.py")
        assert spec and spec.loader
        sys.modules["repro"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["repro"])
    # Both entry points may be called, and each has its own copy of this module.
    importlib.import_module("repro.launcher.startup.repro_startup").start_once()


def _finds_the_package() -> bool:
    """Not in another environment, nor beside a user's repro.py or a folder of that name."""
    spec = importlib.util.find_spec("repro")
    return bool(
        spec and any(Path(x, "launcher/startup").is_dir() for x in spec.submodule_search_locations or ())
    )


_started = False


def start_once() -> None:
    global _started
    if _started:
        return
    _started = True
    unfinished, profiler = _unfinished_module(), sys.getprofile()

    def wait(frame: FrameType, event: str, _: object) -> None:
        if frame is unfinished and event == "return":
            sys.setprofile(profiler if callable(profiler) else None)
            _turn_on()

    if unfinished:
        sys.setprofile(wait)
    else:
        _turn_on()


def _unfinished_module() -> FrameType | None:
    """The outermost module of ours that is importing torch. A watcher must not find it half imported."""
    found, frame = None, sys._getframe().f_back
    while frame:
        if frame.f_code.co_name == "<module>" and frame.f_globals.get("__name__", "").startswith("repro."):
            found = frame
        frame = frame.f_back
    return found


def _turn_on() -> None:
    if ORDER in os.environ:
        importlib.import_module("repro.launcher.inside").start(**json.loads(os.environ[ORDER]))
    else:
        importlib.import_module("repro.launcher.variable").start(os.environ[GUARD])
