"""Keeps our graph pass and our decompositions in the compiler while a guard is on.

The compiler's caches store a graph's backward pass under the key of its forward pass, but compile it only
when it first runs. So each compilation keeps the mode that it began in, and the pass stays until it has
seen the backward passes that it owes. For all other graphs it then does nothing, and adds nothing to keys.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any, Literal

import torch

from repro.intercept import imports
from repro.intercept.patches import Patch
from repro.intercept.state import cannot_cover, expire, state
from repro.records import Flags
from repro.runtime import bypass
from repro.runtime.operation import operations
from repro.runtime.settings import overrides

Mode = Literal["plain", "fast"] | None  # None is torch's own way

_COMPILER = "torch._inductor.compile_fx"


@dataclass(eq=False)
class _Compilation:
    """Of one frame. It lives on Dynamo's context, which a backward pass that is compiled later gets too."""

    mode: Mode
    settings: object  # what else steered the pass when it began
    owed: set[str] = field(default_factory=set)  # AOTAutograd's numbers of the backward passes still to come


_compilations: set[weakref.ref[_Compilation]] = set()  # that may owe one
_installed = False
_this_thread = threading.local()
_graphs_counted = 0
_compiled_in: set[Mode] = set()  # the modes of the graphs that Dynamo holds


def _mode_of_guards() -> Mode:
    guards = state.guards
    return None if not guards else "fast" if any(guard.fast for guard in guards) else "plain"


def settings() -> object:
    """What steers the graph pass, beside the mode."""
    return overrides().limit, overrides().stack, Flags.current()


def mode() -> Mode:
    """For the graph that this thread is compiling."""
    context: Any = torch._guards.TracingContext.try_get()
    if context is None:
        return _mode_of_guards()
    number, _, part = "".join(context.aot_graph_name or ()).partition("_")
    if not hasattr(context, "repro"):
        context.repro = _Compilation(None if part == "backward" else _mode_of_guards(), settings())
    own: _Compilation = context.repro
    now = own.mode or (_mode_of_guards() if part == "backward" else None)
    _this_thread.fits_key = now == own.mode and (now is None or own.settings == settings())
    if own.mode and part == "forward":
        own.owed.add(number)
        _compilations.add(weakref.ref(own, expire))
    elif part == "backward" and torch._C._current_graph_task_id() < 0:  # compiled with its forward pass
        own.owed.discard(number)
    elif part == "backward":
        torch.autograd.Variable._execution_engine.queue_callback(functools.partial(_settle, own, number))
    return now


def _settle(compilation: _Compilation, number: str) -> None:
    compilation.owed.discard(number)
    expire()


def _save_if_it_fits(save: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """A backward pass that was compiled in another mode must not be found under its forward pass's key."""
    if vars(_this_thread).pop("fits_key", True):
        save(*args, **kwargs)


def _mended_if_guarded(
    mended: Callable[..., Any], theirs: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    return mended(theirs, *args, **kwargs) if mode() else theirs(*args, **kwargs)


@functools.cache
def _decomposition(name: str, mended: Callable[..., Any]) -> Patch:
    return Patch("torch._decomp.decompositions", name, functools.partial(_mended_if_guarded, mended))


_SAVING = Patch("torch._functorch._aot_autograd.autograd_cache", "AOTAutogradCache.save", _save_if_it_fits)


def compile_lock() -> Any:
    """Dynamo holds it while it compiles a frame. Take it before the state's lock."""
    lock = getattr(sys.modules.get("torch._dynamo.convert_frame"), "compile_lock", None)
    if lock:
        bypass.locks.add(lock)
    return lock or contextlib.nullcontext()


def _is_compiling() -> bool:
    lock = compile_lock()
    if isinstance(lock, contextlib.nullcontext):
        return False
    if lock._is_owned() or not lock.acquire(blocking=False):
        return True
    lock.release()
    return False


def count_graphs() -> None:
    """Call it before a guard comes or goes."""
    global _graphs_counted
    utils = sys.modules.get("torch._dynamo.utils")
    graphs = getattr(utils, "counters", {}).get("stats", {}).get("unique_graphs", 0)
    if graphs != _graphs_counted:
        _compiled_in.add(_mode_of_guards())
    _graphs_counted = graphs


def drop_other_graphs() -> None:
    """Call it once a guard has come. Dynamo would go on using what it has compiled in another mode."""
    if _compiled_in - {_mode_of_guards()}:
        torch.compiler.reset()
        _compiled_in.clear()


def _is_wanted() -> bool:
    for each in tuple(_compilations):
        if not getattr(each(), "owed", None):
            _compilations.discard(each)
    return bool(state.guards or _compilations or (_installed and _is_compiling()))


def update() -> None:
    global _installed
    _installed = _is_wanted()
    _SAVING.keep(_installed)
    for operation in operations:
        for name, mended in operation.decompositions.items():
            _decomposition(name, mended).keep(_installed)
    imports.forget(_COMPILER, _set_pass)
    if _installed or "repro.intercept.graph_pass" in sys.modules:
        imports.when_imported(_COMPILER, _set_pass)


def _set_pass(_: ModuleType) -> None:
    """A device's own pass is no setting, so a user's options and passes neither displace it nor meet it."""
    from torch._inductor.codegen import common

    if not hasattr(common, "custom_backend_passes"):
        cannot_cover(f"on torch {torch.__version__}, the kernels that Inductor generates are not covered")
        return
    from repro.intercept.graph_pass import GuardPass

    common.init_backend_registration()
    for device in ("cpu", "cuda"):
        present = common.custom_backend_passes.get(device)
        if _installed != isinstance(present, GuardPass):
            common.custom_backend_passes[device] = GuardPass(present) if _installed else present.earlier  # type: ignore[union-attr]
