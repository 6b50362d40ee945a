"""Under ``fast=True``, a graph that is bound by its convolutions runs in eager mode, fused.

Fusion keeps tensors channels-last from one convolution to the next, also across graph breaks. Inductor's gain
is in the host's time, which such a graph does not wait for.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import fx

from repro.intercept import fusing
from repro.internals import compiler
from repro.runtime.operation import operations

_HOST_SECONDS = 25e-6  # for a call in eager mode
_MARK = "repro_handed_over"


def backend(
    inductor: Callable[..., Any], settings: Any, module: fx.GraphModule, *args: Any, **kwargs: Any
) -> Any:
    """``settings`` belongs to one ``torch.compile``. Once a graph of it is handed over, later ones are."""
    context = compiler.current_context()
    if (
        not (context and fusing.is_on())
        or settings.config.get("cpp_wrapper")
        or compiler.needs_compiler(module.graph)
    ):
        return inductor(settings, module, *args, **kwargs)
    calls = [node for node in module.graph.nodes if node.op.startswith("call")]
    seconds = sum(each.compiled.least_seconds(node) for each in operations if each.native for node in calls)
    if seconds <= _HOST_SECONDS * len(calls) and not hasattr(settings, _MARK):
        return inductor(settings, module, *args, **kwargs)
    setattr(settings, _MARK, True)
    compiler.reuse_only_if(context, fusing.is_on, "repro: the frame was left to fusion, which is off now")
    return module.forward
