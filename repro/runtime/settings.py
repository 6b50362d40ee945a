"""What tests and benchmarks change about the operations."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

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


_current = Overrides()
on_change: list[Callable[[], None]] = []  # told when the overrides or the table of operations change


def announce_change() -> None:
    for listener in on_change:
        listener()


def overrides() -> Overrides:
    return _current


@contextmanager
def override(**changes: Any) -> Iterator[None]:
    """Change fields of ``Overrides``, for all threads, since backward passes run on their own."""
    global _current
    if "tier" in changes:
        changes["tier"] = TIERS.get(changes["tier"], changes["tier"])
        if changes["tier"] not in (BEST_TIER, *TIERS.values()):
            raise ValueError(f"unknown tier {changes['tier']!r}; expected one of {', '.join(TIERS)}")
    shared = changes.get("shared_bytes", 0)
    if type(shared) is not int or not (shared == 0 or 2**15 <= shared < 2**31):
        raise ValueError(
            f"shared_bytes is {shared!r}; expected a number of bytes from 32768 on, or 0 for all"
        )
    before, _current = _current, dataclasses.replace(_current, **changes)
    try:
        announce_change()
        yield
    finally:
        _current = before
        announce_change()


def check_backend(backend: str) -> None:
    if backend not in BACKENDS:
        raise ValueError(f"unknown backend {backend!r}; expected 'auto', 'native', 'split' or 'torch'")
