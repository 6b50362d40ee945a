"""Puts hooks into torch's dispatcher, below autograd and autocast and just above the CPU and CUDA kernels.

They sit on the key BackendSelect, so torch's kernels stay where they are. With the native build they are C++,
and a kind of call that needs nothing never comes to Python again. Without it, they are Python functions.
"""

from __future__ import annotations

import importlib
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch._C import DispatchKey
from torch._C._dynamo import eval_frame

import repro.ops  # noqa: F401 (it fills the table)
from repro.intercept import backward, routing, shortcuts
from repro.intercept.state import binding, is_in_torch, state
from repro.runtime import native, signature
from repro.runtime.bypass import bypass, interrupt_safe, is_bypassed
from repro.runtime.operation import ANY, by_name, by_overload, operations
from repro.runtime.settings import LIMIT, open_overrides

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
        self.in_cpp = binding() is not None
        self.registry: Any = native.load().Hooks() if self.in_cpp else {}

    def add(self, overload: str, in_table: bool) -> None:
        try:
            self.overloads.add(overload)
            if self.in_cpp:
                self.registry.add(overload, in_table)
                return
            namespace, _, name = overload.partition("::")
            if namespace not in self.registry:
                self.registry[namespace] = torch.library.Library(namespace, "IMPL")
            hook = _python_hook(overload, in_table)
            self.registry[namespace].impl(name, hook, "BackendSelect", with_keyset=True, allow_override=True)
        except BaseException:  # such as Ctrl-C
            if not signature.has_kernel(overload, "BackendSelect"):
                self.overloads.discard(overload)
            raise

    def remove(self) -> None:
        self.table_size = -1  # so that `update` finishes this, should it be interrupted
        for library in () if self.in_cpp or not self.registry else self.registry.values():
            library._destroy()
        self.registry = None

    def remove_if_idle(self) -> None:
        """A call that is on its way to a hook fails if the hook goes. Idle hooks only pass calls on."""
        frames, own = sys._current_frames(), threading.get_ident()
        try:
            others = [frame for thread, frame in frames.items() if thread != own]
            if not others:
                self.remove()
            elif self.in_cpp and all(map(_waits_for_a_thread, others)):
                size, self.table_size = self.table_size, -1
                if not self.registry.remove_unless_moved(frames):
                    self.table_size = size
        finally:
            frames.clear()  # it holds this frame, and through it those of the callers


def _waits_for_a_thread(frame: FrameType) -> bool:
    while frame.f_back and frame.f_back.f_code.co_filename == frame.f_code.co_filename == threading.__file__:
        frame = frame.f_back
    waits = frame.f_code in (threading.Thread.start.__code__, threading.Thread.join.__code__)
    return waits and not is_in_torch(frame)


_installed: _Installed | None = None
_for_guard: dict[str, bool] = {}  # whether the plain guard hooks an operator


def update(may_unhook: bool = True) -> None:
    global _installed
    wanted = state.watched or bool(state.guarded_backward)
    if (_installed and _installed.in_cpp) or (wanted and binding()):
        _tell_cpp()
    shortcuts.reset()
    fast, for_speed = any(guard.fast for guard in state.guards), shortcuts.only_for_speed
    if _installed and may_unhook and _installed.table_size >= 0 and (not wanted or _installed.fast > fast):
        _installed.remove_if_idle()
    if _installed and (
        _installed.table_size != len(operations)
        or (fast > _installed.fast and _installed.overloads & for_speed.keys())  # an audit's hooks
    ):
        _installed.remove()
        _installed = None
    if wanted:
        if torch.__version__ < "2.9":  # there the import fails if a kernel first asks for it inside a hook
            importlib.import_module("torch._dynamo")
        _installed = _installed or _Installed()
        if fast > _installed.fast:
            for name in filter(_has_own_kernel, for_speed):
                _installed.add(name, in_table=True)
            _installed.fast = True
        if not _installed.scan_time or _wants_every_operator() > _installed.scanned[1]:
            _scan(_installed)


def _tell_cpp() -> None:
    spans = filter(None, (each.span() for each in state.guarded_backward))
    native.load().watch(
        _on_call,
        routing.on_large,
        backward.cover,
        state.watched,
        state.checking,
        LIMIT - 1,
        {address: each.limit - 1 for address, each in open_overrides.copy().items()},
        [(span.thread, span.start, span.stop) for span in spans],
    )


def rescan() -> None:
    """For a new watcher. An operator may have been defined since the last scan, or have got its kernel."""
    if _installed:
        _scan(_installed, again=True)


def _wants_every_operator() -> bool:
    return state.checking or any(each.guard.verify for each in state.guarded_backward)


def _scan(installed: _Installed, again: bool = False) -> None:
    """Hook the operators that have none yet."""
    names, every = torch._C._dispatch_get_all_op_names(), _wants_every_operator()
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


@interrupt_safe
def _on_call(overload: str, values: Any, original: Callable[[], Any]) -> tuple[Any, routing.Settled | None]:
    small = shortcuts.is_too_small(overload, values)
    answer = (original(), routing.Settled()) if small else routing.on_call(overload, values, original)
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
    @interrupt_safe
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
# All functions under `interrupt_safe` share the frame of its wrapper.
for _entry in (_on_call, routing.on_large, shortcuts.run):
    _skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(_entry.__code__, eval_frame._FrameExecStrategy(_skip, _skip))
