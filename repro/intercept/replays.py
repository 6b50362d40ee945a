"""Work that was recorded earlier and is only replayed never reaches a hook. This says so when it is met."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from repro.intercept import backward
from repro.intercept.patches import Patch
from repro.intercept.state import announce, cannot_cover, state
from repro.records.summary import Unchecked
from repro.runtime.settings import overrides

_AOTI = "an AOTInductor package runs kernels of its own, which are not covered"
_GENERATED = "the library calls of compiled code are checked, but not the kernels that Inductor generates"
_MARK = "_repro_watched"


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


def _run_compiled(run: Callable[..., Any], graph: Any, inputs: Any) -> Any:
    if state.guards and not torch._C._is_fwd_grad_enabled():
        backward.cover(())  # no hook may see this forward pass, and its backward pass still be at risk
    for ledger in state.ledgers:
        large = any(isinstance(x, torch.Tensor) and x.numel() >= overrides().limit for x in inputs)
        if (_GENERATED, large) not in ledger.unchecked:
            ledger.unchecked[_GENERATED, large] = Unchecked(
                "compiled code", "torch.compile", _GENERATED, large
            )
            announce()
        cannot_cover(_GENERATED)
    return run(graph, inputs)


_PATCHES = (
    Patch("torch.cuda.graphs", "CUDAGraph.capture_begin", _capture),
    Patch("torch.cuda.graphs", "CUDAGraph.replay", _replay),
    Patch("torch._inductor", "aoti_load_package", _run_package),
    Patch("torch.export.pt2_archive._package", "AOTICompiledModel.__call__", _run_package),
    Patch("torch._inductor.output_code", "CompiledFxGraph.__call__", _run_compiled),
)


def update() -> None:
    for patch in _PATCHES:
        patch.keep(state.watched)
