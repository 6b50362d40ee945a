"""Acting on a module of torch once somebody imports it.

Importing the compiler takes seconds, so we do not.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Action = Callable[[ModuleType], None]

_waiting: set[tuple[str, Action]] = set()
_loading: set[str] = set()  # their actions will run when that ends


class _Finder:
    """Lets the other finders find the module, and adds the actions to its loading."""

    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if not any(name == wanted for wanted, _ in tuple(_waiting)):
            return None
        others = [each for each in sys.meta_path if each is not _Finder]  # type: ignore[comparison-overlap]
        spec: Any = next(filter(None, (each.find_spec(name, path, target) for each in others)), None)
        if spec:
            execute = spec.loader.exec_module

            def execute_and_act(module: ModuleType) -> None:
                _loading.add(name)
                try:
                    execute(module)
                finally:
                    _loading.discard(name)
                for wanted, action in tuple(_waiting):
                    if wanted == name:
                        action(module)

            spec.loader.exec_module = execute_and_act
        return spec


def loaded(name: str) -> ModuleType | None:
    return None if name in _loading else sys.modules.get(name)


def when_imported(name: str, action: Action) -> None:
    if module := loaded(name):
        action(module)
        return
    _waiting.add((name, action))
    if _Finder not in sys.meta_path:  # type: ignore[comparison-overlap]
        sys.meta_path.insert(0, _Finder)  # type: ignore[arg-type]


def forget(name: str, action: Action) -> None:
    _waiting.discard((name, action))
    if not _waiting and _Finder in sys.meta_path:  # type: ignore[comparison-overlap]
        # As a new list, since an import that is under way would skip a finder of the old one.
        sys.meta_path = [each for each in sys.meta_path if each is not _Finder]  # type: ignore[comparison-overlap]
