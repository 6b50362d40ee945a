"""Keeps our graph pass in Inductor while a guard is on."""

from __future__ import annotations

import sys
from types import ModuleType

import torch

from repro.intercept.imports import when_imported
from repro.intercept.state import cannot_cover, state

_installed = False
_graphs_when_removed = 0


def _graphs() -> int:
    utils = sys.modules.get("torch._dynamo.utils")
    return utils.counters["stats"]["unique_graphs"] if utils else 0


def update() -> None:
    """A backward pass that a removed guard still covers may yet be compiled."""
    global _installed, _graphs_when_removed
    wanted = bool(state.guards or state.guarded_backward)
    if wanted == _installed:
        return
    _installed = wanted
    when_imported("torch._inductor.compile_fx", _set_pass)
    if not wanted:
        _graphs_when_removed = _graphs()
    elif _graphs() != _graphs_when_removed:  # compiled without the pass
        torch.compiler.reset()


def _set_pass(_: ModuleType) -> None:
    """A device's own pass is no setting, so a user's options and passes neither displace it nor meet it."""
    from torch._inductor.codegen import common

    if not hasattr(common, "custom_backend_passes"):
        cannot_cover(f"on torch {torch.__version__}, the kernels that Inductor generates are not covered")
        return
    from repro.intercept.graph_pass import GuardPass

    common.init_backend_registration()
    for device in ("cpu", "cuda"):
        theirs = common.custom_backend_passes.get(device)
        theirs = theirs.earlier if isinstance(theirs, GuardPass) else theirs
        common.custom_backend_passes[device] = GuardPass(theirs) if _installed else theirs
