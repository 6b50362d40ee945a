"""torch's global settings, as a record and as they are now."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from repro.records.codec import OMIT_DEFAULT

_applied: dict[object, Flags] = {}  # the open blocks of `Flags.applied`, in their order
_restorers: list[Callable[[], None]] = []  # they bring back what was there before the first
_lock = threading.RLock()


@dataclass(frozen=True)
class Flags:
    """torch's global settings that steer which kernel it picks. The defaults are torch's."""

    cudnn: bool = True
    benchmark: bool = False
    deterministic: bool = False
    conv_tf32: bool = True
    matmul_tf32: bool = False
    fp16_accumulation: bool = field(default=False, metadata=OMIT_DEFAULT)

    @classmethod
    def current(cls) -> Flags:
        from repro.internals.settings import flag_values, tf32

        cudnn, benchmark, deterministic, _, _, fp16_accumulation = flag_values()
        return cls(cudnn, benchmark, deterministic, tf32("conv"), tf32("matmul"), fp16_accumulation)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Set these flags, and put the old ones back afterwards. It is for a process that runs one job.

        torch has one set of flags for all threads. Where blocks overlap, the latest holds, and the old flags
        come back when the last has ended.
        """
        from repro.internals.settings import restorers

        key = object()
        try:
            with _lock:
                if not _applied:
                    _restorers[:] = restorers()
                _applied[key] = self
                self._set(self.current())
            yield
        finally:
            with _lock:
                if _applied.pop(key, None):
                    for restore in _restorers:
                        restore()
                    for flags in list(_applied.values())[-1:]:
                        flags._set(self.current())

    def _set(self, now: Flags) -> None:
        import torch

        cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
        for flag, owner, name in (
            ("cudnn", cudnn, "enabled"),
            ("benchmark", cudnn, "benchmark"),
            ("deterministic", cudnn, "deterministic"),
            ("conv_tf32", cudnn, "allow_tf32"),
            ("matmul_tf32", matmul, "allow_tf32"),
            ("fp16_accumulation", matmul, "allow_fp16_accumulation"),
        ):
            # torch objects to a mix of its two TF32 interfaces, so touch only what changes.
            if getattr(self, flag) != getattr(now, flag):
                setattr(owner, name, getattr(self, flag))
