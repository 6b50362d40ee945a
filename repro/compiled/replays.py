"""CUDA graphs and compiled kernels never reach a hook. These wrappers say so when such work runs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from repro.intercept import backward
from repro.intercept.state import announce, cannot_cover, state
from repro.internals import autograd, patches
from repro.records.summary import Unchecked
from repro.runtime.settings import overrides

_AOTI = "an AOTInductor package runs kernels of its own, which are not covered"
_GENERATED = "the library calls of compiled code are checked, but not the kernels that Inductor generates"
_MARK = "repro_watched"


def _capture(capture: Callable[..., Any], graph: Any, *args: Any, **kwargs: Any) -> Any:
    setattr(graph, _MARK, state.watched)
    return capture(graph, *args, **kwargs)


def _replay(replay: Callable[..., Any], graph: Any, *args: Any, **kwargs: Any) -> Any:
    if state.watched and not getattr(graph, _MARK, False):
        cannot_cover("a CUDA graph that was captured earlier is not covered; capture it again")
    return replay(graph, *args, **kwargs)


def _run_package(run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if state.watched:
        cannot_cover(_AOTI)
    return run(*args, **kwargs)


def run_compiled(run: Callable[..., Any], graph: Any, inputs: Any) -> Any:
    if state.guards and autograd.is_in_function_forward():
        backward.cover()  # no hook may see this forward pass, and yet its backward pass may be at risk
    for ledger in state.ledgers:
        large = any(isinstance(x, torch.Tensor) and x.numel() >= overrides().limit for x in inputs)
        if (_GENERATED, large) not in ledger.unchecked:
            ledger.unchecked[_GENERATED, large] = Unchecked(
                "compiled code", "torch.compile", _GENERATED, large
            )
            announce()
        cannot_cover(_GENERATED)
    return run(graph, inputs)


WRAPPERS: dict[patches.Patch, Callable[..., Any]] = {
    patches.CAPTURE_CUDA_GRAPH: _capture,
    patches.REPLAY_CUDA_GRAPH: _replay,
    patches.RUN_PACKAGE: _run_package,
}
