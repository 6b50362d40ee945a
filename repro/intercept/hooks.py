"""Puts hooks into torch's dispatcher, below autograd and autocast and just above the CPU and CUDA kernels.

torch's own kernels stay registered as they are. With the native build the hooks are C++ (binding/hooks.cpp).
They stay once they are there, and pass every call on while no guard or audit is on. Of a kind of call that
needs nothing, only the first comes to Python. Without the build, the hooks are Python functions.
"""

from __future__ import annotations

import functools
import sys
import time
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch

import repro.ops  # noqa: F401 (it fills the table of operations)
from repro.intercept import backward, fusing, large, routing, shortcuts
from repro.intercept.state import binding, state
from repro.internals import compiler, hooks
from repro.internals.dispatcher import has_kernel
from repro.internals.threads import bypass, interrupt_safe, is_bypassed, no_torch_function
from repro.records import signature
from repro.runtime import settings
from repro.runtime.operation import by_overload, hooked_by
from repro.runtime.prediction import dense_tensors, holds_large

# The operators of these namespaces only call other operators, or are ours.
_TRANSPARENT = ("repro", "repro_native", "prims", "rngprims", "profiler", "inductor", "debug_mode_ops")
_ANY_SIZE = 2**63 - 1
_RESCAN_SECONDS = 1.0  # how often the Python hooks look for operators that were defined since


class Treatment(NamedTuple):
    """What a hook does with the calls of its operator."""

    pass_below: int = 0  # a call goes straight to torch if no tensor is large, and each has fewer bytes
    predicts: bool = False  # but not if its result may be large
    # The calls that torch's kernel makes are not the model's, so no hook sees them. Each scalar makes a kind.
    exclusive: bool = False


def _treatment(overload: str, watchers: _Watchers) -> Treatment:
    operation = hooked_by(overload)
    sees_all = bool(watchers.ledgers) or signature.name_of(overload) in watchers.suspects
    if operation.rules:
        return Treatment(exclusive=not operation.ignores_numbers)
    if watchers.fast and operation.native:
        return Treatment(0 if sees_all else operation.native.least_bytes, exclusive=True)
    return Treatment() if sees_all else Treatment(_ANY_SIZE, large.must_split(signature.name_of(overload)))


class _CppHooks:
    def __init__(self, cpp: Any) -> None:
        cpp.start_hooks(_find_table, _on_call, _on_large, backward.mark_node)
        self.add, self.wake = cpp.add_hook, cpp.wake_hooks
        self.take_new_operators, self.take_met = cpp.take_new_operators, cpp.take_met


