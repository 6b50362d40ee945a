"""Puts hooks into torch's dispatcher, below autograd and autocast and just above the CPU and CUDA kernels.

They sit on the key BackendSelect, so torch's kernels stay where they are. With the native build they are C++,
and a kind of call that needs nothing never comes to Python again. Without it, they are Python functions.
"""

from __future__ import annotations

import importlib
import threading
import time
from collections.abc import Callable
from typing import Any

import torch
from torch._C import DispatchKey
from torch._C._dynamo import eval_frame

import repro.ops  # noqa: F401 (it fills the table)
from repro.intercept import routing, shortcuts
from repro.intercept.state import state
from repro.runtime import native, signature
from repro.runtime.bypass import bypass, is_bypassed
from repro.runtime.operation import ANY, by_name, by_overload, operations
from repro.runtime.settings import overrides

# These only call other operators, or are ours.
_TRANSPARENT = ("repro", "repro_native", "prims", "rngprims", "profiler", "inductor", "debug_mode_ops")
_RESCAN_SECONDS = 1.0  # how often the plain guard looks for operators that were defined since


class _Installed:
    def __init__(self) -> None:
        self.table_size = len(operations)
        self.overloads: set[str] = set()
        self.scanned = (0, False)  # how many operators there were, and whether all were hooked
        self.scan_time = 0.0
        self.fast = False  # whether the operators that only fast=True wants are hooked for it
        self.in_cpp = not native.refusal(torch.device("cpu"))
        self.registry: Any = native.load().Hooks() if self.in_cpp else {}

    def add(self, overload: str, in_table: bool) -> None:
        self.overloads.add(overload)
        if self.in_cpp:
            self.registry.add(overload, in_table)
            return
        namespace, _, name = overload.partition("::")
        if namespace not in self.registry:
            self.registry[namespace] = torch.library.Library(namespace, "IMPL")
        self.registry[namespace].impl(
            name, _python_hook(overload, in_table), "BackendSelect", with_keyset=True
        )

    def remove(self) -> None:
        for library in () if self.in_cpp else self.registry.values():
            library._destroy()
        self.registry = None


_installed: _Installed | None = None
_for_guard: dict[str, bool] = {}  # whether the plain guard hooks an operator


def update() -> None:
    global _installed
    wanted = state.watched or bool(state.guarded_backward)
    if (_installed and _installed.in_cpp) or (wanted and not native.refusal(torch.device("cpu"))):
        nodes = [(each.start, each.stop) for each in state.guarded_backward]
        checking = bool(state.audits) or any(guard.verify for guard in state.guards)
        native.load().watch(_on_call, routing.on_large, state.watched, checking, overrides().limit - 1, nodes)
    shortcuts.reset()
    fast, for_speed = any(guard.fast for guard in state.guards), shortcuts.only_for_speed
    # Another thread may be inside a hook, which must then stay. Idle hooks only pass calls on.
    if _installed and (
        _installed.table_size != len(operations)
        or (fast > _installed.fast and _installed.overloads & for_speed.keys())  # an audit's hooks
        or ((not wanted or _installed.fast > fast) and threading.active_count() == 1)
    ):
        _installed.remove()
        _installed = None
    if wanted:
        if torch.__version__ < "2.9":  # there the import fails if a kernel first asks for it inside a hook
            importlib.import_module("torch._dynamo")
        _installed = _installed or _Installed()
        if fast > _installed.fast:
            _installed.fast = True
            for name in filter(_has_own_kernel, for_speed):
                _installed.add(name, in_table=True)
        _scan(_installed, again=True)  # an operator may have got its kernel since


def _scan(installed: _Installed, again: bool = False) -> None:
    """Hook the operators that have none yet."""
    names, every = torch._C._dispatch_get_all_op_names(), state.checking
    if again or len(names) != installed.scanned[0] or every > installed.scanned[1]:
        for name in set(names) - installed.overloads:
            if name not in _for_guard or name in by_overload:
                _for_guard[name] = _has_own_kernel(name) and not by_overload.get(
                    name, by_name[ANY]
                ).vouches_for(name)
            if _for_guard[name] or (every and _has_own_kernel(name)):
                installed.add(name, in_table=name in by_overload and bool(by_overload[name].rules))
    installed.scanned, installed.scan_time = (len(names), every), time.monotonic()


def is_factory(overload: str) -> bool:
    """torch gives those a kernel on the key of our hooks."""
    with state.lock:
        hooked = _installed is not None and overload in _installed.overloads
        return not hooked and signature.has_kernel(overload, "BackendSelect")


def _has_own_kernel(overload: str) -> bool:
    """One of aten's that is made of other operators needs no hook, since each of those has one."""
    namespace = overload.partition("::")[0]
    if namespace in _TRANSPARENT or signature.has_kernel(overload, "BackendSelect"):
        return False
    composite = overload in by_overload or overload == "aten::copy_" or namespace != "aten"
    keys = (
        "CPU",
        "CUDA",
        *["CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional"] * composite,
    )
    try:
        return signature.has_kernel(overload, *keys) and signature.computes(overload)
    except RuntimeError:  # it has a kernel, but no schema yet
        return False


def _on_call(overload: str, values: Any, original: Callable[[], Any]) -> tuple[Any, routing.Later]:
    small = shortcuts.is_too_small(overload, values)
    answer = (original(), True) if small else routing.on_call(overload, values, original)
    installed = _installed
    if (
        installed
        and ((answer[1] and state.checking) or time.monotonic() - installed.scan_time > _RESCAN_SECONDS)
        and state.lock.acquire(blocking=False)
    ):
        try:
            _scan(installed)
        finally:
            state.lock.release()
    return answer


def _python_hook(overload: str, in_table: bool) -> Callable[..., Any]:
    def hook(keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        own, keys = signature.of(overload), keys.remove(DispatchKey.BackendSelect)
        bound = own.bind(args, kwargs)

        def original() -> Any:
            positional, keywords = own.spread(bound)
            if not in_table:
                return own.operator.redispatch(keys, *positional, **keywords)
            with bypass(autocast=True):
                return own.operator.redispatch(keys, *positional, **keywords)

        on_device = keys.highestPriorityTypeId() in (DispatchKey.CPU, DispatchKey.CUDA)
        with torch._C.DisableTorchFunction():
            if not on_device or is_bypassed() or not (state.audits or state.guards_here()):
                return original()
            return _on_call(overload, tuple(bound.values()), original)[0]

    return hook


# Around a graph break, torch.compile would try to compile these frames and all that they call.
for _entry in (_on_call, routing.on_large, shortcuts.run, _python_hook("", False)):
    _skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(_entry.__code__, eval_frame._FrameExecStrategy(_skip, _skip))
