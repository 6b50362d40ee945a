"""Chooses between torch and our kernels by timing them, and keeps the times on disk.

It knows no operation: it gets a description of a call, and functions that each compute it in one way.
"""

from __future__ import annotations

import functools
import hashlib
import json
import math
import os
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import torch

from repro.internals.threads import bypass, interrupt_safe, locks
from repro.records import Flags
from repro.records.files import write_atomically
from repro.runtime import replays
from repro.runtime.settings import overrides
from repro.system import native, timing
from repro.system.folders import cache_dir
from repro.system.loaded import stack
from repro.system.memory import free_gpu_bytes

Times = Mapping[str, float]  # in ms, for TORCH and for each choice of native plan, which is a number
Ways = Mapping[str, Callable[[], object]]

TORCH = "torch"
PLANS = 5  # of each native kernel
WORKSPACE = 2**28  # bytes; no native kernel takes more
_MOST_SECONDS = 3.0  # of tuning in one stretch
_SHARE = 0.25  # of the time that passes is added to the allowance, so that ever new shapes are not all tuned
_ROUNDS = 4
_LONG_MS = 2.0  # a call that takes this long needs only one warm sample


class _Allowance:
    """The seconds that tuning may still take."""

    def __init__(self) -> None:
        self.renew()
        self.uses = 0

    def renew(self) -> None:
        self._left, self._since = _MOST_SECONDS, time.monotonic()

    def left(self) -> float:
        return min(self._left + _SHARE * (time.monotonic() - self._since), _MOST_SECONDS)

    def spend(self, work: Callable[[float], Times]) -> Times:
        """``work`` gets the time by which it should end."""
        deadline = time.monotonic() + self.left()
        try:
            return work(deadline)
        finally:
            self.uses, self._since = self.uses + 1, time.monotonic()
            self._left = deadline - self._since


_allowance = _Allowance()
_unsaved: dict[Path, Times] = {}  # where the cache cannot be written
_lock = threading.RLock()  # two threads that tune at once would time each other
locks.add(_lock)


def is_on(device: torch.device, flags: Flags) -> bool:
    """Whether calls may be timed. If not, the prior decides, and runs repeat bit for bit."""
    wanted = overrides().autotune and os.environ.get("REPRO_AUTOTUNE") != "0"
    return wanted and device.type == "cuda" and not flags.deterministic and overrides().stack is None


def must_wait(device: torch.device) -> bool:
    """Whether a call cannot be tuned now, but may be later."""
    return _allowance.left() < _MOST_SECONDS / 6 or _is_capturing(device)


def _is_capturing(device: torch.device) -> bool:
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def renew_allowance() -> None:
    """For a benchmark, each of whose rows stands for a program of its own."""
    _allowance.renew()


def measurements() -> int:
    """How many calls this process has timed. What follows from ``known`` may change with it."""
    return _allowance.uses


def fastest_native(times: Times) -> int:
    return int(min((way for way in times if way != TORCH), key=times.__getitem__))


def native_wins(times: Times) -> bool:
    """Whether ours is faster by more than the timing noise and the host time of intercepting the call."""
    ours = times[str(fastest_native(times))]
    return 1.03 * ours + 0.01 < times.get(TORCH, math.inf)


def known(key: str, device: torch.device) -> Times | None:
    """What was measured on such a GPU with these libraries. A damaged file counts as none."""
    try:
        file = _file(key, device)
        times = _unsaved.get(file) or json.loads(file.read_bytes())["ms"]
        choices = [int(way) for way in times if way != TORCH]
        valid = 0 <= min(choices) <= max(choices) < 2**12 and all(0 < ms < math.inf for ms in times.values())
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return None
    return times if valid else None


@interrupt_safe
def measure(key: str, device: torch.device, ways: Ways, needed_bytes: int) -> Times | None:
    """Time each way, and store the times. None if memory is short."""
    if needed_bytes > free_gpu_bytes(device):
        return None
    try:
        with _lock, bypass(), torch.no_grad():
            times = _allowance.spend(functools.partial(_race, ways, device))
    except torch.OutOfMemoryError:
        return None
    try:
        write_atomically(_file(key, device), json.dumps({"call": key, "ms": times}))
    except OSError:
        _unsaved[_file(key, device)] = times
    replays.renew()  # who records a forward pass depends on the plans of its gradients
    return times


def _race(ways: Ways, device: torch.device, deadline: float) -> Times:
    """Each round drops the ways that are well behind. The first also loads their kernels, so it drops few."""
    times: dict[str, float] = {}
    running = list(ways)
    for done in range(_ROUNDS):
        for way in running:
            if len(times) >= 2 and time.monotonic() > deadline:
                return times
            before, sample = measurements(), timing.sample(ways[way], device)
            if measurements() != before:  # this way has tuned a call of its own
                sample = timing.sample(ways[way], device)
            times[way] = min(sample, times.get(way, math.inf))
        best = min(times.values())
        running = [way for way in running if times[way] < (1.15 * best if done else 3 * best + 100)]
        if done and (len(running) == 1 or best > _LONG_MS):
            break
    return times


def _digest(*values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:24]


@functools.cache
def _machine(device: torch.device) -> str:
    here = stack(device)
    libraries = here.driver, here.torch, here.cuda, here.cudnn
    return _digest(here.gpu, here.multiprocessors, *libraries, native.build_id())


def _file(key: str, device: torch.device) -> Path:
    """One for each kind of call, written by renaming, so that processes need no lock to share the folder."""
    imposed = overrides().tier, overrides().shared_bytes
    return cache_dir() / "tuning" / _machine(device) / f"{_digest(key, *imposed)}.json"
