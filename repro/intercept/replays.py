"""Work that was recorded earlier and is only replayed never reaches a hook. This says so when it is met."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch

from repro.intercept.watching import cannot_cover, state

_AOTI = "an AOTInductor package runs kernels of its own, which are not covered"
_MARK = "_repro_watched"


def _before(owner: Any, name: str, action: Callable[..., None]) -> None:
    function = getattr(owner, name)
    if getattr(function, _MARK, False):
        return

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        action(*args[:1])
        return function(*args, **kwargs)

    setattr(wrapper, _MARK, True)
    setattr(owner, name, wrapper)


def _capturing(graph: Any) -> None:
    setattr(graph, _MARK, state.watched)


def _replaying(graph: Any) -> None:
    if state.watched and not getattr(graph, _MARK, False):
        cannot_cover("a CUDA graph that was captured earlier is not covered; capture it again")


def _running_a_package(*_: Any) -> None:
    if state.watched:
        cannot_cover(_AOTI)


def install() -> None:
    """The wrappers stay, and do nothing while nobody watches."""
    _before(torch.cuda.CUDAGraph, "capture_begin", _capturing)
    _before(torch.cuda.CUDAGraph, "replay", _replaying)
    _before(torch._inductor, "aoti_load_package", _running_a_package)
    for name in ("torch.export.pt2_archive._package", "torch._inductor.package.package"):
        if model := getattr(sys.modules.get(name), "AOTICompiledModel", None):
            _before(model, "__call__", _running_a_package)
