"""torch's global settings, as a record and as they are now."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from repro.records.codec import OMIT_DEFAULT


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
        """Set these flags for the whole process, and put the old ones back afterwards."""
        before = self.current()
        self._set(before)
        try:
            yield
        finally:
            before._set(self)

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
