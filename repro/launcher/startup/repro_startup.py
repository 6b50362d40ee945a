"""Starts the watcher of ``repro guard`` or ``repro audit`` in a process, at the end of ``import torch``.

torch then calls the entry points of the group "torch.backends", and the folder beside this file declares one.
So a script can first set variables such as CUDA_VISIBLE_DEVICES, and a process with no torch pays nothing.
"""

from __future__ import annotations

import importlib.util
import json
import os
import sys
from pathlib import Path


def start() -> None:
    if "REPRO_WATCH" not in os.environ:
        return
    if importlib.util.find_spec("repro") is None:  # another environment than the launcher's
        spec = importlib.util.spec_from_file_location("repro", Path(__file__).parents[2] / "__init__.py")
        assert spec and spec.loader
        sys.modules["repro"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["repro"])
    importlib.import_module("repro.launcher.inside").start(**json.loads(os.environ["REPRO_WATCH"]))
