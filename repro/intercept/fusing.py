"""Turns fusion on and off as guards come and go, and tells them what it has done."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from repro.fusion import engine, graph, judging
from repro.intercept import layers
from repro.intercept.state import WrongResultWarning, announce, binding, state
from repro.internals import patches
from repro.internals.dispatcher import without_modes
from repro.internals.threads import bypass, interrupt_safe, no_torch_function
from repro.oracle import CannotCheck
from repro.records.summary import Finding, Unchecked
from repro.runtime import settings
from repro.runtime.settings import Overrides
from repro.system import native

T = TypeVar("T")

_NO_SIZE = 2**63 - 1
_numbers = itertools.count(1)


@dataclass
class _Process:
    cpp: Any = None  # the binding, once a guard has wanted fusion
    refusal: str | None = None  # why fusion is off for good
    ledgers: tuple[Any, ...] = ()
    checks: int = 0  # see `Python::checks` in values.h


_process = _Process()


def is_on() -> bool:
    return bool(state.fuses and _process.cpp and not _process.refusal)


def stands_for_gpu(overrides: Overrides) -> bool:
    """Only then are a CPU's calls fused."""
    return bool(overrides.stack and overrides.stack.has_gpu)


def update() -> None:
    """The caller holds the state's lock."""
    everywhere = [Overrides(), *settings.open_overrides]
    if (
        state.fuses
        and not _process.cpp
        and binding()
        and (_has_gpu() or any(map(stands_for_gpu, everywhere)))
    ):
        _start(binding())
    if _process.cpp:
        if (ledgers := tuple(state.ledgers)) != _process.ledgers:
            _process.ledgers, _process.checks = ledgers, next(_numbers) if ledgers else 0
        least = min(each.fused_bytes for each in everywhere) if is_on() else _NO_SIZE
        _process.cpp.wake_fusion(least, _process.checks)


def _has_gpu() -> bool:
    return bool(native.architectures()) and torch.cuda.is_available()


def _start(cpp: Any) -> None:
    _process.cpp = cpp
    engine.start(cpp, _judge, _turn_off)
    for patch in patches.AFTER_PENDING_WORK:
        patch.wrap(lambda function, *args, name=patch.path, **kwargs: _after(name, function, args, kwargs))
    with bypass(), no_torch_function(), without_modes():
        if route := engine.lost_route(cpp):
            _turn_off(f"on torch {torch.__version__}, {route} would miss a pending result")


def _after(name: str, function: Callable[..., T], args: Any, kwargs: Any) -> T:
    if not torch.compiler.is_compiling():
        compute_pending(name)
    return function(*args, **kwargs)


def _turn_off(reason: str) -> None:
    if not _process.refusal:
        _process.refusal = reason
        _process.cpp.stop_fusion()
        warnings.warn(f"repro: fast=True fuses no calls, since {reason}", RuntimeWarning, stacklevel=2)


def compute_pending(reason: str, reveals: bool = False, waits: bool = False) -> None:
    """With ``reveals``, no deferred tensor is left that would need a kernel to get into torch's layout.

    With ``waits`` too, the host waits for those kernels, so that other streams may read their results.
    """
    if _process.cpp:
        _process.cpp.compute_pending(reason, reveals, waits)


def at_once(function: Callable[..., T], *args: Any) -> T:
    """Calls it with none of this thread's calls deferred."""
    if not _process.cpp:
        return function(*args)
    was_paused = _process.cpp.pause_fusion(True)
    try:
        return function(*args)
    finally:
        _process.cpp.pause_fusion(was_paused)


def collect_summaries() -> None:
    counts = _process.cpp.take_fused() if _process.cpp else {}
    for guard in (guard for guard in state.guards if guard.fast):
        guard.fused.update({(calls, cause.removeprefix("aten::")): n for (calls, cause), n in counts.items()})


@interrupt_safe
def _judge(
    key: Sequence[int], nodes: Sequence[bytes], inputs: Any, results: Sequence[tuple[int, Tensor, Any]]
) -> None:
    """An audit, or a guard with ``verify=True``, sees the first run of each plan. The guard also mends it."""
    request, guards = graph.read_request(key, nodes), [guard for guard in state.guards if guard.ledger]
    if not (calls := request.calls):
        return
    call, stored = f"fused {calls}", [(n, x, graph.layout_from(words)) for n, x, words in results]
    try:
        with no_torch_function(), without_modes(), torch.no_grad():
            faults = list(judging.faults(request, inputs, stored, mends=bool(guards)))
    except (CannotCheck, torch.OutOfMemoryError) as error:
        for ledger in state.ledgers:
            ledger.unchecked[tuple(key)] = Unchecked(layers.current(), call, str(error), False)
        return announce()
    for ledger in state.ledgers:
        ledger.checked.add(tuple(key))
    for evidence, draft in faults[:1]:
        finding = plain = Finding(layers.current(), call, evidence, None)
        for guard in guards:
            guard.findings.append(plain)
        for audit in state.audits:
            with no_torch_function(), without_modes(), torch.no_grad():
                audit.findings.append(finding := audit.with_kernel_script(plain, draft))
        if guards:
            _turn_off("one of its kernels was wrong")
        warnings.warn(f"repro: {finding}", WrongResultWarning, stacklevel=2)
    return announce()