class _PythonHooks:
    """The same, for an install with no compiler. Every call comes to Python."""

    def __init__(self) -> None:
        self.libraries: dict[str, torch.library.Library] = {}
        self._awake, self._scan_time = False, 0.0

    def add(self, overload: str) -> None:
        namespace, _, name = overload.partition("::")
        if namespace not in self.libraries:
            self.libraries[namespace] = torch.library.Library(namespace, "IMPL")
        hook = functools.partial(self._hook, overload)
        self.libraries[namespace].impl(name, hook, hooks.HOOK_KEY, with_keyset=True, allow_override=True)

    def remove(self) -> None:
        for library in self.libraries.values():
            hooks.unregister(library)

    def wake(self, awake: bool, passes_differ: bool) -> None:
        self._awake = awake

    def take_new_operators(self, into: list[str]) -> None:
        into += filter(_has_own_kernel, set(hooks.all_overloads()).difference(into))
        self._scan_time = time.monotonic()

    def take_met(self, into: list[tuple[routing.Settled, int]]) -> None:
        """No kind of call is ever settled here."""

    @interrupt_safe
    def _hook(self, overload: str, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        own, (keys, on_device) = signature.of(overload), hooks.below_hooks(keys)
        bound, treatment = own.bind(args, kwargs), Treatment()

        def original() -> Any:
            positional, keywords = own.spread(bound)
            if not treatment.exclusive:
                return own.operator.redispatch(keys, *positional, **keywords)
            with bypass(autocast=True):
                return own.operator.redispatch(keys, *positional, **keywords)

        with no_torch_function():
            if not (self._awake and on_device and not is_bypassed() and (here := _watchers_here())):
                return original()
            if time.monotonic() - self._scan_time > _RESCAN_SECONDS:
                _scan_unless_busy()
            values, wanted = tuple(bound.values()), _treatment(overload, here)
            is_small = all(x.nbytes < wanted.pass_below for x in dense_tensors(values)) and not holds_large(
                values
            )
            if wanted.pass_below and is_small and not wanted.predicts:
                if holds_large(result := original()):
                    routing.on_large(overload, values, result)
                return result
            treatment = wanted
            return routing.on_call(overload, values, original)[0]


class _Installed:
    """The hooks of this process."""

    def __init__(self) -> None:
        if torch.__version__ < "2.9":  # there the import fails if a kernel first asks for it inside a hook
            compiler.load_dynamo()
        self.hooks = _CppHooks(cpp) if (cpp := binding()) else _PythonHooks()
        self.operators: list[str] = []  # those that have a kernel
        self.hooked: set[str] = set()
        self.scans: set[Hashable] = set()  # the states for which all that is needed is hooked

    def scan(self, even_unwatched: bool = False) -> None:
        """Hook every operator that computes. The caller holds the state's lock."""
        self.hooks.take_new_operators(self.operators)
        now = len(self.operators), len(by_overload)
        if not (state.watched or even_unwatched) or now in self.scans:
            return
        for overload in filter(_has_own_kernel, set(self.operators) - self.hooked):
            self.hooks.add(overload)
            self.hooked.add(overload)
        _table.cache_clear()
        self.wake()
        self.scans.add(now)

    def wake(self) -> None:
        """A backward pass may run under removed guards, or under the override of the thread that began it."""
        marked = any(not (mark() or set()) <= set(state.guards) for mark in backward.marks.valuerefs())
        self.hooks.wake(state.watched or marked, marked or bool(settings.open_overrides))


_installed: _Installed | None = None
_met: list[tuple[routing.Settled, int]] = []


def update() -> None:
    """Call it, with the state's lock held, after a guard or an audit has come or gone."""
    global _installed
    if state.watched:
        _installed = _installed or _Installed()
        _installed.scan()
    if _installed:
        fusing.update()
        _installed.wake()
        # Even an idle Python hook is slow. But a call of another thread would fail if its hook went.
        can_go = not state.watched and not backward.marks and len(sys._current_frames()) == 1
        if can_go and isinstance(idle := _installed.hooks, _PythonHooks):
            _installed = None
            idle.remove()


def add_all() -> None:
    """Hook every operator, although no guard or audit may be on."""
    global _installed
    with state.lock:
        _installed = _installed or _Installed()
        _installed.scan(even_unwatched=True)


@interrupt_safe
def forget() -> None:
    """Make every kind of call come to Python again, since its plan may have changed."""
    with state.lock:
        _table.cache_clear()
        update()


settings.on_change.append(forget)


@interrupt_safe
def collect_summaries() -> None:
    """Tell the guards that are on which calls the C++ hook has taken or left without asking Python."""
    with state.lock:
        if _installed:
            _installed.hooks.take_met(_met)
        fusing.collect_summaries()
        while _met:  # a guard's first count may come back here, to write its summary
            settled, replays = _met.pop()
            for guard in state.guards:
                guard.leave(settled.left)
                if settled.unchecked:
                    large.leave(settled.unchecked, [guard])
                for plan in settled.taken if replays else ():
                    guard.count(plan, replays)


def _scan_unless_busy() -> bool:
    """Returns False if another thread is changing the watchers."""
    if not state.lock.acquire(blocking=False):
        return False
    try:
        if _installed:
            _installed.scan()
    finally:
        state.lock.release()
    return True


@functools.cache
def is_factory(overload: str) -> bool:
    """torch gives a factory a kernel on the key of our hooks. The answer is kept from before any hook."""
    return has_kernel(overload, hooks.HOOK_KEY)


def _has_own_kernel(overload: str) -> bool:
    """An aten operator that is made of other operators needs no hook, since each of those has one."""
    namespace = overload.partition("::")[0]
    keys = ["CPU", "CUDA"]
    if overload in by_overload or namespace != "aten":
        keys += ["CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional"]
    try:
        own = namespace not in _TRANSPARENT and has_kernel(overload, *keys)
        return own and not is_factory(overload) and signature.computes(overload)
    except RuntimeError:  # it has no schema yet, or no longer
        return False


class _Watchers(NamedTuple):
    """All about the watchers that decides what becomes of a call. Guards with equal settings are alike."""

    guarded: bool
    fast: bool
    fuses: bool
    removed: bool  # a removed guard covers this backward pass
    strict: bool
    ledgers: tuple[Hashable, ...]
    suspects: frozenset[str]


def _watchers_here() -> _Watchers | None:
    guards = backward.guards_here()
    watchers: list[Any] = [*guards, *state.audits]
    ledgers = tuple(each.ledger for each in watchers if each.ledger)
    strict, suspects = any(guard.strict for guard in guards), large.memory().suspects
    here = _Watchers(
        bool(guards), state.fast, fusing.is_on(), guards != state.guards, strict, ledgers, suspects
    )
    return here if watchers else None


@interrupt_safe
def _find_table() -> Any:
    """The C++ hook asks this once in each thread after each change, and for some backward passes."""
    _scan_unless_busy()
    return (here := _watchers_here()) and _table(here, settings.overrides())


@functools.lru_cache(maxsize=16)
def _table(watchers: _Watchers, overrides: settings.Overrides) -> Any:
    """It holds the kinds of call that are settled, and outlives a guard so that the next one finds them."""
    fusion = overrides.fused_bytes * watchers.fuses, fusing.stands_for_gpu(overrides)
    return binding().HookTable(functools.partial(_treatment, watchers=watchers), overrides.limit - 1, *fusion)


@interrupt_safe
def _on_call(
    overload: str, values: Sequence[Any], original: Callable[[], Any]
) -> tuple[Any, routing.Settled | None]:
    result, settled = routing.on_call(overload, values, original)
    # While another thread changes the watchers, the answer may not be one for the table that would keep it.
    return result, settled if settled and _scan_unless_busy() else None


@interrupt_safe
def _on_large(overload: str, values: Sequence[Any], result: Any) -> routing.Settled | None:
    settled = routing.on_large(overload, values, result)
    return settled if settled and _scan_unless_busy() else None


for _entry in (
    _on_call,
    shortcuts.run,
    backward.mark_node,
):  # the first stands for all under `interrupt_safe`
    compiler.never_compile(_entry)
