"""Loads the compiled kernels. Under a torch other than the build's, it first rebuilds the binding."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import importlib.util
import json
import sys
import threading
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from repro.system import native_build
from repro.system.folders import cache_dir
from repro.system.native_build import BINDING, KERNELS, MANIFEST

if TYPE_CHECKING:
    import torch

INSTALLED = Path(__file__).resolve().parent.parent / "_native"

_HOW = (
    "Install a C++ compiler, and nvcc for a GPU (environment.yml has both), then install repro again. "
    "The 'split' and 'torch' backends need neither."
)
_lock = threading.Lock()


class NativeUnavailable(RuntimeError):
    """The native kernels cannot run here. The message says why, and how to get them."""


def load(device: str | torch.device = "cpu") -> ModuleType:
    """Register `torch.ops.repro_native` and return the binding, if its kernels run on `device`."""
    refusal = _refusal(str(device))
    if refusal:
        raise NativeUnavailable(refusal)
    binding = _binding()
    assert isinstance(binding, ModuleType)
    return binding


def available(device: str | torch.device = "cpu") -> bool:
    """Whether `load(device)` would succeed."""
    return _refusal(str(device)) is None


def architectures() -> tuple[str, ...]:
    """The GPU targets of the build, such as "sm_90a" and "compute_80". It loads nothing."""
    manifest = INSTALLED / MANIFEST
    return tuple(json.loads(manifest.read_text())["architectures"]) if manifest.exists() else ()


def sources() -> Path:
    """The folder that holds the headers of csrc/: a checkout's own, or the installed copy."""
    checkout = INSTALLED.parent.parent / "csrc"
    return checkout if (checkout / "conv" / "params.h").exists() else INSTALLED / "csrc"


@functools.cache
def _refusal(device: str) -> str | None:
    kind, _, index = device.partition(":")
    if kind not in ("cpu", "cuda"):
        return f"the native kernels run on the CPU and on CUDA, not on {device}"
    with _lock:
        binding = _binding()
    if isinstance(binding, str):
        return binding
    if kind == "cuda":
        import torch

        if not torch.cuda.is_available():
            return f"the native kernels cannot run on {device}: torch sees no GPU"
        try:
            torch.cuda.init()
            binding.best_tier(int(index) if index else torch.cuda.current_device())
        except RuntimeError as error:
            return (
                f"the native kernels cannot run on {device}: {str(error).splitlines()[0]}. "
                "Install repro again with an nvcc that this driver supports, "
                "and with this GPU in TORCH_CUDA_ARCH_LIST if that is set."
            )
    return None


@functools.cache
def _binding() -> ModuleType | str:
    """The binding, or why there is none. A failure is kept, as a build is too slow to try again."""
    if not (INSTALLED / KERNELS).exists():
        return f"repro was installed without its native kernels. {_HOW}"
    try:
        tag = native_build.binding_tag()
        installed = INSTALLED / tag / f"{BINDING}.so"
        if installed.exists():
            return _import(installed)
        cached = _cache_folder() / tag / f"{BINDING}.so"
        if cached.exists():
            return _import(cached)
        if native_build.find_cxx() is None:
            return (
                f"the native kernels need a binding for {tag}, and there is no compiler to build it. {_HOW}"
            )
        print(f"repro: building the binding for {tag}, once; it takes about a minute", file=sys.stderr)
        binding = native_build.build_binding(INSTALLED / "csrc", INSTALLED, cached.parent / "build")
        native_build.install_file(cached.parent / "build" / cached.name, cached)
        return binding
    except (ImportError, OSError, RuntimeError) as error:
        return f"the native kernels did not load: {error}\n{_HOW}"


def _cache_folder() -> Path:
    """A folder for this build of the kernels alone: a binding must match their headers."""
    digest = hashlib.sha256((INSTALLED / KERNELS).read_bytes())
    for source in sorted(filter(Path.is_file, (INSTALLED / "csrc").rglob("*"))):
        digest.update(source.read_bytes())
    return cache_dir() / "binding" / digest.hexdigest()[:16]


def _import(path: Path) -> ModuleType:
    ctypes.CDLL(str(INSTALLED / KERNELS))
    spec = importlib.util.spec_from_file_location(BINDING, path)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
