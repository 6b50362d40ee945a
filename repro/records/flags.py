"""torch's global settings, as a record and as they are now."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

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
        cudnn, benchmark, deterministic, _, _, fp16_accumulation = flag_reader()()
        return cls(cudnn, benchmark, deterministic, tf32("conv"), tf32("matmul"), fp16_accumulation)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Set these flags, and put the old ones back afterwards. It is for a process that runs one job.

        torch has one set of flags for all threads. Where blocks overlap, the latest holds, and the old flags
        come back when the last has ended.
        """
        key = object()
        try:
            with _lock:
                if not _applied:
                    _restorers[:] = _switches()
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


def _switches() -> list[Callable[[], None]]:
    """For each switch that ``Flags._set`` can move, a function that puts it back to where it is now.

    ``Flags`` cannot do that: it merges switches, and knows only two of float32's precisions.
    """
    import torch

    def restore(get: Callable[[], Any], put: Callable[[Any], None], value: Any) -> None:
        with suppress(RuntimeError):
            if get() == value:
                return
        put(value)

    names = ["cudnn_enabled", "cudnn_benchmark", "cudnn_deterministic", "cublas_allow_fp16_accumulation"]
    names += ["cudnn_allow_tf32", "float32_matmul_precision"]
    pairs = [(getattr(torch._C, f"_get_{name}"), getattr(torch._C, f"_set_{name}")) for name in names]
    if hasattr(torch._C, "_get_fp32_precision_getter"):  # the newer interface, which the older one writes too
        both = torch._C._get_fp32_precision_getter, torch._C._set_fp32_precision_setter
        for place in (("cuda", "conv"), ("cuda", "rnn"), ("cuda", "matmul"), ("mkldnn", "matmul")):
            pairs.append(tuple(functools.partial(each, *place) for each in both))  # type: ignore[arg-type]
    found: list[Callable[[], None]] = []
    for get, put in pairs:
        with suppress(RuntimeError):  # the older interface cannot be read once the newer one contradicts it
            found.append(functools.partial(restore, get, put, get()))
    return found


def tf32(operation: str) -> bool:
    """Whether a float32 "conv" or "matmul" on a GPU may round its operands to TF32."""
    import torch

    if os.environ.get("NVIDIA_TF32_OVERRIDE") == "0":
        return False
    # From torch 2.9. Where it exists, the older flags may raise.
    if precision := getattr(torch._C, "_get_fp32_precision_getter", None):
        return bool(precision("cuda", operation) == "tf32")
    return torch._C._get_cudnn_allow_tf32() if operation == "conv" else torch._C._get_cublas_allow_tf32()


def flag_reader() -> Callable[[], tuple[Any, ...]]:
    """A quick function whose value changes when ``Flags.current()`` does, for the keys of caches.

    It leaves out NVIDIA_TF32_OVERRIDE, which NVIDIA's libraries read only once too.
    """
    import torch

    getters = torch._C
    precision = getattr(getters, "_get_fp32_precision_getter", lambda _, operation: tf32(operation))
    return lambda: (
        getters._get_cudnn_enabled(),
        getters._get_cudnn_benchmark(),
        getters._get_cudnn_deterministic() or getters._get_deterministic_algorithms(),
        precision("cuda", "conv"),
        precision("cuda", "matmul"),
        getters._get_cublas_allow_fp16_accumulation(),
    )
