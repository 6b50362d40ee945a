"""What tests and benchmarks change about the operations."""

from __future__ import annotations

import atexit
import ctypes
import dataclasses
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from repro.system.loaded import Stack

LIMIT = 2**31  # of a signed 32-bit offset; tests pass a smaller one to reach the rules cheaply
BACKENDS = ("auto", "native", "split", "torch")
TIERS = {"general": 0, "sm80": 1, "sm90": 2}
BEST_TIER = -1


# Compared by identity, which keeps it cheap in the keys of caches.
@dataclasses.dataclass(frozen=True, eq=False)
class Overrides:
    tier: int = BEST_TIER  # the highest family of native kernels to use
    shared_bytes: int = 0  # the most shared memory that a convolution may plan for; 0 for all of the GPU's
    autotune: bool = True  # whether "auto" and fast=True choose by measuring
    limit: int = LIMIT  # stands for 2^31 in the rules and the split backend
    stack: Stack | None = None  # what selection takes the machine for, whatever the device


_DEFAULT = Overrides()
# An override lies in torch's own thread-local state, which a backward pass takes along to autograd's threads.
_KEY = "repro.override"  # csrc/binding/hooks.cpp reads it too
open_overrides: dict[int, Overrides] = {}  # of all threads, by address
_cannot_let_go: set[int] = set()  # the threads in whose state an object stays until they end
on_change: list[Callable[[], None]] = []  # told when the overrides or the table of operations change


def announce_change() -> None:
    for listener in on_change:
        listener()


def overrides() -> Overrides:
    """Those of this thread, or of the thread whose backward pass it runs."""
    if not open_overrides or not torch._C._is_key_in_tls(_KEY):
        return _DEFAULT
    return open_overrides.get(id(torch._C._get_obj_in_tls(_KEY)), _DEFAULT)


def _set(current: Overrides) -> None:
    if not hasattr(torch._C, "_remove_obj_from_tls"):
        _cannot_let_go.add(threading.get_native_id())
    elif current is _DEFAULT:
        torch._C._remove_obj_from_tls(_KEY)
        return
    # torch 2.8 to 2.11 take over a reference here without adding one. Elsewhere a small object leaks.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(current))
    torch._C._stash_obj_in_tls(_KEY, current)


@atexit.register
def _wait_for_ended_threads() -> None:
    """An older torch frees a thread's object only after ``join``, and aborts if Python is finalizing then."""
    ended = _cannot_let_go - {thread.native_id for thread in threading.enumerate()}
    deadline = time.monotonic() + 1
    while any(os.path.exists(f"/proc/self/task/{each}") for each in ended) and time.monotonic() < deadline:
        time.sleep(0.001)


@contextmanager
def override(**changes: Any) -> Iterator[None]:
    """Change fields of ``Overrides``, for this thread and the backward passes that it starts."""
    if "tier" in changes:
        changes["tier"] = TIERS.get(changes["tier"], changes["tier"])
        if changes["tier"] not in (BEST_TIER, *TIERS.values()):
            raise ValueError(f"unknown tier {changes['tier']!r}; expected one of {', '.join(TIERS)}")
    shared = changes.get("shared_bytes", 0)
    if type(shared) is not int or not (shared == 0 or 2**15 <= shared < 2**31):
        raise ValueError(
            f"shared_bytes is {shared!r}; expected a number of bytes from 32768 on, or 0 for all"
        )
    before = overrides()
    own = dataclasses.replace(before, **changes)
    try:
        open_overrides[id(own)] = own
        _set(own)
        announce_change()
        yield
    finally:
        if overrides() is own:  # else a later one is still open, or another thread is closing this one
            _set(before)
        open_overrides.pop(id(own), None)
        announce_change()


def check_backend(backend: str) -> None:
    if backend not in BACKENDS:
        raise ValueError(f"unknown backend {backend!r}; expected 'auto', 'native', 'split' or 'torch'")
