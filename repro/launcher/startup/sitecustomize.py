"""Python runs this at start-up under ``repro guard`` and ``repro audit``.

The watcher comes on when the script imports torch, so that the script can first set variables such as
CUDA_VISIBLE_DEVICES, and a process that never imports torch pays nothing.
"""

from __future__ import annotations

import contextlib
import importlib.machinery
import importlib.util
import json
import os
import sys
from types import ModuleType
from typing import Any

_HERE = os.path.dirname(os.path.abspath(__file__))


def _start() -> None:
    if importlib.util.find_spec("repro") is None:  # another environment than the launcher's
        spec = importlib.util.spec_from_file_location("repro", os.path.join(_HERE, "../../__init__.py"))
        assert spec and spec.loader
        sys.modules["repro"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["repro"])
    importlib.import_module("repro.launcher.inside").start(**json.loads(os.environ["REPRO_WATCH"]))


def _importing_repro() -> str | None:
    """The outermost module of ours that is half imported. The watcher would meet it in that state."""
    for name, module in list(sys.modules.items()):
        if name.startswith("repro.") and getattr(module.__spec__, "_initializing", False):
            return name
    return None


class _AfterImport:
    """A finder that lets the others find torch, and starts the watcher once it is imported."""

    def __init__(self) -> None:
        self.searching = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if self.searching or not (name == "torch" or name.startswith("repro.")):
            return None
        self.searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.searching = False
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_start(module: ModuleType) -> None:
                outermost = _importing_repro() in (None, name)
                execute(module)
                if outermost and "torch" in sys.modules and self in sys.meta_path:
                    sys.meta_path.remove(self)
                    _start()

            spec.loader.exec_module = execute_and_start  # type: ignore[method-assign]
        return spec


def _run_the_hidden_one() -> None:
    """The environment's own sitecustomize, if it has one."""
    others = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec and spec.loader:
        with contextlib.suppress(ImportError):
            spec.loader.exec_module(importlib.util.module_from_spec(spec))


if __name__ == "sitecustomize":
    if "REPRO_WATCH" in os.environ:
        sys.meta_path.insert(0, _AfterImport())
    _run_the_hidden_one()
