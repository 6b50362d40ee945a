"""Work that was recorded earlier and is only replayed never reaches a hook. This says so when it is met."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from repro.intercept.imports import when_imported
from repro.intercept.state import announce, cannot_cover, state
from repro.records.summary import Unchecked
from repro.runtime.settings import overrides

_AOTI = "an AOTInductor package runs kernels of its own, which are not covered"
_GENERATED = "the library calls of compiled code are checked, but not the kernels that Inductor generates"
_MARK = "_repro_watched"


def _before(owner: Any, name: str, action: Callable[..., None]) -> None:
    function = getattr(owner, name)
    if getattr(function, _MARK, False):
        return

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        action(*args[:2])
        return function(*args, **kwargs)

    setattr(wrapper, _MARK, True)
    setattr(owner, name, wrapper)


def _capturing(graph: Any, *_: Any) -> None:
    setattr(graph, _MARK, state.watched)


def _replaying(graph: Any, *_: Any) -> None:
    if state.watched and not getattr(graph, _MARK, False):
        cannot_cover("a CUDA graph that was captured earlier is not covered; capture it again")


def _running_a_package(*_: Any) -> None:
    if state.watched:
        cannot_cover(_AOTI)


def _running_compiled_code(_: Any, inputs: Any = ()) -> None:
    for ledger in state.ledgers:
        large = any(isinstance(x, torch.Tensor) and x.numel() >= overrides().limit for x in inputs)
        if (_GENERATED, large) not in ledger.unchecked:
            ledger.unchecked[_GENERATED, large] = Unchecked(
                "compiled code", "torch.compile", _GENERATED, large
            )
            announce()
        cannot_cover(_GENERATED)


def _watch_packages(module: Any) -> None:
    if model := getattr(module, "AOTICompiledModel", None):
        _before(model, "__call__", _running_a_package)


@functools.cache
def install() -> None:
    """The wrappers stay, and do nothing while nobody watches."""
    _before(torch.cuda.CUDAGraph, "capture_begin", _capturing)
    _before(torch.cuda.CUDAGraph, "replay", _replaying)
    when_imported("torch._inductor", lambda module: _before(module, "aoti_load_package", _running_a_package))
    when_imported("torch.export.pt2_archive._package", _watch_packages)
    when_imported("torch._inductor.package.package", _watch_packages)
    when_imported(
        "torch._inductor.output_code",
        lambda module: _before(module.CompiledFxGraph, "__call__", _running_compiled_code),
    )
