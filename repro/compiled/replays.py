"""CUDA graphs and AOTInductor's packages never reach a hook. These wrappers say so when such work runs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from repro.intercept import fusing
from repro.intercept.state import cannot_cover, state
from repro.internals import patches

_AOTI = "an AOTInductor package runs kernels of its own, which are not covered"
_MARK = "repro_watched"


def _capture(capture: Callable[..., Any], graph: Any, *args: Any, **kwargs: Any) -> Any:
    setattr(graph, _MARK, state.watched)
    fusing.compute_pending("the capture of a CUDA graph", reveals=True, waits=True)
    return capture(graph, *args, **kwargs)


def _replay(replay: Callable[..., Any], graph: Any, *args: Any, **kwargs: Any) -> Any:
    if state.watched and not getattr(graph, _MARK, False):
        cannot_cover("a CUDA graph that was captured earlier is not covered; capture it again")
    return replay(graph, *args, **kwargs)


def _run_package(run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if state.watched:
        cannot_cover(_AOTI)
    return run(*args, **kwargs)


WRAPPERS: dict[patches.Patch, Callable[..., Any]] = {
    patches.CAPTURE_CUDA_GRAPH: _capture,
    patches.REPLAY_CUDA_GRAPH: _replay,
    patches.RUN_PACKAGE: _run_package,
}
