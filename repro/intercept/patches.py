"""Wrappers around functions of torch, which are there only while they are needed."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from repro.intercept import imports


@dataclass(frozen=True)
class Patch:
    module: str  # it is not imported for this
    path: str  # such as "CUDAGraph.replay"
    around: Callable[..., Any]  # gets torch's function, and then the arguments

    def keep(self, wanted: bool) -> None:
        """Put the wrapper in or take it out. Doing so again changes nothing."""
        imports.forget(self.module, self._wrap)
        if wanted:
            imports.when_imported(self.module, self._wrap)
        elif module := imports.loaded(self.module):
            self._unwrap(module)

    def _place(self, module: ModuleType) -> tuple[Any, str]:
        holder, _, name = self.path.rpartition(".")
        return getattr(module, holder, None) if holder else module, name

    def _is_ours(self, function: Any) -> bool:
        """Somebody else's wrapper around ours copies its attributes, and must stay."""
        return bool(getattr(function, "_repro_patch", None) == (self, id(function)))

    def _wrap(self, module: ModuleType) -> None:
        owner, name = self._place(module)
        function = getattr(owner, name, None)
        if function is None or self._is_ours(function):  # torch has moved some between its modules
            return

        @functools.wraps(function)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return self.around(function, *args, **kwargs)

        vars(wrapper).update(_repro_patch=(self, id(wrapper)), _replaced=inspect.getattr_static(owner, name))
        setattr(owner, name, wrapper)

    def _unwrap(self, module: ModuleType) -> None:
        owner, name = self._place(module)
        if self._is_ours(function := getattr(owner, name, None)):
            setattr(owner, name, vars(function)["_replaced"])
