"""Acting on a module of torch once somebody imports it.

Importing the compiler takes seconds, so we do not.
"""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

_waiting: dict[str, Callable[[ModuleType], None]] = {}


class _Finder:
    """Lets the other finders find the module, and adds the action to its loading."""

    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> Any:
        if (action := _waiting.pop(name, None)) is None:
            return None
        spec: Any = importlib.util.find_spec(name)
        if spec:
            execute = spec.loader.exec_module

            def execute_and_act(module: ModuleType) -> None:
                execute(module)
                action(module)

            spec.loader.exec_module = execute_and_act
        return spec


def when_imported(name: str, action: Callable[[ModuleType], None]) -> None:
    if name in sys.modules:
        action(sys.modules[name])
        return
    _waiting[name] = action
    if _Finder not in sys.meta_path:  # type: ignore[comparison-overlap]
        sys.meta_path.insert(0, _Finder)  # type: ignore[arg-type]
